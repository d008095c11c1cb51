//! A test's own directory, and commands run in it.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::paths::{binaries, source};
use super::{Outcome, Process};

/// Jobs keep their checkpoints in `ck` unless a test is about the directory.
pub struct Sandbox {
    top: TempDir,
    /// The words before every command, which may take it to another host or user.
    pub gateway: String,
}

impl Sandbox {
    pub fn new() -> Self {
        let top = TempDir::with_prefix("ckpt-test-").unwrap();
        for folder in ["work", "home", "tmp"] {
            fs::create_dir(top.path().join(folder)).unwrap();
        }
        Self { top, gateway: String::new() }
    }

    /// A sandbox that holds a C program of the repository, compiled as `./job`.
    pub fn with_program(path: &str) -> Self {
        let sandbox = Self::new();
        sandbox.compile(path, "");
        sandbox
    }

    /// A sandbox whose `./job MIB PERCENT STATUS` is `tests/jobs/heap.c`.
    pub fn with_heap() -> Self {
        Self::with_program("tests/jobs/heap.c")
    }

    pub fn compile(&self, path: &str, flags: &str) {
        self.import("test-programs/stages.h");
        let name = self.import(path);
        self.succeed(&format!("gcc -O2 -pthread {name} -o job -lm -lrt -lutil -ldl {flags}"));
    }

    /// Copies a file of the repository here, and returns its name.
    pub fn import<'a>(&self, path: &'a str) -> &'a str {
        let name = path.rsplit('/').next().unwrap();
        fs::copy(source(path), self.path(name)).unwrap_or_else(|error| panic!("cannot copy {path}: {error}"));
        name
    }

    /// Starts one command, written as in a shell: quotes, redirections and leading `NAME=value` words work. A
    /// leading `ON=NODE` is for the gateway.
    pub fn start(&self, line: &str) -> Process {
        let (mut command, (node, rest)) =
            (Command::new("/bin/sh"), line.split_once(' ').filter(|_| line.starts_with("ON=")).unwrap_or(("", line)));
        command
            .args(["-c", &format!("exec env {node} {} {rest}", self.gateway)])
            .current_dir(self.path(""))
            .env_clear();
        command.env("PATH", format!("{}:/usr/bin:/bin:/usr/local/bin", binaries().display())).env("LANG", "C.UTF-8");
        command.env("HOME", self.top.path().join("home")).env("TMPDIR", self.top.path().join("tmp"));
        Process::start(&mut command, line)
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.start(line).wait()
    }

    #[track_caller]
    pub fn succeed(&self, line: &str) -> Outcome {
        self.run(line).exits(0)
    }

    /// What `ckpt WORDS --json` prints.
    #[track_caller]
    pub fn ask(&self, words: &str) -> Value {
        self.succeed(&format!("ckpt {words} --json")).json()
    }

    /// The ids of the checkpoints in `ck`, as listed.
    #[track_caller]
    pub fn checkpoints(&self) -> Vec<u64> {
        self.ask("list ck").as_array().unwrap().iter().map(|entry| entry["id"].as_u64().unwrap()).collect()
    }

    /// Waits until the job that `process` has been told to start or continue in `ck` reports that it runs.
    #[track_caller]
    pub fn await_running(&self, process: &mut Process) {
        process.until("the job runs", |_| {
            let outcome = self.run("ckpt status ck --json");
            outcome.status == 0 && outcome.json()["state"] == "running"
        });
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.top.path().join("work").join(name)
    }

    /// A file's text; empty while it does not exist.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Makes a shell script.
    pub fn program(&self, name: &str, text: &str) {
        // A file that this process has had open for writing may still be so in another test's child, and cannot be run.
        self.write("script.new", &format!("{}{text}\n", if text.starts_with("#!") { "" } else { "#!/bin/sh\n" }));
        self.succeed(&format!("install script.new '{name}'"));
    }

    pub fn remove(&self, name: &str) {
        if self.path(name).exists() {
            fs::remove_file(self.path(name)).unwrap();
        }
    }

    /// `ck` and everything under it, links aside.
    pub fn store(&self) -> BTreeMap<PathBuf, Metadata> {
        let mut found = BTreeMap::new();
        walk(&self.path("ck"), &mut found);
        found
    }

    /// The size of each regular file under `ck`.
    pub fn stored_sizes(&self) -> BTreeMap<PathBuf, u64> {
        self.store().into_iter().filter(|(_, about)| about.is_file()).map(|(path, about)| (path, about.len())).collect()
    }
}

/// A running job may remove files meanwhile.
fn walk(path: &Path, found: &mut BTreeMap<PathBuf, Metadata>) {
    let Some(about) = fs::symlink_metadata(path).ok().filter(|about| !about.is_symlink()) else { return };
    found.insert(path.into(), about);
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        walk(&entry.path(), found);
    }
}

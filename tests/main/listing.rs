//! Keeps `test-programs/` and the tests in step.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::harness::source;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn every_program_has_a_test_of_its_name() {
    let listed = Command::new(env::current_exe().unwrap()).arg("--list").output().unwrap().stdout;
    let listed = String::from_utf8(listed).unwrap();
    let top = source("test-programs");
    let programs: Vec<String> = entries(&top)
        .flat_map(|path| if path.is_dir() { entries(&path).collect() } else { vec![path] })
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
        .map(|path| path.strip_prefix(&top).unwrap().with_extension("").to_str().unwrap().replace('/', "::"))
        .collect();
    assert!(!programs.is_empty());
    // An MPI program has a module of its name, with a test for each library.
    let untested: Vec<_> =
        programs.iter().filter(|name| !listed.lines().any(|line| line.starts_with(&format!("{name}:")))).collect();
    assert!(untested.is_empty(), "add these to `programs!` in their modules: {untested:?}");
}

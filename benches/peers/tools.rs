//! How each checkpointer starts, saves and restarts a job.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::heap::Heap;
use crate::images::{self, IMAGES};
use crate::support::{CKPT, CKPT_RUN, run};

pub enum Tool {
    Ckpt,
    Dmtcp { name: &'static str, bin: PathBuf, gzip: bool },
    Criu(PathBuf),
}

/// What becomes of the job once it is saved.
#[derive(PartialEq)]
pub enum Then {
    RunOn,
    Stop,
}

fn peer(variable: &str) -> Result<Option<PathBuf>> {
    let Some(path) = env::var_os(variable) else {
        eprintln!("{variable} is not set, so that peer is left out");
        return Ok(None);
    };
    Ok(Some(fs::canonicalize(&path).with_context(|| format!("{variable} names {}", path.display()))?))
}

fn command(program: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program.as_ref());
    command.args(arguments);
    command
}

fn dmtcp(bin: &Path, program: &str, arguments: &[&str]) -> Command {
    let mut command = command(bin.join(program), arguments);
    command.env("DMTCP_TMPDIR", env::current_dir().unwrap_or_default());
    command
}

/// An image gets this name only when it is complete.
fn dmtcp_image() -> Result<Option<PathBuf>> {
    Ok(images::files()?.into_iter().find(|path| path.extension().is_some_and(|extension| extension == "dmtcp")))
}

impl Tool {
    /// Ours first.
    pub fn available() -> Result<Vec<Self>> {
        let mut tools = vec![Self::Ckpt];
        if let Some(bin) = peer("PEER_DMTCP")? {
            tools.push(Self::Dmtcp { name: "DMTCP, default (gzip)", bin: bin.clone(), gzip: true });
            tools.push(Self::Dmtcp { name: "DMTCP, no gzip", bin, gzip: false });
        }
        tools.extend(peer("PEER_DMTCP_FORKED")?.map(|bin| Self::Dmtcp { name: "DMTCP, forked", bin, gzip: false }));
        tools.extend(peer("PEER_CRIU")?.map(Self::Criu));
        Ok(tools)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ckpt => "ckpt",
            Self::Dmtcp { name, .. } => name,
            Self::Criu(_) => "CRIU",
        }
    }

    pub fn listens_on_the_network(&self) -> bool {
        matches!(self, Self::Dmtcp { .. })
    }

    pub fn launcher(&self, job: &str) -> Command {
        let mut command = match self {
            Self::Ckpt => command(CKPT_RUN, &["--dir", IMAGES, "--"]),
            Self::Dmtcp { bin, gzip, .. } => {
                let compression = if *gzip { "--gzip" } else { "--no-gzip" };
                dmtcp(bin, "dmtcp_launch", &["--ckptdir", IMAGES, compression])
            }
            Self::Criu(_) => command("env", &[]),
        };
        command.args(job.split(' '));
        command
    }

    /// Returns when the checkpoint is durable. The peers do not sync their images, so that is done for them.
    pub fn save(&self, heap: &Heap, then: Then) -> Result<()> {
        match self {
            Self::Ckpt => {
                run(command(CKPT, &["checkpoint", IMAGES]).args((then == Then::Stop).then_some("--stop"))).map(drop)
            }
            Self::Dmtcp { bin, .. } => {
                run(&mut dmtcp(bin, "dmtcp_command", &["--checkpoint"]))?;
                let began = Instant::now();
                while dmtcp_image()?.is_none() {
                    ensure!(began.elapsed() < Duration::from_secs(120), "DMTCP has written no image");
                    sleep(Duration::from_millis(2));
                }
                images::sync()
            }
            Self::Criu(criu) => {
                let mut dump =
                    command(criu, &["dump", "--file-locks", "--images-dir", IMAGES, "--tree", &heap.pid().to_string()]);
                run(dump.args((then == Then::RunOn).then_some("--leave-running")))?;
                images::sync()
            }
        }
    }

    /// `pipes` are the names that the saved job's standard input and output had.
    pub fn restarter(&self, pipes: &[String; 2]) -> Result<Command> {
        Ok(match self {
            Self::Ckpt => command(CKPT, &["restart", IMAGES]),
            Self::Dmtcp { bin, .. } => {
                let mut restart = dmtcp(bin, "dmtcp_restart", &[]);
                restart.arg(dmtcp_image()?.context("the image is gone")?);
                restart
            }
            Self::Criu(criu) => {
                let mut restore = command(criu, &["restore", "--images-dir", IMAGES]);
                restore.args(pipes.iter().enumerate().map(|(fd, name)| format!("--inherit-fd=fd[{fd}]:{name}")));
                restore
            }
        })
    }
}

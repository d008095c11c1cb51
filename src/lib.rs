//! The two programs: their arguments, their output, and the supervisor's loop.

mod arguments;
mod commands;
mod control;
mod job;
mod levels;
mod output;
mod ranks;
mod start;
mod supervisor;

use arguments::{Ckpt, Command, Run};
use ckpt_abi::mpi::{RANK, STAND_IN};
use clap::Parser;
use std::process::ExitCode;

/// The job was checkpointed and stopped, and can be continued.
const STOPPED: u8 = 75;
/// `ckpt-run` or `ckpt restart` itself refused or failed.
const REFUSED: u8 = 125;

/// Either program has four more roles, in which ckpt itself starts it.
fn other_role() -> Option<ExitCode> {
    let words: Vec<std::ffi::OsString> = std::env::args_os().collect();
    let is = |word: &std::ffi::OsString, role: &std::ffi::CStr| word.as_encoded_bytes() == role.to_bytes();
    let outcome = match &words[..] {
        [name, file, words @ ..] if is(name, STAND_IN) => ranks::stand_in::run(file, words),
        [name] if is(name, ranks::runner::NAME) => ranks::runner::run(),
        // A launcher that is given a command cannot be told what to call it.
        [name, rest @ ..] | [_, name, rest @ ..] if is(name, RANK) => ranks::rank::run(rest),
        [_, name, rest @ ..] if is(name, levels::flush::ROLE) => levels::flush::run(rest),
        _ => return None,
    };
    Some(outcome.map_or_else(|error| failure(&error, REFUSED), ExitCode::from))
}

pub fn ckpt_run() -> ExitCode {
    if let Some(status) = other_role() {
        return status;
    }
    let run = match Run::try_parse() {
        Ok(run) => run,
        Err(usage) => return wrong_usage(&usage, REFUSED),
    };
    start::run(run).map_or_else(|error| failure(&error, REFUSED), ExitCode::from)
}

pub fn ckpt() -> ExitCode {
    if let Some(status) = other_role() {
        return status;
    }
    let restarts = std::env::args_os().nth(1).is_some_and(|word| word == "restart");
    match Ckpt::try_parse().map(|ckpt| ckpt.command) {
        Err(usage) => wrong_usage(&usage, if restarts { REFUSED } else { 2 }),
        Ok(Command::Restart(restart)) => {
            start::restart(restart).map_or_else(|error| failure(&error, REFUSED), ExitCode::from)
        }
        Ok(Command::Report(report)) => commands::run(report).map_or_else(|error| failure(&error, 1), ExitCode::from),
    }
}

fn wrong_usage(usage: &clap::Error, status: u8) -> ExitCode {
    _ = usage.print();
    ExitCode::from(if usage.use_stderr() { status } else { 0 })
}

fn failure(error: &anyhow::Error, status: u8) -> ExitCode {
    output::alert(format_args!("{error:#}"));
    ExitCode::from(match error.downcast_ref::<ckpt_restart::NotRun>() {
        Some(not_run) if not_run.cause == nix::Error::ENOENT => 127,
        Some(_) => 126,
        None => status,
    })
}

//! The two programs: their arguments, their output, and the supervisor's loop.

mod arguments;
mod batch;
mod commands;
mod control;
mod job;
mod levels;
mod output;
mod ranks;
mod start;
mod supervisor;

use arguments::{Ckpt, Command, Run};
use batch::Line;
use ckpt_abi::mpi::{RANK, STAND_IN};
use clap::{CommandFactory, Parser};
use std::process::ExitCode;
use std::sync::Arc;

/// The job was checkpointed and stopped, and can be continued.
const STOPPED: u8 = 75;
/// `ckpt-run` or `ckpt restart` itself refused or failed.
const REFUSED: u8 = 125;

/// Either program has five more roles, in which ckpt itself starts it.
fn other_role() -> Option<ExitCode> {
    let words: Vec<std::ffi::OsString> = std::env::args_os().collect();
    let is = |word: &std::ffi::OsString, role: &std::ffi::CStr| word.as_encoded_bytes() == role.to_bytes();
    let outcome = match &words[..] {
        [name, file, words @ ..] if is(name, STAND_IN) => ranks::stand_in::run(file, words),
        [name] if is(name, ranks::runner::NAME) => ranks::runner::run(),
        // A launcher that is given a command cannot be told what to call it.
        [name, rest @ ..] | [_, name, rest @ ..] if is(name, RANK) => ranks::rank::run(rest),
        [_, name, rest @ ..] if is(name, levels::flush::ROLE) => levels::flush::run(rest),
        [name] if is(name, batch::hooks::ROLE) => batch::hooks::as_user(),
        _ => return None,
    };
    Some(outcome.map_or_else(|error| failure(&error, REFUSED), ExitCode::from))
}

/// What the manual pages and shell completions are made from.
pub fn command_lines() -> [clap::Command; 2] {
    [Ckpt::command(), Run::command()]
}

pub fn ckpt_run() -> ExitCode {
    if let Some(status) = other_role() {
        return status;
    }
    let run = match Run::try_parse() {
        Ok(run) => run,
        Err(usage) => return wrong_usage(&usage, REFUSED),
    };
    as_line(|line| start::run(run, line))
}

pub fn ckpt() -> ExitCode {
    if let Some(status) = other_role() {
        return status;
    }
    let misuse = match std::env::args_os().nth(1).as_ref().and_then(|word| word.to_str()) {
        Some("restart") => REFUSED,
        _ => 2,
    };
    match Ckpt::try_parse().map(|ckpt| ckpt.command) {
        Err(usage) => wrong_usage(&usage, misuse),
        Ok(Command::Restart(restart)) => as_line(|line| start::restart(restart, line)),
        Ok(Command::Prolog(hook)) => batch::hooks::prolog(&hook).into(),
        Ok(Command::Epilog(epilog)) => batch::hooks::epilog(&epilog).into(),
        Ok(Command::Report(report)) => commands::run(report).map_or_else(|error| failure(&error, 1), ExitCode::from),
    }
}

fn as_line(run: impl FnOnce(Option<Arc<Line>>) -> anyhow::Result<u8>) -> ExitCode {
    let line = Line::here();
    let fail = |error| (failure(&error, REFUSED), line.as_deref().map(Line::fail)).0;
    run(line.clone()).map_or_else(fail, ExitCode::from)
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

//! The command lines.

use crate::job::Redundancy;
use anyhow::{Result, bail};
use ckpt_core::arch::cpu::Level;
use ckpt_policy::{Interval, duration};
use ckpt_storage::{CheckpointId, Trust};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use std::ffi::{OsStr, OsString};
use std::num::{NonZeroU32, NonZeroU64};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

const RUN_EXAMPLES: &str = "\
Examples:
  ckpt-run -- ./simulate input.dat            protect a program; after a crash, `ckpt restart`
  ckpt-run --resume -i 30m -- ./simulate      the same line starts it and continues it
  ckpt-run -- mpirun -n 64 ./solver           protect an MPI job; in a batch script, also from its time limit
  ckpt-run --local-dir /scratch -- ./solver   write to the node's disk, and drain in the background

Each option has a variable, such as CKPT_INTERVAL or CKPT_RESUME=1.
Exit status: the job's own; 75 if it was checkpointed and stopped; 125 if ckpt-run refused or failed;
126 or 127 if the command cannot be run or is not found.";

const CKPT_EXAMPLES: &str = "\
Examples:
  ckpt checkpoint --stop        save the job under ./checkpoints, and end it
  ckpt restart                  continue it
  ckpt restart -- srun -n 8     continue an MPI job under another launcher
  ckpt diagnose --rerun         find out whether the program or the system has failed
  ckpt list run7/ck --json      the checkpoints of the job in another directory";

/// Runs a program so that it can be checkpointed, and continued after a crash.
#[derive(Parser)]
#[command(name = "ckpt-run", version, after_help = RUN_EXAMPLES, args_override_self = true)]
pub struct Run {
    /// Where the checkpoints go [default: ./checkpoints/PROGRAM-HASH]
    #[arg(short, long, env = "CKPT_DIR")]
    pub dir: Option<PathBuf>,
    /// Continue from the newest intact checkpoint, start if there is none, and do nothing if the job has finished
    #[arg(long, conflicts_with = "fresh")]
    resume: bool,
    /// Start over, and give up the earlier run's checkpoints
    #[arg(long)]
    fresh: bool,
    /// Keep the job to x86-64-v2, x86-64-v3 or x86-64-v4, so that it can be restarted on any such processor
    #[arg(long, env = "CKPT_CPU", value_name = "LEVEL")]
    pub cpu: Option<Level>,
    #[command(flatten)]
    pub options: Options,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// What to do about an earlier run.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    Refuse,
    Resume,
    GiveUp,
}

impl Run {
    pub fn earlier(&self) -> Result<Earlier> {
        let choice = choose((self.resume, "CKPT_RESUME"), (self.fresh, "CKPT_FRESH"))?;
        Ok(choice.map_or(Earlier::Refuse, |resume| if resume { Earlier::Resume } else { Earlier::GiveUp }))
    }
}

#[derive(Args)]
pub struct Options {
    /// The time between checkpoints: 90s, 10m, 1h30m, 01:30:00, auto or never [default: auto]
    #[arg(short, long, env = "CKPT_INTERVAL", value_name = "T")]
    pub interval: Option<Interval>,
    /// A directory on each node's own disk. Checkpoints land there, and drain to --dir in the background
    #[arg(long, env = "CKPT_LOCAL_DIR", value_name = "DIR")]
    pub local_dir: Option<PathBuf>,
    /// How a checkpoint that has yet to drain survives the loss of a node [default: partner]
    #[arg(long, env = "CKPT_REDUNDANCY", value_name = "KIND", ignore_case = true)]
    pub redundancy: Option<Redundancy>,
    /// The most that each node drains in a second: 100MB, 1GiB or unlimited [default: unlimited]
    #[arg(long, env = "CKPT_DRAIN_RATE", value_name = "SIZE", value_parser = rate)]
    pub drain_rate: Option<Rate>,
    /// How many checkpoints to keep at each level [default: 2]
    #[arg(long, env = "CKPT_KEEP", value_name = "N")]
    pub keep: Option<NonZeroU32>,
    /// When the job ends with status 0, remove all checkpoints, even those asked for by hand
    #[arg(long, conflicts_with = "no_clean")]
    clean: bool,
    /// When the job ends with status 0, remove none
    #[arg(long)]
    no_clean: bool,
    /// After a failure, restart from the newest checkpoint up to so many times [default: 0]
    #[arg(long, env = "CKPT_RETRIES", value_name = "N")]
    pub retries: Option<u32>,
    /// Count it as a failure if the job gets nowhere for this long; or never [default: never]
    #[arg(long, env = "CKPT_HANG_TIMEOUT", value_name = "T", value_parser = time_or_never)]
    pub hang_timeout: Option<TimeOrNever>,
    /// Kill and restart the job at its first checkpoint, to learn now whether that works
    #[arg(long)]
    trial: bool,
    /// Have a durable checkpoint and stop by then, in each attempt; or never [default: the scheduler's time limit]
    #[arg(long, env = "CKPT_STOP_AFTER", value_name = "T", value_parser = time_or_never)]
    pub stop_after: Option<TimeOrNever>,
    /// After stopping for a time limit, have the scheduler run the job again [default]
    #[arg(long, conflicts_with = "no_requeue")]
    requeue: bool,
    /// After stopping for a time limit, end the scheduler's job
    #[arg(long)]
    no_requeue: bool,
    /// Requeue at most so many times [default: for as long as the job makes progress]
    #[arg(long, env = "CKPT_MAX_REQUEUES", value_name = "N")]
    pub max_requeues: Option<u32>,
    /// Say only what goes wrong, and what a restart does to files
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    /// Say more
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    pub access: Reading,
}

/// Bytes a second, if there is a limit.
#[derive(Clone, Copy)]
pub struct Rate(pub Option<NonZeroU64>);

fn rate(text: &str) -> Result<Rate, &'static str> {
    let text = text.trim().to_lowercase();
    let size = text.strip_suffix("/s").unwrap_or(&text);
    let bytes = size.parse::<bytesize::ByteSize>().ok().filter(|_| size.ends_with(char::is_alphabetic));
    match bytes.and_then(|bytes| NonZeroU64::new(bytes.0)) {
        None if size != "unlimited" => {
            Err("write bytes a second with their unit, such as 100MB or 1GiB, or `unlimited`")
        }
        limit => Ok(Rate(limit)),
    }
}

#[derive(Clone, Copy)]
pub struct TimeOrNever(pub Option<Duration>);

fn time_or_never(text: &str) -> Result<TimeOrNever, String> {
    Ok(TimeOrNever((!text.trim().eq_ignore_ascii_case("never")).then(|| duration::parse(text)).transpose()?))
}

impl Options {
    pub fn trial(&self) -> Result<bool> {
        Ok(self.trial || is_set("CKPT_TRIAL")?)
    }

    pub fn requeue(&self) -> Result<Option<bool>> {
        choose((self.requeue, "CKPT_REQUEUE"), (self.no_requeue, "CKPT_NO_REQUEUE"))
    }

    pub fn clean(&self) -> Result<Option<bool>> {
        choose((self.clean, "CKPT_CLEAN"), (self.no_clean, "CKPT_NO_CLEAN"))
    }

    /// Whether to say more than usual, or less.
    pub fn verbose(&self) -> Result<Option<bool>> {
        choose((self.verbose, "CKPT_VERBOSE"), (self.quiet, "CKPT_QUIET"))
    }
}

#[derive(Args)]
pub struct Reading {
    /// Encrypt and authenticate what is stored, with any file of 32 bytes or more [default: the one that the job last had]
    #[arg(long, env = "CKPT_KEY_FILE", value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Use checkpoints that another user owns or could have changed. Restarting one runs its code as you
    #[arg(long)]
    trust: bool,
}

impl Reading {
    pub fn trust(&self) -> Result<Trust> {
        Ok(if self.trust || is_set("CKPT_TRUST")? { Trust::Anyone } else { Trust::OwnerOnly })
    }
}

fn is_set(variable: &str) -> Result<bool> {
    let value = std::env::var_os(variable).unwrap_or_default();
    match value.to_string_lossy().trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => bail!("{variable} is {value:?}; set it to 1 or 0"),
    }
}

/// Picks between two opposite flags, each with its variable. Either flag beats both variables.
fn choose(yes: (bool, &str), no: (bool, &str)) -> Result<Option<bool>> {
    let (for_it, against) = if yes.0 || no.0 { (yes.0, no.0) } else { (is_set(yes.1)?, is_set(no.1)?) };
    if for_it && against {
        bail!("{} and {} are both set; unset one", yes.1, no.1);
    }
    Ok((for_it || against).then_some(for_it))
}

/// Checkpoints, restarts and examines the jobs that ckpt-run protects.
#[derive(Parser)]
#[command(name = "ckpt", version, after_help = CKPT_EXAMPLES, args_override_self = true)]
pub struct Ckpt {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Continue a job in the foreground, still protected
    Restart(Restart),
    #[command(flatten)]
    Report(Report),
    /// For a scheduler's prolog: make the user's private directory on this node's disk, and check the disk
    Prolog(Prolog),
    /// For a scheduler's epilog: drain what killed jobs have left on this node's disk, and clear it
    Epilog(Epilog),
}

#[derive(Args)]
pub struct Hook {
    /// The directory that jobs are given as --local-dir
    #[arg(long, env = "CKPT_LOCAL_DIR", value_name = "DIR")]
    pub local_dir: Option<PathBuf>,
    /// The job's owner, by name or id [default: Slurm's word; else whoever runs this, or for root's epilog everyone]
    #[arg(long, env = "SLURM_JOB_UID", value_name = "USER")]
    pub user: Option<OsString>,
}

#[derive(Args)]
pub struct Prolog {
    #[command(flatten)]
    pub hook: Hook,
    /// Give up after this long
    #[arg(long, env = "CKPT_PROLOG_TIMEOUT", value_name = "T", value_parser = duration::parse, default_value = "20s")]
    pub timeout: Duration,
    /// Exit 1, which drains the node, if the disk itself is missing, read-only, failing or hung
    #[arg(long)]
    pub strict: bool,
}

#[derive(Args)]
pub struct Epilog {
    #[command(flatten)]
    pub hook: Hook,
    /// Give up after this long. The next epilog carries on
    #[arg(long, env = "CKPT_EPILOG_TIMEOUT", value_name = "T", value_parser = duration::parse, default_value = "2m")]
    pub timeout: Duration,
    /// Remove checkpoints that could not be drained when they are this old; or never
    #[arg(long, env = "CKPT_EXPIRE", value_name = "T", value_parser = time_or_never, default_value = "7d")]
    pub expire: TimeOrNever,
    /// The most to drain in a second
    #[arg(long, env = "CKPT_DRAIN_RATE", value_name = "SIZE", value_parser = rate, default_value = "unlimited")]
    pub drain_rate: Rate,
}

#[derive(Args)]
pub struct Restart {
    /// The job's checkpoint directory [default: the only one in ./checkpoints]
    #[arg(env = "CKPT_DIR")]
    pub dir: Option<PathBuf>,
    /// Use this checkpoint and no other
    #[arg(long, value_name = "ID")]
    pub from: Option<CheckpointId>,
    /// Leave the processes that last failed stopped, for a debugger to attach to
    #[arg(long)]
    pub debug: bool,
    /// A directory or file of the job has moved
    #[arg(long, value_name = "OLD=NEW", value_parser = OsStringValueParser::new().try_map(moved))]
    pub map: Vec<(PathBuf, PathBuf)>,
    #[command(flatten)]
    pub options: Options,
    /// The launcher for an MPI job, without the program [default: the one that it last had]
    #[arg(last = true)]
    pub launcher: Vec<OsString>,
}

/// Either path may hold an equals sign, so the split is at one after which something exists.
fn moved(pair: OsString) -> Result<(PathBuf, PathBuf), String> {
    let bytes = pair.as_bytes();
    let splits =
        (0..bytes.len()).filter(|index| bytes[*index] == b'=').map(|index| [&bytes[..index], &bytes[index + 1..]]);
    let mut found = splits.filter_map(|[old, new]| {
        Some((std::path::absolute(OsStr::from_bytes(old)).ok()?, std::fs::canonicalize(OsStr::from_bytes(new)).ok()?))
    });
    found.next().ok_or_else(|| "write OLD=NEW, where NEW exists".into())
}

#[derive(Args)]
pub struct Target {
    /// The job's checkpoint directory [default: the only one in ./checkpoints]
    #[arg(env = "CKPT_DIR")]
    pub dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub access: Reading,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub target: Target,
    /// The time that a checkpoint takes [default: what the job has measured]
    #[arg(long, value_name = "T", value_parser = duration::parse)]
    pub cost: Option<Duration>,
    /// The job's mean time between failures [default: from --failures, or from the job's own]
    #[arg(long, value_name = "T", value_parser = duration::parse)]
    pub mtbf: Option<Duration>,
    /// What `sacct` or `sacctmgr show event` has printed, or a CSV of times and nodes
    #[arg(long, value_name = "FILE")]
    pub failures: Option<PathBuf>,
    /// How many nodes the job needs [default: all that --failures names]
    #[arg(long, value_name = "N", requires = "failures")]
    pub nodes: Option<NonZeroU32>,
}

#[derive(Subcommand)]
pub enum Report {
    /// Take a checkpoint now, and return when it is durable
    Checkpoint {
        #[command(flatten)]
        target: Target,
        /// End the job afterwards
        #[arg(long)]
        stop: bool,
    },
    /// List the checkpoints, oldest first
    List(Target),
    /// Show the job's state, and where it runs
    Status(Target),
    /// Show what a checkpoint holds, and where its bytes went
    Inspect {
        #[command(flatten)]
        target: Target,
        /// The checkpoint [default: the newest]
        #[arg(long, value_name = "ID")]
        from: Option<CheckpointId>,
    },
    /// Read and check every stored byte, and heal a damaged copy from a good one
    Verify(Target),
    /// Return when the newest checkpoint is durable in DIR. After a job has died, run it on each of its nodes
    Flush {
        #[command(flatten)]
        target: Target,
        /// If the job is not running: the most to drain in a second [default: what the job last had]
        #[arg(long, env = "CKPT_DRAIN_RATE", value_name = "SIZE", value_parser = rate)]
        drain_rate: Option<Rate>,
    },
    /// Remove older checkpoints and free their space
    Prune {
        #[command(flatten)]
        target: Target,
        /// How many to keep
        #[arg(long, value_name = "N")]
        keep: u32,
    },
    /// Show why the job has last failed, with the evidence
    Diagnose {
        #[command(flatten)]
        target: Target,
        /// If that is not known, restart the job to find out
        #[arg(long)]
        rerun: bool,
    },
    /// Show the best interval, the efficiency that it gives, and the most reliable nodes
    Plan(Plan),
    /// Write a job's attempts, checkpoints and failures as one web page
    #[command(name = "report")]
    Page {
        #[command(flatten)]
        target: Target,
        /// Where the page goes
        #[arg(short, long, value_name = "FILE", default_value = "ckpt-report.html")]
        output: PathBuf,
    },
    /// Show what this node allows, and what follows from that
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

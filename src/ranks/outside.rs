//! A launcher that stands outside starts ckpt once for each rank. That of rank 0 becomes the job's first supervisor, with
//! a stand-in for its job; the others wait for its ticket.

use super::protocol::Ticket;
use super::tree::Way;
use super::{environment, network, rank, steps};
use crate::batch::Line;
use crate::job::JobDir;
use crate::job::lines::{Sign, Signpost};
use crate::job::owner::Owner;
use anyhow::{Result, bail};
use ckpt_core::listener::Listener;
use ckpt_core::proc;
use ckpt_storage::Trust;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::Pid;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

/// How long rank 0 may take to claim the directory, and to write the ticket after it has been seen there.
const PATIENCE: Duration = Duration::from_secs(60);
const ALONE: &str = "rank 0 has not started the job in this directory; all ranks need the same --dir, and independent tasks need `srun --mpi=none`";
const STALE: Duration = Duration::from_secs(10);
const POLLS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];

/// Variables that tell one launch from the next, and are the same in all its ranks.
const LAUNCH_NAMES: [&str; 4] = ["PMIX_NAMESPACE", "I_MPI_HYDRA_UUID", "PALS_APID", "SLURM_STEP_ID"];
/// Rank 0 may have to wait for the directory's last owner.
const SIGN_PATIENCE: Duration = Duration::from_secs(15 * 60);

/// This process's rank, if it is one of several.
pub fn rank() -> Option<u32> {
    environment::mpi_place().filter(|(_, ranks)| *ranks > 1).map(|(rank, _)| rank)
}

/// Under a scheduler, what a line does depends on the lines before it, so rank 0 tells the others. `first` is where the
/// line's identity leads.
pub fn signpost(first: &Path, line: Option<&Line>) -> Option<Signpost> {
    let allocation = &line.filter(|line| line.allocation.is_batch && rank().is_some())?.allocation;
    let of_hydra = || {
        proc::ancestors(Pid::this()).find_map(|process| {
            let words = proc::read(process, "cmdline").ok()?;
            let port = words.split(|byte| *byte == 0).skip_while(|word| *word != b"--control-port").nth(1)?;
            Some(String::from_utf8_lossy(port).into_owned())
        })
    };
    let launch = of_hydra().or_else(|| LAUNCH_NAMES.into_iter().find_map(|name| std::env::var(name).ok()))?;
    let restarts = std::env::var("SLURM_RESTART_COUNT").unwrap_or_default();
    Some(Signpost::new(first, allocation, &format!("{restarts} {launch}")))
}

/// In rank 0: keeps the launcher's descriptors from the job, and gives those that its rank needs.
pub fn take_channels() -> Result<Vec<OwnedFd>> {
    let channels = environment::channels().into_iter().map(|(_, fd)| fd);
    rank::keep_only(&[])?;
    // SAFETY: the launcher has given them to this process, and nothing else here uses them.
    Ok(channels
        .filter_map(|fd| unsafe { ckpt_core::sys::adopt(fd) }.ok())
        .filter(|fd| fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).is_ok())
        .collect())
}

/// One rank of a node at a time looks at the directory, so that it is polled by nodes rather than ranks. Whoever finds
/// the name taken by another user does without. Also says whether another has looked before.
fn await_turn(name: Option<&Path>) -> (Option<Listener>, bool) {
    let launch = (
        nix::unistd::geteuid(),
        name.map(std::path::absolute),
        std::env::current_dir(),
        std::env::var_os("SLURM_JOB_ID"),
    );
    let token = network::token("ckpt lookout", blake3::hash(format!("{launch:?}").as_bytes()).as_bytes());
    let mut has_waited = false;
    for _ in 0..3 {
        loop {
            if let Ok(turn) = Listener::claim(token) {
                return (turn.open().ok(), has_waited);
            }
            let Some(connection) = Listener::connect_trusted(token) else { break };
            ckpt_core::sys::ready(&connection, libc::POLLIN, PATIENCE);
            has_waited = true;
        }
        std::thread::sleep(POLLS[0]);
    }
    (None, has_waited)
}

fn await_sign(signpost: &Signpost) -> Result<Sign> {
    let (began, mut pause) = (Instant::now(), POLLS[0]);
    loop {
        match signpost.read() {
            Some(sign) => return Ok(sign),
            None if began.elapsed() > if signpost.has_place() { SIGN_PATIENCE } else { PATIENCE } => bail!(ALONE),
            None => std::thread::sleep(pause),
        }
        pause = (pause * 5 / 4).min(POLLS[1]);
    }
}

/// In the other ranks. With `skips_finished`, rank 0 may find that there is nothing to do.
pub fn follow(
    name: Option<&Path>,
    (trust, key_file): (Trust, Option<&Path>),
    command: &[OsString],
    skips_finished: bool,
    signpost: Option<Signpost>,
) -> Result<u8> {
    let key = key_file.map(ckpt_storage::Key::read).transpose()?;
    let (lookout, mut has_seen_owner) = await_turn(name);
    let shown = match signpost.as_ref().map(await_sign).transpose()? {
        Some(Sign::Exit(status)) => return Ok(status),
        Some(Sign::RunIn(dir)) => Some(dir),
        None => None,
    };
    let (name, skips_finished) = (shown.as_deref().or(name), skips_finished && shown.is_none());
    has_seen_owner |= shown.is_some();
    let (mut alive_at, mut pause, mut locked_out_at) = (Instant::now(), POLLS[0], None);
    loop {
        if let Ok(mut dir) = JobDir::open(name, trust) {
            // The record could deny that there is a key, and so lead to a ticket in `DIR`.
            dir.set_key(key.clone());
            // A ticket that an earlier attempt has left leads nowhere, and is soon removed.
            let ticket = Ticket::read(&dir.steps().join(steps::OUTSIDE), trust).ok();
            let joined = match ticket.map(|ticket| anyhow::Ok((JobDir::of_rank(&ticket.job)?, ticket))) {
                Some(Err(error)) if locked_out_at.get_or_insert_with(Instant::now).elapsed() > STALE => {
                    return Err(error);
                }
                opened => opened
                    .and_then(Result::ok)
                    .and_then(|(dir, ticket)| Some((super::member::find_way(&ticket, &dir).ok()?, (ticket, dir)))),
            };
            if let Some((way, ticket)) = joined {
                drop(lookout);
                return rank::supervise(ticket, Ok::<Way, _>(way), command.first().map(|file| (file, command)));
            }
            if skips_finished && dir.record().is_ok_and(|record| record.is_some_and(|record| record.has_finished())) {
                return Ok(0);
            }
            match Owner::of(&dir).is_some_and(|owner| owner.lives()) {
                true => (alive_at, has_seen_owner) = (Instant::now(), true),
                // It has said why.
                false if has_seen_owner => return Ok(crate::REFUSED),
                false => {}
            }
        }
        if alive_at.elapsed() > PATIENCE {
            bail!(ALONE);
        }
        std::thread::sleep(pause);
        pause = (pause * 5 / 4).min(POLLS[1]);
    }
}

//! The launches that are under way in a job, as its first supervisor knows them.

use super::environment::{self, MPI_RANKS, SLURM_RANK, Sites};
use super::hub::Hub;
use super::placement::Placement;
use super::protocol::{Facts, Failure, News, Place, Report, Resumption, Ticket, Up};
use super::runner::{self, Commission};
use super::stand_in::Hello;
use super::tree::Doors;
use crate::job::{JobDir, Launcher, SavedStep, StepId};
use crate::levels::depots::Depots;
use crate::supervisor::Event;
use anyhow::{Context, Result};
use ckpt_abi::settings::Settings;
use ckpt_core::lock;
use ckpt_core::types::BytePath;
use ckpt_core::witness::{Legacy, Witness};
use ckpt_mpi_coord::Link;
use ckpt_policy::recovery::{self, Symptom};
use ckpt_storage::private;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Pid;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

/// The ticket of a step whose ranks were started around ckpt, and look for it by this name.
pub const OUTSIDE: &str = "outside";
/// The extension of the file that says where a step's ranks run.
pub const PLACES: &str = "ranks";
/// How far word of a rank's end may lag behind its launcher's, since it passes through its node's leader.
const LAST_NEWS: Duration = Duration::from_secs(2);

pub struct Steps {
    pub hub: Arc<Hub>,
    pub board: Arc<(Mutex<Board>, Condvar)>,
    dir: JobDir,
    depots: Arc<Depots>,
    facts: Facts,
    sites: Sites,
    settings: Settings,
    /// The descriptors of a launcher that stands outside, for its rank 0.
    channels: Vec<OwnedFd>,
}

#[derive(Default)]
pub struct Board {
    pub steps: BTreeMap<StepId, Step>,
    /// The segment of the journal, once there is one.
    pub segment: Option<u64>,
    /// The latest wave that all have answered.
    pub report: Option<(u64, Report)>,
    /// Why the job cannot go on.
    pub failure: Option<Failure>,
    pub legacies: Vec<Legacy>,
    /// The inputs that restored ranks have found changed.
    pub changed: Vec<PathBuf>,
    /// Whether some rank holds a signal back until it is told what to do with it.
    pub is_signalled: bool,
    /// The nodes that ranks have run on, and those that do not answer.
    pub nodes: BTreeSet<String>,
    pub silent: BTreeSet<String>,
    pub casualty: Option<Casualty>,
    pub placement: Placement,
    /// How the next new step is launched.
    pub launcher: Launcher,
}

/// The first rank to have died since a step last began.
#[derive(Clone)]
pub struct Casualty {
    pub failure: recovery::Failure,
    pub status: u8,
    pub step: StepId,
    /// Whether the other ranks cannot end well without it.
    pub is_fatal: bool,
    pub heard: Instant,
}

impl Casualty {
    /// Ranks that lose a peer exit, and their launcher kills the rest. News of that may come first.
    fn gives_way_to(&self, other: &Self) -> bool {
        let weight = |casualty: &Self| match casualty.failure.symptom {
            _ if !casualty.failure.findings.is_empty() => 2,
            Symptom::Exit(_) | Symptom::Vanished if casualty.failure.place.is_none() => 0,
            _ => 1,
        };
        self.heard.elapsed() < Duration::from_secs(1) && weight(other) > weight(self)
            || other.is_fatal && !self.is_fatal
    }
}

#[derive(Default)]
pub struct Step {
    /// How many of its ranks wait in `ckpt_checkpoint` for the others, and whether some need wait no longer.
    callers: u32,
    pub is_calling: bool,
    pub name: String,
    pub launcher: Launcher,
    /// Until the last of its ranks runs again.
    pub resume: Option<Resumption>,
    pub ranks: Option<u32>,
    pub joined: u32,
    pub ended: Vec<(u32, u8)>,
    /// The statuses of the ranks that have not left in order.
    lost: Vec<u8>,
    places: Vec<Place>,
    /// Whether output crosses a network on its way to the launcher.
    pub is_far: bool,
    /// The stand-in, and the runner.
    pub processes: Option<[Pid; 2]>,
    is_complete: Arc<AtomicBool>,
}

impl Step {
    pub fn resuming(saved: &SavedStep, launcher: Launcher, resume: Resumption) -> Self {
        let (ended, ranks) = (saved.ended.clone(), Some(saved.ranks));
        Self { launcher, resume: Some(resume), ranks, joined: ended.len() as u32, ended, ..Self::default() }
    }

    /// What a checkpoint would have to wait for.
    pub fn awaited(&self) -> Option<String> {
        let name = &self.name;
        match self.ranks {
            None => Some(format!("no rank of {name} has started under ckpt")),
            Some(ranks) if self.joined != ranks => {
                Some(format!("{} of the {ranks} ranks of {name} have started under ckpt", self.joined))
            }
            Some(ranks) => {
                (self.ended.len() as u32 == ranks).then(|| format!("{name} has yet to end, though its ranks have"))
            }
        }
    }

    pub fn saved(&self, id: StepId) -> SavedStep {
        SavedStep { id, ranks: self.ranks.unwrap_or(0), ended: self.ended.clone(), launcher: self.launcher.clone() }
    }

    /// Whether the last rank that a call for a checkpoint waits for has just come.
    fn completes_call(&mut self) -> bool {
        let is_complete = self.callers > 0 && Some(self.callers + self.ended.len() as u32) >= self.ranks;
        is_complete && (self.callers = 0, !std::mem::replace(&mut self.is_calling, true)).1
    }

    /// Gives the places of all ranks, when the last one is known.
    fn hear(&mut self, news: News, legacies: &mut Vec<Legacy>, changed: &mut Vec<PathBuf>) -> Option<&[Place]> {
        match news {
            News::Joined { ranks, changed: paths, is_far, .. } => {
                (self.ranks, self.joined, self.is_far) = (Some(ranks), self.joined + 1, self.is_far || is_far);
                self.is_complete.store(self.joined >= ranks, Relaxed);
                changed.extend(paths.into_iter().map(|path| path.0));
            }
            News::Running(place) => {
                self.places.push(place);
                let absent = self.resume.as_ref().map_or(0, |resume| resume.ended.len());
                if Some((self.places.len() + absent) as u32) == self.ranks {
                    self.resume = None;
                    self.places.sort_by_key(|place| place.rank);
                    return Some(&self.places);
                }
            }
            News::Ended(rank, status, legacy) => (self.ended.push((rank, status)), legacies.push(legacy)).0,
            News::Lost(status) => self.lost.push(status),
            News::Called(is_collective) => self.callers += if is_collective { 1 } else { self.ranks.unwrap_or(1) },
            News::Failed(_) | News::Unprotected(_) | News::Signalled | News::Died(..) | News::Silent(..) => {}
        }
        None
    }
}

impl Steps {
    pub fn new(
        (dir, depots): (JobDir, Arc<Depots>),
        (facts, sites, settings): (Facts, Sites, Settings),
        (board, channels): (Board, Vec<OwnedFd>),
        events: Sender<Event>,
    ) -> Self {
        let board = Arc::new((Mutex::new(board), Condvar::new()));
        let (shared, files) = (board.clone(), dir.steps());
        let hub = Hub::new(environment::greeting(0, (0, 1)), move |message| {
            let Board { steps, report, failure, legacies, changed, is_signalled, nodes, silent, casualty, .. } =
                &mut *lock(&shared.0);
            match message {
                Up::Report(wave, whole) => *report = Some((wave, whole)),
                Up::News(_, News::Failed(cause)) => _ = (failure.get_or_insert(cause), events.send(Event::Failed)),
                Up::News(_, News::Unprotected(cause)) => _ = events.send(Event::Unprotected(cause)),
                Up::News(_, News::Signalled) => {
                    _ = (!std::mem::replace(is_signalled, true)).then(|| events.send(Event::RankSignalled))
                }
                Up::News(_, News::Silent(node, is_silent)) => {
                    _ = if is_silent { silent.insert(node) } else { silent.remove(&node) };
                    _ = events.send(Event::Casualty);
                }
                Up::News(step, News::Died(failure, status, is_fatal)) => {
                    let dead = Casualty { failure, status, step, is_fatal, heard: Instant::now() };
                    // Step 0 is a lone process of the job itself, whose script may carry on.
                    if step != 0 && casualty.as_ref().is_none_or(|first| first.gives_way_to(&dead)) {
                        (*casualty, _) = (Some(dead), events.send(Event::Casualty));
                    }
                }
                Up::Beat(..) | Up::Farewell => {}
                Up::News(id, news) => {
                    if let News::Joined { node, .. } = &news {
                        nodes.insert(node.clone());
                    }
                    let places = steps
                        .get_mut(&id)
                        .and_then(|step| serde_json::to_vec(step.hear(news, legacies, changed)?).ok());
                    _ = places.map(|places| private::write(&files.join(format!("{id:x}.{PLACES}")), &places));
                    _ = steps.get_mut(&id).is_some_and(Step::completes_call).then(|| events.send(Event::Called(id)));
                }
            }
            shared.1.notify_all();
        });
        Self { hub, board, dir, depots, facts, sites, settings, channels }
    }

    pub fn board(&self) -> std::sync::MutexGuard<'_, Board> {
        lock(&self.board.0)
    }

    /// Fails if a node does not answer. If a dead rank is to be `retried`, that need not be waited for either.
    pub fn check_sound(&self, retried: bool) -> Result<()> {
        let board = self.board();
        let dead = board
            .casualty
            .as_ref()
            .filter(|casualty| retried && casualty.is_fatal && board.steps.contains_key(&casualty.step));
        let trouble = board
            .silent
            .first()
            .map(|node| format!("{node} does not answer"))
            .or(dead.map(|casualty| casualty.failure.to_string()));
        trouble.map_or(Ok(()), |trouble| Err(anyhow::anyhow!(trouble)))
    }

    /// Takes in what the ranks that have ended have done with files.
    pub fn inherit(&self, witness: &Mutex<Witness>) {
        let legacies = std::mem::take(&mut self.board().legacies);
        legacies.iter().for_each(|legacy| lock(witness).inherit(legacy));
    }

    /// Serves a stand-in until it ends. Fails if a resumed step could not be got going again.
    pub fn serve(&self, socket: OwnedFd, stand_in: Pid, witness: &Mutex<Witness>) -> Result<()> {
        let mut link = Link::new(socket);
        let Ok((known, name)) = link.inbox.receive::<Hello>() else { return Ok(()) };
        let id = known.unwrap_or_else(|| u64::from(rand::random::<u32>()) << 16 | u64::from(rand::random::<u16>()));
        self.hub.unless_held(|| {
            let Board { steps, launcher, casualty, .. } = &mut *self.board();
            casualty.take_if(|casualty| !steps.contains_key(&casualty.step));
            let step =
                steps.entry(id).or_insert_with(|| Step { launcher: std::mem::take(launcher), ..Step::default() });
            step.name =
                step.launcher.name().unwrap_or(&name).file_name().unwrap_or_default().to_string_lossy().into_owned();
        });
        lock(witness).has_company = true;
        let mut files = Vec::new();
        let status = self.launch(id, &mut link, stand_in, &mut files);
        self.await_other_ranks(id);
        files.iter().for_each(|file| _ = std::fs::remove_file(file));
        self.inherit(witness);
        let resuming = self.board().steps.get(&id).filter(|step| step.resume.is_some()).map(|step| step.name.clone());
        match (status, resuming) {
            (Ok(status), Some(name)) => {
                anyhow::bail!("{name} has ended with {status} before all its ranks had resumed")
            }
            (Err(error), Some(_)) => return Err(error),
            (Ok(status), None) => _ = link.outbox.send(&self.true_status(id, status).into_raw()),
            (Err(error), None) => {
                crate::output::alert(format_args!("cannot run {}: {error:#}", name.display()));
                _ = link.outbox.send(&(i32::from(crate::REFUSED) << 8));
            }
        }
        while !matches!(ckpt_core::sys::receive(&link.inbox, &mut [0], 0), Ok((0, _)) | Err(_)) {}
        _ = self.board().steps.remove(&id).map(|step| step.is_complete.store(true, Relaxed));
        Ok(())
    }

    /// `srun` gives status 0 if it hears of the end of a cancelled step before it hears of its tasks'.
    fn true_status(&self, id: StepId, given: ExitStatus) -> ExitStatus {
        let worst = |step: &Step| step.lost.iter().copied().max().filter(|status| *status != 0);
        let is_doubted = |step: &&Step| given.success() && ckpt_abi::mpi::is_srun(&step.name);
        let is_unheard = |board: &mut Board| {
            let step = board.steps.get(&id).filter(is_doubted);
            step.is_some_and(|step| worst(step).is_none() && step.ended.len() + step.lost.len() < step.joined as usize)
        };
        drop(self.board.1.wait_timeout_while(self.board(), LAST_NEWS, is_unheard));
        let worst = self.board().steps.get(&id).filter(is_doubted).and_then(worst);
        worst.map_or(given, |status| ExitStatus::from_raw(i32::from(status) << 8))
    }

    /// With the launcher outside, all that has ended so far is rank 0.
    fn await_other_ranks(&self, id: StepId) {
        let has_more = |board: &mut Board| {
            let is_under_way = |step: &Step| {
                let has_first = step.ended.iter().any(|(rank, _)| *rank == 0);
                step.launcher == Launcher::Outside && has_first && Some(step.ended.len() as u32) < step.ranks
            };
            let has_failed = board.failure.is_some()
                || !board.silent.is_empty()
                || board.casualty.as_ref().is_some_and(|dead| dead.is_fatal);
            !has_failed && board.steps.get(&id).is_some_and(is_under_way)
        };
        let is_unheard =
            |board: &mut Board| {
                board.steps.get(&id).is_some_and(|step| {
                    step.launcher == Launcher::Outside && step.ended.iter().all(|(rank, _)| *rank != 0)
                }) && board.casualty.is_none()
            };
        drop(self.board.1.wait_timeout_while(self.board(), LAST_NEWS, is_unheard));
        drop(self.board.1.wait_while(self.board(), has_more));
    }

    /// A place that every node sees, and that `LD_PRELOAD` can name: if possible, one that no other user can swap.
    fn library_place(&self) -> Result<PathBuf> {
        let cache = ckpt_policy::state_directory();
        anyhow::ensure!(cache.is_some() || !self.dir.has_key(), "with a key, ranks start from ~/.cache/ckpt; set HOME");
        let is_fit = |place: &PathBuf| {
            !place.as_os_str().as_bytes().iter().any(|byte| b" :,$".contains(byte))
                && private::create_dir(place).is_ok()
                && private::check(place, self.dir.access.trust).is_ok()
                && statvfs(place).is_ok_and(|system| !system.flags().contains(FsFlags::ST_NOEXEC))
        };
        let mut fit = [self.dir.steps()].into_iter().chain(cache).filter(is_fit);
        let best = fit.clone().find(|place| private::is_anchored(place)).or_else(|| fit.next());
        best.context(
            "ranks cannot load a library from the checkpoint directory (never with a key) or from ~/.cache/ckpt; use a --dir or HOME that allows programs, and has no space, comma, colon or $ in its path",
        )
    }

    fn launch(&self, id: StepId, link: &mut Link, stand_in: Pid, files: &mut Vec<PathBuf>) -> Result<ExitStatus> {
        link.outbox.send(&id)?;
        let (secret, board) = (rand::random(), self.board());
        let (step, segment, placement) = (&board.steps[&id], board.segment, board.placement.clone());
        let (launcher, resume, is_srun, is_complete) =
            (step.launcher.clone(), step.resume.clone(), ckpt_abi::mpi::is_srun(&step.name), step.is_complete.clone());
        drop(board);
        let (doors, name, place) = (Doors::of_root(secret)?, format!("{id:x}"), self.library_place()?);
        let path = self.dir.steps().join(if launcher == Launcher::Outside { OUTSIDE } else { &name });
        let [trap, tuning] = ["so", "conf"].map(|extension| place.join(&name).with_extension(extension));
        files.extend([path.clone(), trap.clone(), tuning.clone(), self.dir.steps().join(&name).with_extension(PLACES)]);

        let (resumed_ranks, node, addresses, port) = (
            resume.as_ref().map(|resume| resume.ranks),
            crate::job::owner::host(),
            super::network::addresses(),
            doors.port(),
        );
        let ticket = Ticket {
            step: id,
            secret,
            node,
            addresses,
            port,
            job: self.facts.clone(),
            segment,
            resume,
            trap: (&trap).into(),
            depots: self.depots.address()?,
        };
        private::create_dir(&self.dir.steps())?;
        private::write(&path, &minicbor::to_vec(&ticket)?)?;
        let marks: Vec<String> =
            if is_srun { &[SLURM_RANK][..] } else { &MPI_RANKS }.iter().map(|name| format!("{name}=")).collect();
        let program = super::own_program();
        let words: Vec<&[u8]> = [program.as_bytes(), path.as_os_str().as_bytes()]
            .into_iter()
            .chain(marks.iter().map(String::as_bytes))
            .collect();
        write_plain(&trap, &ckpt_core::agent::for_launcher(&words, &self.settings)?)?;
        write_plain(&tuning, b"-x LD_PRELOAD\n")?;
        doors.admit(self.hub.clone(), is_complete)?;

        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(OsStr::from_bytes(runner::NAME.to_bytes()))
            .stdin(link.inbox.as_fd().try_clone_to_owned()?)
            .stdout(OwnedFd::from(theirs));
        let channels: Vec<_> = self.channels.iter().map(std::os::fd::AsRawFd::as_raw_fd).collect();
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(move || Ok(channels.iter().for_each(|fd| _ = libc::fcntl(*fd, libc::F_SETFD, 0)))) };
        let mut runner = command.spawn().context("cannot start a process")?;
        drop(command);
        self.board()
            .steps
            .entry(id)
            .and_modify(|step| step.processes = Some([stand_in, Pid::from_raw(runner.id() as i32)]));
        let ([ticket, trap, tuning], sites) = ([&path, &trap, &tuning].map(BytePath::from), self.sites.clone());
        let mut runners = Link::new(ours.into());
        _ = runners.outbox.send(&Commission { launcher, ticket, trap, tuning, sites, resumed_ranks, placement });
        let status = runners.inbox.receive().unwrap_or(libc::SIGKILL);
        _ = runner.wait();
        Ok(ExitStatus::from_raw(status))
    }
}

fn write_plain(path: &Path, bytes: &[u8]) -> Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    _ = std::fs::remove_file(path);
    let file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| std::io::Write::write_all(&mut file, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}

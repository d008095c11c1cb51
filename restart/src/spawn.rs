//! Forks the job's processes. Each loads its own memory, and then waits in the restorer for the supervisor.

use crate::family::{Family, KEEPER};
use crate::fork::{Barrier, Board, block_signals, close_all_but, end_with, fork, pipe};
use crate::isolation::{Isolation, clock_offsets, isolate, next_id};
use crate::keeper::{self, Keeper, Link};
use crate::{Damaged, Observer, check, is_damage};
use anyhow::{Context, Result, anyhow, bail, ensure};
use ckpt_core::agent::Preload;
use ckpt_core::arch::{self, RSEQ_SIGNATURE};
use ckpt_core::contents::Loader;
use ckpt_core::image::Image;
use ckpt_core::listener::Listener;
use ckpt_core::memory::{Landing, Pool, Vdso};
use ckpt_core::proc;
use ckpt_core::process::threads::{own_capabilities, set_own_capabilities};
use ckpt_core::process::{Life, Live};
use ckpt_core::remote::Remote;
use ckpt_core::sys::{self, exit_now};
use ckpt_core::types::TaskId;
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, setpgid, setsid};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The job's processes, loaded and waiting. Dropping this ends them.
pub struct Spawned {
    pub keeper: Keeper,
    pub isolation: Isolation,
    pub listener: Listener,
    pub vdso: Vdso,
    /// The id of each member of the family in the job's PID namespace.
    pub inner: HashMap<TaskId, i32>,
    /// For each live process, in the image's order.
    pub waiting: Vec<(Remote, Landing)>,
    pub highest_id: i32,
}

/// What every fork inherits.
struct Nursery<'a> {
    image: &'a Image,
    family: &'a Family,
    loader: Loader<'a>,
    board: &'a Board,
    landings: &'a HashMap<TaskId, Landing>,
    pool: &'a Pool,
    token: u64,
    chooses_ids: bool,
    /// All have been born; those that lead no group have joined theirs; all have.
    barriers: [Barrier; 3],
    failures: OwnedFd,
    /// Closed when this process and all its descendants have been born.
    parent_waits: Option<OwnedFd>,
}

pub fn spawn(
    image: &Image,
    loader: Loader,
    board: &Board,
    (preload, notices): (&Preload, &Listener),
    stays_in_the_open: bool,
    observer: &mut dyn Observer,
) -> Result<Spawned> {
    let (family, vdso, listener) = (Family::plan(image), Vdso::own()?, Listener::new()?);
    let pool = Pool::load(image, loader)?;
    let own: Vec<_> = proc::areas(Pid::this(), "maps")?.iter().map(|area| area.span).collect();
    let landings =
        image.live().map(|(process, live)| Ok((process.id, Landing::plan(&live.memory, loader, &own, &vdso)?)));
    let mut landings = landings.collect::<Result<HashMap<_, _>>>()?;
    let ((keeper, link), (failed, failures)) = (keeper::link()?, pipe()?);
    let barriers = [Barrier::new()?, Barrier::new()?, Barrier::new()?];
    let (token, highest_id, capabilities) = (listener.token, family.highest_id(image), own_capabilities());
    let nursery = Nursery {
        image,
        family: &family,
        loader,
        board,
        landings: &landings,
        pool: &pool,
        token,
        chooses_ids: true,
        barriers,
        failures,
        parent_waits: None,
    };

    // Only a fork takes this, so the supervisor still has it if namespaces turn out to be denied.
    let mut parts = Some((nursery, link));
    let mut start_keeper = |chooses_ids| {
        fork(|| {
            block_signals();
            let Some((nursery, link)) = parts.take() else { return };
            Nursery { chooses_ids, ..nursery }.keep(link, preload, notices, highest_id, capabilities);
        })
        .map(drop)
    };
    let isolation = match stays_in_the_open && check::without_namespace(image, "").is_ok() {
        true => Isolation::Unavailable(String::new()),
        false => isolate(image.surroundings.clocks, highest_id, || {
            next_id(image.surroundings.keeper.0).and_then(|()| start_keeper(true)).map(|()| pool.release())
        })?,
    };
    if let Isolation::Unavailable(why) = &isolation {
        check::without_namespace(image, why)?;
        start_keeper(false)?;
    } else if isolation == (Isolation::Namespaces { clocks: false }) {
        check::without_time_namespace(image, clock_offsets(image.surroundings.clocks))?;
    }
    drop(parts);

    let mut remotes = gather(&listener, &failed, landings.len(), || {
        let (done, total) = board.meter().read();
        observer.progress(done, total);
    })?;
    let inner: HashMap<TaskId, i32> =
        family.members.iter().zip(board.ids()).map(|(member, id)| (member.id, id.load(Relaxed))).collect();
    let waiting =
        image.live().map(|(process, _)| remotes.remove(&inner[&process.id]).zip(landings.remove(&process.id)));
    let waiting = waiting.collect::<Option<_>>().context("a process that is not the job's has answered")?;
    Ok(Spawned { keeper, isolation, listener, vdso, inner, waiting, highest_id })
}

/// Waits for `count` processes, and gives them by their ids in their namespace.
fn gather(listener: &Listener, failed: &OwnedFd, count: usize, mut tick: impl FnMut()) -> Result<HashMap<i32, Remote>> {
    let (mut remotes, mut last_heard) = (HashMap::new(), Instant::now());
    while remotes.len() < count {
        tick();
        if let Some((socket, peer)) = listener.accept(Duration::from_millis(20)).filter(|(_, peer)| peer.trusted) {
            remotes.insert(proc::inner_id(peer.pid)?, Remote::greet(peer.pid, socket, None, Box::new(|| ()))?);
            last_heard = Instant::now();
            continue;
        }
        let mut text = [0; 4096];
        match (sys::ready(failed, libc::POLLIN, Duration::ZERO) != 0)
            .then(|| nix::unistd::read(failed, &mut text))
            .transpose()?
        {
            None => last_heard = Instant::now(),
            // Each closes the pipe just before it connects.
            Some(0) => ensure!(
                last_heard.elapsed() < Duration::from_secs(10),
                "a process died while it was restored; is there enough memory?"
            ),
            Some(length) => {
                let message =
                    String::from_utf8_lossy(text[1..length].split(|byte| *byte == 0).next().unwrap_or_default())
                        .into_owned();
                return Err(if text[0] == b'd' { Damaged(message).into() } else { anyhow!(message) });
            }
        }
    }
    Ok(remotes)
}

impl Nursery<'_> {
    fn fail(&self, error: &anyhow::Error) -> ! {
        _ = nix::unistd::write(
            &self.failures,
            format!("{}{error:#}\0", if is_damage(error) { 'd' } else { 'e' }).as_bytes(),
        );
        exit_now(125)
    }

    fn real(&self, member: usize) -> Pid {
        Pid::from_raw(self.board.ids()[member].load(Relaxed))
    }

    fn keep(mut self, link: Link, preload: &Preload, notices: &Listener, highest_id: i32, capabilities: [u32; 6]) {
        let born = link.adopt().and_then(|()| self.bear(KEEPER));
        // The threads that load memory must not take the ids that the job's threads need.
        if let Err(error) = born.and_then(|()| if self.chooses_ids { next_id(highest_id + 1) } else { Ok(()) }) {
            self.fail(&error);
        }
        // A process may look at the descriptors only of one that has no more capabilities than itself.
        set_own_capabilities(capabilities);
        let top = self.real(self.family.by_id[&self.image.surroundings.top]);
        self.pool.release();
        std::mem::forget(self);
        _ = link.keep(top, preload, notices);
    }

    /// Forks all of a member's descendants, one at a time, since ids are chosen by a setting that they share.
    fn bear(&mut self, index: usize) -> Result<()> {
        let member = &self.family.members[index];
        self.board.ids()[index].store(Pid::this().as_raw(), Relaxed);
        ensure!(!self.chooses_ids || Pid::this().as_raw() == member.id.0, "pid {} could not be had again", member.id);
        if member.adopts {
            nix::sys::prctl::set_child_subreaper(true)?;
        }
        for (children, has_led) in member.children.iter().zip([false, true]) {
            if has_led && member.starts_session {
                setsid()?;
            } else if has_led && member.starts_group {
                setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            }
            for child in children {
                if self.chooses_ids {
                    next_id(self.family.members[*child].id.0)?;
                }
                let (news, reporter) = pipe()?;
                let mut reporter = Some(reporter);
                fork(|| {
                    // This closes the child's copy of the pipe that its grandparent waits on.
                    self.parent_waits = reporter.take();
                    let Err(error) = self.bear(*child).and_then(|()| self.grow(*child));
                    self.fail(&error)
                })?;
                drop(reporter);
                _ = nix::unistd::read(news, &mut [0]);
            }
        }
        self.parent_waits = None;
        Ok(())
    }

    fn grow(&mut self, index: usize) -> Result<std::convert::Infallible> {
        let member = &self.family.members[index];
        for (stage, leads) in [(0, false), (1, true)] {
            self.barriers[stage].wait();
            if let Some(leader) = member.joins.filter(|_| member.starts_group == leads) {
                setpgid(Pid::from_raw(0), self.real(leader))
                    .with_context(|| format!("pid {} cannot join its process group", member.id))?;
            }
        }
        self.barriers[2].wait();
        for child in member.children.concat() {
            match self.family.members[child].process.map(|index| &self.image.processes[index].life) {
                None => _ = waitpid(self.real(child), None),
                Some(Life::Zombie(_)) => {
                    _ = waitid(Id::Pid(self.real(child)), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)
                }
                Some(Life::Live(_)) => {}
            }
        }
        match member.process.map(|index| &self.image.processes[index].life) {
            None => exit_now(0),
            Some(Life::Zombie(status)) => end_with(*status),
            Some(Life::Live(live)) => self.load(member.id, live, &self.landings[&member.id]),
        }
    }

    fn load(&self, id: TaskId, live: &Live, landing: &Landing) -> Result<std::convert::Infallible> {
        let restorer = live.numa.while_filling(id, || landing.load((id, live), self.pool, self.loader))?;
        forget_rseq()?;
        close_all_but(&[]);
        // Starting a thread has made libc unblock its own signals.
        block_signals();
        // SAFETY: the restorer has just been loaded, and the threads that loaded memory have ended.
        unsafe { arch::enter(&restorer, self.token) }
    }
}

/// The kernel would go on writing to this thread's rseq area, where the job's memory is about to be.
fn forget_rseq() -> Result<()> {
    // SAFETY: glibc defines these as a `ptrdiff_t` and an `unsigned`, and its thread record starts with its own address.
    unsafe {
        let [offset, size] =
            [c"__rseq_offset", c"__rseq_size"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        let Some((offset, size)) =
            offset.cast::<i64>().as_ref().zip(size.cast::<u32>().as_ref()).filter(|(_, size)| **size > 0)
        else {
            return Ok(());
        };
        // The area is registered with at least its original length, whatever size glibc reports.
        if libc::syscall(
            libc::SYS_rseq,
            libc::pthread_self() as i64 + offset,
            (*size).max(32),
            ckpt_core::arch::RSEQ_UNREGISTER,
            RSEQ_SIGNATURE,
        ) != 0
        {
            bail!("cannot unregister the restorer's rseq area: {}", nix::Error::last());
        }
    }
    Ok(())
}

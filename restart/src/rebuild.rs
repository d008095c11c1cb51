//! Turns the waiting forks into the job, by calls that the supervisor has them make.

use crate::isolation::{Isolation, LAST_PID, clock_offsets};
use crate::keeper::Keeper;
use crate::spawn::Spawned;
use anyhow::{Context, Result, ensure};
use ckpt_abi::script::{ACTIVATE, JUMP, SPAWN};
use ckpt_abi::settings::{Alias, TASK};
use ckpt_core::agent::{self, Agent, Preload};
use ckpt_core::arch::registers::{Context as SignalContext, RAX, RIP};
use ckpt_core::listener::Listener;
use ckpt_core::memory::{Landing, Vdso};
use ckpt_core::process::threads::{cores_of, own_capabilities};
use ckpt_core::process::{Live, Process, Thread};
use ckpt_core::remote::{Call, Remote, Seat, data, room, string};
use ckpt_core::restore::Restore;
use ckpt_core::types::{PAGE, Span, TaskId};
use ckpt_core::{call, descriptors, proc};
use libc::*;
use nix::unistd::Pid;
use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use zerocopy::IntoBytes;

/// A parked thread only waits and makes calls.
const STACK_BYTES: u64 = 1024;
/// The kernel leaves the main stack about this much room whatever its limit, and nearly always far more than
/// [`AMPLE_STACK`] where it randomises addresses.
const LEAST_STACK: u64 = 128 << 20;
const AMPLE_STACK: u64 = 4 << 30;

/// A process that has its memory and its threads, all parked in its own agent.
struct Reborn<'a> {
    process: &'a Process,
    live: &'a Live,
    threads: Vec<(&'a Thread, Seat)>,
    /// The thread that the fork started as, if the job's first thread had exited.
    surplus: Option<Seat>,
    /// Free addresses, for what the agent is given.
    spare: u64,
    has_executable: bool,
}

/// Returns when the job's threads have only to be released. Gives the keeper and its id on this host.
pub fn rebuild(spawned: Spawned, restore: &mut Restore, preload: &mut Preload) -> Result<(Keeper, Pid)> {
    let Spawned { keeper, isolation, listener, vdso, inner, waiting, highest_id } = spawned;
    let (image, chooses_ids) = (restore.image, matches!(isolation, Isolation::Namespaces { .. }));
    restore.inner = inner;
    let segments = image.system_v.iter().map(|object| object.restore(restore)).collect::<Result<Vec<_>>>()?;
    let name = |process: &Process| format!("cannot restore pid {} ({})", process.id, process.name);
    let mut family = Vec::new();
    for ((process, live), (remote, landing)) in image.live().zip(waiting) {
        let mut reborn = Reborn {
            process,
            live,
            threads: Vec::new(),
            surplus: None,
            spare: landing.whole.end + PAGE,
            has_executable: false,
        };
        let remote = reborn.take_memory(remote, &landing, &vdso, &listener, restore).with_context(|| name(process))?;
        reborn.start_threads(&remote, chooses_ids.then_some(highest_id)).with_context(|| name(process))?;
        restore.inner.extend(reborn.threads.iter().map(|(thread, seat)| (thread.id, seat.tid)));
        restore.hosts.insert(process.id, remote.pid);
        restore.remotes.insert(process.id, remote);
        family.push(reborn);
    }
    drop(segments);
    note_limits(restore)?;
    let keeper_pid = Pid::from_raw(proc::stat(restore.hosts[&image.surroundings.top])?.ppid);
    for zombie in image.processes.iter().filter(|process| process.live().is_none()) {
        let mut siblings = restore.hosts.get(&zombie.parent).into_iter().flat_map(|parent| proc::children(*parent));
        let host = siblings.find(|sibling| proc::inner_id(*sibling).is_ok_and(|id| id == restore.inner(zombie.id)));
        restore.hosts.extend(host.map(|host| (zombie.id, host)));
    }
    publish(preload, &isolation, restore)?;

    descriptors::open_all(restore)?;
    for reborn in &mut family {
        let remote = restore.remote(reborn.process.id)?;
        let furnished =
            reborn.live.descriptors.restore(remote, restore).and_then(|()| reborn.live.rings.restore(remote));
        furnished.and_then(|()| reborn.brief_agent(remote, preload, restore)).with_context(|| name(reborn.process))?;
    }
    restore.files.seal()?;
    image.objects.iter().try_for_each(|object| object.attach(restore))?;
    // A child that was stopped is stopped again before its parent is told what to make of that.
    let cores = cores_of(Pid::this())?;
    for reborn in family.iter().rev() {
        reborn.finish(restore, &cores).with_context(|| name(reborn.process))?;
    }
    image.surroundings.console.iter().for_each(|console| console.restore(restore));
    // Our copies of its descriptors would keep its pipes open.
    restore.descriptions.clear();
    Ok((keeper, keeper_pid))
}

/// Tells the user where the job has less room than before.
fn note_limits(restore: &mut Restore) -> Result<()> {
    let mut notes = BTreeSet::new();
    for (process, live) in restore.image.live() {
        notes.extend(live.attributes.lowered_limits().map(|letter| {
            format!(
                "the job's `ulimit -{letter}` was higher than this restart's hard limit, and has been lowered to it"
            )
        }));
        let wanted = live.attributes.stack_limit().min(AMPLE_STACK);
        if wanted > LEAST_STACK && live.memory.stack_room(restore.remote(process.id)?)? < wanted - (1 << 20) {
            notes.insert(
                "the job's stack has less room to grow than it had; restart it under the same `ulimit -s`".into(),
            );
        }
    }
    restore.notes.extend(notes);
    Ok(())
}

/// Tells the agents of programs that are yet to start how ids and clocks have changed.
fn publish(preload: &mut Preload, isolation: &Isolation, restore: &Restore) -> Result<()> {
    let (image, translates) = (restore.image, matches!(isolation, Isolation::Unavailable(_)));
    let task = |known: TaskId, real| Alias { kind: TASK, known: known.0, real, ..Alias::default() };
    let mut tasks: HashMap<TaskId, Alias> =
        restore.inner.iter().map(|(known, real)| (*known, task(*known, *real))).collect();
    for (process, live) in image.live() {
        tasks.entry(process.id).and_modify(|alias| [alias.process_cpu, alias.children_cpu] = live.attributes.cpu);
        live.threads
            .iter()
            .for_each(|thread| _ = tasks.entry(thread.id).and_modify(|alias| alias.thread_cpu = thread.cpu));
    }
    let outside =
        [(image.surroundings.group, nix::unistd::getpgrp()), (image.surroundings.session, nix::unistd::getsid(None)?)];
    for (known, real) in outside.into_iter().filter(|(known, _)| translates && known.0 > 0) {
        tasks.entry(known).or_insert(task(known, real.as_raw()));
    }
    let objects = restore.system_v.iter().map(|((kind, known), real)| Alias {
        kind: *kind,
        known: *known,
        real: *real,
        ..Alias::default()
    });
    preload.aliases = tasks.into_values().chain(objects).collect();
    preload.settings.journals = 1;
    preload.settings.translate_ids = translates.into();
    preload.settings.translate_ipc = restore.system_v.iter().any(|((_, known), real)| known != real).into();
    if *isolation != (Isolation::Namespaces { clocks: true }) {
        [preload.settings.monotonic_offset, preload.settings.boottime_offset] =
            clock_offsets(image.surroundings.clocks);
    }
    preload.publish(Pid::from_raw(restore.inner(image.surroundings.keeper)))
}

impl<'a> Reborn<'a> {
    /// Each thread has a slot: a stack to park on, then the signal frame that it leaves through.
    fn slot_bytes(&self) -> u64 {
        let vectors = self.live.threads.iter().map(|thread| thread.vector.to_frame().len()).max().unwrap_or(0);
        STACK_BYTES + (SignalContext::BYTES + vectors).next_multiple_of(64) as u64
    }

    fn map_spare(&mut self, remote: &Remote, length: u64) -> Result<Span> {
        let span = Span::at(self.spare, length.next_multiple_of(PAGE));
        self.spare = span.end + PAGE;
        remote.map_at(span).map(|()| span)
    }

    /// Restores the address space, and moves from the restorer to the agent that has come back with it.
    fn take_memory(
        &mut self,
        remote: Remote,
        landing: &Landing,
        vdso: &Vdso,
        listener: &Listener,
        restore: &Restore,
    ) -> Result<Remote> {
        self.live.attributes.restore(&remote, restore.map)?;
        self.has_executable = self.live.memory.restore(&remote, landing, vdso, restore)?;
        let slots = self.map_spare(&remote, (self.live.threads.len() as u64 + 1) * self.slot_bytes())?;
        let (pid, memory) = (remote.pid, remote.memory.clone());
        let agent = Agent::at(&memory, self.live.memory.agent)?;
        memory.put(agent.variable(agent::SEATS), &0u64)?;
        memory.put(agent.variable(agent::LEFTOVER), &[slots.start, slots.length()])?;
        let entry = [agent.layout.enter, agent.layout.stack, listener.token, slots.start + STACK_BYTES];
        remote.depart(Call::new("jump", JUMP, entry.map(Into::into).into()))?;
        let began = std::time::Instant::now();
        let tries = std::iter::from_fn(|| Duration::from_secs(10).checked_sub(began.elapsed()));
        let mut connections = tries.filter_map(|patience| listener.accept(patience));
        let (socket, _) = connections.find(|(_, peer)| peer.pid == pid).context("its agent does not answer")?;
        let remote = Remote::greet(pid, socket, Some(memory), Box::new(|| ()))?;
        remote.one(call!(SYS_munmap, landing.whole.start, landing.whole.length()))?;
        Ok(remote)
    }

    /// With `highest_id`, each gets its old id, and new tasks get ids after that one.
    fn start_threads(&mut self, remote: &Remote, highest_id: Option<i32>) -> Result<()> {
        let (live, mut seats) = (self.live, Vec::new());
        remote.update_seats(&mut seats)?;
        let (first, slot_bytes, has_first) = (seats[0], self.slot_bytes(), live.threads[0].id == self.process.id);
        let others = &live.threads[usize::from(has_first)..];
        let chooser = highest_id
            .filter(|_| !others.is_empty())
            .map(|_| remote.one(call!(SYS_open, string(LAST_PID), O_WRONLY)))
            .transpose()?;
        let choose = |id: i32| {
            let last = (id - 1).to_string();
            chooser.as_ref().map(|file| call!(SYS_pwrite64, file.result, data(last.as_bytes()), last.len(), 0))
        };
        let calls = others.iter().zip(1..).flat_map(|(thread, slot)| {
            let frame = first.context + slot * slot_bytes;
            choose(thread.id.0).into_iter().chain([Call::new("clone", SPAWN, vec![frame.into(), frame.into()])])
        });
        let last = highest_id
            .and_then(|id| choose(id + 1))
            .into_iter()
            .chain(chooser.as_ref().map(|file| call!(SYS_close, file.result)));
        remote.run(calls.chain(last))?;
        while remote.update_seats(&mut seats).map(|()| seats.len() <= others.len())? {
            std::thread::sleep(Duration::from_micros(20));
        }
        seats.sort_by_key(|seat| seat.context);
        self.surplus = (!has_first).then(|| seats.remove(0));
        self.threads = live.threads.iter().zip(seats).collect();
        ensure!(
            highest_id.is_none() || self.threads.iter().all(|(thread, seat)| thread.id.0 == seat.tid),
            "a thread could not have its id again"
        );
        Ok(())
    }

    /// Replaces what the agent knew of the last supervisor, and has it hook what the restart has changed.
    fn brief_agent(&mut self, remote: &Remote, preload: &Preload, restore: &Restore) -> Result<()> {
        let (memory, agent) = (&remote.memory, &remote.agent);
        let ([table, count], path): ([u64; 2], u64) =
            (memory.get(agent.variable(agent::ALIASES))?, memory.get(agent.variable(agent::EXECUTABLE))?);
        let earlier = [(table, count * size_of::<Alias>() as u64), (path, PAGE)];
        remote.run(
            earlier
                .into_iter()
                .filter(|(start, _)| *start != 0)
                .map(|(start, length)| call!(SYS_munmap, start, length)),
        )?;
        let table = self.map_spare(remote, preload.aliases.as_bytes().len() as u64)?.start;
        memory.put(table, preload.aliases.as_slice())?;
        memory.put(agent.variable(agent::ALIASES), &[table, preload.aliases.len() as u64])?;
        let path = if self.has_executable { 0 } else { self.map_spare(remote, PAGE)?.start };
        if path != 0 {
            memory.put(path, restore.map.apply(&self.live.memory.executable).as_os_str().as_bytes())?;
        }
        memory.put(agent.variable(agent::EXECUTABLE), &path)?;
        memory.put(agent.layout.settings, &preload.settings)
    }

    /// Sets all that is left, so that the threads have only to leave the agent.
    fn finish(&self, restore: &Restore, cores: &[u32]) -> Result<()> {
        let (live, remote, image) = (self.live, restore.remote(self.process.id)?, restore.image);
        let children = image.live().filter(|(child, live)| live.stopped && child.parent == self.process.id);
        remote.run(children.map(|(child, _)| {
            let keep_news = if live.unheard_stops.contains(&child.id) { WNOWAIT } else { 0 };
            call!(SYS_waitid, P_PID, restore.inner(child.id), room(128), WSTOPPED | keep_news, 0)
        }))?;
        remote.run(live.signals.action_calls().chain([Call::new("mprotect", ACTIVATE, Vec::new())]))?;
        let seat_of = |id| self.threads.iter().find(|(thread, _)| thread.id == id).map(|(_, seat)| *seat);
        live.timers.create(remote, seat_of, |task| restore.inner(task))?;
        live.adjustments.restore(remote, restore)?;
        remote.run(live.numa.calls(seat_of))?;

        let mut calls = live
            .signals
            .pending_calls(&self.threads, restore.inner(self.process.id), |sender| restore.inner(TaskId(sender)));
        let (cores, capabilities) = ([image.surroundings.cores.as_slice(), cores], own_capabilities());
        calls.extend(self.threads.iter().flat_map(|(thread, seat)| thread.calls(*seat, cores, capabilities)));
        calls.extend(self.surplus.into_iter().flat_map(|seat| Thread::surplus_calls(seat, capabilities)));
        calls.extend(live.attributes.last_calls(remote)?);
        self.write_frames(remote)?;
        calls.extend(live.timers.start_calls());
        remote.run(calls)?;
        if live.stopped {
            nix::sys::signal::kill(remote.pid, nix::sys::signal::SIGSTOP)?;
        }
        Ok(())
    }

    fn write_frames(&self, remote: &Remote) -> Result<()> {
        let (agent, mut wakeups) = (Agent::at(&remote.memory, remote.agent.address)?, self.live.signals.wakeups());
        let write = |thread: &Thread, seat: Seat, registers, mask| {
            remote.memory.put(
                seat.context,
                SignalContext::frame(seat.context, registers, &thread.vector, mask, thread.signal_stack).as_slice(),
            )
        };
        for (thread, seat) in &self.threads {
            let mut position = wakeups.apply_to_saved(thread);
            position.retry_in_hook(&agent);
            write(thread, *seat, position.resume(&agent, &remote.memory, None), thread.mask)?;
        }
        self.surplus.map_or(Ok(()), |seat| {
            let (thread, _) = self.threads[0];
            let mut exits = thread.position.registers;
            exits.set_arguments(&[0]);
            (exits[RAX], exits[RIP]) = (SYS_exit as u64, agent.layout.finish);
            write(thread, seat, exits, u64::MAX)
        })
    }
}

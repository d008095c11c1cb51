//! Hooks the programs whose calls pass through no shared libc, so that what they do to files is journalled too.

use super::tracer::{self, Event, Tracer};
use super::{PATIENCE, TURN, traced};
use crate::agent::{Agent, EXAMINED};
use crate::listener::Listener;
use crate::own_calls::{self, Unhookable};
use crate::proc::{self, Area};
use crate::remote::{Call, Remote};
use anyhow::{Context, Result, ensure};
use ckpt_abi::elf;
use ckpt_abi::script::HOOK;
use ckpt_abi::settings::Settings;
use nix::unistd::Pid;
use std::time::{Duration, Instant};

/// What the agent's `examined` holds for a Go program; for any other it is 1.
const EXAMINED_GO: u64 = 2;

/// Go's runtime makes its system calls itself, even in a dynamic program. A frozen process has been examined for that.
pub fn is_go(remote: &Remote) -> Result<bool> {
    Ok(remote.memory.get::<u64>(remote.agent.variable(EXAMINED))? == EXAMINED_GO)
}

fn has_go_note(remote: &Remote, areas: &[Area]) -> bool {
    let page = executable(remote, areas)
        .find(|area| area.offset == 0)
        .and_then(|area| remote.memory.bytes(area.span.start, elf::HEAD_BYTES).ok());
    page.is_some_and(|page| elf::is_go(&page))
}

fn executable<'a>(remote: &Remote, areas: &'a [Area]) -> impl Iterator<Item = &'a Area> + use<'a> {
    let entry = proc::read(remote.pid, "auxv").ok().and_then(|vector| proc::auxiliary(&vector, libc::AT_ENTRY));
    let file = areas
        .iter()
        .find(|area| entry.is_some_and(|entry| area.span.contains(entry)))
        .map(|area| (area.device, area.inode));
    areas.iter().filter(move |area| area.inode != 0 && Some((area.device, area.inode)) == file)
}

pub fn own_calls(remote: &mut Remote, settings: &Settings) -> Result<()> {
    let areas = proc::areas(remote.pid, "maps")?;
    in_runtime(remote, &areas, settings)?;
    own_calls::hook(remote, &areas)
}

/// Hooks a static C library or Go's runtime, once for each program.
fn in_runtime(remote: &mut Remote, areas: &[Area], settings: &Settings) -> Result<()> {
    let examined = remote.agent.variable(EXAMINED);
    if remote.memory.get::<u64>(examined)? != 0 {
        return Ok(());
    }
    let has_hooks = remote.agent.clock_gettime != 0;
    let is_go = has_go_note(remote, areas);
    if !has_hooks || is_go {
        let is_libc = |area: &&Area| {
            ["libc.so", "libc-", "ld-musl"]
                .iter()
                .any(|name| area.name.file_name().is_some_and(|own| own.to_string_lossy().starts_with(name)))
        };
        let code = executable(remote, areas).chain(areas.iter().filter(|_| !has_hooks).filter(is_libc));
        let code = code.filter(|area| !area.shared && area.protection == libc::PROT_READ | libc::PROT_EXEC);
        remote.memory.put(remote.agent.layout.settings, settings)?;
        let hooked =
            remote.run(code.map(|area| {
                Call::new("mprotect", HOOK, vec![area.span.start.into(), area.span.end.into(), is_go.into()])
            }));
        remote.agent = Agent::at(&remote.memory, remote.agent.address)?;
        hooked.context("cannot follow what it does to files")?;
    }
    // glibc opens files at sites of their own, or from 2.41 at two that make any call, beside that of `syscall()`.
    let (sites, needed) = (&remote.agent.sites, 3 * usize::from(has_hooks) + usize::from(is_go));
    let opens = sites.iter().filter(|site| site.number == libc::SYS_openat as u64 || site.number_offset().is_some());
    ensure!(
        opens.count() >= needed,
        "ckpt cannot follow what it does to files, since its C library or Go runtime is of an unknown make"
    );
    remote.memory.put(examined, &if is_go { EXAMINED_GO } else { 1 })
}

/// Hooks the program that `thread` of `process` starts once `go_on` has been called, before it does anything. If that
/// cannot be done now, the next checkpoint does it; one may be stopping the job already.
pub fn hook_next_program(
    process: Pid,
    thread: Pid,
    settings: &Settings,
    go_on: impl Fn() + Sync,
) -> Result<(), Unhookable> {
    const EXEC_TIME: Duration = Duration::from_secs(2);
    let hook = || -> Result<()> {
        let (Ok(_turn), tracer) = (TURN.try_lock(), Tracer::get()?) else { return Ok(()) };
        tracer.watch_for_start(thread)?;
        go_on();
        loop {
            match tracer.next(EXEC_TIME) {
                Some((task, Event::Started)) if task == process => break,
                Some((task, Event::Gone)) if task != thread => {}
                None | Some((_, Event::Gone | Event::Stopped { by_signal: true })) => return Ok(()),
                Some((task, _)) => _ = tracer::proceed(task),
            }
        }
        tracer::interrupt(process).and_then(|()| tracer::proceed(process))?;
        let (earlier, mut calls) = Default::default();
        let parked = traced::park(process, tracer, &Listener::new()?, Instant::now() + PATIENCE, &earlier, &mut calls)?;
        parked.map_or(Ok(()), |mut parked| own_calls(&mut parked.remote, settings))
    };
    // Whatever happens, the kernel lets go of the process when this thread ends.
    let hooked = std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, hook).ok()?.join().ok());
    go_on();
    hooked.and_then(|hooked| hooked.err()?.downcast().ok()).map_or(Ok(()), Err)
}

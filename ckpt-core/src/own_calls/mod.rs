//! Finds the system calls that programs and libraries make by instructions of their own, for the agent to hook.
//!
//! It matters only once there is a checkpoint to go back to. So each checkpoint looks at the code that is mapped, and
//! after the first the agent asks about each program that starts and each library that is loaded. A file is read once.

mod sites;

use crate::agent::{Agent, Preload};
use crate::files::Stamp;
use crate::lock;
use crate::memory::PageMap;
use crate::proc::{self, Area, Memory};
use crate::remote::{Call, Remote, data};
use crate::types::PAGE;
use anyhow::{Context, Result, bail};
use ckpt_abi::Site;
use ckpt_abi::arch::{JUMP_BYTES, OwnSite};
use ckpt_abi::elf::{GLIBC_NAMES, LINKER_NAMES, is_named};
use ckpt_abi::mpi::{GUEST, SHIM_NAME};
use ckpt_abi::script::HOOK_OWN;
use ckpt_abi::settings::{Examined, Settings};
use nix::unistd::Pid;
use sites::Found;
use std::collections::HashMap;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, Once};
use zerocopy::{FromZeros, IntoBytes};

/// Code may change files in a way that cannot be journalled.
#[derive(Debug, thiserror::Error)]
#[error("ckpt cannot follow what it does to files: {0}")]
pub struct Unhookable(pub String);

#[derive(PartialEq, Eq, Hash)]
enum Key {
    File(Stamp),
    /// The device, inode and address of a mapping whose file has no name.
    Mapping([u64; 3]),
}

static KNOWN: LazyLock<Mutex<HashMap<Key, Arc<[Found]>>>> = LazyLock::new(Mutex::default);

fn remembered(key: Key, find: impl FnOnce() -> Option<Vec<Found>>) -> Option<Arc<[Found]>> {
    if let Some(found) = lock(&KNOWN).get(&key) {
        return Some(found.clone());
    }
    let found: Arc<[Found]> = find()?.into();
    lock(&KNOWN).insert(key, found.clone());
    Some(found)
}

fn is_linker(path: &Path) -> bool {
    is_named(path.as_os_str().as_bytes(), LINKER_NAMES)
}

/// Whether a mapping is code that the agent does not know by itself.
fn is_unknown_code(area: &Area) -> bool {
    // The shim makes the MPI guest's calls, and announces those that matter itself.
    let is_mpis = GUEST.contains(&area.span.start) || area.named(&format!("/memfd:{}", SHIM_NAME.to_string_lossy()));
    let is_glibc = is_named(area.name.as_os_str().as_bytes(), GLIBC_NAMES);
    area.protection & libc::PROT_EXEC != 0 && !is_glibc && !Agent::maps(area) && !is_mpis
}

/// Whether it is also a file's, and stays as it is.
fn is_foreign_code(area: &Area) -> bool {
    is_unknown_code(area) && area.inode != 0 && !area.shared && area.protection == libc::PROT_READ | libc::PROT_EXEC
}

/// Code that the program has made may be moved or rewritten, so it takes no hook.
fn check_generated(remote: &Remote, areas: &[Area]) -> Result<()> {
    const PIECE: u64 = 1 << 20;
    // A stack that can be executed holds trampolines at most.
    let is_kernels = |area: &Area| area.is_vdso_part() || area.named("[stack]") || area.named("[uprobes");
    let generated = areas.iter().filter(|area| is_unknown_code(area) && !is_foreign_code(area) && !is_kernels(area));
    for area in generated {
        for span in PageMap::open(remote.pid)?.touched(area.span)? {
            for start in (span.start..span.end).step_by(PIECE as usize) {
                let code = remote.memory.bytes(start, (span.end - start).min(PIECE + PAGE) as usize);
                if let Some(offset) = code.ok().and_then(|code| sites::find_in_generated(&code)) {
                    let address = start + offset;
                    bail!(Unhookable(format!(
                        "the system call at {address:#x} is in generated code, and cannot be hooked"
                    )));
                }
            }
        }
    }
    Ok(())
}

fn stamp(path: &Path, inode: u64) -> Option<Stamp> {
    path.metadata().ok().filter(|status| status.ino() == inode && status.is_file()).map(|status| Stamp::of(&status))
}

/// Nothing if the file cannot be read, or is not the one with this inode.
fn in_file(path: &Path, inode: u64) -> Option<Arc<[Found]>> {
    remembered(Key::File(stamp(path, inode)?), || {
        let file = File::open(path).ok()?;
        Some(sites::find(&|offset, bytes| file.read_exact_at(bytes, offset).ok(), is_linker(path)))
    })
}

/// For a file that has been removed or replaced. The code is read as it was before the agent hooked any of it.
fn in_memory(area: &Area, areas: &[Area], memory: &Memory, agent: Option<&Agent>) -> Option<Arc<[Found]>> {
    let read = |mut offset: u64, mut bytes: &mut [u8]| {
        while !bytes.is_empty() {
            let same_file = areas.iter().filter(|part| (part.device, part.inode) == (area.device, area.inode));
            let has_it = |part: &&Area| (part.offset..part.offset + part.span.length()).contains(&offset);
            let part = same_file.filter(has_it).max_by_key(|part| part.protection & libc::PROT_EXEC)?;
            let address = part.span.start + (offset - part.offset);
            let piece = bytes.split_off_mut(..bytes.len().min((part.span.end - address) as usize))?;
            memory.0.read_exact_at(piece, address).ok()?;
            for site in agent.iter().flat_map(|agent| &agent.sites) {
                for index in (0..JUMP_BYTES as u64).filter(|index| site.start + index >= address) {
                    if let Some(byte) = piece.get_mut((site.start + index - address) as usize) {
                        *byte = memory.get(site.copy + index).ok()?;
                    }
                }
            }
            offset += piece.len() as u64;
        }
        Some(())
    };
    remembered(Key::Mapping([area.device, area.inode, area.span.start]), || {
        Some(sites::find(&read, is_linker(&area.name)))
    })
}

/// The sites that have yet to be hooked, for each mapping that has some: of the file with the inode `only`, or of all.
fn plan(
    areas: &[Area],
    only: Option<u64>,
    agent: Option<&Agent>,
    from_memory: impl Fn(&Area) -> Option<Arc<[Found]>>,
) -> Result<Vec<Vec<OwnSite>>, Unhookable> {
    let mut plan = Vec::new();
    for area in areas.iter().filter(|area| is_foreign_code(area) && only.is_none_or(|inode| inode == area.inode)) {
        let (found, mut sites) = (in_file(&area.name, area.inode).or_else(|| from_memory(area)), Vec::new());
        for Found { offset, site } in found.iter().flat_map(|found| found.iter()) {
            let address = area.span.start.wrapping_sub(area.offset).wrapping_add(*offset);
            if !area.span.contains(address) || agent.is_some_and(|agent| agent.site(address).is_some()) {
                continue;
            }
            let site = site.filter(|site| area.span.contains(address - u64::from(site.length))).ok_or_else(|| {
                Unhookable(format!("the system call at offset {offset:#x} of {} cannot be hooked", area.name.display()))
            })?;
            sites.push(OwnSite { address, text: [area.span.start, area.span.end], ..site });
        }
        plan.extend(sites.chunks(OwnSite::AT_ONCE).map(<[_]>::to_vec));
    }
    Ok(plan)
}

/// Hooks all that a parked process has mapped.
pub fn hook(remote: &mut Remote, areas: &[Area]) -> Result<()> {
    check_generated(remote, areas)?;
    let agent = Some(&remote.agent);
    let plan = plan(areas, None, agent, |area| in_memory(area, areas, &remote.memory, agent))?;
    if plan.is_empty() {
        return Ok(());
    }
    let calls = plan.iter().map(|sites| Call::new("hook", HOOK_OWN, vec![data(sites.as_slice()), sites.len().into()]));
    let replies = remote.run(calls.map(Call::may_fail));
    remote.agent = Agent::at(&remote.memory, remote.agent.address)?;
    let failure = replies?.iter().zip(&plan).find(|(reply, _)| reply.ok().is_none()).map(|(reply, sites)| {
        let area = areas.iter().find(|area| area.span.start == sites[0].text[0]).context("a mapping has gone")?;
        Err(failed(&area.name, -reply.result as i32).into())
    });
    failure.unwrap_or(Ok(()))
}

/// False for a site whose library has been unloaded.
pub fn is_in_place(site: &Site, memory: &Memory) -> bool {
    let distance = site.copy.wrapping_sub(site.start + JUMP_BYTES as u64) as u32;
    site.number & Site::OWN == 0 || memory.get(site.start + 1).is_ok_and(|found: u32| found == distance)
}

/// Whether the program or a library has calls of its own that may change files.
pub fn has_some(agent: &Agent) -> bool {
    agent.sites.iter().any(|site| site.number & (Site::OWN | Site::LINKER) == Site::OWN)
}

/// For the error that the agent has given.
pub fn failed(file: &Path, error: i32) -> Unhookable {
    let cause = match error {
        libc::ENOSPC => "there are too many",
        libc::EILSEQ => "its code differs from the file's",
        error => nix::Error::from_raw(error).desc(),
    };
    Unhookable(format!("the system calls of {} cannot be hooked: {cause}", file.display()))
}

/// What a running process is to hook: in the library that it has just mapped from `library`, or else in all its code.
pub fn newly_loaded(process: Pid, library: Option<RawFd>, preload: &Preload) -> Result<Vec<Vec<OwnSite>>, Unhookable> {
    // The first thread may have exited, and with it the process's descriptors and mappings in `/proc`.
    let others = std::iter::once_with(|| proc::threads(process)).flatten();
    let mut tasks = [process].into_iter().chain(others);
    let (task, only) = match library {
        None => (process, None),
        Some(fd) => {
            let path = |task| proc::path(task, &format!("fd/{fd}"));
            let Some((task, status)) = tasks.find_map(|task| Some((task, path(task).metadata().ok()?))) else {
                return Ok(Vec::new());
            };
            if in_file(&path(task), status.ino()).is_some_and(|found| found.is_empty()) {
                return Ok(Vec::new());
            }
            (task, Some(status.ino()))
        }
    };
    let areas = proc::areas(task, "maps").unwrap_or_default();
    let plan = plan(&areas, only, None, |area| in_memory(area, &areas, &Memory::open(task).ok()?, None))?;
    // This only saves later programs from asking.
    areas
        .iter()
        .filter(|area| only.is_none() && is_foreign_code(area))
        .for_each(|area| _ = publish(area, &plan, preload));
    Ok(plan)
}

/// Enters a mapping's file in the agents' table of [`Examined`] ones, if it is clean or a linker.
fn publish(area: &Area, plan: &[Vec<OwnSite>], preload: &Preload) -> Option<()> {
    let stamp = stamp(&area.name, area.inode)?;
    let identity = Examined::identity([stamp.device, stamp.inode, stamp.size, stamp.changed as u64]);
    let put = |field: usize, bytes: &[u8]| preload.amend(offset_of!(Settings, examined) + field, bytes).ok();
    if !is_linker(&area.name) {
        let is_clean = lock(&KNOWN).get(&Key::File(stamp))?.is_empty();
        let slot = offset_of!(Examined, clean) + 8 * Examined::slot(identity);
        return is_clean.then(|| put(slot, identity.as_bytes()))?;
    }
    let mut sites = Examined::new_zeroed().linker_sites;
    let planned = plan.iter().find(|sites| sites[0].text[0] == area.span.start)?;
    for (site, own) in sites.get_mut(..planned.len())?.iter_mut().zip(planned) {
        *site = OwnSite { address: own.address - area.span.start, text: [0; 2], ..*own };
    }
    // A program that is starting may be reading the entry, so it is written once.
    static LINKER: Once = Once::new();
    LINKER.call_once(|| {
        put(offset_of!(Examined, linker_sites), sites.as_bytes())
            .and_then(|()| put(offset_of!(Examined, linker), identity.as_bytes()));
    });
    Some(())
}

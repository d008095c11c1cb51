//! Describes an address space, and tells the saver which pages to read.

use super::pages::{PageMap, Pages, extend};
use super::tracking::Tracked;
use super::{AddressSpace, Backing, Mapping, TRAITS, Vdso};
use crate::agent::{EXCLUDED, EXECUTABLE};
use crate::call;
use crate::capture::Capture;
use crate::contents::{Kind, Origin};
use crate::freeze::Parked;
use crate::proc::{self, Area, Fields, Stat};
use crate::remote::{DATA_AT_ONCE, Remote, room};
use crate::types::{BytePath, PAGE, Span};
use anyhow::{Context, Result, bail, ensure};
use ckpt_abi::settings::SHARED_MEMORY;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

impl AddressSpace {
    pub fn capture(parked: &Parked, areas: &[Area], stat: &Stat, capture: &mut Capture) -> Result<Self> {
        let (remote, page_map) = (&parked.remote, PageMap::open(parked.remote.pid)?);
        let own = |area: &&Area| !area.is_vdso_part() && area.span != parked.own_memory && !area.named("[uprobes]");
        let excluded: [[u64; 2]; ckpt_abi::calls::EXCLUSIONS] = remote.memory.get(remote.agent.variable(EXCLUDED))?;
        let whole_pages = |[start, end]: [u64; 2]| Span { start: start.next_multiple_of(PAGE), end: end / PAGE * PAGE };
        let excluded: Vec<Span> =
            excluded.into_iter().map(whole_pages).filter(|span| 0 < span.start && span.start < span.end).collect();
        let mut tracked = capture.tracker.take(parked, areas);
        let mappings: Vec<Mapping> = areas
            .iter()
            .filter(own)
            .map(|area| Mapping::capture(area, remote, &page_map, &excluded, &mut tracked, capture))
            .collect::<Result<_>>()?;
        capture.tracking.give_back(parked.pid, tracked);
        // A segment is attached again as a whole, by its first piece.
        let is_attached_at = |id, start| {
            mappings
                .iter()
                .any(|first| first.span.start == start && first.backing == Backing::Segment { id, offset: 0 })
        };
        for mapping in &mappings {
            if let Backing::Segment { id, offset } = mapping.backing {
                ensure!(
                    is_attached_at(id, mapping.span.start.wrapping_sub(offset)),
                    "it maps shared memory segment {id} without its start, which cannot be saved"
                );
            }
        }

        let probes = (1..16).map(|_| call!(SYS_pkey_alloc, 0, 0).may_fail());
        let free: Vec<u64> = remote.run(probes)?.iter().filter_map(|reply| reply.ok()).collect();
        remote.run(free.iter().map(|key| call!(SYS_pkey_free, *key)))?;
        // A processor without keys has none free either. The kernel takes one for itself when code is made unreadable.
        let is_the_kernels = |area: &&Area| area.protection == libc::PROT_EXEC;
        let not_the_programs =
            free.iter().copied().chain(areas.iter().filter(is_the_kernels).map(|area| area.key.into()));
        let has_keys = !free.is_empty() || mappings.iter().any(|mapping| mapping.key != 0);

        let (executable, executable_file) = match remote.memory.get(remote.agent.variable(EXECUTABLE))? {
            0 => {
                let file =
                    std::fs::metadata(proc::path(remote.pid, "exe")).ok().and_then(|file| capture.files.find(&file));
                ((&proc::link(remote.pid, "exe")?).into(), file)
            }
            address => {
                let path = path_at(remote, address)?;
                let file = path.metadata().ok().and_then(|file| capture.files.find(&file));
                (path, file)
            }
        };
        let program_break = remote.one(call!(SYS_brk, 0))?.result as u64;
        let Stat {
            startcode,
            endcode,
            startstack,
            start_data,
            end_data,
            start_brk,
            arg_start,
            arg_end,
            env_start,
            env_end,
            ..
        } = *stat;
        let bounds = [
            Some(startcode),
            Some(endcode),
            start_data,
            end_data,
            start_brk,
            Some(program_break),
            Some(startstack),
            arg_start,
            arg_end,
            env_start,
            env_end,
        ];
        Ok(Self {
            vdso: Vdso::capture(areas, &remote.memory)?,
            bounds: bounds.map(|bound| bound.unwrap_or(0)),
            auxiliary_vector: proc::read(remote.pid, "auxv")?.into(),
            executable,
            executable_file,
            keys: not_the_programs.fold(if has_keys { !1 } else { 0 }, |keys, key| keys & !(1 << key)),
            lock_future: if mappings.iter().any(|mapping| mapping.has("lo")) { lock_future(remote)? } else { 0 },
            agent: remote.agent.address,
            mappings,
        })
    }
}

fn path_at(remote: &Remote, address: u64) -> Result<BytePath> {
    let bytes = (address..).map(|address| remote.memory.get::<u8>(address)).take_while(|byte| !matches!(byte, Ok(0)));
    Ok(std::ffi::OsStr::from_bytes(&bytes.collect::<Result<Vec<u8>>>()?).into())
}

/// The kernel tells this only by what it does to a new mapping.
fn lock_future(remote: &Remote) -> Result<i32> {
    let probe = remote
        .one(call!(SYS_mmap, 0, PAGE, libc::PROT_NONE, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1, 0))?
        .result as u64;
    let areas = proc::areas(remote.pid, "smaps");
    remote.one(call!(SYS_munmap, probe, PAGE))?;
    let probe = areas?.into_iter().find(|area| area.span.start == probe).unwrap_or_default();
    Ok(i32::from(probe.has("lo")) * libc::MCL_FUTURE + i32::from(probe.has("lf")) * libc::MCL_ONFAULT)
}

impl Mapping {
    fn capture(
        area: &Area,
        remote: &Remote,
        page_map: &PageMap,
        excluded: &[Span],
        tracked: &mut Tracked,
        capture: &mut Capture,
    ) -> Result<Self> {
        let name = area.name.display();
        ensure!(
            !area.has("um") && !area.has("ui") && (!area.has("uw") || tracked.claims(area.span)),
            "the memory at {} is handled by a userfaultfd",
            area.span
        );
        ensure!(!area.has("ss"), "it uses a shadow stack");
        let ring = area.named("anon_inode:[io_uring]");
        // Memory that the kernel may drop at any time is saved as dropped.
        let has_pages = !area.shared && !area.has("dp") && (area.private_bytes > 0 || area.has("gu") || area.has("ht"));
        let Pages { private, guards, protected } =
            if has_pages { page_map.pages(area.span)? } else { Pages::default() };
        // Memory that has been mapped since in the place of a range lacks its marks.
        let kept = (area.has("dd") && area.has("sr") && !area.shared && !excluded.is_empty())
            .then(|| area.span.without(excluded.to_vec()));
        let is_excluded = kept.as_ref().is_some_and(Vec::is_empty);
        let private = if kept.is_some() {
            private.into_iter().flat_map(|span| span.without(excluded.to_vec())).collect()
        } else {
            private
        };
        let zeros =
            is_excluded || !area.shared && (area.name == Path::new("/dev/zero") || area.named("/anon_hugepage"));
        let backing = if ring {
            Backing::Ring
        } else if area.named("/SYSV") && area.shared {
            capture.witness.ipc.insert((SHARED_MEMORY, area.inode as i32));
            Backing::Segment { id: capture.job.aliases(SHARED_MEMORY).known(area.inode as i32), offset: area.offset }
        } else if area.has("io")
            || area.has("pf")
            || area.inode != 0 && !area.named("/") && !area.named("[anon_shmem")
            || area.named("/[aio]")
        {
            bail!("it maps {name}, {}", crate::descriptors::why_not(&area.name));
        } else if area.inode == 0 || zeros {
            Backing::Anonymous
        } else {
            let visible = || {
                untouched(area, remote)
                    .map(|absent| area.span.without([absent, private.clone(), guards.clone()].concat()))
            };
            let file = capture.files.mapped(remote.pid, area, &remote.memory, visible)?;
            Backing::File {
                file: file.with_context(|| format!("it maps {name}, {}", crate::descriptors::why_not(&area.name)))?,
                offset: area.offset,
            }
        };
        let content = (!private.is_empty()).then(|| {
            let content = capture.saver.content(Kind::Stored);
            let sole_owner = (area.common_bytes == 0 && area.protection & libc::PROT_READ != 0).then_some(remote.pid);
            let origin =
                Origin::Memory { memory: remote.memory.clone(), sole_owner, over_file: backing != Backing::Anonymous };
            let windows = tracked.sift((area, remote), [&private, &protected], (capture.saver, content));
            capture.saver.add_windows(content, origin, windows);
            content
        });
        Ok(Self {
            span: area.span,
            protection: area.protection,
            shared: area.shared,
            traits: TRAITS.iter().enumerate().map(|(bit, (name, _))| u32::from(area.has(name)) << bit).sum(),
            key: if area.protection == libc::PROT_EXEC { 0 } else { area.key },
            backing,
            content,
            resident: private.iter().map(|span| span.length()).sum(),
            guards,
        })
    }
}

/// The pages of a mapping of shared memory that have never been touched. Reading them would allocate them.
fn untouched(area: &Area, remote: &Remote) -> Result<Vec<Span>> {
    const WORTH_ASKING: u64 = 1 << 20;
    let mut absent = Vec::new();
    // Huge pages that only another process has touched look absent.
    if area.span.length() < WORTH_ASKING
        || area.has("ht")
        || !["/dev/zero", "/memfd:", "/dev/shm/", "[anon_shmem"].iter().any(|name| area.named(name))
    {
        return Ok(absent);
    }
    let step = DATA_AT_ONCE as u64 * PAGE;
    for start in (area.span.start..area.span.end).step_by(step as usize) {
        let length = step.min(area.span.end - start);
        let states = remote.one(call!(SYS_mincore, start, length, room((length / PAGE) as usize)))?.data;
        (start..)
            .step_by(PAGE as usize)
            .zip(states)
            .filter(|(_, state)| state & 1 == 0)
            .for_each(|(page, _)| extend(&mut absent, page));
    }
    // A page in swap looks absent too.
    let swapped = !absent.is_empty() && Fields::read(remote.pid, "smaps_rollup")?.number::<u64>("Swap")? > 0;
    Ok(if swapped { Vec::new() } else { absent })
}

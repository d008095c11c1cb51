//! Finds ranks that talk to each other by a library which the shim cannot take over, such as an MPI that is linked
//! statically. Saved as plain processes, they would come back with their channels cut.

use anyhow::{Result, bail};
use ckpt_core::files::Stamp;
use ckpt_core::freeze::describe;
use ckpt_core::lock;
use ckpt_core::proc::{self, Area};
use nix::unistd::Pid;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

/// What every client of a launcher has in it, to greet the launcher or to find it.
const MARKS: [&str; 3] = ["cmd=init pmi_version", "PMIX_SERVER_URI", "PMI2_Init"];

static EXAMINED: LazyLock<Mutex<HashMap<Stamp, bool>>> = LazyLock::new(Mutex::default);

fn has_client(process: Pid) -> Option<bool> {
    // ckpt has the marks for this very search.
    proc::link(process, "exe").ok().filter(|program| !program.ends_with("ckpt") && !program.ends_with("ckpt-run"))?;
    let file = std::fs::File::open(proc::path(process, "exe")).ok()?;
    let search = || {
        // SAFETY: a process runs from such a mapping too.
        unsafe { memmap2::Mmap::map(&file) }
            .is_ok_and(|bytes| MARKS.iter().any(|mark| memchr::memmem::find(&bytes, mark.as_bytes()).is_some()))
    };
    Some(*lock(&EXAMINED).entry(Stamp::of(&file.metadata().ok()?)).or_insert_with(search))
}

pub fn refuse_in(keeper: Pid) -> Result<()> {
    for process in proc::descendants(keeper) {
        let areas = proc::areas(process, "maps").unwrap_or_default();
        let maps = |prefix: &str| {
            areas.iter().any(|area: &Area| {
                area.name.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            })
        };
        // A shared MPI library brings its client along, and the shim is there as soon as it starts.
        if !maps("libmpi") && (maps("libpmi") || has_client(process) == Some(true)) {
            bail!("{} reaches other ranks without a shared MPI library; link it against one", describe(process));
        }
    }
    Ok(())
}

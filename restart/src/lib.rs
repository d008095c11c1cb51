//! Starts a job under its [`Keeper`]: afresh with [`launch`], or from an image with [`restart`].
//!
//! Both fork, and run ordinary code in the child, so the calling process must have only one thread.

mod check;
mod family;
mod fork;
pub mod isolation;
mod keeper;
mod launch;
mod rebuild;
mod spawn;

pub use fork::{block_signals, close_all_but, detach, end_with, fork, rename};
pub use keeper::{Keeper, Order, end_descendants, reap};
pub use launch::{Birthright, Command, NotRun, launch};

use anyhow::{Result, ensure};
use ckpt_core::agent::Preload;
use ckpt_core::capture::Job;
use ckpt_core::contents::Loader;
use ckpt_core::descriptors::{self, Inherited};
use ckpt_core::files::{Aside, Role, Rollback};
use ckpt_core::image::Image;
use ckpt_core::journal::History;
use ckpt_core::listener::Listener;
use ckpt_core::restore::Restore;
use ckpt_core::types::PathMap;
use ckpt_core::witness::Witness;
use ckpt_storage::Reader;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// A checkpoint, and what has happened since it was taken.
pub struct Source<'a> {
    pub image: &'a Image,
    pub reader: &'a Reader,
    pub history: History,
    pub map: PathMap,
    /// A time by which the job had certainly stopped running.
    pub died: Option<SystemTime>,
}

/// What the restarted job is given.
pub struct Setting<'a> {
    pub inherited: Vec<Inherited>,
    pub preload: Preload,
    pub notices: &'a Listener,
    pub witness: &'a mut Witness,
    pub aside: Aside,
    /// What the user should be told.
    pub notes: &'a mut Vec<String>,
    /// Whether to do without namespaces if the job can. Ranks could not reach each other's memory across them.
    pub stays_in_the_open: bool,
}

/// Follows a restart, and may call it off while nothing has been touched.
pub trait Observer {
    /// These inputs and outputs have been changed from outside.
    fn changed(&mut self, files: &[PathBuf]) -> Result<()>;
    fn progress(&mut self, done: u64, total: u64);
    /// The checkpoint is intact, and the job's files are about to be put back.
    fn committing(&mut self) -> Result<()>;
    /// Whether this restart is the one to put a file back.
    fn claims(&self, _: &std::path::Path) -> bool {
        true
    }
    /// The files are back, and have yet to be opened.
    fn rolled_back(&mut self) -> Result<()> {
        Ok(())
    }
    /// The job is about to run. Whatever is said now does not mix with its output.
    fn resuming(&mut self, notes: &mut Vec<String>) -> Result<()>;
}

/// Stored data that another process could not read, or that is not there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damaged(pub String);

/// Whether the checkpoint is at fault, so that an older one may do better.
pub fn is_damage(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<Damaged>() || cause.downcast_ref().is_some_and(ckpt_storage::Error::is_damage))
}

/// Returns when the job runs again. Every byte that it needs has been verified before any file is touched.
pub fn restart(source: Source, setting: Setting, observer: &mut dyn Observer) -> Result<(Job, Keeper)> {
    let Source { image, reader, history, map, died } = source;
    let Setting { inherited, mut preload, notices, witness, mut aside, notes, stays_in_the_open } = setting;
    ensure!(
        image.live().any(|(process, _)| process.id == image.surroundings.top),
        "the image lacks the job's top process"
    );
    let board = fork::Board::new(image)?;
    let loader = Loader { contents: &image.contents, reader, meter: board.meter() };
    check::host(image, &history, &map)?;
    reader.prefetch();
    let rollback =
        Rollback::plan(&image.files, loader, &map, history, died, &descriptors::redirected(image, &inherited, &map))?;
    observer.changed(&rollback.changed)?;
    check::contents(image, loader)?;
    let spawned = spawn::spawn(image, loader, &board, (&preload, notices), stays_in_the_open, observer)?;

    observer.committing()?;
    let scratch: Vec<PathBuf> = image.scratch_directories.iter().map(|directory| map.apply(directory)).collect();
    let files = rollback.carry_out(
        ckpt_core::proc::path(spawned.waiting[0].0.pid, "root"),
        &inherited,
        &mut aside,
        notes,
        &|path| observer.claims(path),
    );
    notes.extend(aside.note());
    let files = files?;
    observer.rolled_back()?;
    for directory in &scratch {
        _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
        ckpt_storage::private::check_way(directory)?;
        witness.adopt(directory);
    }
    for (file, path) in image.files.iter().map(|file| (file, map.apply(&file.path))) {
        if let Some(number) = file.sought {
            witness.outlets.insert(number, path);
            continue;
        }
        match file.role {
            _ if file.input => witness.reading(&path, matches!(file.role, Role::Output { .. })),
            Role::Output { .. } | Role::Stream { .. } => witness.writing(&path, file.scratch),
            _ => {}
        }
    }
    image.shared_files.iter().for_each(|path| witness.journal.known_shared(&map.apply(path)));

    let (remotes, hosts, inner, system_v, descriptions) = Default::default();
    let mut restore = Restore {
        image,
        loader,
        map: &map,
        files,
        witness,
        inherited,
        notes,
        remotes,
        hosts,
        inner,
        system_v,
        descriptions,
    };
    let (keeper, keeper_pid) = rebuild::rebuild(spawned, &mut restore, &mut preload)?;
    observer.resuming(restore.notes)?;
    for (number, line) in &image.unended {
        let given = restore.inherited.iter().find(|given| given.number == *number);
        _ = given.map(|given| nix::unistd::write(&given.fd, line));
    }
    restore.remotes.drain().for_each(|(_, remote)| remote.release());
    let (top, cpu_level) = (restore.hosts[&image.surroundings.top], image.surroundings.cpu_level);
    Ok((Job { keeper: keeper_pid, top, inherited: restore.inherited, preload, cpu_level }, keeper))
}

//! Restores one rank. The first supervisor has undone the journal already; what the ranks hold open they put back
//! themselves, after all have verified their parts and before any opens a file.

use super::environment;
use super::input::Input;
use super::member::{CalledOff, Member};
use super::protocol::{Failure, News, Report, Resumption, Ticket};
use super::rank::Annex;
use super::streams;
use super::tree::Way;
use crate::job::JobDir;
use crate::levels::depot::Counter;
use crate::supervisor::Supervised;
use anyhow::{Context, Result, ensure};
use ckpt_core::files::Aside;
use ckpt_core::image::Image;
use ckpt_core::listener::Listener;
use ckpt_core::types::{BytePath, PathMap};
use ckpt_core::witness::is_nodes_own;
use ckpt_restart::{Observer, Setting, Source, end_descendants};
use ckpt_storage::{Reader, private};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub fn kept(ticket: &Ticket) -> PathBuf {
    ticket.job.dir.join("kept").join(ticket.job.attempt.to_string())
}

struct Meeting<'a> {
    member: &'a Member,
    changed: Vec<BytePath>,
}

impl Observer for Meeting<'_> {
    fn changed(&mut self, files: &[PathBuf]) -> Result<()> {
        self.changed = files.iter().map(BytePath::from).collect();
        Ok(())
    }

    fn progress(&mut self, _: u64, _: u64) {}

    fn committing(&mut self) -> Result<()> {
        self.member.join()?;
        self.member.announce(std::mem::take(&mut self.changed));
        self.member.meet(Report::default()).map(drop)
    }

    /// Ranks have saved a file that they share alike, so the first to ask puts it back for all.
    fn claims(&self, path: &Path) -> bool {
        let dir = &self.member.ticket.job.dir;
        let node = if is_nodes_own(path, dir) { crate::job::owner::host() } else { String::new() };
        let name = blake3::Hasher::new().update(node.as_bytes()).update(path.as_os_str().as_bytes()).finalize();
        let claims = dir.join("steps/claims");
        _ = private::create_dir(&claims);
        !std::fs::create_dir(claims.join(&name.to_hex()[..32]))
            .is_err_and(|error| error.kind() == std::io::ErrorKind::AlreadyExists)
    }

    fn rolled_back(&mut self) -> Result<()> {
        self.member.meet(Report::default()).map(drop)
    }

    fn resuming(&mut self, notes: &mut Vec<String>) -> Result<()> {
        self.member.meet(Report { notes: notes.drain(..).collect(), ..Report::default() }).map(drop)
    }
}

fn open(
    (ticket, dir): &(Ticket, JobDir),
    (rank, ranks): (u32, u32),
    resumption: &Resumption,
    depot: &mut Option<Counter>,
) -> Result<(Reader, Image, Annex)> {
    ensure!(ranks == resumption.ranks, "the job has {} ranks, and the launcher has started {ranks}", resumption.ranks);
    let (counter, directions) = Counter::attend(ticket, dir, rank)?;
    *depot = Some(counter);
    let reader = directions.context("the checkpoint has no part for it")?.reader(dir, rank)?;
    let image = Image::decode(reader.body())?;
    let annex = image.annex.as_ref().map(|annex| minicbor::decode(annex)).transpose()?.unwrap_or_default();
    Ok((reader, image, annex))
}

/// Gives nothing if the first supervisor has been told why not, or has called it off.
pub fn resume(
    ticket: (Ticket, JobDir),
    way: Way,
    place: (u32, u32),
    resumption: &Resumption,
    notices: &Listener,
) -> Option<(Member, Supervised, Option<Arc<Input>>, Annex)> {
    let mut depot = None;
    let mut opened = open(&ticket, place, resumption, &mut depot);
    // The new launcher's descriptors take the numbers of the old one's. The job may have had none, and gets them anyway.
    let mut numbers = Vec::new();
    if let Ok((.., annex)) = &mut opened {
        for (name, now) in environment::channels() {
            let then = annex.channels.iter().find(|(known, _)| *known == name).map(|(_, then)| *then);
            numbers.push((name, now, then));
        }
    }
    for (name, _, then) in &numbers {
        _ = then.map(|then| environment::set(name, Some(then.to_string().into())));
    }
    let member = Member::new(ticket, Some(way), depot, place);
    let debugs = resumption.debugs_rank == Some(place.0);
    let restored = opened.and_then(|(reader, mut image, mut annex)| {
        _ = debugs.then(|| image.stop_leaves());
        let input = Input::interpose(annex.input.take().map(|(bytes, has_ended)| (bytes.0, has_ended)))?;
        let mut inherited = streams::for_rank(member.rank, &member.ticket.job)?;
        for given in &mut inherited {
            given.number = numbers
                .iter()
                .find(|(_, now, _)| *now == given.number)
                .and_then(|(.., then)| *then)
                .unwrap_or(given.number);
        }
        let (map, history, died) = (PathMap::from(&resumption.moves[..]), Default::default(), resumption.died);
        let (mut witness, aside) =
            (member.witness(), Aside::new(kept(&member.ticket).join(format!("rank-{}", member.rank))));
        let (preload, notes) = (member.preload(notices)?, &mut Vec::new());
        let setting =
            Setting { inherited, preload, notices, witness: &mut witness, aside, notes, stays_in_the_open: true };
        let source = Source { image: &image, reader: &reader, history, map, died };
        let (job, keeper) =
            ckpt_restart::restart(source, setting, &mut Meeting { member: &member, changed: Vec::new() })?;
        _ = debugs.then(|| crate::supervisor::invite_debugger(&job));
        Ok((Supervised { job, keeper, witness }, input, annex))
    });
    match restored {
        Ok((supervised, input, annex)) => Some((member, supervised, input, annex)),
        Err(error) => {
            end_descendants();
            if !error.is::<CalledOff>() {
                _ = member
                    .join()
                    .inspect_err(|_| crate::output::alert(format_args!("rank {}: {error:#}", member.rank)));
                member.hub.tell(News::Failed(Failure::of(member.rank, &error)));
            }
            member.await_end();
            None
        }
    }
}

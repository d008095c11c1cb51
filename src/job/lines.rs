//! Under a scheduler, a line that a script runs several times is several jobs, and after a requeue each must find its own.
//!
//! Without `--dir`, each has a directory of its own, [`numbered`] after the first. Lines that name the same directory take
//! [`Turn`]s in it, and what a later one replaces is kept. All that tells them apart is under `lines/`.

use super::owner::Owner;
use super::{JobDir, OUTPUTS, RECORD, Record, entries, is_older, short_hash};
use crate::ranks::environment;
use anyhow::{Context, Result};
use ckpt_policy::scheduler::Allocation;
use ckpt_storage::{Trust, private};
use minicbor::{Decode, Encode};
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(super) const LINES: &str = "lines";
/// Exists once lines with the same identity have run side by side.
const PARALLEL: &str = "parallel";
/// How long such a line leaves others to claim the directories that have their marks.
const COURTESY: Duration = Duration::from_secs(1);
/// So many fit in a symbolic link on any file system.
const MARK_PARTS: usize = 108;
/// No allocation lasts this long.
const LIFE: Duration = Duration::from_secs(90 * 24 * 3600);

/// The numbers that follow this prefix in the names of a directory's entries.
fn numbers(dir: &Path, prefix: &str) -> BTreeSet<u32> {
    entries(dir).filter_map(|entry| entry.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok()).collect()
}

/// What the names begin with that concern one job, and one run of it.
fn prefixes(allocation: &Allocation) -> [String; 2] {
    let job = short_hash(&[allocation.scheduler.as_bytes(), allocation.lineage.as_bytes()]) + "-";
    [job.clone(), job + &short_hash(&[allocation.run.as_bytes()])]
}

/// What may differ between lines with the same identity, as short hashes: their output file, and then each variable that
/// the script has set.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Mark(#[n(0)] Vec<String>);

impl Mark {
    /// `given` are the entries that the script began with, each ended by a zero.
    pub fn here(allocation: &Allocation, output: &Path, given: &[u8]) -> Self {
        let output = output.to_string_lossy().replace(&allocation.id, "");
        let (site, given) = (environment::of_site(), given.split(|byte| *byte == 0).collect::<BTreeSet<_>>());
        let variables = environment::all().into_iter().filter(|(name, _)| !site.contains_key(name));
        let entries =
            variables.map(|(name, value)| [name.as_os_str().as_bytes(), value.as_os_str().as_bytes()].join(&b'='));
        let mut own: Vec<_> =
            entries.filter(|entry| !given.contains(&entry[..]) && !entry.starts_with(b"PMI")).collect();
        // Long values, such as paths, are the least likely to tell lines apart.
        own.sort_by_key(Vec::len);
        let rest = own.split_off(own.len().min(MARK_PARTS)).concat();
        Self([output.into_bytes(), rest].into_iter().chain(own).map(|part| short_hash(&[&part])[..8].into()).collect())
    }

    fn read(link: &Path) -> Self {
        Self(fs::read_link(link).unwrap_or_default().to_string_lossy().split(',').map(String::from).collect())
    }

    /// Nothing if the output differs, and the most if nothing does.
    pub fn likeness(&self, other: &Self) -> Option<usize> {
        let shared =
            || if self == other { usize::MAX } else { self.0.iter().filter(|part| other.0.contains(part)).count() };
        (self.0.first() == other.0.first()).then(shared)
    }
}

/// Claims the directory for the next line whose identity has led to `first`. With `resumes`, that is the last one's if it
/// has been interrupted.
pub fn numbered(
    first: &Path,
    (allocation, mark): (&Allocation, &Mark),
    resumes: bool,
    trust: Trust,
) -> Result<PathBuf> {
    let (lines, claim) = (first.join(LINES), prefixes(allocation)[1].clone() + ".line.");
    private::create_dir_among_others(&lines, trust)?;
    private::check(first, trust)?;
    let name = |number: u32| match number {
        1 => first.to_owned(),
        _ => PathBuf::from([first.as_os_str(), format!("-{number}").as_ref()].join("".as_ref())),
    };
    let (marked, mut has_waited) = (|number: u32| lines.join(format!("mark.{number}")), false);
    let has_mark = |number: &u32| Mark::read(&marked(*number)) == *mark;
    loop {
        let taken = numbers(&lines, &claim);
        if let Some(last) = taken.last() {
            match JobDir::open(Some(&name(*last)), trust).ok().filter(|dir| dir.is_left_by(allocation)) {
                Some(dir) if resumes && has_mark(last) && dir.is_interrupted()? => return Ok(name(*last)),
                Some(_) => {}
                None => _ = symlink(".", lines.join(PARALLEL)),
            }
        }
        // A script may pass over lines by itself, but those that run one after another keep their order.
        let (is_parallel, known) = (lines.join(PARALLEL).is_symlink(), numbers(&lines, "mark."));
        let first_free = if is_parallel { 1 } else { taken.last().map_or(1, |last| last + 1) };
        let mut free = known.range(first_free..).copied().filter(|number| !taken.contains(number));
        let likeness = |number: u32| Some((mark.likeness(&Mark::read(&marked(number)))?, Reverse(number)));
        let nearest = free
            .clone()
            .find(has_mark)
            .or_else(|| free.clone().filter_map(likeness).max().map(|(_, Reverse(number))| number));
        if is_parallel
            && nearest.is_some_and(|nearest| !has_mark(&nearest))
            && !std::mem::replace(&mut has_waited, true)
        {
            std::thread::sleep(COURTESY);
            continue;
        }
        // The line's output may have another name each time. Another job's directories are taken over in their order.
        let is_open = |number: &u32| {
            let dir = JobDir::open(Some(&name(*number)), trust).ok();
            let is_spent = |record: Record| record.has_finished() && record.is_requeued_into(Some(allocation));
            !dir.and_then(|dir| dir.record().ok()?).is_some_and(is_spent)
        };
        let next = || (first_free..).find(|number| !taken.contains(number) && !known.contains(number));
        let number = nearest.or_else(|| free.find(|number| !is_parallel && is_open(number))).or_else(next).unwrap_or(1);
        match symlink(".", lines.join(format!("{claim}{number}"))) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => continue,
            claimed => claimed.with_context(|| format!("cannot write in {}", first.display()))?,
        }
        _ = (!has_mark(&number)).then(|| (fs::remove_file(marked(number)), symlink(mark.0.join(","), marked(number))));
        return Ok(name(number));
    }
}

/// A line's place among those that have used one directory. Its caller owns that.
#[derive(Default)]
pub struct Turn {
    /// How many runs come before this line's.
    before: u32,
    /// How many of those that are over have been moved under `lines/`. The next is the directory's own.
    kept: u32,
    prefixes: Option<[String; 2]>,
}

impl JobDir {
    fn is_left_by(&self, allocation: &Allocation) -> bool {
        let claim = Owner::of(self).filter(|owner| !owner.lives()).and_then(|owner| owner.claim);
        claim.and_then(|claim| claim.allocation).is_some_and(|theirs| theirs.is_same_run(allocation))
    }

    fn is_interrupted(&self) -> Result<bool> {
        Ok(!self.ledger()?.entries.is_empty() && self.record()?.is_none_or(|record| !record.has_finished()))
    }

    fn earlier_line(&self, number: u32) -> PathBuf {
        self.path.join(LINES).join(format!("run.{number}"))
    }
}

impl Turn {
    pub fn of(dir: &JobDir, allocation: &Allocation) -> Self {
        let (lines, prefixes) = (dir.path.join(LINES), prefixes(allocation));
        let kept = numbers(&lines, "run.")
            .into_iter()
            .rfind(|number| dir.earlier_line(*number).join(RECORD).exists())
            .unwrap_or(0);
        let before = numbers(&lines, &(prefixes[1].clone() + ".turn.")).last().map_or(0, |last| (*last).min(kept + 1));
        Self { before, kept, prefixes: Some(prefixes) }
    }

    /// Whether an earlier line in this allocation has had the directory's own run.
    pub fn is_later(&self) -> bool {
        self.before > self.kept
    }

    /// The kept run from here on that has the greatest `likeness`, unless the directory's own has more.
    pub fn find_kept(
        &mut self,
        dir: &JobDir,
        key: Option<&Path>,
        likeness: impl Fn(&Record) -> Option<usize>,
    ) -> Result<Option<(JobDir, Record)>> {
        let mut best: Option<(usize, u32, JobDir, Record)> = None;
        for before in (self.before..=self.kept).filter(|_| self.before < self.kept) {
            let mut kept = if before == self.kept {
                dir.clone()
            } else {
                JobDir::open(Some(&dir.earlier_line(before + 1)), dir.access.trust)?
            };
            let Some(record) = kept.unlock(key).and_then(|()| kept.record()).ok().flatten() else { continue };
            let likeness = likeness(&record);
            if likeness > best.as_ref().map(|(most, ..)| *most) {
                best = likeness.map(|likeness| (likeness, before, kept, record));
            }
            if likeness == Some(usize::MAX) {
                break;
            }
        }
        let Some((_, before, mut kept, record)) = best.filter(|(_, before, ..)| *before < self.kept) else {
            return Ok(None);
        };
        (self.before, kept.name) = (before, dir.name.clone());
        Ok(Some((kept, record)))
    }

    /// This line has the directory's own run.
    pub fn move_to_own(&mut self) {
        self.before = self.kept;
    }

    /// This line starts a run. The directory's own is kept if it was an earlier line's, and later lines' are given up.
    pub fn make_room(&self, dir: &JobDir) -> Result<()> {
        for number in numbers(&dir.path.join(LINES), "run.")
            .into_iter()
            .rev()
            .filter(|number| *number > self.before.min(self.kept))
        {
            fs::remove_dir_all(dir.earlier_line(number))
                .with_context(|| format!("cannot clear {}", dir.name.display()))?;
        }
        if self.is_later() {
            let place = dir.earlier_line(self.before);
            private::create_dir(&place)?;
            [OUTPUTS, RECORD]
                .into_iter()
                .try_for_each(|name| private::rename(&dir.path.join(name), &place.join(name)))?;
            ckpt_core::files::sync_parent(&place.join(RECORD));
        }
        Ok(())
    }

    /// Tells the script's next lines.
    pub fn take(&self, dir: &JobDir) -> Result<()> {
        let Some([job, run]) = &self.prefixes else { return Ok(()) };
        let lines = dir.path.join(LINES);
        private::create_dir(&lines)?;
        for entry in entries(&lines) {
            let name = entry.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let is_superseded = if name.starts_with(run) {
                name.contains(".turn.")
            } else {
                name.starts_with(job) && !name.contains(".launch.")
            };
            _ = (is_superseded || name.contains('-') && self.before == 0 && is_older(&entry, LIFE))
                .then(|| fs::remove_file(&entry));
        }
        symlink(".", lines.join(format!("{run}.turn.{}", self.before + 1)))
            .with_context(|| format!("cannot write in {}", dir.name.display()))
    }
}

/// Where rank 0 tells the others, which a launcher has started around ckpt, what it has decided for their line.
pub struct Signpost(PathBuf);

pub enum Sign {
    RunIn(PathBuf),
    Exit(u8),
}

impl Signpost {
    /// `first` is the directory that the line's identity or its `--dir` leads to.
    pub fn new(first: &Path, allocation: &Allocation, launch: &str) -> Self {
        let name = format!("{}.launch.{}", prefixes(allocation)[0], short_hash(&[launch.as_bytes()]));
        Self(first.join(LINES).join(name))
    }

    /// Only the first sign counts.
    pub fn put_up(&self, sign: Sign) {
        let target = match sign {
            Sign::RunIn(dir) => dir,
            Sign::Exit(status) => status.to_string().into(),
        };
        if self.0.parent().is_some_and(|lines| private::create_dir_among_others(lines, Trust::OwnerOnly).is_ok()) {
            _ = symlink(target, &self.0);
        }
    }

    /// Whether rank 0 has at least been here.
    pub fn has_place(&self) -> bool {
        self.0.ancestors().nth(2).is_some_and(Path::exists)
    }

    pub fn read(&self) -> Option<Sign> {
        // Listing the directory makes a network file system look again for a name that it has found missing.
        let target = fs::read_link(entries(self.0.parent()?).find(|entry| *entry == self.0)?).ok()?;
        Some(
            str::from_utf8(target.as_os_str().as_bytes())
                .ok()
                .and_then(|text| text.parse().ok())
                .map_or(Sign::RunIn(target), Sign::Exit),
        )
    }
}

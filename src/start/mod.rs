//! Decides whether a job starts, continues or is left alone, and hands it to the supervisor.

mod outlets;
mod pipeline;
mod place;
mod resume;

use crate::arguments::{Earlier, Options, Restart, Run};
use crate::batch::Line;
use crate::job::lines::{self, Sign, Turn};
use crate::job::owner::Lease;
use crate::job::{Ending, Identity, JobDir, Launcher, Ledger, Record};
use crate::output::{self, detail, event};
use crate::ranks::outside;
use crate::supervisor::{self, Again, Cast, Pipes, Sockets, Supervised};
use anyhow::{Context, Result, bail, ensure};
use ckpt_core::agent::Preload;
use ckpt_core::contents::{Loader, Meter};
use ckpt_core::files::{Aside, put_back_outputs};
use ckpt_core::image::Image;
use ckpt_core::journal::Recorder;
use ckpt_core::types::PathMap;
use ckpt_core::witness::Witness;
use ckpt_restart::{Birthright, Command};
pub use place::{EXPERIMENT, Place};
use resume::Resume;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

/// What they start has its own mounts and namespaces, which a restart could not make again.
const CONTAINER_RUNTIMES: [&str; 9] =
    ["apptainer", "singularity", "docker", "podman", "podman-hpc", "ch-run", "shifter", "enroot", "sarus"];

/// A directory that this process owns, and all that a job in it needs before it runs.
struct Attempt<'a> {
    dir: JobDir,
    lease: Lease,
    sockets: Sockets,
    birthright: Birthright,
    began: Instant,
    /// When the command was given, which is earlier for a retry.
    commanded: Instant,
    /// If a launcher has started this process as rank 0 of several: its descriptors.
    outside: Option<Vec<OwnedFd>>,
    place: &'a Place,
    turn: Turn,
    pipes: Pipes,
}

impl<'a> Attempt<'a> {
    fn begin(dir: JobDir, options: &Options, place: &'a Place) -> Result<Self> {
        output::set_verbose(options.verbose()?);
        let (began, birthright, sockets) = (Instant::now(), Birthright::set_aside()?, Sockets::new()?);
        supervisor::hold_signals()?;
        let lease = Lease::take(&dir, Some(sockets.control.token))?;
        _ = std::fs::remove_dir_all(dir.steps());
        let outside = outside::rank().map(|_| outside::take_channels()).transpose()?;
        let turn = place.in_script().map_or_else(Turn::default, |allocation| Turn::of(&dir, allocation));
        Ok(Self {
            pipes: Pipes::default(),
            lease,
            dir,
            sockets,
            birthright,
            began,
            commanded: began,
            outside,
            place,
            turn,
        })
    }

    /// Whether this line had the run when its scheduler's job last ran.
    fn is_requeued(&self, record: &Record) -> bool {
        let is_requeued = record.is_requeued_into(self.place.allocation()) && !self.turn.is_later();
        _ = is_requeued.then(|| self.place.commit());
        is_requeued || self.place.continues_in.is_some()
    }

    /// Gives what the last attempt has to say, if it has started this one.
    fn follow_directive(&mut self, record: &Record) -> Option<String> {
        let directive = record.course.directive.as_ref().filter(|_| self.place.continues_in.is_some())?;
        self.commanded = self.began.checked_sub(directive.elapsed).unwrap_or(self.began);
        Some(directive.note.clone())
    }

    /// The job is about to run.
    fn announce(&self) -> Result<()> {
        self.turn.take(&self.dir)?;
        _ = self.place.line.as_ref().map(|line| line.begin(&self.dir, self.sockets.notices.token));
        if self.place.outlets.is_forgetful {
            output::alert(
                "the rest of this pipeline is not saved, so the job cannot be continued by a requeue; write `ckpt-run -- sh -c 'PIPELINE'`",
            );
        }
        self.place.show(Sign::RunIn(self.dir.path.clone()));
        Ok(())
    }

    /// Before the job can read from them.
    fn watch_pipes(&mut self, record: &Record) -> Result<()> {
        if record.course.retries > 0 {
            self.pipes = Pipes::watch(&self.place.outlets.inherited()?);
        }
        Ok(())
    }

    fn witness(&self, record: &Record) -> Witness {
        Witness::new(&record.identity.directory, &self.dir.path, Recorder::new(self.dir.journal(), None))
    }

    fn preload(&self, record: &Record) -> Result<Preload> {
        let mut preload = Preload::new(self.sockets.notices.token, &record.identity.directory)?;
        preload.settings.warning = crate::batch::warning() as u64;
        record.sites.renewals(&mut preload.settings.renewals);
        preload.follow(&record.map(0)).map(|()| preload)
    }

    /// A retry `continues` the record of the attempt that has failed.
    fn launch(mut self, run: &Run, identity: Identity, continues: Option<Record>) -> Result<u8> {
        let (mut record, key) = (
            continues.unwrap_or_else(|| Record::new(identity)),
            run.options.access.key_file.as_deref().map(ckpt_storage::Key::read).transpose()?,
        );
        // A misspelt command must not cost the earlier run its checkpoints.
        let exists = record.identity.program().is_some();
        if exists {
            self.turn.make_room(&self.dir)?;
            self.announce()?;
        }
        if let Some(earlier @ 1..) = exists.then(|| self.dir.clear()).transpose()? {
            event(format_args!("starting over; gave up the {earlier} checkpoints of the earlier run"));
        }
        self.dir.set_key(key);
        self.follow_directive(&record).into_iter().for_each(output::alert);
        record.begin_attempt(&run.options, &self.dir, self.place)?;
        ensure!(
            !record.course.owes_trial || self.outside.is_none(),
            "a trial needs the launcher inside: ckpt-run --trial -- mpirun ..."
        );
        self.watch_pipes(&record)?;
        record.open_chapter(None);
        // A job that fails before its first checkpoint can be run again only if what it has done is known.
        let journals = record.course.retries > 0;
        record.segment += u64::from(journals);
        self.dir.follow(&record);
        if exists {
            self.dir.write_record(&record)?;
        }
        let ledger = self.dir.ledger()?;
        let mut witness = self.witness(&record);
        record.identity.named_files().iter().for_each(|file| witness.reading(file, false));
        self.lease.touching_files()?;
        let mut preload = self.preload(&record)?;
        preload.settings.journals = journals.into();
        _ = journals.then(|| witness.begin(record.segment));
        let (mut cast, stand_in) = (Cast::default(), OsStr::from_bytes(ckpt_abi::mpi::STAND_IN.to_bytes()));
        cast.board.segment = journals.then_some(record.segment);
        let words: Vec<OsString> =
            [stand_in.into(), run.command[0].clone()].into_iter().chain(run.command.clone()).collect();
        let command = match self.outside {
            Some(_) => {
                cast.board.launcher = Launcher::Outside;
                Command { file: "/proc/self/exe".as_ref(), words: &words, program: None }
            }
            None => Command { file: &run.command[0], words: &run.command, program: record.identity.program() },
        };
        let (job, keeper) = ckpt_restart::launch(
            command,
            run.cpu,
            &self.birthright,
            self.place.outlets.for_job()?,
            preload,
            &self.sockets.notices,
        )?;
        detail(format_args!("started pid {}; its checkpoints go to {}", job.top, self.dir.name.display()));
        self.supervise((record, ledger), Supervised { job, keeper, witness }, cast)
    }

    fn supervise(self, past: (Record, Ledger), supervised: Supervised, cast: Cast) -> Result<u8> {
        let (is_outside, channels) = (self.outside.is_some(), self.outside.unwrap_or_default());
        let (path, job, clock) = (
            self.dir.path.clone(),
            (
                supervised,
                Cast {
                    channels,
                    is_outside,
                    pipes: self.pipes,
                    is_experiment: self.place.is_experiment,
                    is_retry: self.place.continues_in.is_some(),
                    ..cast
                },
            ),
            (self.place.line.clone(), self.commanded),
        );
        self.place.commit();
        let steps = Some(self.dir.steps()).filter(|steps| !steps.starts_with(&path));
        let outcome = supervisor::supervise(self.dir, self.lease, self.sockets, past, job, clock);
        _ = steps.map(std::fs::remove_dir);
        match outcome {
            // A restart needs a process with one thread.
            Err(error) if error.is::<Again>() => {
                self.birthright.hand_over()?;
                let mut arguments = std::env::args_os();
                Err(std::process::Command::new("/proc/self/exe")
                    .arg0(arguments.next().unwrap_or_default())
                    .args(arguments)
                    .env(place::CONTINUES_IN, path)
                    .exec()
                    .into())
            }
            outcome => outcome,
        }
    }

    /// Leaves a finished job's files as it left them, though the shell may have just truncated its output.
    fn skip(&self, dir: &JobDir, record: &Record) -> Result<u8> {
        let (store, is_requeued) = (dir.outputs(), self.is_requeued(record));
        let status = record.ending.unwrap_or(Ending::Killed(libc::SIGKILL as u8)).exit_status();
        if status != 0 {
            event(format_args!("this line has already ended with status {status}, and later ones have run since"));
            if store.ids()?.is_empty() {
                return self.turn.take(&self.dir).map(|()| status);
            }
        }
        let excuses = self.place.line.as_ref().filter(|_| is_requeued).map(|line| line.excuses());
        let excused = |file: &Path| excuses.as_ref().is_some_and(|excuses| excuses(file));
        let id = store.ids()?.pop().context(
            "the job has finished, but what it read and wrote was not recorded; use --fresh to run it again",
        )?;
        let reader =
            ckpt_storage::Reader::open(&vec![Arc::new(store.clone()) as _], &store.label(id)?, 0, &dir.access)?;
        let (image, mut aside) = (Image::decode(reader.body())?, Aside::new(self.dir.kept(record.attempts)));
        let loader = Loader { contents: &image.contents, reader: &reader, meter: &Meter::default() };
        refuse_changes(
            &put_back_outputs(&image.files, loader, &self.place.outlets.inherited()?, &excused, &mut aside)?,
            "--fresh runs the job again",
        )?;
        aside.note().into_iter().for_each(output::alert);
        let hint = if is_requeued { "" } else { "; --fresh runs it again" };
        _ = (status == 0).then(|| event(format_args!("the job in {} has finished{hint}", self.dir.name.display())));
        self.turn.take(&self.dir).map(|()| status)
    }
}

/// Whether a launcher has started this process as a rank that leaves the decisions to rank 0.
fn is_follower() -> bool {
    outside::rank().is_some_and(|rank| rank > 0)
}

pub fn listed(files: &[PathBuf]) -> String {
    let names = files.iter().take(5).map(|file| file.display().to_string()).collect::<Vec<_>>().join(", ");
    if files.len() > 5 { format!("{names} and {} more", files.len() - 5) } else { names }
}

fn refuse_changes(files: &[PathBuf], remedy: &str) -> Result<()> {
    ensure!(files.is_empty(), "{} changed since the job used it; {remedy}", listed(files));
    Ok(())
}

pub fn judge_changes(files: &[PathBuf], refuses: bool) -> Result<()> {
    refuse_changes(if refuses { files } else { &[] }, "--fresh starts over, and `ckpt restart` continues regardless")
}

/// For those that [`judge_changes`] has let pass.
pub fn warn_of_changes(files: &[PathBuf]) {
    if !files.is_empty() {
        output::alert(format_args!("{} changed since the job used it; continuing regardless", listed(files)));
    }
}

/// `ckpt-run`. Gives the exit status.
pub fn run(run: Run, line: Option<Arc<Line>>) -> Result<u8> {
    let program = Path::new(&run.command[0]).file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        !CONTAINER_RUNTIMES.contains(&&*program),
        "a container cannot be saved from outside; put ckpt-run inside it: {program} ... ckpt-run -- COMMAND"
    );
    let (identity, wish, trust) = (Identity::here(&run.command)?, run.earlier()?, run.options.access.trust()?);
    let first = run.dir.clone().unwrap_or_else(|| JobDir::default_for(&identity));
    let place = Place::new(line, &first);
    if is_follower() {
        let access = (trust, run.options.access.key_file.as_deref());
        return outside::follow(Some(&first), access, &run.command, wish == Earlier::Resume, place.signpost);
    }
    place.conclude(|| {
        let numbered = place
            .in_script()
            .filter(|_| run.dir.is_none())
            .map(|allocation| lines::numbered(&first, (allocation, &place.mark), wish == Earlier::Resume, trust));
        let name =
            numbered.transpose()?.or(place.continues_in.clone().filter(|_| run.dir.is_none())).unwrap_or(first.clone());
        Attempt::begin(JobDir::create(&name, trust)?, &run.options, &place)?.run(&run, identity, wish)
    })
}

/// `ckpt restart`. Gives the exit status.
pub fn restart(restart: Restart, line: Option<Arc<Line>>) -> Result<u8> {
    let trust = restart.options.access.trust()?;
    let dir = JobDir::open(restart.dir.as_deref(), trust)?;
    let place = Place::new(line, &dir.path);
    if is_follower() {
        let access = (trust, restart.options.access.key_file.as_deref());
        return outside::follow(Some(&dir.path), access, &[], false, place.signpost);
    }
    place.conclude(|| Attempt::begin(dir, &restart.options, &place)?.restart(restart))
}

impl Attempt<'_> {
    fn run(mut self, run: &Run, identity: Identity, wish: Earlier) -> Result<u8> {
        let (key, allocation) = (run.options.access.key_file.as_deref(), self.place.allocation());
        let likeness = |record: &Record| {
            let (is_requeued, likeness) =
                (record.is_requeued_into(allocation), self.place.mark.likeness(&record.course.mark));
            let is_wanted = (is_requeued || wish == Earlier::Resume) && identity.difference(&record.identity).is_none();
            likeness.or((!is_requeued).then_some(0)).filter(|_| is_wanted)
        };
        let is_forgetful = self.place.outlets.is_forgetful;
        if let Some((dir, record)) = self.turn.find_kept(&self.dir, key, likeness)?.filter(|_| !is_forgetful)
            && (record.has_finished() || record.is_requeued_into(allocation))
        {
            return self.skip(&dir, &record);
        }
        let earlier = self.dir.record();
        // The script is run again from its top, and `--fresh` has had its effect.
        let requeued = earlier.iter().flatten().find(|earlier| self.is_requeued(earlier));
        let wish = match requeued {
            Some(earlier)
                if is_forgetful
                    && self.place.continues_in.is_none()
                    && (earlier.is_veiled() || identity.difference(&earlier.identity).is_none()) =>
            {
                Earlier::GiveUp
            }
            Some(_) => Earlier::Resume,
            None => wish,
        };
        // Its failure is part of the past that the later lines have built on.
        let is_passed = requeued.is_some_and(|earlier| matches!(earlier.ending, Some(Ending::Exited(_))))
            && self.place.line.as_ref().is_some_and(|line| line.has_gone_on(&self.dir));
        let (name, has_checkpoints) = (self.dir.name.display().to_string(), !self.dir.ledger()?.entries.is_empty());
        let earlier = match earlier {
            _ if wish == Earlier::GiveUp => None,
            Ok(None) if has_checkpoints => bail!("the checkpoints in {name} are damaged; --fresh gives them up"),
            record => record?,
        };
        let is_wanted = |earlier: &Record| {
            if earlier.has_finished() {
                wish == Earlier::Resume && !self.turn.is_later()
            } else {
                has_checkpoints || is_passed
            }
        };
        let Some(earlier) = earlier.filter(is_wanted) else {
            let continues = self
                .place
                .continues_in
                .is_some()
                .then(|| self.dir.unlock(key).and_then(|()| self.dir.record()))
                .transpose()?;
            return self.launch(run, identity, continues.flatten());
        };
        ensure!(
            wish == Earlier::Resume,
            "{name} holds checkpoints of an earlier run; add --resume to continue it, or --fresh to start over"
        );
        self.dir.unlock(key)?;
        let earlier = self.dir.record()?.unwrap_or(earlier);
        // A retry finds a here-document partly read.
        if let Some(how) = identity.difference(&earlier.identity).filter(|_| self.place.continues_in.is_none()) {
            bail!("{name} belongs to another job: {how}; use another --dir, or --fresh to give that job up");
        }
        self.turn.move_to_own();
        if earlier.has_finished() || is_passed {
            return self.skip(&self.dir, &earlier);
        }
        // The line may name other hosts than before.
        let launcher =
            identity.starts_with_launcher().then(|| Launcher::Line(run.command.iter().map(Into::into).collect()));
        Resume { from: None, moved: PathMap::default(), refuses_changes: true, launcher, debugs: false }.go(
            self,
            earlier,
            &run.options,
        )
    }

    fn restart(mut self, restart: Restart) -> Result<u8> {
        let (key, allocation) = (restart.options.access.key_file.as_deref(), self.place.allocation());
        if let Some((dir, record)) =
            self.turn.find_kept(&self.dir, key, |record| record.is_requeued_into(allocation).then_some(usize::MAX))?
        {
            return self.skip(&dir, &record);
        }
        self.dir.unlock(key)?;
        let name = self.dir.name.display().to_string();
        let record = self.dir.record()?.with_context(|| format!("{name} holds no intact checkpoint"))?;
        let is_requeued = self.is_requeued(&record);
        self.turn.move_to_own();
        if is_requeued && record.has_finished() {
            return self.skip(&self.dir, &record);
        }
        ensure!(
            !record.has_finished() || restart.from.is_some(),
            "the job in {name} has finished; to run it again from a checkpoint, name one with --from"
        );
        let launcher =
            (!restart.launcher.is_empty()).then(|| Launcher::Given(restart.launcher.iter().map(Into::into).collect()));
        // These have had their effect, and the job has got further since.
        let (from, moved) = if is_requeued { Default::default() } else { (restart.from, PathMap(restart.map)) };
        Resume { from, moved, refuses_changes: false, launcher, debugs: restart.debug }.go(
            self,
            record,
            &restart.options,
        )
    }
}

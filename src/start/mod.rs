//! Decides whether a job starts, continues or is left alone, and hands it to the supervisor.

mod resume;

use crate::arguments::{Earlier, Options, Restart, Run};
use crate::job::owner::Lease;
use crate::job::{Identity, JobDir, Launcher, Ledger, Record};
use crate::output::{self, detail, event};
use crate::ranks::outside;
use crate::supervisor::{self, Cast, FallBack, Sockets, Supervised};
use anyhow::{Context, Result, bail, ensure};
use ckpt_core::agent::Preload;
use ckpt_core::contents::{Loader, Meter};
use ckpt_core::descriptors::Inherited;
use ckpt_core::files::{Aside, put_back_outputs};
use ckpt_core::image::Image;
use ckpt_core::journal::Recorder;
use ckpt_core::types::PathMap;
use ckpt_core::witness::Witness;
use ckpt_restart::{Birthright, Command};
use resume::Resume;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// What they start has its own mounts and namespaces, which a restart could not make again.
const CONTAINER_RUNTIMES: [&str; 9] =
    ["apptainer", "singularity", "docker", "podman", "podman-hpc", "ch-run", "shifter", "enroot", "sarus"];

/// A directory that this process owns, and all that a job in it needs before it runs.
struct Attempt {
    dir: JobDir,
    lease: Lease,
    sockets: Sockets,
    birthright: Birthright,
    began: Instant,
    /// If a launcher has started this process as rank 0 of several: its descriptors.
    outside: Option<Vec<OwnedFd>>,
}

impl Attempt {
    fn begin(dir: JobDir, options: &Options) -> Result<Self> {
        output::set_verbose(options.verbose()?);
        let (began, birthright, sockets) = (Instant::now(), Birthright::set_aside()?, Sockets::new()?);
        supervisor::hold_signals()?;
        let lease = Lease::take(&dir, Some(sockets.control.token))?;
        _ = std::fs::remove_dir_all(dir.steps());
        let outside = outside::rank().map(|_| outside::take_channels()).transpose()?;
        Ok(Self { lease, dir, sockets, birthright, began, outside })
    }

    fn witness(&self, record: &Record) -> Witness {
        Witness::new(&record.identity.directory, &self.dir.path, Recorder::new(self.dir.journal(), None))
    }

    fn preload(&self, record: &Record) -> Result<Preload> {
        let mut preload = Preload::new(self.sockets.notices.token, &record.identity.directory)?;
        preload.follow(&record.map(0)).map(|()| preload)
    }

    fn launch(mut self, run: &Run, identity: Identity) -> Result<u8> {
        let (mut record, key) =
            (Record::new(identity), run.options.access.key_file.as_deref().map(ckpt_storage::Key::read).transpose()?);
        // A misspelt command must not cost the earlier run its checkpoints.
        let exists = record.identity.program().is_some();
        if let Some(earlier @ 1..) = exists.then(|| self.dir.clear()).transpose()? {
            event(format_args!("starting over; gave up the {earlier} checkpoints of the earlier run"));
        }
        self.dir.set_key(key);
        record.begin_attempt(&run.options, &self.dir)?;
        self.dir.follow(&record);
        if exists {
            self.dir.write_record(&record)?;
        }
        let ledger = self.dir.ledger()?;
        let mut witness = self.witness(&record);
        record.identity.named_files().for_each(|file| witness.reading(&file, false));
        self.lease.touching_files()?;
        let (mut cast, stand_in) = (Cast::default(), OsStr::from_bytes(ckpt_abi::mpi::STAND_IN.to_bytes()));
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
            Inherited::all()?,
            self.preload(&record)?,
            &self.sockets.notices,
        )?;
        detail(format_args!("started pid {}; its checkpoints go to {}", job.top, self.dir.name.display()));
        self.supervise((record, ledger), Supervised { job, keeper, witness }, cast)
    }

    fn supervise(self, past: (Record, Ledger), supervised: Supervised, cast: Cast) -> Result<u8> {
        let (is_outside, channels) = (self.outside.is_some(), self.outside.unwrap_or_default());
        match supervisor::supervise(self.dir, self.lease, self.sockets, past, (supervised, Cast { channels, ..cast })) {
            Err(error) if error.is::<FallBack>() && is_outside => Err(error.context("start the ranks again")),
            // A restart needs a process with one thread.
            Err(error) if error.is::<FallBack>() => {
                output::alert(format_args!("{error:#}"));
                self.birthright.hand_over()?;
                let mut arguments = std::env::args_os();
                Err(std::process::Command::new("/proc/self/exe")
                    .arg0(arguments.next().unwrap_or_default())
                    .args(arguments)
                    .exec()
                    .into())
            }
            outcome => outcome,
        }
    }

    /// Leaves a finished job's files as it left them, though the shell may have just truncated its output.
    fn skip(&self, record: &Record) -> Result<u8> {
        let store = self.dir.outputs();
        let id = store.ids()?.pop().context(
            "the job has finished, but what it read and wrote was not recorded; use --fresh to run it again",
        )?;
        let reader = ckpt_storage::Reader::open(
            &vec![std::sync::Arc::new(store.clone()) as _],
            &store.label(id)?,
            0,
            &self.dir.access,
        )?;
        let (image, mut aside) = (Image::decode(reader.body())?, Aside::new(self.dir.kept(record.attempts)));
        let loader = Loader { contents: &image.contents, reader: &reader, meter: &Meter::default() };
        refuse_changes(
            &put_back_outputs(&image.files, loader, &Inherited::all()?, &mut aside)?,
            "--fresh runs the job again",
        )?;
        aside.note().into_iter().for_each(output::alert);
        event(format_args!("the job in {} has finished; --fresh runs it again", self.dir.name.display()));
        Ok(0)
    }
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

/// `ckpt-run`. Gives the exit status.
pub fn run(run: Run) -> Result<u8> {
    let program = Path::new(&run.command[0]).file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        !CONTAINER_RUNTIMES.contains(&&*program),
        "a container cannot be saved from outside; put ckpt-run inside it: {program} ... ckpt-run -- COMMAND"
    );
    let (identity, wish) = (Identity::here(&run.command)?, run.earlier()?);
    let name = run.dir.clone().unwrap_or_else(|| JobDir::default_for(&identity));
    if outside::rank().is_some_and(|rank| rank > 0) {
        return outside::follow(Some(&name), run.options.access.trust()?, &run.command, wish == Earlier::Resume);
    }
    let mut attempt = Attempt::begin(JobDir::create(&name, run.options.access.trust()?)?, &run.options)?;
    let (name, has_checkpoints) = (name.display(), !attempt.dir.ledger()?.entries.is_empty());
    let earlier = match attempt.dir.record() {
        _ if wish == Earlier::GiveUp => None,
        Ok(None) if has_checkpoints => bail!("the checkpoints in {name} are damaged; --fresh gives them up"),
        record => record?,
    };
    let Some(earlier) =
        earlier.filter(|earlier| if earlier.has_finished() { wish == Earlier::Resume } else { has_checkpoints })
    else {
        return attempt.launch(&run, identity);
    };
    ensure!(
        wish == Earlier::Resume,
        "{name} holds checkpoints of an earlier run; add --resume to continue it, or --fresh to start over"
    );
    attempt.dir.unlock(run.options.access.key_file.as_deref())?;
    let earlier = attempt.dir.record()?.unwrap_or(earlier);
    if let Some(how) = identity.difference(&earlier.identity) {
        bail!("{name} belongs to another job: {how}; use another --dir, or --fresh to give that job up");
    }
    if earlier.has_finished() {
        return attempt.skip(&earlier);
    }
    // The line may name other hosts than before.
    let launcher =
        identity.starts_with_launcher().then(|| Launcher::Line(run.command.iter().map(Into::into).collect()));
    Resume { from: None, moved: PathMap::default(), refuses_changes: true, launcher }.go(attempt, earlier, &run.options)
}

/// `ckpt restart`. Gives the exit status.
pub fn restart(restart: Restart) -> Result<u8> {
    if outside::rank().is_some_and(|rank| rank > 0) {
        return outside::follow(restart.dir.as_deref(), restart.options.access.trust()?, &[], false);
    }
    let mut attempt =
        Attempt::begin(JobDir::open(restart.dir.as_deref(), restart.options.access.trust()?)?, &restart.options)?;
    attempt.dir.unlock(restart.options.access.key_file.as_deref())?;
    let name = attempt.dir.name.display();
    let record = attempt.dir.record()?.with_context(|| format!("{name} holds no intact checkpoint"))?;
    ensure!(
        !record.has_finished() || restart.from.is_some(),
        "the job in {name} has finished; to run it again from a checkpoint, name one with --from"
    );
    let launcher =
        (!restart.launcher.is_empty()).then(|| Launcher::Given(restart.launcher.iter().map(Into::into).collect()));
    Resume { from: restart.from, moved: PathMap(restart.map), refuses_changes: false, launcher }.go(
        attempt,
        record,
        &restart.options,
    )
}

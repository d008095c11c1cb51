//! Takes a checkpoint: freezes the job, describes it, copies its memory, and stores that while the job runs on.

use crate::agent::Preload;
use crate::arch::cpu::{self, Level};
use crate::console::Console;
use crate::contents::{Meter, Saver, Staging, parallel};
use crate::descriptors::{self, Inherited, Relay, Table};
use crate::files::{Files, Known, Role, Unsynced};
use crate::freeze::{Freezer, Frozen, Member, Parked, describe};
use crate::image::{Image, Surroundings};
use crate::lock;
use crate::memory::Tracker;
use crate::proc::{self, Fields};
use crate::process::{Process, threads};
use crate::remote::room;
use crate::types::{BytePath, TaskId};
use crate::witness::Witness;
use crate::{call, ipc};
use anyhow::{Context, Result, anyhow};
use ckpt_abi::settings::{Alias, Aliases, TASK};
use ckpt_storage::Writer;
use nix::unistd::Pid;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// Describing so much memory leaves a core idle for long enough to prepare the writer.
const LARGE_BYTES: u64 = 256 << 20;

/// A running job, as its supervisor knows it.
pub struct Job {
    /// The parent of the top process, and of every orphan.
    pub keeper: Pid,
    pub top: Pid,
    /// The descriptors that the job was given.
    pub inherited: Vec<Inherited>,
    pub preload: Preload,
    /// Without one, it may use all that this processor has.
    pub cpu_level: Option<Level>,
}

/// What the parts of a capture share.
pub struct Capture<'a, 'w> {
    pub job: &'a Job,
    pub witness: &'a mut Witness,
    pub saver: &'a mut Saver<'w>,
    pub files: Files,
    /// The id by which the job knows each of its processes and threads.
    pub tasks: HashMap<Pid, TaskId>,
    /// What earlier checkpoints know of each process's memory, and what this one will.
    pub tracker: &'a mut Tracker,
    pub tracking: Tracker,
}

impl Job {
    pub fn relays(&self) -> impl Iterator<Item = (i32, &Arc<Relay>)> {
        self.inherited.iter().filter_map(|given| Some((given.number, given.relay.as_ref()?)))
    }

    pub fn aliases(&self, kind: u64) -> Aliases<'_> {
        Aliases { table: &self.preload.aliases, kind }
    }

    /// The id by which the job knows a task, given its id in the job's PID namespace.
    pub fn known(&self, inner: i32) -> TaskId {
        TaskId(if inner > 0 && self.preload.settings.translate_ids != 0 {
            self.aliases(TASK).known(inner)
        } else {
            inner
        })
    }

    pub fn is_running(&self) -> bool {
        proc::stat(self.top)
            .is_ok_and(|stat| stat.ppid == self.keeper.as_raw() && (stat.state != 'Z' || stat.num_threads > 1))
    }

    /// Whether a process is the keeper or one of the job's.
    pub fn has(&self, process: Pid) -> bool {
        process == self.keeper || proc::ancestors(process).any(|ancestor| ancestor == self.keeper)
    }

    /// Roughly how many bytes of memory a checkpoint would take now.
    pub fn weigh(&self) -> u64 {
        let kibibytes = |process| {
            let status = proc::Fields::read(process, "status").ok()?;
            let field = |name| status.get(name)?.split_whitespace().next()?.parse::<u64>().ok();
            Some(["RssAnon", "RssShmem", "VmSwap", "HugetlbPages"].into_iter().filter_map(field).sum::<u64>())
        };
        proc::descendants(self.keeper).into_iter().filter_map(kibibytes).sum::<u64>() << 10
    }

    /// The same, for an id as the job's processes see it. From within a PID namespace, every outsider is 0.
    pub fn has_inner(&self, process: i32) -> bool {
        let namespace = |process| proc::link(process, "ns/pid").ok();
        if namespace(self.keeper) == namespace(Pid::this()) { self.has(Pid::from_raw(process)) } else { process != 0 }
    }

    /// What a task had used before the last restart.
    pub fn history(&self, inner: i32) -> Alias {
        self.aliases(TASK).by_real(inner).copied().unwrap_or_default()
    }
}

/// What follows a checkpoint.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    RunOn,
    /// The job stays frozen until the checkpoint is committed, and is then ended.
    Stop,
}

pub struct Taken {
    pub image: Image,
    pub pause: Duration,
}

/// The other supervisors of a job that has ranks. Each step waits until all have come as far, or fails.
pub trait Company: Sync {
    /// How many share this node's cores and memory.
    fn sharers(&self) -> usize;
    fn prepared(&self) -> Result<()>;
    fn frozen(&self, witness: &Mutex<Witness>) -> Result<()>;
    fn copied(&self, then: Then) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Occasion<'a> {
    pub then: Then,
    /// The segment of the journal that it begins.
    pub segment: u64,
    pub meter: &'a Meter,
    pub company: &'a dyn Company,
}

/// Takes the checkpoints of one job.
#[derive(Default)]
pub struct Checkpointer {
    freezer: Freezer,
    known: Known,
    tracker: Tracker,
}

impl Checkpointer {
    /// Takes a checkpoint, and hands it to `commit`. Whatever fails, the job runs on; after a [`Busy`](crate::types::Busy)
    /// it is worth another try. `tick` is called now and then.
    pub fn take<T: Send>(
        &mut self,
        (job, witness): (&Job, &Mutex<Witness>),
        occasion: Occasion,
        tick: &dyn Fn(),
        writer: Writer,
        commit: impl FnOnce(Writer, Taken) -> Result<T> + Send,
    ) -> Result<T> {
        let (running, ended) = std::sync::mpsc::channel::<()>();
        let attempt = || {
            let _running = running;
            self.attempt(job, witness, occasion, writer, commit)
        };
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, attempt)?;
            while ended.recv_timeout(TICK) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                tick();
            }
            tick();
            std::io::Result::Ok(thread.join())
        })?;
        outcome.unwrap_or_else(|_| Err(anyhow!("ckpt has a bug; please report the message above")))
    }

    fn attempt<T>(
        &mut self,
        job: &Job,
        witness: &Mutex<Witness>,
        Occasion { then, segment, meter, company }: Occasion,
        writer: Writer,
        commit: impl FnOnce(Writer, Taken) -> Result<T>,
    ) -> Result<T> {
        let sharers = company.sharers();
        let mut staging = if then == Then::RunOn {
            Staging::for_job(job.keeper, sharers, self.tracker.steady_bytes())
        } else {
            (job.weigh() >= LARGE_BYTES).then(|| writer.warm_up()).transpose()?;
            Staging::default()
        };
        let (mut saver, mut unsynced) = (Saver::new(&writer, meter), Unsynced::default());
        job.preload.begin_journalling()?;
        company.prepared()?;
        let stopped_at = Instant::now();
        let frozen = self.freezer.freeze(job.keeper, &job.preload.settings)?;
        let unended =
            job.relays().map(|(number, relay)| Ok((number, relay.unended()?.into()))).collect::<Result<_>>()?;
        company.frozen(witness)?;

        let mut watching = lock(witness);
        let mut capture = Capture {
            job,
            witness: &mut watching,
            saver: &mut saver,
            files: Files::default(),
            tasks: HashMap::new(),
            tracker: &mut self.tracker,
            tracking: Tracker::default(),
        };
        let (mut image, borrowed) = describe_job(&frozen, &mut capture)?;
        let Capture { files, tracking, .. } = capture;
        image.files = files.finish(&mut saver, &mut self.known, &mut unsynced);
        saver.while_frozen(&mut staging)?;
        // Our copies of its descriptors would keep its pipes open and its locks held.
        drop(borrowed);
        (image.segment, image.unended) = (segment, unended);
        watching.begin(segment);
        image.shared_files = watching.journal.shared().map(BytePath::from).collect();
        // Until its first checkpoint, nothing hears of what a static or Go program writes.
        let unheard =
            image.live().filter(|(_, live)| !live.hooked).filter_map(|(_, live)| live.attributes.directory.as_ref());
        unheard.for_each(|directory| unsynced.add_file_system(directory));
        let written = watching.take_unsynced(&mut unsynced);
        // These may be written and closed before the next checkpoint, with no notice.
        watching.still_unsynced(
            image
                .files
                .iter()
                .filter(|file| matches!(file.role, Role::Output { .. }))
                .map(|file| file.path.0.clone())
                .collect(),
        );
        drop(watching);
        company.copied(then)?;

        // The job keeps the cores that it was using, unless it uses them all.
        let (cores, busy) = (parallel::cores(), frozen.busy_threads());
        let threads = if then == Then::RunOn && busy < cores { cores - busy } else { cores };
        let frozen = Some(frozen).filter(|_| then == Then::Stop);
        let pause = stopped_at.elapsed();
        let stored = std::thread::scope(|scope| {
            let syncing = std::thread::Builder::new().spawn_scoped(scope, || unsynced.sync())?;
            let contents = saver.finish(staging, threads);
            syncing.join().map_err(|_| anyhow!("ckpt has a bug; please report the message above"))?.and(contents)
        });
        image.contents = stored.inspect_err(|_| lock(witness).still_unsynced(written))?;
        self.known.learn(&image.contents);
        self.tracker = tracking.learn(&image.contents);
        let pause = if frozen.is_some() { stopped_at.elapsed() } else { pause };
        let committed = commit(writer, Taken { image, pause })?;
        if let Some(frozen) = frozen {
            job.relays().for_each(|(_, relay)| relay.forget());
            frozen.kill();
        }
        Ok(committed)
    }

    /// What a job that has ended leaves: its inputs, to tell whether it is the same job, and its output streams.
    pub fn remains(&mut self, job: &Job, witness: &mut Witness, writer: &Writer) -> Result<Image> {
        let (meter, mut unsynced) = (Meter::default(), Unsynced::default());
        let mut saver = Saver::new(writer, &meter);
        let mut capture = Capture {
            job,
            witness,
            saver: &mut saver,
            files: Files::default(),
            tasks: HashMap::new(),
            tracker: &mut self.tracker,
            tracking: Tracker::default(),
        };
        let table = Table::new(&job.inherited)?;
        let (descriptions, objects) = descriptors::capture(&table, &mut capture)?;
        capture.witness.enter_outlets(job, &mut capture.files);
        capture.witness.enter_inputs(&mut capture.files);
        let files = capture.files.finish(&mut saver, &mut self.known, &mut unsynced);
        saver.while_frozen(&mut Staging::default())?;
        let contents = saver.finish(Staging::default(), parallel::cores())?;
        // The checkpoints are about to go, so the results must not be lost with the node.
        witness.take_unsynced(&mut unsynced);
        unsynced.sync()?;
        Ok(Image { descriptions, objects, files, contents, ..Image::default() })
    }
}

/// Gives the image without its files and contents, and what must be held until those have been read.
fn describe_job(frozen: &Frozen, capture: &mut Capture) -> Result<(Image, impl Sized + use<>)> {
    let job = capture.job;
    capture.files.haunts = capture.witness.directories().into_keys().collect();
    let keeper = Fields::read(job.keeper, "status")?;
    let of_keeper = |key| keeper.number(key).map(|inner| job.known(inner));
    capture.tasks.insert(job.keeper, of_keeper("NSpid")?);
    for member in &frozen.0 {
        let pid = member.pid();
        capture.tasks.insert(pid, job.known(proc::inner_id(pid)?));
    }
    capture.tasks.extend(
        frozen.live().flat_map(|parked| &parked.threads).map(|thread| (thread.tid, job.known(thread.seat.tid))),
    );
    let top = frozen.live().find(|parked| parked.pid == job.top).context("the job has ended")?;

    let mut table = Table::new(&job.inherited)?;
    let mut lists = HashMap::new();
    for parked in frozen.live() {
        lists.insert(
            parked.pid,
            table.add_process(parked, capture.tasks[&parked.pid]).with_context(|| describe(parked.pid))?,
        );
    }
    // Descriptors come first, since a file with no name is best read through one.
    let (descriptions, mut objects) = descriptors::capture(&table, capture)?;
    descriptors::read_waiting(&mut objects, &table, frozen, capture)?;
    let stopped: Vec<Pid> = frozen.live().filter(|parked| parked.stopped).map(|parked| parked.pid).collect();
    let processes = frozen.0.iter().map(|member| {
        let process = match member {
            Member::Live(parked) => {
                Process::capture(parked, lists.remove(&parked.pid).unwrap_or_default(), &stopped, &keeper, capture)
            }
            Member::Zombie(pid) => Process::capture_zombie(*pid, &keeper, capture),
        };
        process.with_context(|| describe(member.pid()))
    });
    let processes = processes.collect::<Result<_>>()?;
    let (system_v, attached) = ipc::capture(capture)?;
    capture.witness.enter_outlets(job, &mut capture.files);
    std::mem::take(&mut capture.witness.launchers_files).iter().for_each(|path| capture.files.written_for_job(path));
    capture.witness.enter_inputs(&mut capture.files);
    let scratch_directories = capture.witness.enter_scratch(&mut capture.files).iter().map(BytePath::from).collect();

    let settings = &job.preload.settings;
    let read = |clock: i32| call!(SYS_clock_gettime, clock, room(16));
    let [monotonic, boot] = top.remote.each([read(libc::CLOCK_MONOTONIC), read(libc::CLOCK_BOOTTIME)])?.map(|reply| {
        let [seconds, nanoseconds]: [u64; 2] = reply.get();
        seconds * 1_000_000_000 + nanoseconds
    });
    let has_level =
        |parked: &Parked| proc::read(parked.remote.pid, "environ").is_ok_and(|entries| Level::is_set_in(&entries));
    let surroundings = Surroundings {
        keeper: capture.tasks[&job.keeper],
        top: capture.tasks[&job.top],
        group: of_keeper("NSpgid")?,
        session: of_keeper("NSsid")?,
        clocks: [
            monotonic.wrapping_add_signed(settings.monotonic_offset),
            boot.wrapping_add_signed(settings.boottime_offset),
        ],
        cores: threads::cores_of(job.keeper)?,
        cpu_features: job
            .cpu_level
            .filter(|_| frozen.live().all(has_level))
            .map_or_else(cpu::features, Level::features),
        boot: proc::boot_id(),
        cpu_level: job.cpu_level,
        console: Console::capture(capture),
    };
    let image =
        Image { processes, descriptions, objects, system_v, scratch_directories, surroundings, ..Image::default() };
    Ok((image, (table, attached)))
}

//! Takes all of a job's ranks through one checkpoint, or one restart, together with its first supervisor.

use super::protocol::{Order, Plan, Report};
use super::steps::{Board, Steps};
use super::streams;
use crate::job::{SavedStep, StepId, Totals};
use crate::supervisor::{Held, Pulse};
use anyhow::{Result, anyhow, ensure};
use ckpt_core::capture::Company;
use ckpt_core::lock;
use ckpt_core::types::Busy;
use ckpt_core::witness::Witness;
use ckpt_mpi_coord::{Instruction, Next, Settler, Tally};
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

/// How long a checkpoint waits for ranks to start, or to come to a state that can be saved.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long ranks are kept from going on in one try. They then run freely, for longer each time.
const TRY: Duration = Duration::from_secs(1);
pub const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
/// How long the ranks may take to answer, and a drain to finish its next message or request.
const ANSWER: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

const SILENCE: &str = "a rank does not answer";

static WAVE: AtomicU64 = AtomicU64::new(0);

/// A rank has stood still for the job's hang timeout in the middle of a drain. The job must not run on.
#[derive(Debug, thiserror::Error)]
#[error("{SILENCE}")]
pub struct Wedged;

pub struct Conductor<'a> {
    pub hang_timeout: Option<Duration>,
    /// Whether the job itself is a task whose output Slurm forwards.
    pub is_relayed: bool,
    steps: &'a Steps,
    /// Fails when there is no point in waiting any longer.
    check: &'a (dyn Fn() -> Result<()> + Sync),
    /// Tells the user what is being waited for.
    say: &'a (dyn Fn(&str) + Sync),
    began: Instant,
    job_began: SystemTime,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The steps that take part.
    ids: Vec<StepId>,
    wave: u64,
    segment: u64,
    /// How many ranks have parts to store, once their segment has begun.
    frozen_ranks: Option<u32>,
    saved: Vec<SavedStep>,
    has_said: bool,
}

impl<'a> Conductor<'a> {
    pub fn new(
        steps: &'a Steps,
        job_began: SystemTime,
        check: &'a (dyn Fn() -> Result<()> + Sync),
        say: &'a (dyn Fn(&str) + Sync),
    ) -> Self {
        Self {
            hang_timeout: None,
            is_relayed: false,
            steps,
            check,
            say,
            began: Instant::now(),
            job_began,
            state: Mutex::default(),
        }
    }

    pub fn order(&self, order: Order) {
        let wave = WAVE.fetch_add(1, Relaxed) + 1;
        lock(&self.state).wave = wave;
        self.steps.hub.order(wave, order);
    }

    /// Waits until `look` gives something, or nothing after `patience`.
    fn watch<T>(&self, patience: Duration, mut look: impl FnMut(&mut Board) -> Option<T>) -> Result<Option<T>> {
        let began = Instant::now();
        loop {
            let mut board = self.steps.board();
            if let Some(failure) = &board.failure {
                return Err(failure.clone().into_error());
            }
            match look(&mut board) {
                None if began.elapsed() < patience => {
                    drop(self.steps.board.1.wait_timeout(board, POLL).unwrap_or_else(PoisonError::into_inner))
                }
                found => return Ok(found),
            }
            (self.check)()?;
        }
    }

    /// The answer to the last order, from every rank that has not ended.
    fn answer_within(&self, patience: Duration) -> Result<Option<Report>> {
        let (wave, ids, frozen) = {
            let state = lock(&self.state);
            (state.wave, state.ids.clone(), state.frozen_ranks)
        };
        let answered = self.watch(patience, |board| {
            let (_, report) = board.report.take_if(|(answered, _)| *answered == wave)?;
            let steps = ids.iter().filter_map(|id| board.steps.get(id));
            Some((report, frozen.unwrap_or(steps.map(|step| step.ranks.unwrap_or(0) - step.ended.len() as u32).sum())))
        })?;
        let Some((mut report, expected)) = answered else { return Ok(None) };
        report.failure.take().map_or(Ok(()), |failure| Err(failure.into_error()))?;
        ensure!(report.ranks >= expected, Busy(format!("{} of its ranks have gone", expected - report.ranks)));
        Ok(Some(report))
    }

    fn answer(&self) -> Result<Report> {
        Ok(self.answer_within(Duration::MAX)?.unwrap_or_default())
    }

    pub fn ask(&self, order: Order) -> Result<Report> {
        self.order(order);
        self.answer()
    }

    /// The memory of the ranks that answer at once.
    pub fn weigh(&self) -> u64 {
        self.order(Order::Weigh);
        self.answer_within(TRY).ok().flatten().map_or(0, |report| report.totals.memory_bytes)
    }

    pub fn pulse(&self) -> Pulse {
        self.order(Order::Pulse);
        self.answer_within(2 * TRY).ok().flatten().unwrap_or_default().pulse
    }

    pub fn end_ranks(&self) {
        self.steps.board().failure = None;
        self.order(Order::End);
        _ = self.answer_within(2 * TRY);
    }

    /// Fails once the checkpoint has waited for too long.
    pub fn wait_for(&self, awaited: &str) -> Result<()> {
        ensure!(self.began.elapsed() < PATIENCE, "after {} s, {awaited}", PATIENCE.as_secs());
        if self.began.elapsed() >= TRY && !std::mem::replace(&mut lock(&self.state).has_said, true) {
            (self.say)(&format!("the checkpoint is waiting: {awaited}"));
        }
        Ok(())
    }

    /// Begins a checkpoint. If anything fails from here on, it must be [`abandon`](Self::abandon)ed.
    pub fn prepare(&self, plan: Plan) -> Result<()> {
        let ready = |board: &mut Board| {
            board.steps.values().all(|step| step.awaited().is_none()).then(|| board.steps.keys().copied().collect())
        };
        let ids = loop {
            match self.watch(TRY, ready)? {
                Some(ids) => break ids,
                None => {
                    let awaited = self.steps.board().steps.values().find_map(|step| step.awaited());
                    awaited.map_or(Ok(()), |awaited| self.wait_for(&awaited))?
                }
            }
        };
        let state = &mut *lock(&self.state);
        *state = State {
            ids,
            segment: plan.segment,
            has_said: state.has_said,
            wave: WAVE.fetch_add(1, Relaxed) + 1,
            ..State::default()
        };
        self.steps.hub.order(state.wave, Order::Prepare(plan));
        Ok(())
    }

    fn instruct(&self, instruction: Instruction) -> Result<Tally> {
        let (is_hold, limit) = (instruction == Instruction::Hold, self.hang_timeout.unwrap_or(Duration::MAX));
        self.order(Order::Settle(instruction));
        match self.answer_within(if is_hold { ANSWER } else { limit.max(ANSWER) })? {
            Some(report) => Ok(report.tally),
            // A rank that drained after others had resumed would complete their new synchronous sends.
            None if !is_hold => Err(Wedged.into()),
            // The pulse is not taken during a checkpoint.
            None if self.began.elapsed() > limit => Err(anyhow!(SILENCE)),
            None => Ok(Tally { obstacle: Some(SILENCE.into()), ..Tally::default() }),
        }
    }

    fn check_steady(&self) -> Result<()> {
        let (board, state) = (self.steps.board(), lock(&self.state));
        let is_steady = board.steps.keys().eq(&state.ids) && board.steps.values().all(|step| step.awaited().is_none());
        ensure!(is_steady, Busy("launchers keep starting and ending".into()));
        Ok(())
    }

    /// Gives what it was waiting for if it has given up. A drain always ends with [`Instruction::Still`].
    fn try_to_settle(&self) -> Result<Option<String>> {
        let (mut settler, began, mut tally) = (Settler::default(), Instant::now(), self.instruct(Instruction::Hold)?);
        self.check_steady()?;
        let mut moved_at = Instant::now();
        loop {
            tally = match settler.next(&tally) {
                Next::Drain { .. } if moved_at.elapsed() < STALL => {
                    let drained = self.instruct(Instruction::Drain)?;
                    moved_at = if drained == tally { moved_at } else { Instant::now() };
                    drained
                }
                Next::Run(..) if began.elapsed() > TRY => return Ok(tally.awaited()),
                Next::Run(instruction, slice) => {
                    self.order(Order::Settle(instruction));
                    std::thread::sleep(slice);
                    self.instruct(Instruction::Hold).and_then(|tally| self.check_steady().map(|()| tally))?
                }
                Next::Refuse(_) | Next::Settled | Next::Drain { .. } => {
                    let last = self.instruct(Instruction::Still)?;
                    tally.refusal.clone().map_or(Ok(()), |refusal| Err(anyhow!(refusal)))?;
                    return self.check_steady().map(|()| tally.awaited().or(last.obstacle));
                }
            }
        }
    }

    /// Waits until the ranks have stored their parts.
    pub fn stored(&self) -> Result<(Totals, Vec<SavedStep>, BTreeSet<String>)> {
        let report = self.answer()?;
        Ok((report.totals, std::mem::take(&mut lock(&self.state).saved), report.notes))
    }

    pub fn abandon(&self, witness: &Mutex<Witness>) {
        let begun = Some(lock(&self.state)).filter(|state| state.frozen_ranks.is_some()).map(|state| state.segment);
        _ = begun.map(|segment| lock(witness).begin(segment));
        self.order(Order::Abandon(begun));
    }

    /// Waits until the ranks of the resumed steps have loaded their parts. Gives the inputs that have changed.
    pub fn loaded(&self) -> Result<Vec<std::path::PathBuf>> {
        let resumed = |board: &mut Board| {
            let mut steps = board.steps.iter().filter(|(_, step)| step.resume.is_some());
            let ids = steps.clone().map(|(id, _)| *id).collect();
            steps.all(|(_, step)| Some(step.joined) == step.ranks).then(|| (ids, std::mem::take(&mut board.changed)))
        };
        let (ids, mut changed) = self.watch(Duration::MAX, resumed)?.unwrap_or_default();
        lock(&self.state).ids = ids;
        changed.sort();
        changed.dedup();
        Ok(changed)
    }
}

impl Company for Conductor<'_> {
    fn sharers(&self) -> usize {
        self.steps.hub.sharers()
    }

    fn prepared(&self) -> Result<()> {
        self.answer()?;
        let (mut pause, began) = (PAUSES[0], Instant::now());
        while let Some(awaited) = self.try_to_settle()? {
            self.order(Order::Settle(Instruction::Resume));
            // The ranks may be waiting for one that may not begin a hold.
            ensure!(began.elapsed() < 3 * TRY, Held(awaited));
            self.wait_for(&awaited)?;
            self.watch(pause, |_| None::<()>)?;
            pause = (2 * pause).min(PAUSES[1]);
        }
        self.order(Order::Freeze);
        Ok(())
    }

    fn frozen(&self, witness: &Mutex<Witness>) -> Result<()> {
        let mut doubtful = self.answer()?.paths;
        let board = self.steps.board();
        let saved: Vec<SavedStep> = board.steps.iter().map(|(id, step)| step.saved(*id)).collect();
        let launchers: Vec<_> = board
            .steps
            .values()
            .filter_map(|step| Some((step.processes?, step.is_far && !ckpt_abi::mpi::is_srun(&step.name))))
            .collect();
        ensure!(board.steps.values().all(|step| step.awaited().is_none()), Busy("its ranks are ending".into()));
        drop(board);
        self.steps.inherit(witness);
        if self.is_relayed {
            streams::await_daemon(true)?;
        }
        let mut written = BTreeSet::new();
        if !saved.is_empty() {
            let files = streams::await_launchers(&launchers)?;
            lock(witness).launchers_files = files;
            doubtful.extend(lock(witness).doubtful_inputs(self.job_began));
        }
        if !doubtful.is_empty() {
            written = self.ask(Order::Claim(doubtful.clone()))?.paths;
            let mut witness = lock(witness);
            written.extend(doubtful.into_iter().filter(|path| witness.has_written(path)));
            written.iter().for_each(|path| witness.written_elsewhere(path));
        }
        let mut state = lock(&self.state);
        state.frozen_ranks = Some(saved.iter().map(|step| step.ranks - step.ended.len() as u32).sum());
        state.saved = saved;
        let segment = state.segment;
        drop(state);
        self.steps.board().segment = Some(segment);
        self.order(Order::Copy(written));
        Ok(())
    }

    fn copied(&self, then: ckpt_core::capture::Then) -> Result<()> {
        self.answer()?;
        if then == ckpt_core::capture::Then::RunOn {
            self.order(Order::Settle(Instruction::Resume));
        }
        self.order(Order::Store);
        Ok(())
    }
}

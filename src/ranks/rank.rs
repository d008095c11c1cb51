//! The supervisor of one rank. It follows the first supervisor's orders, and hands its parts of the job's checkpoints
//! to its node's depot.

use super::hub::spawn;
use super::input::Input;
use super::member::{CalledOff, Member, find_way};
use super::protocol::{Failure, News, Order, Place, Plan, Report, Ticket};
use super::streams;
use super::tree::Way;
use super::{environment, resume};
use crate::job::owner::host;
use crate::job::{JobDir, Totals};
use crate::levels::depot::Counter;
use crate::output::alert;
use crate::supervisor::{self, Event, Supervised, Watch};
use anyhow::{Context, Result, bail};
use ckpt_core::capture::{Checkpointer, Company, Occasion, Taken, Then};
use ckpt_core::contents::Meter;
use ckpt_core::descriptors::Inherited;
use ckpt_core::listener::Listener;
use ckpt_core::lock;
use ckpt_core::types::{Busy, Bytes};
use ckpt_core::witness::Witness;
use ckpt_restart::{Birthright, Command, end_descendants};
use ckpt_storage::{Trust, Writer};
use minicbor::{Decode, Encode};
use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long a `SIGTERM` is held back if the first supervisor does not say what to do with it.
const HOLD: Duration = Duration::from_secs(30);
const LAST_WORD: Duration = Duration::from_millis(300);
/// A rank that is ended for another's failure leaves the launcher this long to notice that one first.
const DEFERENCE: Duration = Duration::from_secs(2);

/// What the supervisor keeps in the rank's image.
#[derive(Default, Encode, Decode)]
pub struct Annex {
    #[n(0)]
    pub channels: Vec<(String, RawFd)>,
    /// What the rank had yet to read, and whether that was all.
    #[n(1)]
    pub input: Option<(Bytes, bool)>,
    #[n(2)]
    pub has_library: bool,
    /// What its first launcher gave it. MPI may yet be started with that, and must then find the present launcher.
    #[n(3)]
    environment: Option<Vec<minicbor::bytes::ByteVec>>,
}

/// Keeps every other descriptor above the standard ones from the job. Launchers leave their own open.
pub fn keep_only(kept: &[RawFd]) -> Result<()> {
    let others = Inherited::all()?.into_iter().map(|given| given.number).filter(|fd| *fd > 2 && !kept.contains(fd));
    // SAFETY: it only sets a flag.
    others.for_each(|fd| _ = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) });
    Ok(())
}

/// `arguments` are a ticket and, except in a restart, the file that the launcher has run and its arguments.
pub fn run(arguments: &[OsString]) -> Result<u8> {
    let ticket = Ticket::read(arguments.first().context("a rank needs a ticket")?.as_ref(), Trust::OwnerOnly)?;
    let command = arguments.get(1).zip(arguments.get(2..)).filter(|(_, words)| !words.is_empty());
    // The kernel has already put a script's interpreter in front of its arguments.
    let is_script = |file| {
        std::fs::File::open(file)
            .is_ok_and(|file| std::io::Read::bytes(std::io::BufReader::new(file)).take(2).flatten().eq(*b"#!"))
    };
    let command = command.map(|(file, words)| (if is_script(file) { &words[0] } else { file }, words));
    let dir = JobDir::of_rank(&ticket.job)?;
    let way = find_way(&ticket, &dir);
    supervise((ticket, dir), way, command)
}

pub fn supervise(
    (ticket, dir): (Ticket, JobDir),
    way: Result<Way>,
    command: Option<(&OsString, &[OsString])>,
) -> Result<u8> {
    let place = environment::place().context("the launcher has not said which rank this is")?;
    let preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let others: Vec<&[u8]> = preloads
        .as_bytes()
        .split(|byte| *byte == b':')
        .filter(|path| *path != ticket.trap.as_os_str().as_bytes())
        .collect();
    environment::set("LD_PRELOAD", Some(OsString::from_vec(others.join(&b':'))).filter(|others| !others.is_empty()));
    let channels = environment::channels();
    keep_only(&channels.iter().map(|(_, fd)| *fd).collect::<Vec<_>>())?;
    let (birthright, notices) = (Birthright::set_aside()?, Listener::new()?);
    supervisor::hold_signals()?;
    if let Some(resumption) = ticket.resume.clone() {
        if let Some((_, status)) =
            resumption.ended.iter().find(|(rank, _)| *rank == place.0 && place.1 == resumption.ranks)
        {
            return Ok(*status);
        }
        return match resume::resume((ticket, dir), way?, place, &resumption, &notices) {
            Some((member, supervised, input, annex)) => serve(member, supervised, notices, input, annex),
            None => Ok(crate::REFUSED),
        };
    }
    let (file, words) = command.context("there is no checkpoint for this rank to continue from")?;
    let unprotected = |error: &anyhow::Error| {
        alert(format_args!("rank {}: {error:#}; the job runs, but cannot be checkpointed", place.0))
    };
    let joined = way.and_then(|way| Ok((way, Counter::attend(&ticket, &dir, place.0)?.0)));
    let (way, depot) = joined.inspect_err(unprotected).ok().unzip();
    let (member, input) = (Member::new((ticket, dir), way, depot, place), Input::interpose(None)?);
    let (mut witness, program) = (member.witness(), crate::job::find_program(file.as_ref()));
    program.iter().for_each(|program| witness.reading(program, false));
    let (command, cpu_level) = (Command { file, words, program: program.as_deref() }, member.ticket.job.cpu_level);
    let (job, keeper) = ckpt_restart::launch(
        command,
        cpu_level,
        &birthright,
        streams::for_rank(member.rank, &member.ticket.job)?,
        member.preload(&notices)?,
        &notices,
    )?;
    _ = member.join().inspect_err(unprotected);
    member.announce(Vec::new());
    serve(member, Supervised { job, keeper, witness }, notices, input, Annex { channels, ..Annex::default() })
}

struct Rank {
    member: Member,
    watch: Arc<Watch>,
    input: Option<Arc<Input>>,
    channels: Vec<(String, RawFd)>,
}

fn serve(
    member: Member,
    mut supervised: Supervised,
    notices: Listener,
    input: Option<Arc<Input>>,
    annex: Annex,
) -> Result<u8> {
    _ = member.ticket.segment.map(|segment| supervised.witness.begin(segment));
    let running = News::Running(Place { host: host(), pid: supervised.job.top.as_raw(), rank: member.rank });
    _ = annex.environment.map(|first| member.hub.first_environment.set(first));
    if annex.has_library {
        member.hub.tell_when_library_is_ready(running)
    } else {
        member.hub.tell(running)
    }
    let watch = Watch::begin(supervised, notices, member.hub.clone(), None, member.sender.clone())?;
    input.clone().map_or(Ok(()), |input| spawn("input", move || input.relay()))?;
    Rank { member, watch, input, channels: annex.channels }.run()
}

impl Rank {
    fn run(&self) -> Result<u8> {
        let (Self { member, watch, .. }, mut checkpointer) = (self, Checkpointer::default());
        loop {
            match member.next(if watch.is_terminating() { HOLD } else { Duration::MAX }) {
                Some(Event::Terminate) if member.is_joined() => member.hub.tell(News::Signalled),
                None | Some(Event::Terminate | Event::Order(_, Order::Release)) => watch.pass_on_termination(),
                Some(Event::Order(_, Order::Pulse)) => {
                    let mut pulse = watch.pulse();
                    _ = pulse.suspect.as_mut().map(|(_, failure)| failure.rank = Some(member.rank));
                    member.answer(Report { pulse, ..Report::default() })
                }
                Some(Event::Order(_, Order::End)) => return Ok(self.stop()),
                Some(Event::Order(_, Order::Answer(step, is_saved))) => {
                    _ = (step == member.ticket.step).then(|| watch.calls.answer(is_saved))
                }
                Some(Event::Called(_)) => member.hub.tell(News::Called(member.hub.has_unfinalized_library())),
                Some(Event::Order(_, Order::Weigh)) => member.answer(Report {
                    totals: Totals { memory_bytes: watch.job.weigh(), ..Totals::default() },
                    ..Report::default()
                }),
                Some(Event::Order(_, Order::Prepare(plan))) => match self.save(&mut checkpointer, plan) {
                    Ok(()) if plan.stops => return Ok(self.stop()),
                    Ok(()) => {}
                    Err(error) => {
                        let error = if watch.job.is_running() { error } else { Busy("it has ended".into()).into() };
                        member.answer(Report { failure: Some(Failure::of(member.rank, &error)), ..Report::default() })
                    }
                },
                Some(Event::Order(_, Order::Abandon(Some(segment)))) => lock(&watch.witness).begin(segment),
                Some(Event::Order(..)) => member.answer(Report::default()),
                Some(Event::Unprotected(cause)) => {
                    member.hub.tell(News::Unprotected(format!("rank {}: {cause}", member.rank)))
                }
                Some(Event::Ended(status)) => self.end(status),
                Some(Event::Orphaned) => {
                    end_descendants();
                    member.rescue_job();
                    std::thread::sleep(DEFERENCE);
                    bail!("rank {} is ended, since it has lost the job's supervisor", member.rank);
                }
                Some(_) => {}
            }
        }
    }

    fn stop(&self) -> u8 {
        remove_guests_files(&self.watch.job);
        end_descendants();
        self.member.answer(Report::default());
        self.member.await_end();
        crate::STOPPED
    }

    fn end(&self, status: Option<ExitStatus>) -> ! {
        let (Self { member, watch, .. }, status) = (self, status.unwrap_or(ExitStatus::from_raw(libc::SIGKILL)));
        // The shim's last word may still be on its way.
        member.hub.await_libraries(LAST_WORD);
        // An MPI launcher must hear of a failure at once, since the other ranks may be waiting for this one.
        let is_orderly = |code: &i32| {
            !member.hub.has_unfinalized_library()
                && (*code == 0 || environment::mpi_place().is_none() || member.hub.has_had_library())
        };
        // One that its launcher has signalled has not failed by itself.
        if !status.success()
            && !watch.is_terminating()
            && lock(&watch.relayed).is_none_or(|(_, when)| when.elapsed() > HOLD)
        {
            watch.report_death(status, status.code().filter(is_orderly).is_none());
        }
        match status.code().filter(is_orderly) {
            Some(code) => {
                watch.keeper.order(ckpt_restart::Order::Leave);
                let legacy = lock(&watch.witness)
                    .bequeath(&watch.job)
                    .inspect_err(|error| alert(format_args!("rank {}: {error:#}", member.rank)));
                member.hub.retire(News::Ended(member.rank, code as u8, legacy.unwrap_or_default()));
                member.depot.iter().for_each(Counter::leave);
            }
            None => {
                member.hub.tell(News::Lost(supervisor::shown(status)));
                end_descendants()
            }
        }
        member.leave();
        super::end_like(status)
    }

    fn save(&self, checkpointer: &mut Checkpointer, plan: Plan) -> Result<()> {
        let (Self { member, watch, .. }, meter, began) = (self, Meter::default(), Instant::now());
        let depot = member.depot.as_ref().context("it has no depot")?;
        let turn = Turn { rank: self, sharers: plan.sharers, annex: Mutex::default() };
        let commit = |writer: Writer, Taken { mut image, pause }| {
            watch.approve(&mut image, plan, began)?;
            image.annex = Some(minicbor::to_vec(&*lock(&turn.annex))?.into());
            let totals = Totals::of(&image, pause);
            depot.hand_in(plan, Ok(writer.finish(member.rank, &image.encode()?)?))?;
            let (notes, private) = (supervisor::warnings(&image).collect(), image.private_objects());
            let report = Report { totals, notes, private, ..Report::default() };
            if !plan.stops {
                member.answer(report);
                return Ok(());
            }
            member.meet(report).map(|_| remove_guests_files(&watch.job))
        };
        let (then, segment) = (if plan.stops { Then::Stop } else { Then::RunOn }, plan.segment);
        let company = watch.calls.around(&turn, plan.callers == Some(member.ticket.step));
        let occasion = Occasion { then, segment, meter: &meter, company: &company };
        let taken =
            checkpointer.take((&watch.job, &watch.witness), occasion, &|| (), depot.writer(plan, &member.dir)?, commit);
        // The depot knows which level is at fault.
        taken.or_else(|error| match error.is::<ckpt_storage::Error>() {
            true => depot.hand_in(plan, Err(format!("{error:#}"))),
            false => Err(error),
        })
    }
}

/// An MPI library removes its shared memory only when it is finalized.
fn remove_guests_files(job: &ckpt_core::capture::Job) {
    let areas = ckpt_core::proc::descendants(job.keeper)
        .into_iter()
        .flat_map(|process| ckpt_core::proc::areas(process, "maps"))
        .flatten();
    let shared = areas.filter(|area| {
        area.shared && ckpt_abi::mpi::GUEST.contains(&area.span.start) && area.name.starts_with("/dev/shm")
    });
    shared.for_each(|area| _ = std::fs::remove_file(&area.name));
}

/// A rank's part in one checkpoint.
struct Turn<'a> {
    rank: &'a Rank,
    sharers: usize,
    annex: Mutex<Annex>,
}

impl Company for Turn<'_> {
    fn sharers(&self) -> usize {
        self.sharers
    }

    fn prepared(&self) -> Result<()> {
        self.rank.member.meet(Report::default()).map(drop)
    }

    fn frozen(&self, witness: &Mutex<Witness>) -> Result<()> {
        let Rank { member, input, channels, .. } = self.rank;
        if member.ranks > 1 && !member.hub.has_had_library() {
            super::foreign::refuse_in(self.rank.watch.job.keeper)?;
        }
        streams::await_daemon(host() != member.ticket.node)?;
        let mut paths = lock(witness).doubtful_inputs(member.ticket.job.began).collect();
        let written = loop {
            match member.meet(Report { paths, ..Report::default() })? {
                Order::Claim(doubtful) => {
                    paths = doubtful.into_iter().filter(|path| lock(witness).has_written(path)).collect()
                }
                Order::Copy(written) => break written,
                _ => return Err(CalledOff.into()),
            }
        };
        written.iter().for_each(|path| lock(witness).written_elsewhere(path));
        let input =
            input.as_ref().map(|input| input.unread()).transpose()?.map(|(bytes, has_ended)| (bytes.into(), has_ended));
        *lock(&self.annex) = Annex {
            channels: channels.clone(),
            input,
            has_library: member.hub.has_unfinalized_library(),
            environment: Some(member.hub.inherited_environment()),
        };
        Ok(())
    }

    fn copied(&self, _: Then) -> Result<()> {
        self.rank.member.meet(Report::default()).map(drop)
    }
}

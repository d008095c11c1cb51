//! What a rank reports, and does, to bring the job to a state that can be saved. The gate is closed throughout.

use crate::dialect::Handle;
use crate::objects::{Object, Recipe, Team};
use crate::requests::{Phase, Request, Work};
use crate::state::Mpi;
use ckpt_mpi_coord::{Pace, Standing, Tally, TeamId};
use std::time::{Duration, Instant};

/// How long a rank goes on draining after the last message, before it reports.
const LULL: Duration = Duration::from_micros(300);

fn is_unfinished(request: &Request) -> bool {
    match request.work {
        Work::Matched(_, None) => true,
        Work::Collective(_) | Work::Other(_) | Work::Standing(..) => request.phase == Phase::Running,
        _ => request.is_cancelled,
    }
}

/// Teams of different launches may have the same id.
fn salted(id: TeamId, step: u64) -> TeamId {
    id ^ crate::objects::digest(step)
}

impl Mpi {
    fn teams(&self) -> impl Iterator<Item = &Team> {
        self.objects.iter().filter_map(|(_, object)| object.team.as_ref())
    }

    fn received(&self) -> u64 {
        self.teams().map(|team| team.received).sum()
    }

    /// What this rank must get past before it can be saved.
    pub fn obstacle(&self) -> Option<String> {
        let within = |object: &Object| match &object.recipe {
            Recipe::Window(window) if window.has_open_epoch() => Some("an epoch of one-sided communication"),
            Recipe::File(file) if file.is_split => Some("a split collective on a file"),
            _ => object.team.as_ref().filter(|team| team.partitions.unready > 0).map(|_| "a partitioned send"),
        };
        let place =
            self.blocked.first().copied().or_else(|| self.objects.iter().find_map(|(_, object)| within(object)));
        place.map(|place| format!("rank {} is in {place}", self.rank))
    }

    pub fn tally(&self, step: u64) -> Tally {
        let has_work = |object: &Object| match &object.recipe {
            Recipe::Window(window) => window.needs_flush(),
            Recipe::File(file) => file.is_dirty,
            _ => false,
        };
        let unfinished = self.requests.iter().filter(|(_, request)| is_unfinished(request)).count()
            + self.objects.iter().filter(|(_, object)| has_work(object)).count();
        let mut tally = Tally {
            sent: self.teams().map(|team| team.sent).sum(),
            received: self.received(),
            unfinished: unfinished as u64,
            synchronous: self.mail.unmatched(),
            occupied: self.is_occupied().into(),
            obstacle: self.obstacle(),
            refusal: self.refusal.clone(),
            ..Tally::default()
        };
        for team in self.teams() {
            tally.add_team(salted(team.id, step), Standing::of(&team.progress, team.size, self.rank as u32));
        }
        tally
    }

    pub fn run_to(&mut self, targets: &[(TeamId, u64)], is_lenient: bool, step: u64) {
        let mut own: Vec<_> = targets.iter().map(|(id, target)| (salted(*id, step), *target)).collect();
        own.sort_unstable();
        let teams = self.teams().map(|team| (team.id, team.progress));
        self.pace = Some(Pace::new(&own, is_lenient, teams));
    }

    /// Finds out which requests are complete.
    pub fn test_all(&mut self) {
        let running = self.select(|request| request.phase == Phase::Running || request.parts != [None; 2]);
        self.poll_many(running.into_iter());
        let (running, complete) = self
            .abandoned
            .iter()
            .partition(|index| matches!(self.requests[**index].phase, Phase::Running | Phase::Waiting));
        self.abandoned = running;
        complete.into_iter().for_each(|index| self.remove_request(index));
    }

    pub fn drain(&mut self) {
        self.announce_synchronous();
        let mut last = Instant::now();
        while last.elapsed() < LULL {
            let before = self.received();
            self.test_all();
            self.collect();
            if self.received() != before {
                last = Instant::now();
            }
        }
        let is_quiet = !self.requests.iter().any(|(_, request)| is_unfinished(request));
        for handle in self.objects.iter().map(|(index, _)| Handle::of(index)).collect::<Vec<_>>() {
            self.flush_window(handle);
            _ = is_quiet.then(|| self.note_file(handle));
        }
    }
}

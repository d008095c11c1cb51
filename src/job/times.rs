//! Stored times are added up and printed, so absurd ones are refused as they are read.

use super::{Record, Summary};
use ckpt_policy::Interval;
use ckpt_restart::Damaged;
use std::time::{Duration, SystemTime};

const LONGEST: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);

pub fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

pub fn check(what: &str, times: impl IntoIterator<Item = Duration>) -> Result<(), Damaged> {
    match times.into_iter().all(|time| time <= LONGEST) {
        true => Ok(()),
        false => Err(Damaged(format!("{what} has a time of more than 1,000 years"))),
    }
}

impl Record {
    pub(super) fn check_times(&self) -> Result<(), Damaged> {
        let (course, chronicle) = (&self.course, &self.chronicle);
        let interval = if let Interval::Every(interval) = self.interval { Some(interval) } else { None };
        let settings =
            [interval, course.stop_after, course.hang_timeout, course.directive.as_ref().map(|it| it.elapsed)];
        let attempts = chronicle.attempts.iter().flat_map(|it| [since_1970(it.began), it.ran, it.position]);
        let milestones =
            chronicle.milestones.iter().flat_map(|it| [since_1970(it.created), it.position, it.pause, it.save]);
        let own = [
            since_1970(self.began),
            course.input_read.map(since_1970).unwrap_or_default(),
            course.cost.save,
            course.cost.drain,
        ];
        check(
            "the job's record",
            own.into_iter().chain(settings.into_iter().flatten()).chain(attempts).chain(milestones),
        )
    }
}

impl Summary {
    pub(super) fn check_times(&self) -> Result<(), Damaged> {
        check("it", [since_1970(self.created), self.save, self.totals.pause]).and_then(|()| self.record.check_times())
    }
}

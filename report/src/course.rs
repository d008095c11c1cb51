//! A story laid out along a time that never runs backwards. Times and work are in seconds.

use crate::{Attempt, Checkpoint, Story};
use std::time::SystemTime;

pub struct Course<'a> {
    pub legs: Vec<Leg<'a>>,
    pub marks: Vec<Mark<'a>>,
    pub clock: Clock,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub time: f64,
    pub work: f64,
}

pub struct Leg<'a> {
    pub attempt: &'a Attempt,
    pub start: Point,
    pub end: Point,
    /// How much of its work, up to its end, a later attempt went back behind.
    pub lost: f64,
}

pub struct Mark<'a> {
    pub checkpoint: &'a Checkpoint,
    pub at: Point,
}

#[derive(Default)]
pub struct Clock {
    pub origin: Option<SystemTime>,
    pub elapsed: f64,
    pub has_stepped_back: bool,
    last: Option<SystemTime>,
}

impl Clock {
    /// Across a step backwards, the work done since the last reading is the only measure of the time.
    fn read(&mut self, now: SystemTime, worked: f64) -> f64 {
        self.origin.get_or_insert(now);
        let passed = now.duration_since(self.last.replace(now).unwrap_or(now));
        self.has_stepped_back |= passed.is_err();
        self.elapsed += passed.map_or(worked.max(0.0), |passed| passed.as_secs_f64());
        self.elapsed
    }
}

impl<'a> Course<'a> {
    pub fn of(story: &'a Story) -> Self {
        let mut attempts: Vec<_> = story.attempts.iter().collect();
        attempts.sort_by_key(|attempt| attempt.number);
        let mut checkpoints: Vec<_> = story.checkpoints.iter().collect();
        checkpoints.sort_by_key(|checkpoint| (checkpoint.attempt, checkpoint.id));
        let mut checkpoints = checkpoints.into_iter().peekable();

        let mut course = Course { legs: Vec::new(), marks: Vec::new(), clock: Clock::default() };
        for attempt in attempts {
            while let Some(orphan) = checkpoints.next_if(|checkpoint| checkpoint.attempt < attempt.number) {
                course.mark(orphan, None);
            }
            let start = Point { time: course.clock.read(attempt.began, 0.0), work: attempt.position.as_secs_f64() };
            let mut last = start;
            while let Some(own) = checkpoints.next_if(|checkpoint| checkpoint.attempt == attempt.number) {
                last = course.mark(own, Some(last));
            }
            // Reckoned from the last checkpoint, since not all of an attempt's time is running time.
            let time = course.clock.read(attempt.ended, 0.0);
            let end = Point { time, work: last.work + (time - last.time) };
            course.legs.push(Leg { attempt, start, end, lost: 0.0 });
        }
        for orphan in checkpoints {
            course.mark(orphan, None);
        }
        let mut kept = f64::INFINITY;
        for leg in course.legs.iter_mut().rev() {
            leg.lost = (leg.end.work - kept.max(leg.start.work)).max(0.0);
            kept = kept.min(leg.start.work);
        }
        course
    }

    fn mark(&mut self, checkpoint: &'a Checkpoint, last: Option<Point>) -> Point {
        let work = checkpoint.position.as_secs_f64();
        let at = Point { time: self.clock.read(checkpoint.created, last.map_or(0.0, |last| work - last.work)), work };
        self.marks.push(Mark { checkpoint, at });
        at
    }

    /// The leg's way from its start through its checkpoints to its end.
    pub fn points_of(&self, leg: &Leg) -> Vec<Point> {
        [leg.start].into_iter().chain(self.marks_of(leg).map(|mark| mark.at)).chain([leg.end]).collect()
    }

    /// The part of that way which was done again.
    pub fn lost_points_of(&self, leg: &Leg) -> Vec<Point> {
        let kept = (leg.end.work - leg.lost).max(0.0);
        let mut points = self.points_of(leg);
        let Some(last_kept) = points.iter().rposition(|point| point.work <= kept) else { return points };
        let mut lost = points.split_off(last_kept);
        if let [from, to, ..] = lost[..] {
            let share = (kept - from.work) / (to.work - from.work);
            lost[0] = Point { time: from.time + share * (to.time - from.time), work: kept };
        }
        lost
    }

    pub fn marks_of(&self, leg: &Leg) -> impl Iterator<Item = &Mark<'a>> {
        self.marks.iter().filter(|mark| mark.checkpoint.attempt == leg.attempt.number)
    }

    /// The furthest that a restart began. A sum would count early work once for each restart, and outgrow the job.
    pub fn saved(&self) -> f64 {
        self.legs.iter().map(|leg| leg.start.work).fold(0.0, f64::max)
    }

    pub fn lost(&self) -> f64 {
        self.legs.iter().map(|leg| leg.lost).sum()
    }

    pub fn pause(&self) -> f64 {
        self.marks.iter().map(|mark| mark.checkpoint.pause.as_secs_f64()).sum()
    }
}

//! The first supervisor's part in a checkpoint.

use super::{Held, Reason, Supervisor};
use crate::control::Asker;
use crate::job::owner::host;
use crate::job::{Checkpoint, Summary, Totals};
use crate::levels::shelf::LocalFailure;
use crate::output::{Progress, alert, event};
use crate::ranks::conductor::{Conductor, PAUSES, Wedged};
use crate::ranks::protocol::{Order, Plan};
use anyhow::Result;
use ckpt_core::capture::{Occasion, Taken, Then};
use ckpt_core::contents::Meter;
use ckpt_core::image::Image;
use ckpt_core::lock;
use ckpt_core::types::Busy;
use ckpt_storage::Writer;
use std::time::{Duration, Instant, SystemTime};

/// How long a job that is in a passing state is given to leave it.
const RETRY_FOR: Duration = Duration::from_secs(3);

/// What the user should know of a checkpoint.
pub fn warnings(image: &Image) -> impl Iterator<Item = String> {
    image.unprotected_files().map(|path| {
        format!(
            "{} is open for update and too large to store; if the job changes it in place, a restart is refused",
            path.display()
        )
    })
}

impl Supervisor {
    /// Whatever fails, the job runs on.
    pub(super) fn save(&mut self, reason: Reason, asker: Option<&Asker>) -> Result<Checkpoint> {
        let (watch, steps) = (self.watch.clone(), self.steps.clone());
        let retries = self.may_retry();
        let (check, say) = (
            || watch.check_running().and_then(|()| steps.check_sound(retries)),
            |note: &str| (event(note), asker.map(|asker| asker.note(note))).0,
        );
        let mut conductor = Conductor::new(&steps, self.record.began, &check, &say);
        conductor.hang_timeout = self.record.course.hang_timeout.filter(|_| !self.debugs);
        conductor.is_relayed = watch.job.relays().next().is_some();
        let (mut busy_since, mut delay, mut avoids_local) = (None, Duration::from_millis(2), false);
        let mut pause = PAUSES[0];
        loop {
            self.segment += 1;
            let (stops, answers_sigterm) = (self.then(reason) == Then::Stop, reason == Reason::Terminated);
            let (segment, id, nonce) = (self.segment, self.vault.next_id(), rand::random());
            let plan = Plan {
                segment,
                stops,
                answers_sigterm,
                sharers: 1,
                id,
                nonce,
                avoids_local,
                callers: if let Reason::Called(step) = reason { Some(step) } else { None },
            };
            let error = match self.try_to_save(plan, reason, asker, &conductor) {
                Ok(checkpoint) => return Ok(checkpoint),
                Err(error) => error,
            };
            self.vigil.is_wedged |= error.is::<Wedged>();
            if !self.vigil.is_wedged {
                conductor.abandon(&watch.witness);
            }
            self.vault.abandon(plan);
            if error.is::<Held>() {
                conductor.wait_for(&error.to_string()).and_then(|()| check())?;
                std::thread::sleep(pause);
                (pause, busy_since) = ((2 * pause).min(PAUSES[1]), None);
            } else if error.is::<LocalFailure>() && !avoids_local {
                (avoids_local, busy_since) = (true, None);
            } else if !error.is::<Busy>() || busy_since.get_or_insert_with(Instant::now).elapsed() >= RETRY_FOR {
                return Err(error);
            }
            std::thread::sleep(delay);
            delay = (delay * 2).min(RETRY_FOR / 10);
        }
    }

    fn try_to_save(
        &self,
        plan: Plan,
        reason: Reason,
        asker: Option<&Asker>,
        conductor: &Conductor,
    ) -> Result<Checkpoint> {
        let Self { dir, watch, record, warned, vault, .. } = self;
        conductor.prepare(plan)?;
        let (began, created, meter, begun) = (Instant::now(), SystemTime::now(), Meter::default(), vault.begin(plan)?);
        let ((invitation, descriptors), is_local) = (begun.invite(1)?, begun.is_local);
        let commit = |writer: Writer, Taken { mut image, pause }| {
            watch.approve(&mut image, plan, began)?;
            let (part, (mut totals, steps, notes)) = (writer.finish(0, &image.encode()?)?, conductor.stored()?);
            warnings(&image).chain(notes).filter(|warning| lock(warned).insert(warning.clone())).for_each(alert);
            totals.add(Totals::of(&image, pause));
            let summary = Summary {
                created,
                totals,
                steps,
                shards: Vec::new(),
                nonce: plan.nonce,
                host: host(),
                save: Duration::ZERO,
                by_hand: matches!(reason, Reason::Asked { .. } | Reason::Called(_)),
                segment: plan.segment,
                record: record.clone(),
                is_local,
                sealed: None,
            };
            let checkpoint = vault.commit(begun, part, summary, began)?;
            if !plan.stops {
                return Ok(checkpoint);
            }
            // The launchers, and with them the depots, last only as long as the job's own processes.
            _ = conductor.ask(Order::Stop);
            let drained = vault.finish(false).inspect_err(|error| self.tell(asker, &format!("{error:#}")));
            Ok(drained.ok().flatten().unwrap_or(checkpoint))
        };
        let progress = Progress::new("saving", began);
        let tick = || {
            let (done, total) = meter.read();
            // Whoever asked shows the progress, perhaps on the same terminal.
            asker.map_or_else(|| progress.update(done, total), |asker| asker.progress(done, total));
        };
        let company = watch.calls.around(conductor, plan.callers == Some(0));
        let occasion = Occasion { then: self.then(reason), segment: plan.segment, meter: &meter, company: &company };
        let writer = Writer::join(&invitation, descriptors, &dir.access)?;
        let taken = lock(&self.checkpointer).take((&watch.job, &watch.witness), occasion, &tick, writer, commit);
        taken.map_err(
            |error| if error.is::<ckpt_storage::Error>() { vault.failed((plan.id, is_local), error) } else { error },
        )
    }

    fn tell(&self, asker: Option<&Asker>, note: &str) {
        alert(note);
        _ = asker.map(|asker| asker.note(note));
    }
}

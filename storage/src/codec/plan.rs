//! Choosing how to encode a chunk.
//!
//! A trial on a sample finds the best plan, but takes longer than encoding a chunk of numbers does. So the plan is
//! kept for the following chunks, as long as a much cheaper look says that they are of the same kind.

use super::words::{self, MAX_ORDER};
use super::{Coder, Plan, Width};

/// The sample is made of a few long runs, so that zstd finds repeats in it as it does in the chunk.
const SAMPLE_RUNS: usize = 4;
const RUN_BYTES: usize = 4 << 10;
/// A chunk that is not much longer than the sample is not worth a trial.
const MIN_PLANNED_BYTES: usize = 2 * SAMPLE_RUNS * RUN_BYTES;
/// A plan serves at most so many chunks, which bounds the loss where the look misses a change.
const MAX_USES: u32 = 32;
/// zstd is charged one byte for so many that it has to work through, so that a faster plan wins a near tie.
const ZSTD_CHARGE_ONE_IN: usize = 16;
/// Chunks are of different kinds if a trait differs by more than this.
const MAX_DRIFT: f32 = 0.125;

const WIDTHS: [Width; 2] = [Width::Four, Width::Eight];

#[derive(Default)]
pub(super) struct Planner {
    latest: Option<(Look, Plan)>,
    uses: u32,
    sample: Vec<u8>,
}

impl Planner {
    pub fn choose(&mut self, plain: &[u8], coder: &mut Coder) -> Plan {
        if plain.len() < MIN_PLANNED_BYTES {
            return Plan::Whole;
        }
        let look = Look::at(plain);
        self.uses += 1;
        match &self.latest {
            Some((earlier, plan)) if self.uses < MAX_USES && look.resembles(earlier) => *plan,
            _ => {
                let plan = self.trial(plain, &look, coder);
                (self.latest, self.uses) = (Some((look, plan)), 0);
                plan
            }
        }
    }

    /// zstd may pay on a plane of the sample, and not on that of a whole chunk.
    pub fn learn(&mut self, useful: Plan) {
        if let (Some((_, plan)), Plan::Planes { .. }) = (&mut self.latest, useful) {
            *plan = useful;
        }
    }

    fn trial(&mut self, plain: &[u8], look: &Look, coder: &mut Coder) -> Plan {
        self.sample.clear();
        for part in words::middles(plain.as_chunks::<8>().0, SAMPLE_RUNS, RUN_BYTES / 8) {
            self.sample.extend(part.as_flattened());
        }
        // Differences are judged by their size, which says nothing of the repeats that they destroy in an array of
        // objects. So the words as they are get a trial too, unless the data is clearly smooth.
        let planes = WIDTHS.into_iter().zip(look.orders).flat_map(|(width, order)| {
            let orders = if order < 2 { 0..=1 } else { order..=order };
            orders.map(move |order| Plan::Planes { width, order, zstd: u8::MAX })
        });
        let charge = self.sample.len() / ZSTD_CHARGE_ONE_IN;
        let costs = planes.chain([Plan::Whole]).map(|plan| {
            let (stored, plan) = coder.encode(plan, &self.sample);
            let charge = match plan {
                Plan::Raw => 0,
                Plan::Whole => charge,
                Plan::Planes { width, zstd, .. } => charge * zstd.count_ones() as usize / width as usize,
            };
            (stored.len() + charge, plan)
        });
        costs.min_by_key(|&(cost, _)| cost).map_or(Plan::Whole, |(_, plan)| plan)
    }
}

/// What a few hundred bytes tell of a chunk.
struct Look {
    /// The most promising order for each of `WIDTHS`.
    orders: [usize; 2],
    /// Each from 0 to 1: the share of byte values that occur, and for each width the share of a word's bits that it
    /// needs as it is and at the most promising order.
    traits: [f32; 5],
}

impl Look {
    fn at(plain: &[u8]) -> Self {
        let mut seen = [false; 256];
        for &byte in words::middles(plain, 16, 32).flatten() {
            seen[usize::from(byte)] = true;
        }
        let values = seen.iter().filter(|&&seen| seen).count() as f32 / seen.len() as f32;
        let [four, eight] = [words::density_by_order::<4>(plain), words::density_by_order::<8>(plain)];
        let best = |density: [f32; _]| (0..=MAX_ORDER).min_by(|&a, &b| density[a].total_cmp(&density[b])).unwrap_or(0);
        let orders = [four, eight].map(best);
        Self { orders, traits: [values, four[0], four[orders[0]], eight[0], eight[orders[1]]] }
    }

    fn resembles(&self, other: &Self) -> bool {
        self.traits.iter().zip(other.traits).all(|(this, that)| (this - that).abs() <= MAX_DRIFT)
    }
}

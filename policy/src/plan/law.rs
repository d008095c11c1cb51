//! How long a job runs before it fails.

use super::peak;
use std::time::Duration;

/// Ten thousand years, in seconds: as good as never, and still safe to add to a clock.
pub(super) const LONGEST: f64 = 3.2e11;
const SHORTEST: f64 = 0.001;
/// A shape beyond these comes from a flaw in the record, such as failures at fixed times.
const SHAPES: [f64; 2] = [0.25, 3.0];
/// With fewer failures, the likelihood ratio is too often large by chance.
const FAILURES_FOR_SHAPE: f64 = 8.0;
/// The gain in log-likelihood that chance gives once in a hundred times.
const SIGNIFICANT: f64 = 3.32;

/// A Weibull law, which is exponential when its shape is 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Law {
    mean: f64,
    shape: f64,
}

/// A stretch of running, which is censored unless it has `failed`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Spell {
    pub seconds: f64,
    pub nodes: f64,
    pub failed: bool,
}

impl Default for Law {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(24 * 3600))
    }
}

impl Law {
    pub fn exponential(mtbf: Duration) -> Self {
        Self::new(mtbf.as_secs_f64(), 1.0)
    }

    pub fn weibull(mtbf: Duration, shape: f64) -> Self {
        Self::new(mtbf.as_secs_f64(), if shape.is_nan() { 1.0 } else { shape })
    }

    fn new(mean: f64, shape: f64) -> Self {
        Self { mean: mean.clamp(SHORTEST, LONGEST), shape: shape.clamp(SHAPES[0], SHAPES[1]) }
    }

    pub fn mtbf(self) -> Duration {
        Duration::from_secs_f64(self.mean)
    }

    /// Below 1, failures come in bursts; above 1, they come more evenly than by chance.
    pub fn shape(self) -> f64 {
        self.shape
    }

    fn scale(self) -> f64 {
        self.mean / libm::tgamma(1.0 + 1.0 / self.shape)
    }

    /// Learns from the spells that a job has run, each with whether it ended in a failure. The present one counts too.
    ///
    /// The prior is log-normal, since it may be wrong by orders of magnitude: the usual gamma prior would count as a
    /// day without failures, which a job that fails hourly takes dozens of failures to outweigh.
    pub fn of_job(spells: &[(Duration, bool)], prior: Self) -> Self {
        let spell = |&(time, failed): &(Duration, bool)| Spell { seconds: time.as_secs_f64(), nodes: 1.0, failed };
        let sample = Sample::new(spells.iter().filter(|(time, failed)| *failed || !time.is_zero()).map(spell));
        if sample.logs.is_empty() {
            return prior;
        }
        let shape = sample.shape(prior.shape);
        let expected = sample.exposure(shape) / Self::new(prior.mean, shape).scale().powf(shape);
        let posterior = |log: f64| -sample.failures * shape * log - expected * (-shape * log).exp() - log * log / 2.0;
        Self::new(prior.mean * peak(-40.0, 40.0, posterior).exp(), shape)
    }

    /// By maximum likelihood, for a job on `nodes` nodes, any of which can end it.
    pub(super) fn fit(spells: &[Spell], nodes: f64, may_be_weibull: bool) -> Option<Self> {
        let sample = Sample::new(spells.iter().copied());
        let shape = if may_be_weibull { sample.shape(1.0) } else { 1.0 };
        let scale = (sample.exposure(shape) / (sample.failures * nodes)).powf(1.0 / shape);
        (sample.failures > 0.0).then(|| Self::new(scale * libm::tgamma(1.0 + 1.0 / shape), shape))
    }

    /// The law of `share` times as many failures. Both a random part of a stream of failures and a mixture of several
    /// are closer to exponential than it is, so the shape is the one that matches the smaller excess of variance.
    pub(super) fn thinned(self, share: f64) -> Self {
        if self.shape == 1.0 || share == 1.0 {
            return Self::new(self.mean / share, self.shape);
        }
        let excess = |shape: f64| libm::tgamma(1.0 + 2.0 / shape) / libm::tgamma(1.0 + 1.0 / shape).powi(2) - 2.0;
        let wanted = excess(self.shape) * share.min(1.0 / share);
        Self::new(self.mean / share, peak(SHAPES[0], SHAPES[1], |shape| -(excess(shape) - wanted).abs()))
    }

    /// How many whole periods a job completes before it fails, on average.
    pub(super) fn periods(self, period: f64) -> f64 {
        const TERMS: u32 = 12;
        if self.shape == 1.0 {
            return 1.0 / (period / self.mean).exp_m1();
        }
        let step = period / self.scale();
        let (mut sum, mut hazard) = (0.0, 0.0);
        for count in 1..=TERMS {
            hazard = (f64::from(count) * step).powf(self.shape);
            sum += (-hazard).exp();
            if hazard > 40.0 {
                return sum;
            }
        }
        // The sum may have millions of terms more. Euler and Maclaurin's formula gives them from the integral of the
        // survival function, which is the mean less an incomplete gamma series.
        let (mut series, mut term, mut divisor) = (0.0, 1.0, 1.0 / self.shape);
        while term > series * f64::EPSILON {
            series += term;
            divisor += 1.0;
            term *= hazard / divisor;
        }
        let (last, survival) = (f64::from(TERMS), (-hazard).exp());
        let integral = (self.mean / period - last * survival * series).max(0.0);
        sum + integral - survival * (0.5 - self.shape * hazard / (12.0 * last))
    }
}

struct Sample {
    /// The logarithm of each spell's length, and its nodes.
    logs: Vec<(f64, f64)>,
    failures: f64,
    sum_of_failed_logs: f64,
}

impl Sample {
    fn new(spells: impl Iterator<Item = Spell>) -> Self {
        let mut sample = Self { logs: Vec::new(), failures: 0.0, sum_of_failed_logs: 0.0 };
        for Spell { seconds, nodes, failed } in spells {
            // Records count whole seconds, and a spell of none would decide the shape alone.
            let log = seconds.max(1.0).ln();
            sample.logs.push((log, nodes));
            if failed {
                sample.failures += 1.0;
                sample.sum_of_failed_logs += log;
            }
        }
        sample
    }

    fn exposure(&self, shape: f64) -> f64 {
        self.logs.iter().map(|(log, nodes)| nodes * (shape * log).exp()).sum()
    }

    /// The likeliest shape if it explains the spells significantly better than `assumed` does.
    fn shape(&self, assumed: f64) -> f64 {
        if self.failures < FAILURES_FOR_SHAPE {
            return assumed;
        }
        let likelihood =
            |shape: f64| self.failures * (shape / self.exposure(shape)).ln() + shape * self.sum_of_failed_logs;
        let best = peak(SHAPES[0], SHAPES[1], likelihood);
        if likelihood(best) - likelihood(assumed) > SIGNIFICANT { best } else { assumed }
    }
}

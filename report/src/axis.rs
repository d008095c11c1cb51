//! Scales from zero, with round ticks in a unit that suits their range.

/// As many labels as fit across a phone.
const MOST_STEPS: f64 = 7.5;

const TIMES: [(&str, f64); 5] =
    [("milliseconds", 1e-3), ("seconds", 1.0), ("minutes", 60.0), ("hours", 3600.0), ("days", 86400.0)];
const SIZES: [(&str, f64); 6] =
    [("bytes", 1.0), ("KiB", KI), ("MiB", KI * KI), ("GiB", MI * KI), ("TiB", MI * MI), ("PiB", MI * MI * KI)];
const KI: f64 = 1024.0;
const MI: f64 = KI * KI;

pub struct Axis {
    pub unit: &'static str,
    unit_size: f64,
    /// In units, as is `step`.
    top: f64,
    step: f64,
}

impl Axis {
    pub fn seconds(values: impl IntoIterator<Item = f64>) -> Self {
        Self::new(values, &TIMES)
    }

    pub fn bytes(values: impl IntoIterator<Item = f64>) -> Self {
        Self::new(values, &SIZES)
    }

    fn new(values: impl IntoIterator<Item = f64>, units: &[(&'static str, f64)]) -> Self {
        let most = values.into_iter().fold(units[0].1, f64::max);
        let &(unit, unit_size) = units.iter().rfind(|(_, size)| most >= 2.0 * size).unwrap_or(&units[0]);
        let top = most / unit_size;
        let least = top / MOST_STEPS;
        let decade = 10f64.powf(least.log10().floor());
        let step = decade * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * decade >= least).unwrap_or(10.0);
        Axis { unit, unit_size, top, step }
    }

    /// Extends it to end on a tick.
    pub fn rounded(self) -> Self {
        Axis { top: (self.top / self.step).ceil() * self.step, ..self }
    }

    pub fn percent(&self, value: f64) -> f64 {
        100.0 * value / self.unit_size / self.top
    }

    /// Each tick's place in percent, and its label.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        // The margin keeps a last tick that division leaves just short of whole.
        (0..=(self.top / self.step + 1e-9) as u32).map(|index| {
            let value = f64::from(index) * self.step;
            (100.0 * value / self.top, format!("{value:.*}", usize::from(self.step < 1.0 && index > 0)))
        })
    }
}

//! Lengths of time, as people and schedulers write them.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// Reads `90s`, `1h30m`, `01:30:00` or `2-00:00:00`.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.parse::<f64>().is_ok() {
        return Err(format!("a bare number could be seconds or minutes; write {text}s or {text}m"));
    }
    // `M` would be months, which nobody means.
    let time = if text.contains(':') { clock(text) } else { humantime::parse_duration(&text.to_lowercase()).ok() };
    match time {
        None => Err("write it like 90s, 10m, 1h30m or 01:30:00".into()),
        Some(time) if time.is_zero() || time > LONGEST => Err("it must be more than zero, and at most a year".into()),
        Some(time) => Ok(time),
    }
}

/// Two fields are refused: Slurm reads them as minutes and seconds, LSF as hours and minutes.
fn clock(text: &str) -> Option<Duration> {
    let (days, rest) = text.split_once('-').unwrap_or(("0", text));
    let fields = [days].into_iter().chain(rest.split(':')).map(|field| field.parse::<u32>().ok().map(u64::from));
    let [days, hours, minutes @ 0..60, seconds @ 0..60] = fields.collect::<Option<Vec<_>>>()?[..] else { return None };
    Some(Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_time() {
        for text in ["5400s", "90m", "90M", "1h30m", "1h 30min", "1.5h", "01:30:00", "0-1:30:00", " 90m\r\n"] {
            assert_eq!(parse(text), Ok(Duration::from_secs(5400)), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_absurd_is_refused() {
        for text in ["60", "1.5", "10:00", "1:60:00", "0s", "-5s", "", "soon", "2y", "99999999999999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

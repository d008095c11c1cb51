//! Points in time, as Slurm, people and spreadsheets write them.

use anyhow::{Result, bail, ensure};
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::{strtime, temporal::Pieces};

pub(super) const DAY: i64 = 86_400;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
/// 1970, in a spreadsheet's count of days.
const SPREADSHEET_EPOCH: f64 = 25_569.0;
/// Hours east. Names that several zones share, such as CST and IST, are absent.
const ZONES: [(&str, i64); 13] = [
    ("z", 0),
    ("utc", 0),
    ("gmt", 0),
    ("cet", 1),
    ("cest", 2),
    ("eet", 2),
    ("eest", 3),
    ("est", -5),
    ("edt", -4),
    ("mst", -7),
    ("mdt", -6),
    ("pst", -8),
    ("pdt", -7),
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const DATES: [&str; 11] = [
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y",
    "%b %d %Y", "%B %d %Y",
];
const EITHER_WAY: [[&str; 4]; 2] =
    [["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y"], ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y"]];

struct Reading {
    /// With the day first, and with the month first.
    seconds: [Option<i64>; 2],
    /// What the seconds count from, unless it is UTC. Only differences matter, so one unknown zone does no harm.
    zone: Option<String>,
}

pub(super) fn is_time(text: &str) -> bool {
    read(text).is_some()
}

pub(super) fn is_clock(text: &str) -> bool {
    text.split_once(':').is_some_and(|(hour, _)| hour.len() <= 2 && hour.parse::<u8>().is_ok())
}

/// Slurm's words for what has not happened yet.
pub(super) fn is_pending(text: &str) -> bool {
    ["unknown", "none"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Reads the times of a file together, since one date may show the order of day and month in all the others.
pub(super) fn read_all(cells: &[(usize, &str)]) -> Result<Vec<Option<i64>>> {
    let mut readings = Vec::with_capacity(cells.len());
    let (mut first, mut undecided, mut proofs) = (None, None, [None; 2]);
    for &(line, text) in cells {
        if is_pending(text) || ["", "n/a", "na", "-"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            readings.push([None; 2]);
            continue;
        }
        let Some(Reading { seconds, zone }) = read(text) else {
            bail!("line {line}: `{text:.60}` is not a date and time; write it like 2026-03-04T10:00:00");
        };
        let (other, other_text, other_zone) = first.get_or_insert_with(|| (line, text, zone.clone()));
        ensure!(
            zone == *other_zone,
            "line {line}: `{text}` may not be in the time zone of `{other_text}` on line {other}; \
             give every time an offset, such as +01:00, or none"
        );
        match seconds {
            [Some(_), None] => _ = proofs[0].get_or_insert((line, text)),
            [None, Some(_)] => _ = proofs[1].get_or_insert((line, text)),
            [one, other] if one != other => _ = undecided.get_or_insert((line, text)),
            _ => {}
        }
        readings.push(seconds);
    }
    match (proofs, undecided) {
        ([Some((line, text)), Some((other, other_text))], _) => bail!(
            "line {line}: `{text}` has the day first, but `{other_text}` on line {other} the month; \
             write dates like 2026-03-04"
        ),
        ([None, None], Some((line, text))) => bail!(
            "line {line}: `{text}` could have the day or the month first, and no other date decides; \
             write dates like 2026-03-04"
        ),
        _ => Ok(readings.into_iter().map(|seconds| seconds[usize::from(proofs[1].is_some())]).collect()),
    }
}

fn read(text: &str) -> Option<Reading> {
    let text = Some(text.trim_start_matches('\'')).filter(|text| text.len() <= 80)?;
    number(text).or_else(|| iso(text)).or_else(|| words(text))
}

fn seconds(date: Date, time: Time) -> Option<i64> {
    (1971..2200).contains(&date.year()).then(|| date.to_datetime(time).duration_since(EPOCH).as_secs())
}

/// The sizes of days since 1900 and of seconds, or their fractions, since 1970 do not overlap.
fn number(text: &str) -> Option<Reading> {
    // A spreadsheet's 1.77E+09 has lost its last digits.
    let digits = Some(text).filter(|text| text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b',')))?;
    let value: f64 = digits.replace(',', ".").parse().ok()?;
    if (30_000.0..80_000.0).contains(&value) {
        let seconds = ((value - SPREADSHEET_EPOCH) * DAY as f64).round() as i64;
        return Some(Reading { seconds: [Some(seconds); 2], zone: Some(String::new()) });
    }
    let seconds = [1.0, 1e3, 1e6, 1e9].map(|unit| value / unit).into_iter().find(|value| (3e8..7e9).contains(value))?;
    Some(Reading { seconds: [Some(seconds as i64); 2], zone: None })
}

fn iso(text: &str) -> Option<Reading> {
    let pieces = Pieces::parse(text).ok()?;
    let offset = pieces.to_numeric_offset().map(|offset| i64::from(offset.seconds()));
    let seconds = seconds(pieces.date(), pieces.time().unwrap_or_default())? - offset.unwrap_or(0);
    let named = || pieces.time_zone_annotation().map(|zone| format!("{:?}", zone.kind())).unwrap_or_default();
    Some(Reading { seconds: [Some(seconds); 2], zone: offset.is_none().then(named) })
}

/// The date is what is left without the weekday, the clock and the zone, whose places vary.
fn words(text: &str) -> Option<Reading> {
    let text = text.to_lowercase();
    let (mut date, mut clock, mut zone, mut offset) = (Vec::new(), String::new(), String::new(), None);
    for word in text.split(|letter: char| letter.is_whitespace() || letter == ',').filter(|word| !word.is_empty()) {
        let signed = word.trim_start_matches("utc").trim_start_matches("gmt");
        if clock.is_empty() && is_clock(word) || ["am", "pm"].contains(&word) {
            clock += word;
        } else if let Some((_, hours)) = ZONES.iter().find(|(name, _)| *name == word) {
            offset = offset.or(Some(hours * 3600));
        } else if signed.starts_with(['+', '-']) {
            let parsed = ["%z", "%:z", "%:::z"].iter().find_map(|format| strtime::parse(format, signed).ok());
            offset = Some(parsed?.offset()?.seconds().into());
        } else if !clock.is_empty() && word.starts_with(char::is_alphabetic) && is_zone(word) {
            zone += word;
        } else if word.len() < 3 || !WEEKDAYS.iter().any(|day| day.starts_with(word)) {
            date.push(word);
        }
    }
    let time = match ["%I:%M:%S%.f%p", "%I:%M%p", "%H:%M:%S%.f", "%H:%M"] {
        _ if clock.is_empty() => Time::midnight(),
        formats => formats.iter().find_map(|format| Time::strptime(format, &clock).ok())?,
    };
    let date = date.join(" ");
    let by = |formats: &[&str]| formats.iter().find_map(|format| seconds(Date::strptime(format, &date).ok()?, time));
    let seconds = by(&DATES).map_or_else(|| EITHER_WAY.map(|formats| by(&formats)), |seconds| [Some(seconds); 2]);
    let seconds = seconds.map(|seconds| Some(seconds? - offset.unwrap_or(0)));
    (seconds != [None; 2]).then(|| Reading { seconds, zone: offset.is_none().then_some(zone) })
}

fn is_zone(word: &str) -> bool {
    word.contains('/') || word.len() <= 4 && word.ends_with('t') && !["oct", "sat"].contains(&word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(texts: &[&str]) -> Result<Vec<i64>, String> {
        let cells: Vec<_> = (1..).zip(texts.iter().copied()).collect();
        read_all(&cells).map(|times| times.into_iter().flatten().collect()).map_err(|error| error.to_string())
    }

    #[test]
    fn every_spelling_gives_the_same_time() {
        let spellings = "2026-03-14T15:00:00|2026-03-14 15:00|2026-03-14T15:00:00.25Z|2026-03-14T16:00:00+01:00|\
            2026-03-14 10:00:00 -0500|2026-03-14 15:00:00 UTC|2026/03/14 15:00|14.03.2026 15:00|14.3.26 15:00|\
            14/03/2026 15:00|3/14/26 3:00 PM|3/14/2026 3:00:00 pm|14-Mar-26 15:00|March 14, 2026, 3:00 PM|\
            Sat Mar 14 16:00:00 CET 2026|Sat, 14 Mar 2026 15:00:00 +0000|2026-03-14 15:00 IST|20260314T150000|\
            1773500400|1773500400.5|1773500400000|46095.625|46095,625";
        for text in spellings.split('|') {
            assert_eq!(all(&[text]), Ok(vec![1_773_500_400]), "{text}");
        }
    }

    #[test]
    fn one_date_decides_the_order_of_day_and_month() {
        assert_eq!(all(&["03/04/2026", "13/04/2026"]), all(&["2026-04-03", "2026-04-13"]));
        assert_eq!(all(&["03/04/2026", "04/13/2026"]), all(&["2026-03-04", "2026-04-13"]));
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_its_line() {
        for (texts, cause) in [
            (["04/04/2026", "03/04/2026"], "day or the month"),
            (["04/13/2026", "13/04/2026"], "has the day first"),
            (["2026-03-04T10:00Z", "2026-03-05T10:00"], "time zone"),
            (["2026-03-04 10:00 CST", "2026-04-05 10:00 CDT"], "time zone"),
            (["1773500400", "1.77E+09"], "not a date"),
            (["2026-02-28", "2026-02-30"], "not a date"),
        ] {
            let error = all(&texts).unwrap_err();
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{error}");
        }
    }
}

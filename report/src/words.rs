//! Quantities and the job's own text, as a reader sees them.

use std::time::SystemTime;

pub fn span(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    let (minutes, hours) = (whole.saturating_add(30) / 60, whole.saturating_add(1800) / 3600);
    let pair = |count: u64, large, ratio: u64, small| match count % ratio {
        0 => format!("{} {large}", count / ratio),
        rest => format!("{} {large} {rest} {small}", count / ratio),
    };
    match seconds {
        ..=0.0 => "0 s".into(),
        ..0.00995 => format!("{:.1} ms", seconds * 1e3),
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..59.95 => format!("{seconds:.1} s"),
        _ if whole < 3600 => pair(whole, "min", 60, "s"),
        _ if minutes < 24 * 60 => pair(minutes, "h", 60, "min"),
        _ => pair(hours, "d", 24, "h"),
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// In UTC, since the page is read far from where it was made.
pub fn date(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).map_or("an unknown time".into(), |time| time.strftime("%F %T").to_string())
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Spells out the characters that a browser would drop, or obey by reordering the text around them.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

//! From the bytes of a file to rows whose columns have a meaning.

use super::hosts::Hosts;
use super::times::{self, is_clock, is_time};
use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use std::ops::Range;

pub(super) const MOST_BYTES: usize = 64 << 20;
const MOST_LINES: usize = 1_000_000;
const LONGEST_LINE: usize = 1 << 20;
const MOST_COLUMNS: usize = 256;
/// How many lines of title may stand above the table.
const PREAMBLE: usize = 30;
/// So much of a line shows what separates its cells.
const GLANCE: usize = 4096;
/// The space comes last, since cells hold spaces whatever separates them.
const DELIMITERS: [u8; 5] = *b"|\t;, ";

/// The names that a column goes by, without case or punctuation, the best first.
pub(super) type Column = &'static [&'static str];
pub(super) const START: Column = &[
    "timestart",
    "start",
    "starttime",
    "timestamp",
    "datetime",
    "failuretime",
    "failedat",
    "time",
    "when",
    "epoch",
    "date",
];
pub(super) const END: Column = &["timeend", "end", "endtime"];
pub(super) const ELAPSED: Column = &["elapsedraw", "elapsed"];
pub(super) const NODE: Column = &["nodelist", "nodename", "node", "hostname", "host", "nodeid", "machine", "server"];
pub(super) const STATE: Column = &["state"];
pub(super) const REASON: Column = &["reason"];
pub(super) const JOB: Column = &["jobid", "jobidraw"];

type Line<'a> = (usize, &'a str);

pub(super) struct Row {
    pub line: usize,
    pub cells: StringRecord,
}

pub(super) struct Table {
    header: Vec<String>,
    /// Where the header is, or would be.
    pub line: usize,
    pub rows: Vec<Row>,
}

impl Row {
    pub fn get(&self, column: Option<usize>) -> &str {
        column.and_then(|column| self.cells.get(column)).unwrap_or_default().trim()
    }
}

impl Table {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.len() <= MOST_BYTES,
            "it is larger than {} MiB, which is the limit; save a shorter period",
            MOST_BYTES >> 20
        );
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n");
        ensure!(
            !text.contains('\0'),
            "it is not text, or is UTF-16 without a byte-order mark; save it as CSV in UTF-8"
        );
        ensure!(
            text.lines().nth(MOST_LINES).is_none(),
            "it has more than {MOST_LINES} lines, which is the limit; save a shorter period"
        );
        if let Some(at) = text.lines().position(|line| line.len() > LONGEST_LINE) {
            bail!(
                "line {}: it is longer than {} MiB, which is the limit; save fewer columns",
                at + 1,
                LONGEST_LINE >> 20
            );
        }
        // Terminals add colours, and mail and web pages spaces that do not break.
        let text = anstream::adapter::strip_str(&text).to_string().replace('\u{a0}', " ");
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}')));
        let lines: Vec<Line> = lines.filter(|(_, line)| !is_noise(line)).collect();
        ensure!(!lines.is_empty(), "it is empty; give the output of sacct or sacctmgr show event, or a CSV of times");

        let top = &lines[..lines.len().min(PREAMBLE)];
        let ruled = top.iter().skip(1).position(|(_, line)| is_rule(line) && line.contains("- -"));
        let headed = || find(top, is_header);
        let mut rows = match (ruled, ruled.map_or_else(headed, |_| None)) {
            (Some(at), _) => fixed(&lines[at..])?,
            (_, Some((at, delimiter))) => delimited(&lines[at..], delimiter)?,
            _ => return Self::headless(&lines),
        };
        ensure!(!rows.is_empty(), "it has no header; save it with one");
        let first = rows.remove(0);
        let header: Vec<_> = first.cells.iter().map(key).collect();
        let is_total = |row: &Row| key(row.get(Some(0))) == "total";
        rows.retain(|row| row.cells != first.cells && !is_total(row));
        let table = Self { header, line: first.line, rows };
        let is_open_ended = table.column(REASON) == Some(table.header.len() - 1);
        let is_long = |row: &&Row| row.cells.iter().skip(table.header.len()).any(|cell| !cell.trim().is_empty());
        if let Some(Row { line, .. }) = table.rows.iter().find(is_long).filter(|_| !is_open_ended) {
            bail!(
                "line {line}: it has more fields than the header; quote a field that holds the separator, or leave its column out"
            );
        }
        Ok(table)
    }

    /// Only a time and a node can be told by their looks.
    fn headless(lines: &[Line]) -> Result<Self> {
        let line = lines[0].0;
        let top = &lines[..lines.len().min(PREAMBLE)];
        let (at, delimiter) = find(top, |cells| glued(cells).iter().any(is_time)).with_context(|| {
            format!("line {line}: there is no header and no date; give Slurm's output with its header, or a CSV with times like 2026-03-04T10:00:00")
        })?;
        // A first row that cannot be read must not pass for a title.
        let is_title =
            |(_, text): &Line| text.bytes().filter(u8::is_ascii_digit).count() < 6 || text.split(' ').count() > 3;
        let skipped = lines[..at].iter().take_while(|line| is_title(line)).count();
        let mut rows = delimited(&lines[skipped..], delimiter)?;
        rows.iter_mut().for_each(|row| row.cells = glued(&row.cells));
        let sample = rows.iter().find(|row| row.line >= lines[at].0).context("it has no rows")?;
        let (line, columns) = (sample.line, 0..sample.cells.len());
        let cell = |column: &usize| sample.get(Some(*column));
        let is_number = |column: &usize| cell(column).parse::<f64>().is_ok();
        let (mut times, mut nodes): (Vec<_>, Vec<_>) =
            columns.filter(|column| !cell(column).is_empty()).partition(|column| is_time(cell(column)));
        let is_slurm = rows
            .iter()
            .flat_map(|row| &row.cells)
            .any(|cell| super::jobs::is_state(cell.trim()) || super::events::is_state(cell.trim()));
        nodes.retain(|column| Hosts::parse(cell(column)).is_ok());
        let is_numbered = |column: &usize| cell(column).contains(char::is_numeric) && !is_number(column);
        if nodes.iter().any(is_numbered) {
            nodes.retain(is_numbered);
        }
        if times.len() > 1 {
            times.retain(|column| !is_number(column));
        }
        ensure!(
            !is_slurm && times.len() == 1 && nodes.len() <= 1,
            "line {line}: without a header, its columns could mean several things; save Slurm's output without -n, or add a header such as time,node"
        );
        let mut header = vec![String::new(); sample.cells.len()];
        header[times[0]] = "time".into();
        nodes.iter().for_each(|column| header[*column] = "node".into());
        // The first row may lack the node that others have.
        if nodes.is_empty() && times == [0] && rows.iter().all(|row| Hosts::parse(row.get(Some(1))).is_ok()) {
            header = vec!["time".into(), "node".into()];
        }
        Ok(Self { header, line, rows })
    }

    pub fn column(&self, names: Column) -> Option<usize> {
        names.iter().find_map(|name| self.header.iter().position(|key| key == name))
    }

    /// For a header that is in nobody's list: the only column that holds dates.
    pub fn dated_column(&self) -> Option<usize> {
        let row = self.rows.first()?;
        let mut dated = (0..self.header.len()).filter(|column| is_time(row.get(Some(*column))));
        dated.next().filter(|_| dated.next().is_none())
    }

    /// For a header such as `Failed hosts`, unless its column counts them.
    pub fn named_column(&self) -> Option<usize> {
        let is_about_nodes = |key: &String| key != "clusternodes" && (key.contains("node") || key.contains("host"));
        let is_name = |cell: &str| cell.contains(char::is_alphabetic) && Hosts::parse(cell).is_ok();
        (0..self.header.len()).find(|column| {
            is_about_nodes(&self.header[*column]) && self.rows.iter().any(|row| is_name(row.get(Some(*column))))
        })
    }

    /// The start and the end of each row, in seconds.
    pub fn times(&self, start: Option<usize>, end: Option<usize>) -> Result<Vec<[Option<i64>; 2]>> {
        let (date, clock) = (self.column(&["date", "day"]), self.column(&["time", "clock"]));
        let is_split = date.is_some() && (start == date || start == clock);
        let joined = |row: &Row| match row.get(clock) {
            clock if is_split && (is_clock(clock) || clock.is_empty()) => format!("{} {clock}", row.get(date)),
            _ => row.get(start).to_owned(),
        };
        let starts: Vec<_> = self.rows.iter().map(joined).collect();
        let cells =
            self.rows.iter().zip(&starts).flat_map(|(row, start)| [(row.line, start.trim()), (row.line, row.get(end))]);
        Ok(times::read_all(&cells.collect::<Vec<_>>())?.as_chunks().0.to_vec())
    }
}

/// `Time (UTC)` and `Node Name` are `time` and `nodename`.
fn key(name: &str) -> String {
    let name = name
        .trim_end()
        .strip_suffix([')', ']'])
        .and_then(|name| name.rsplit_once(['(', '[']))
        .map_or(name, |split| split.0);
    let key = name.replace(|letter: char| !letter.is_alphanumeric(), "").to_lowercase();
    // A narrow column cuts its name too.
    if key.len() > 4 && "nodelist".starts_with(&key) { "nodelist".into() } else { key }
}

fn is_header(cells: &StringRecord) -> bool {
    let is_known = |cell: &str| [START, END, NODE, STATE, JOB].iter().any(|names| names.contains(&&*key(cell)));
    let is_row = |cell: &str| cells.len() == 1 && cell.contains([',', ';', '|', '\t']);
    cells.iter().any(|cell| is_known(cell) && !is_row(cell)) && !cells.iter().any(|cell| is_time(cell.trim()))
}

fn is_rule(line: &str) -> bool {
    line.contains("--") && line.chars().all(|letter| "-=+| ".contains(letter))
}

/// Blank rows, comments, and what comes along when a terminal is copied.
fn is_noise(line: &str) -> bool {
    let line = line.trim();
    let is_prompt = line.split_once(['$', '#', '%', '>']).is_some_and(|(head, rest)| {
        let is_shell = head.is_empty() || head.contains(['@', '~', '\\']) || head.starts_with("bash-");
        let is_row =
            head.contains([',', ';', '|', '\t']) || head.split(' ').count() > 4 || head.starts_with(char::is_numeric);
        is_shell && !is_row && (rest.is_empty() || rest.starts_with(' '))
    });
    is_prompt
        || ["#", "\"#", "//", "```", "sep=", "sacct ", "sacct:", "sacctmgr ", "sacctmgr:"]
            .iter()
            .any(|start| line.starts_with(start))
        || line.chars().all(|letter| ",;|\"".contains(letter) || letter.is_whitespace())
}

/// The first of the lines whose cells fit, and what separates them. A sentence that holds a fitting word is no row, so
/// spaces separate only if nothing else does.
fn find(lines: &[Line], fits: impl Fn(&StringRecord) -> bool) -> Option<(usize, u8)> {
    let cells = |&(line, text): &Line, delimiter| {
        let text = &text[..text.floor_char_boundary(GLANCE)];
        // A quoted field may go on in the next line.
        let text = format!("{text}{}", "\"".repeat(text.matches('"').count() % 2));
        Some(delimited(&[(line, &text)], delimiter).ok()?.pop()?.cells)
    };
    let by = |delimiters: &[u8], least: usize| {
        lines.iter().enumerate().find_map(|(at, line)| {
            let is_delimiter =
                |delimiter: &&u8| cells(line, **delimiter).is_some_and(|cells| cells.len() >= least && fits(&cells));
            Some((at, *delimiters.iter().find(is_delimiter)?))
        })
    };
    let (marks, space) = DELIMITERS.split_at(4);
    let is_spaced = |&(at, _): &(usize, u8)| {
        let width = |line| cells(line, b' ').map(|cells| cells.len());
        lines.get(at + 1).is_none_or(|next| width(next) == width(&lines[at]))
    };
    // A line that fits as a whole has one column, unless later lines have more.
    let whole =
        by(&[0], 1).map(|(at, none)| (at, by(marks, 2).filter(|(next, _)| *next > at).map_or(none, |found| found.1)));
    whole.into_iter().chain(by(marks, 2)).min_by_key(|found| found.0).or_else(|| by(space, 2).filter(is_spaced))
}

/// Joins a clock to the date before it.
fn glued(cells: &StringRecord) -> StringRecord {
    let mut joined: Vec<String> = Vec::new();
    for cell in cells.iter().map(str::trim) {
        match joined.last_mut() {
            Some(last) if is_clock(cell) && !last.contains(':') && is_time(last) => *last += &format!(" {cell}"),
            _ => joined.push(cell.into()),
        }
    }
    joined.into()
}

fn delimited(lines: &[Line], delimiter: u8) -> Result<Vec<Row>> {
    let lines: Vec<_> = lines.iter().filter(|(_, line)| !is_rule(line)).collect();
    let text: String = lines.iter().flat_map(|(_, line)| [line.trim_start_matches(' '), "\n"]).collect();
    // Slurm quotes nothing, so a quote in a job's name is only a letter.
    let has_quotes = delimiter != b'|' || text.starts_with('"');
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.has_headers(false).flexible(true).delimiter(delimiter).quoting(has_quotes).from_reader(text.as_bytes());
    let (mut rows, mut cells) = (Vec::new(), StringRecord::new());
    loop {
        let from = reader.position().clone();
        if !reader.read_record(&mut cells)? {
            return Ok(rows);
        }
        let (line, source) =
            (lines[from.line() as usize - 1].0, &text[from.byte() as usize..reader.position().byte() as usize]);
        let is_unclosed = cells.as_slice().contains('\n') && source.matches('"').count() % 2 == 1;
        ensure!(!is_unclosed, "line {line}: a quote is never closed; close or remove it");
        let kept = cells.iter().filter(|cell| delimiter != b' ' || !cell.is_empty());
        let kept: StringRecord = kept.map(|cell| cell.trim().trim_matches('"')).take(MOST_COLUMNS + 1).collect();
        ensure!(
            kept.len() <= MOST_COLUMNS,
            "line {line}: it has more than {MOST_COLUMNS} fields, which is the limit; save fewer"
        );
        rows.push(Row { line, cells: if delimiter == b' ' { glued(&kept) } else { kept } });
    }
}

/// Slurm's default form, whose second line shows the columns.
fn fixed(lines: &[Line]) -> Result<Vec<Row>> {
    let (mut spans, mut at) = (Vec::<Range<usize>>::new(), 0);
    for dashes in lines[1].1.split(' ') {
        spans.extend(Some(at..at + dashes.len()).filter(|span| !span.is_empty()));
        at += dashes.len() + 1;
    }
    ensure!(
        spans.len() <= MOST_COLUMNS,
        "line {}: it has more than {MOST_COLUMNS} columns, which is the limit; save fewer",
        lines[1].0
    );
    let row = |&(line, text): &Line| {
        // Slurm pads to a count of bytes, which another encoding changes.
        let by_letter = || cut(&text.chars().collect::<Vec<_>>(), ' ', &spans, |cell| cell.iter().collect());
        let cells = cut(text.as_bytes(), b' ', &spans, |cell| String::from_utf8_lossy(cell).into()).or_else(by_letter);
        let cells = cells.with_context(|| {
            format!("line {line}: it does not line up with the dashes above; save the output with -P")
        })?;
        Ok(Row { line, cells })
    };
    // Copying may lose the spaces before the header, whose last name ends where the dashes do.
    let header = format!("{:>1$}", lines[0].1.trim_end(), lines[1].1.trim_end().len().min(u16::MAX.into()));
    let header = row(&lines[0]).or_else(|_| row(&(lines[0].0, &header)));
    [header].into_iter().chain(lines[1..].iter().filter(|(_, line)| !is_rule(line)).map(row)).collect()
}

fn cut<T: PartialEq>(line: &[T], space: T, spans: &[Range<usize>], text: fn(&[T]) -> String) -> Option<StringRecord> {
    let cell = |span: &Range<usize>| {
        let is_apart = line.get(span.end).is_none_or(|next| *next == space);
        is_apart.then(|| text(&line[span.start..span.end.min(line.len())]).trim().to_owned())
    };
    spans.iter().take_while(|span| span.start < line.len()).map(cell).collect()
}

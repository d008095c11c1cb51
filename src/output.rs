//! What the programs say on standard error. Under `ckpt-run`, standard output is the job's alone.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Work that ends sooner than this shows no progress.
const LONG: Duration = Duration::from_millis(300);

static VERBOSE: OnceLock<bool> = OnceLock::new();

pub fn set_verbose(verbose: Option<bool>) {
    _ = verbose.map(|verbose| VERBOSE.set(verbose));
}

/// Text with anything that could steer a terminal, or break a line, spelt out.
pub fn printable(text: impl Display) -> String {
    text.to_string()
        .chars()
        .flat_map(|letter| if letter.is_control() { letter.escape_default().collect() } else { vec![letter] })
        .collect()
}

/// Says something even with `--quiet`. A closed or full stream must not end the supervisor.
pub fn alert(message: impl Display) {
    _ = std::io::stderr().write_all(format!("ckpt: {}\n", printable(message)).as_bytes());
}

pub fn event(message: impl Display) {
    if VERBOSE.get() != Some(&false) {
        alert(message);
    }
}

pub fn detail(message: impl Display) {
    if VERBOSE.get() == Some(&true) {
        alert(message);
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// A bar on the terminal, which is cleared when this is dropped. It has no thread, so a restart may fork beside it.
pub struct Progress {
    label: &'static str,
    began: Instant,
    bar: OnceLock<ProgressBar>,
}

impl Progress {
    pub fn new(label: &'static str, began: Instant) -> Self {
        Self { label, began, bar: OnceLock::new() }
    }

    pub fn update(&self, done: u64, total: u64) {
        let in_background =
            || nix::unistd::tcgetpgrp(std::io::stderr()).is_ok_and(|group| group != nix::unistd::getpgrp());
        if self.began.elapsed() < LONG
            || total == 0
            || VERBOSE.get() == Some(&false)
            || !std::io::stderr().is_terminal()
            || in_background()
        {
            return;
        }
        let bar = self.bar.get_or_init(|| {
            let style = ProgressStyle::with_template("ckpt: {msg} [{bar:30}] {bytes} of {total_bytes}")
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::stderr())
                .with_style(style.progress_chars("=> "))
                .with_message(self.label)
        });
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.get().map(ProgressBar::finish_and_clear);
    }
}

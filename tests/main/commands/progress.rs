//! Long saves and restores show progress on a terminal, and nowhere else.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{SIGCONT, SIGSTOP};

use crate::harness::{Job, Process, STOPPED, Sandbox, Terminal, wait_for};

/// Progress is a line that is drawn again in place.
fn shows_progress(text: &str) -> bool {
    text.replace("\r\n", "\n").contains('\r')
}

/// Makes the supervisor's work long on any machine, by letting it run only in short turns until progress shows.
fn slow_until_progress_shows(supervisor: &Process, terminal: &mut Terminal) {
    wait_for("progress to show", || {
        supervisor.signal(SIGSTOP);
        sleep(Duration::from_millis(150));
        supervisor.signal(SIGCONT);
        shows_progress(&terminal.shown())
    });
}

#[test]
fn a_long_save_and_a_long_restore_show_progress_on_a_terminal() {
    let sandbox = Sandbox::with_heap();
    let (mut first, mut second) = (Terminal::new(), Terminal::new());
    // The lowest priority keeps the supervisor from stretching its turns at the test's expense.
    let supervise = "TERM=xterm nice -n 19";
    let line = format!("{supervise} ckpt-run --dir ck --interval never -- ./job 256 0 > out 2> {}", first.path);
    let mut job = Job::start(&sandbox, &line);
    let mut request = sandbox.start(&format!("TERM=xterm ckpt checkpoint ck --stop 2> {}", first.path));
    slow_until_progress_shows(&job.process, &mut first);
    request.wait().exits(0);
    job.process.wait().exits(STOPPED);

    job.process = sandbox.start(&format!("{supervise} ckpt restart ck 2> {}", second.path));
    slow_until_progress_shows(&job.process, &mut second);
    job.end().exits(0);
    job.check_output();
}

#[test]
fn a_log_gets_neither_progress_nor_colours() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::start(&sandbox, "TERM=xterm ckpt-run --dir ck --interval never -- ./job 64 0 > out");
    let request = sandbox.succeed("TERM=xterm ckpt checkpoint ck --stop");
    let said = request.stdout + &request.stderr + &job.process.wait().stderr + &job.finish().stderr;
    assert!(!said.contains(['\r', '\x1b']), "{said:?}");
}

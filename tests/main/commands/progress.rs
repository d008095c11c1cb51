//! Long saves and restores show progress on a terminal, and nowhere else.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use nix::sys::{ptrace, wait::waitpid};
use nix::unistd::Pid;

use crate::harness::{Job, Process, Sandbox, Terminal, wait_for};

/// Progress is a line that is drawn again in place.
fn shows_progress(text: &str) -> bool {
    text.replace("\r\n", "\n").contains('\r')
}

/// Longer than any work that shows no progress.
const LONG: Duration = Duration::from_millis(400);

/// Both commands have started their clocks by the time that they have a socket.
fn keep_waiting(command: &Process) {
    wait_for("the command to get going", || {
        let mut descriptors = std::fs::read_dir(format!("/proc/{}/fd", command.pid())).into_iter().flatten().flatten();
        descriptors.any(|fd| fd.path().read_link().is_ok_and(|target| target.to_string_lossy().starts_with("socket:")))
    });
    sleep(LONG);
}

#[test]
fn a_long_save_and_a_long_restore_show_progress_on_a_terminal() {
    let (sandbox, mut first, mut second) = (Sandbox::with_heap(), Terminal::new(), Terminal::new());
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.process.signal(SIGSTOP);
    let mut request = sandbox.start(&format!("TERM=xterm ckpt checkpoint ck 2> {}", first.path));
    keep_waiting(&request);
    job.process.signal(SIGCONT);
    request.wait().exits(0);
    wait_for("progress to show", || shows_progress(&first.shown()));

    // A restart waits until the keeper has ended the earlier run.
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", sandbox.ask("status ck")["processes"][0]["pid"])).unwrap();
    let keeper =
        Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok()).unwrap());
    ptrace::seize(keeper, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(keeper)).unwrap();
    waitpid(keeper, None).unwrap();
    job.process.signal(SIGKILL);
    let restart = sandbox.start(&format!("TERM=xterm ckpt restart ck 2> {}", second.path));
    keep_waiting(&restart);
    ptrace::detach(keeper, None).unwrap();
    wait_for("progress to show", || shows_progress(&second.shown()));
    job.process = restart;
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

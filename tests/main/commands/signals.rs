//! Signals sent to `ckpt-run`, to its process group, and from a terminal.

use nix::sys::signal::{SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, Signal};

use crate::harness::{Job, Process, STOPPED, Sandbox, Terminal, wait_for};

fn saves_and_stops(send: impl Fn(&Process, Signal)) {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.advance();
    for restarted in [false, true] {
        if restarted {
            job.restart();
        }
        let family = job.process.family();
        send(&job.process, SIGTERM);
        job.process.wait().exits(STOPPED);
        wait_for("the job to be gone", || family.is_dead());
        assert_eq!(sandbox.ask("status ck")["state"], "stopped");
    }
    job.close_gates(2);
    job.finish();
}

#[test]
fn sigterm_saves_and_stops() {
    saves_and_stops(Process::signal);
}

#[test]
fn sigterm_to_the_process_group_saves_and_stops() {
    saves_and_stops(Process::signal_group);
}

#[test]
fn sigterm_to_every_process_saves_and_stops() {
    saves_and_stops(|process, signal| process.family().signal(signal));
}

#[test]
fn sigterm_reaches_the_job_if_it_cannot_be_saved() {
    let sandbox = Sandbox::with_program("tests/jobs/unsavable.c");
    let mut job = Job::protect(&sandbox, "-- ./job seccomp");
    job.advance();
    job.process.signal(SIGTERM);
    job.process.wait().exits(128 + libc::SIGTERM).says("seccomp");
}

#[test]
fn sigkill_ends_the_whole_job() {
    let sandbox = Sandbox::with_heap();
    let mut job = Job::protect(&sandbox, "-- ./job");
    for _ in 0..2 {
        job.checkpoint();
        let family = job.process.family();
        job.process.signal(SIGKILL);
        wait_for("the job to be gone", || family.is_dead());
        job.crash();
        job.restart();
    }
}

/// After each signal, another goes through `ckpt-run` alone: when that has arrived, so has any copy of the first.
fn each_arrives_once(sandbox: &Sandbox, job: &mut Job, signals: &[Signal], mut send: impl FnMut(&Process, Signal)) {
    let mut wanted = sandbox.read("signals");
    for &signal in signals {
        let marker = if signal == SIGUSR2 { SIGUSR1 } else { SIGUSR2 };
        for sent in [signal, marker] {
            if sent == signal {
                send(&job.process, sent)
            } else {
                job.process.signal(sent)
            }
            wanted += &format!("{:02}\n", sent as i32);
            job.process.until(&format!("{sent} arrives"), |_| sandbox.read("signals").len() >= wanted.len());
        }
        job.advance();
        assert_eq!(sandbox.read("signals"), wanted, "after {signal}");
    }
}

fn other_signals_arrive_once(send: fn(&Process, Signal)) {
    let signals = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
    let sandbox = Sandbox::with_program("tests/jobs/signal_log.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    each_arrives_once(&sandbox, &mut job, &signals, send);
    job.stop();
    job.restart();
    each_arrives_once(&sandbox, &mut job, &signals, send);
}

#[test]
fn other_signals_to_ckpt_run_reach_the_job_once() {
    other_signals_arrive_once(Process::signal);
}

#[test]
fn other_signals_to_the_process_group_reach_the_job_once() {
    other_signals_arrive_once(Process::signal_group);
}

#[test]
fn ctrl_c_reaches_the_job_once() {
    let sandbox = Sandbox::with_program("tests/jobs/signal_log.c");
    let (mut first, mut second) = (Terminal::new(), Terminal::new());
    let mut job = Job::protect(&sandbox, &format!("-- ./job < {}", first.path));
    each_arrives_once(&sandbox, &mut job, &[SIGINT], |_, _| first.press("\x03"));
    job.stop();
    job.continue_with(&format!("ckpt restart ck < {}", second.path));
    each_arrives_once(&sandbox, &mut job, &[SIGINT], |_, _| second.press("\x03"));
}

#[test]
fn the_job_inherits_ignored_and_blocked_signals_as_it_would_alone() {
    let sandbox = Sandbox::new();
    let (settings, command) = ("--ignore-signal=HUP --block-signal=USR1", "grep -E 'Sig(Ign|Blk)' /proc/self/status");
    let alone = sandbox.succeed(&format!("{settings} {command}")).stdout;
    assert_eq!(sandbox.succeed(&format!("{settings} ckpt-run -d ck -- {command}")).stdout, alone);
}

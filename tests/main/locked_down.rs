//! Hosts that deny ptrace or user namespaces.

use std::panic::resume_unwind;
use std::thread;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

use crate::harness::{Job, REFUSED, Sandbox, checkpoint_storms, two_crashes};

/// Fails a system call in this thread and in all that it starts: always, or when its first argument has a flag.
fn refuse(call: c_long, flag: Option<i32>, error: i32) {
    let (number_at, first_argument_at) = (0, 16);
    let rule = |code: u32, k: u32, skip_if_false: u8| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut rules = [
        rule(BPF_LD | BPF_W | BPF_ABS, number_at, 0),
        rule(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 3),
        rule(BPF_LD | BPF_W | BPF_ABS, first_argument_at, 0),
        rule(BPF_JMP | BPF_JSET | BPF_K, flag.unwrap_or(0) as u32, flag.is_some().into()),
        rule(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | error as u32, 0),
        rule(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the filter points to its rules, which the kernel copies before it returns.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as c_long, &filter) }, 0);
}

pub fn deny_ptrace() {
    refuse(libc::SYS_ptrace, None, libc::EPERM);
}

/// A filter cannot read clone3's flags, so, as in containers, that call is absent and callers fall back to clone.
pub fn deny_user_namespaces() {
    refuse(libc::SYS_unshare, Some(libc::CLONE_NEWUSER), libc::EPERM);
    refuse(libc::SYS_clone, Some(libc::CLONE_NEWUSER), libc::EPERM);
    refuse(libc::SYS_clone3, None, libc::ENOSYS);
}

pub fn deny_both() {
    deny_ptrace();
    deny_user_namespaces();
}

/// A filter cannot be removed, so it goes on a thread that ends with the test.
pub fn on_strict_host(deny: fn(), test: impl FnOnce() + Send) {
    let confined = || {
        deny();
        test();
    };
    thread::scope(|scope| scope.spawn(confined).join()).unwrap_or_else(|panic| resume_unwind(panic));
}

/// A module of tests that put programs of other subjects through their ordeals again, on a strict host.
macro_rules! host {
    ($host:ident, $deny:ident: $($ordeal:ident($subject:ident / $name:ident)),+ $(,)?) => {
        mod $host {
            use super::*;
            $(
                #[test]
                fn $name() {
                    let path = concat!("test-programs/", stringify!($subject), "/", stringify!($name), ".c");
                    on_strict_host($deny, || $ordeal(&Sandbox::with_program(path)));
                }
            )+
        }
    };
}

host! {
    without_ptrace, deny_ptrace:
    two_crashes(threads / held_locks_stay_held),
    two_crashes(threads / vector_and_x87_registers_are_kept),
    two_crashes(threads / rseq_stays_registered),
    two_crashes(signals / pending_signals_keep_their_order_and_owner),
    two_crashes(waits / untimed_waits_are_not_interrupted),
    two_crashes(context / exec_carries_on),
    two_crashes(processes / groups_and_sessions_are_kept),
    checkpoint_storms(threads / threads_come_and_go),
    checkpoint_storms(context / endless_execs_can_be_stopped_anywhere),
    checkpoint_storms(waits / large_writes_are_not_cut_short),
    checkpoint_storms(waits / timed_waits_neither_end_early_nor_starve),
    checkpoint_storms(processes / children_come_and_go),
}

host! {
    without_user_namespaces, deny_user_namespaces:
    two_crashes(threads / held_locks_stay_held),
    two_crashes(threads / blocked_thread_can_be_cancelled),
    two_crashes(context / ids_are_unchanged),
    two_crashes(processes / groups_and_sessions_are_kept),
    two_crashes(processes / zombies_can_still_be_waited_for),
    two_crashes(ipc / anonymous_shared_memory_stays_shared),
    checkpoint_storms(context / vdso_clocks_agree_with_the_kernel),
    checkpoint_storms(processes / children_come_and_go),
}

host! {
    without_either, deny_both:
    two_crashes(threads / held_locks_stay_held),
    two_crashes(processes / forked_children_keep_their_own_memory),
    two_crashes(processes / pages_stay_shared_since_a_fork),
    two_crashes(ipc / unix_listener_keeps_its_queue),
    two_crashes(rollback / changes_by_own_instructions_are_undone),
    two_crashes(rollback / reopened_log_has_each_line_once),
}

#[test]
fn the_denials_take_effect() {
    on_strict_host(deny_both, || {
        Sandbox::new().run("unshare --user true").exits(1);
        assert_eq!(nix::sys::ptrace::cont(nix::unistd::getpid(), None), Err(nix::Error::EPERM));
    });
}

/// The checkpoint is taken where all is allowed, and is still good after the refusal.
fn needs_its_old_ids(path: &str, flags: &str, why: &str) {
    let sandbox = Sandbox::new();
    sandbox.compile(path, flags);
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.stop();
    on_strict_host(deny_user_namespaces, || _ = sandbox.run("ckpt restart ck").exits(REFUSED).says(why));
    job.finish();
}

#[test]
fn what_needs_its_old_ids_is_refused_by_name_without_user_namespaces() {
    needs_its_old_ids("tests/jobs/heap.c", "-static", "static");
    needs_its_old_ids("test-programs/threads/priority_inheritance_mutex_changes_hands.c", "", "priority-inheriting");
    needs_its_old_ids("test-programs/threads/robust_mutex_reports_its_dead_owner.c", "", "robust");
}

#[test]
fn a_static_program_is_refused_by_name_without_ptrace_and_runs_on() {
    on_strict_host(deny_ptrace, || {
        let sandbox = Sandbox::new();
        sandbox.compile("tests/jobs/heap.c", "-static");
        let mut job = Job::protect(&sandbox, "-- ./job");
        sandbox.run("ckpt checkpoint ck").exits(1).says("static");
        job.advance();
    });
}

#[test]
fn a_job_with_numa_policies_restarts_where_they_are_denied() {
    let sandbox = Sandbox::with_program("test-programs/memory/numa_policies_are_kept.c");
    let mut job = Job::protect(&sandbox, "-- ./job");
    job.stop();
    sandbox.write("finish", "");
    let deny_policies = || {
        [libc::SYS_get_mempolicy, libc::SYS_set_mempolicy, libc::SYS_mbind]
            .into_iter()
            .for_each(|call| refuse(call, None, libc::EPERM))
    };
    on_strict_host(deny_policies, || _ = sandbox.succeed("ckpt restart ck"));
    job.check_output();
}

#[test]
fn doctor_says_what_is_denied() {
    let allowed = |keys: [&str; 2]| keys.map(|key| Sandbox::new().ask("doctor")[key].as_bool().unwrap());
    assert_eq!(allowed(["ptrace", "pid_namespaces"]), [true; 2]);
    on_strict_host(deny_both, || assert_eq!(allowed(["ptrace", "pid_namespaces"]), [false; 2]));
}

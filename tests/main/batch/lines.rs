//! Several lines of one script, before and after a requeue.

use super::Lsf;
use crate::harness::{Job, REFUSED};

/// Only the second of three rounds is long.
fn three_rounds(options: &str) -> Lsf {
    let lsf = Lsf::new(&format!(
        "for round in 1 2 3; do ROUND=$round ckpt-run {options} -- ./step || echo failed >> rounds; done"
    ));
    lsf.sandbox.program("step", "echo $ROUND >> rounds; [ $ROUND != 2 ] || exec ./job > out");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    for run in 2..4 {
        job.advance();
        lsf.expire(&mut job.process);
        job.process = lsf.sandbox.start(&lsf.line(run));
    }
    job.advance();
    job.complete();
    assert_eq!(lsf.sandbox.read("rounds"), "1\n2\n3\n");
    lsf.sandbox.succeed(&lsf.line(4));
    assert_eq!((lsf.sandbox.read("rounds"), lsf.sandbox.read("requeues")), ("1\n2\n3\n".into(), "7\n7\n".into()));
    drop(job);
    lsf
}

#[test]
fn a_line_in_a_loop_is_several_jobs() {
    let lsf = three_rounds("--fresh");
    assert_eq!(lsf.sandbox.succeed("ls checkpoints").stdout.lines().count(), 3);
    assert_eq!(lsf.sandbox.succeed("find ../home -type l").stdout, "");
}

#[test]
fn lines_take_turns_in_one_directory() {
    let lsf = three_rounds("--resume --dir ck");
    let resubmitted = lsf.line(1).replace("LSB_JOBID=7", "LSB_JOBID=8");
    lsf.sandbox.succeed(&resubmitted);
    assert_eq!(lsf.sandbox.read("rounds"), "1\n2\n3\n");
    lsf.sandbox.program("batch", "ROUND=4 ckpt-run --dir ck -- ./step; ROUND=5 ckpt-run --dir ck -- ./step");
    lsf.sandbox.succeed(&resubmitted.replace("LSB_JOBID=8", "LSB_JOBID=9"));
    assert_eq!(lsf.sandbox.read("rounds"), "1\n2\n3\n4\n5\n");
}

#[test]
fn a_failure_that_a_later_line_has_replaced_is_not_run_again() {
    let lsf =
        Lsf::new("ckpt-run -d ck -- sh -c 'echo ran >> runs; exit 3'; echo $? > status; ckpt-run -d ck -- ./job > out");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    lsf.expire(&mut job.process);
    job.finish_with(&lsf.line(2));
    assert_eq!([lsf.sandbox.read("runs"), lsf.sandbox.read("status")], ["ran\n", "3\n"]);
}

#[test]
fn equal_lines_side_by_side_each_find_their_own_and_requeue_once() {
    let lsf = Lsf::new(
        "for part in $(cat order); do ckpt-run -- ./job > out.$part & sleep 0.2; done; wait; echo ran >> afterwards",
    );
    let (sandbox, files) = (&lsf.sandbox, ["out.a", "out.b", "out.c"]);
    sandbox.write("order", "a b c");
    let mut process = sandbox.start(&lsf.line(1));
    process.until("all are set up", |_| files.iter().all(|file| sandbox.read(file).ends_with(" 0\n")));
    let tokens = files.map(|file| sandbox.read(file)[..16].to_owned());
    lsf.expire(&mut process);
    sandbox.write("order", "c a b");
    sandbox.write("finish", "");
    sandbox.succeed(&lsf.line(2));
    assert_eq!(files.map(|file| sandbox.read(file)), tokens.map(|token| format!("{token} 0\n{token} ok\n")));
    assert_eq!([sandbox.read("requeues"), sandbox.read("afterwards")], ["7\n", "ran\n"]);
}

#[test]
fn an_input_may_be_changed_by_a_later_line_but_not_between_runs() {
    let lsf = Lsf::new(
        "ckpt-run -- cat first second > copy\nckpt-run -d ck -- sh -c 'rm first; ./job > out'\ntouch afterwards",
    );
    let sandbox = &lsf.sandbox;
    sandbox.write("first", "one\n");
    sandbox.write("second", "two\n");
    let mut job = Job::start(sandbox, &lsf.line(1));
    lsf.expire(&mut job.process);
    job.continue_with(&lsf.line(2));
    assert_eq!(sandbox.read("copy"), "one\ntwo\n");
    lsf.expire(&mut job.process);
    // The times of files are coarse.
    sandbox.succeed("sh -c 'sleep 0.1; echo edited > second'");
    job.run_out(&lsf.line(3)).exits(REFUSED).says("second changed").says("the batch script is ended");
    assert!(!sandbox.path("afterwards").exists());
}

#[test]
fn the_output_file_has_each_line_of_the_script_once() {
    let lsf = Lsf::new("echo begun\nckpt-run -- echo first\necho between\nckpt-run -- ./job\necho ended");
    let mut process = lsf.sandbox.start(&(lsf.line(1) + " >> out"));
    process.until("the job is set up", |_| lsf.sandbox.read("out").ends_with(" 0\n"));
    let before = lsf.sandbox.read("out");
    lsf.expire(&mut process);
    ["out", "finish"].into_iter().for_each(|file| lsf.sandbox.write(file, ""));
    lsf.sandbox.succeed(&(lsf.line(2) + " >> out"));
    assert_eq!(lsf.sandbox.read("out"), format!("{before}{} ok\nended\n", &before[before.len() - 19..][..16]));
}

#[test]
fn a_requeued_restart_does_not_go_back_again() {
    let lsf = Lsf::new("ckpt restart ck --from 1");
    let mut job = Job::protect(&lsf.sandbox, "-- ./job");
    job.stop();
    job.continue_with(&lsf.line(1));
    lsf.expire(&mut job.process);
    job.finish_with(&lsf.line(2)).says("resumed from checkpoint 2");
    job.finish_with(&lsf.line(3)).says("has finished");
}

#[test]
fn new_programs_see_the_new_allocation_and_the_old_task() {
    let show = "printenv LSB_MCPU_HOSTS LSB_JOBINDEX LS_JOBPID > seen";
    let lsf = Lsf::new(&format!("ckpt-run -d ck -- sh -c 'export LS_JOBPID=own; ./job > out; {show}'"));
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    lsf.expire(&mut job.process);
    job.finish_with(&lsf.line(2).replace("LSB_JOBINDEX=0", "LSB_JOBINDEX=5").replace("./batch", "ckpt restart ck"));
    assert_eq!(lsf.sandbox.read("seen"), "host2 4\n0\nown\n");
}

#[test]
fn a_script_may_pass_over_its_own_finished_rounds() {
    for options in ["", "--dir ck"] {
        let round = format!("[ -e done.$round ] || ROUND=$round ckpt-run {options} -- ./step; touch done.$round");
        let lsf = Lsf::new(&format!("for round in 1 2 3; do {round}; done"));
        lsf.sandbox.program("step", "echo $ROUND >> rounds; [ $ROUND != 2 ] || exec ./job > out");
        let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
        lsf.expire(&mut job.process);
        job.finish_with(&lsf.line(2));
        assert_eq!(lsf.sandbox.read("rounds"), "1\n2\n3\n");
    }
}

#[test]
fn a_line_that_has_failed_is_passed_over_with_its_output() {
    let lsf = Lsf::new("ckpt-run -- sh -c 'echo ran | tee -a runs; exit 3' > said || ckpt-run -d ck -- ./job > out");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    lsf.expire(&mut job.process);
    job.finish_with(&lsf.line(2));
    assert_eq!([lsf.sandbox.read("runs"), lsf.sandbox.read("said")], ["ran\n"; 2]);
}

#[test]
fn pipelines_lose_nothing() {
    let lsf = Lsf::new("ckpt-run -- echo first | gzip > first.gz\nckpt-run -d ck -- ./job | tee out");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    job.advance();
    lsf.expire(&mut job.process);
    job.finish_with(&lsf.line(2)).says("the rest of this pipeline is not saved");
    assert_eq!(lsf.sandbox.succeed("zcat first.gz").stdout, "first\n");
}

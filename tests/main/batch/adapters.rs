//! PBS and LSF, by the variables and outputs that their manuals give.

use super::Lsf;
use crate::harness::{Job, STOPPED, Sandbox};

#[test]
fn lsf_gives_the_time_left_and_requeues_one_element() {
    let lsf = Lsf::new("ckpt-run -v -d ck -- ./job > out");
    let line = lsf.line(1).replace("LSB_JOBINDEX=0", "LSB_JOBINDEX=3");
    lsf.sandbox.write("bjobs.out", "RUN 100:5 L\n");
    let mut job = Job::start(&lsf.sandbox, &line);
    job.process.until("the limit is known", |process| process.stderr().contains("LSF job 7[3] has 4days 4h 4m 5"));
    lsf.expire(&mut job.process);
    assert_eq!(lsf.sandbox.read("requeues"), "7[3]\n");
}

#[test]
fn a_scheduler_that_cannot_be_asked_is_reported() {
    let lsf = Lsf::new("ckpt-run -- ./job > out");
    lsf.sandbox.program("bin/bjobs", "echo LSF is down >&2; exit 255");
    let mut job = Job::start(&lsf.sandbox, &lsf.line(1));
    job.process.until("the report", |process| process.stderr().contains("LSF is down; give it with --stop-after"));
    job.complete();
}

const QSTAT: &str = r#"cat <<END
Job Id: $2
    Job_Name = batch
    resources_used.walltime = 00:00:00
    job_state = R
    Resource_List.walltime = $LIMIT
    stime = $(cat stime)
    Variable_List = PBS_O_HOME=/home/user,PBS_O_LANG=en_US.UTF-8,
	PBS_O_WORKDIR=$PWD
    Submit_arguments = -l select=1:ncpus=4 -W depend=afterok:11.server -J 1-9 my b
	atch
END"#;

#[test]
fn pbs_submits_the_job_again_and_its_successor_continues() {
    let sandbox = Sandbox::with_heap();
    sandbox.succeed("mkdir bin");
    sandbox.program("bin/qstat", QSTAT);
    sandbox.program("bin/qsub", "printf '%s|' \"$@\" > submitted; echo '13[].server'");
    sandbox.program("my batch", "ckpt-run -- sh -c 'echo ran >> first'\nckpt-run -- ./job > out\necho ran >> last");
    let line = |id, limit| {
        sandbox.succeed("sh -c 'TZ=XYZ-5 date -d \"-10 min\" \"+%a %b %e %T %Y\" > stime'");
        format!(
            "PATH=$PWD/bin:$PATH TZ=XYZ-5 LIMIT={limit} PBS_JOBID='{id}[4].server' PBS_ARRAY_INDEX=4 PBS_ENVIRONMENT=PBS_BATCH PBS_O_WORKDIR=$PWD './my batch'"
        )
    };
    sandbox.run(&line(12, "00:10:06")).exits(STOPPED).says("requeueing PBS job 12[4].server");
    assert_eq!(sandbox.read("submitted"), "-W|depend=afterany:12[].server|-J|4-5:2|-l|select=1:ncpus=4|my batch|");
    let mut job = Job::watch(&sandbox, sandbox.start(&line(13, "100:00:00")));
    job.advance();
    job.end().exits(0).says("resumed from");
    job.check_output();
    assert_eq!([sandbox.read("first"), sandbox.read("last")], ["ran\n", "ran\n"]);
}

//! The ways in which people start ranks.

use super::RING;
use crate::harness::{Job, Mpi, Sandbox, lose_work, on_each_mpi, protected};

on_each_mpi!(
    ranks_may_stand_behind_a_wrapper_script,
    ranks_may_be_restarted_before_they_start_mpi,
    ranks_may_run_different_programs,
    a_program_needs_no_launcher,
    the_launcher_may_stand_outside,
    a_script_runs_each_step_once,
    a_restart_may_use_another_transport,
);

fn ranks_may_stand_behind_a_wrapper_script(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    sandbox.write("wrapper", "log=log$PMI_RANK$PMIX_RANK; echo before >> $log; ./job; echo after $? >> $log");
    let mut job = Job::start(&sandbox, &protected(&format!("{} bash wrapper", mpi.launcher(2))));
    lose_work(&mut job, 2);
    job.finish();
    assert_eq!([sandbox.read("log0"), sandbox.read("log1")], ["before\nafter 0\n"; 2]);
}

fn ranks_may_be_restarted_before_they_start_mpi(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    sandbox.write("wrapper", "until [ -e go ]; do sleep 0.1; done; ./job");
    let line = protected(&format!("{} bash wrapper", mpi.launcher(2)));
    for _ in 0..2 {
        let mut process = sandbox.start(&line);
        sandbox.await_running(&mut process);
        sandbox.succeed("ckpt checkpoint ck");
    }
    sandbox.write("go", "");
    let mut job = Job::start(&sandbox, &line);
    lose_work(&mut job, 2);
    job.finish();
}

fn ranks_may_run_different_programs(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    sandbox.succeed("cp job other");
    let mut job = Job::start(&sandbox, &protected(&format!("{} ./job ocean : -n 1 ./other air", mpi.launcher(1))));
    lose_work(&mut job, 2);
    job.finish();
    assert_eq!([sandbox.read("word0"), sandbox.read("word1")], ["ocean", "air"]);
}

fn a_program_needs_no_launcher(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let mut job = Job::start(&sandbox, &format!("ALONE=1 {}", protected("./job")));
    lose_work(&mut job, 1);
    job.restart();
    lose_work(&mut job, 1);
    job.finish();
}

#[test]
fn a_launcher_outside_sees_every_rank_to_its_end() {
    let sandbox = crate::harness::Sandbox::new();
    sandbox.program(
        "job",
        "[ $PMI_RANK = 0 ] && touch first || { until [ -e first ]; do sleep 0.1; done; sleep 1; }; echo done",
    );
    // Which rank leads the node is a matter of chance.
    for turn in 0..3 {
        sandbox.remove("first");
        let line = format!("{} ckpt-run -d ck{turn} ./job < /dev/null", Mpi::Mpich.launcher(3));
        assert_eq!(sandbox.succeed(&line).stdout, "done\n".repeat(3));
    }
}

fn the_launcher_may_stand_outside(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let line = format!("{} {}", mpi.launcher(2), protected("./job"));
    let mut job = Job::start(&sandbox, &line);
    lose_work(&mut job, 2);
    job.continue_with(&line);
    lose_work(&mut job, 2);
    job.finish_with(&format!("{} ckpt restart ck", mpi.launcher(2)));
}

/// It crashes in the first step, between the two, and in the second, whose output goes through a pipe.
fn a_script_runs_each_step_once(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let step = format!("{} ./job", mpi.launcher(2));
    let lines = [
        "set -e -o pipefail; echo begin >> story",
        &step,
        "mv out first; rm gate* finish; echo between >> story",
        "until [ -e second ]; do sleep 0.01; done",
        &format!("FORWARD=1 {step} | tee out > copy"),
        "echo end >> story",
    ];
    sandbox.write("script", &lines.join("\n"));
    let mut job = Job::start(&sandbox, &protected("bash script"));
    lose_work(&mut job, 2);
    job.restart();
    sandbox.write("finish", "");
    job.process.until("the first step ends", |_| sandbox.read("story").contains("between"));
    assert_eq!(sandbox.read("first"), ["0", "1", "2", "ok"].map(|word| job.line(word)).concat());
    job.checkpoint();
    job.crash();

    sandbox.write("second", "");
    let mut job = Job::start(&sandbox, "ckpt restart ck");
    lose_work(&mut job, 2);
    job.finish();
    assert_eq!(sandbox.read("copy"), sandbox.read("out"));
    assert_eq!(sandbox.read("story"), "begin\nbetween\nend\n");
}

fn a_restart_may_use_another_transport(mpi: Mpi) {
    let sandbox = mpi.sandbox("test-programs/mpi/standard_sends_arrive_once.c");
    let over_tcp = match mpi {
        Mpi::Mpich => "-genv UCX_TLS self,tcp -genv UCX_NET_DEVICES lo -genv MPIR_CVAR_NOLOCAL 1",
        Mpi::OpenMpi => "--mca btl self,tcp --mca btl_tcp_if_include lo",
    };
    let mut job = mpi.protect(&sandbox, 2);
    lose_work(&mut job, 2);
    job.continue_with(&format!("ckpt restart ck -- {} {over_tcp}", mpi.launcher(2)));
    lose_work(&mut job, 2);
    // MPICH 4.0 can hang in MPI_Finalize over TCP.
    job.finish_with(&format!("ckpt restart ck -- {}", mpi.launcher(2)));
}

#[test]
fn an_srun_that_overlooks_a_killed_task_does_not_finish_the_job() {
    let sandbox = Sandbox::new();
    sandbox.succeed("ln -s /bin/sh srun");
    sandbox.write("step", r#"SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 "$@"; exit 0"#);
    sandbox.succeed("ckpt-run -d well -- ./srun step sh -c true");
    sandbox.run("ckpt-run -d ck -- ./srun step sh -c 'kill $$'").exits(143);
}

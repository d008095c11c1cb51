//! The ways in which a scheduler ends a job.

use crate::batch::{Batch, await_end, await_rerun, sbatch, side_by_side};
use crate::cluster::Cluster;
use crate::harness::{Job, Mpi, Sandbox, places, wait_for};

const TIERS: [&str; 2] = ["PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"];
const WIDE: &str = "--partition wide";
/// Its user may bring a job's end forward.
const SHORTEN: &str = r#"[ -n "$SLURM_RESTART_COUNT" ] || scontrol update JobId=$SLURM_JOB_ID EndTime=now+20"#;

#[test]
fn an_mpi_job_outlives_a_limit_a_preemption_and_a_power_cut() {
    let urgent = "PartitionName=urgent Nodes=ALL PriorityTier=2";
    let cluster = Cluster::with_settings(
        Mpi::OpenMpi,
        "test-programs/mpi/wildcards_keep_the_order.c",
        &[TIERS[0], TIERS[1], urgent, "SlurmdTimeout=10", "KillWait=20"],
    );
    let (sandbox, line) = (&cluster.sandbox, "ckpt-run -d ck --local-dir /run/scratch -- srun --mpi pmix ./job");
    let mut batch = Batch::submit(
        sandbox,
        "--nodes 2-3 --ntasks 3 --time 1",
        &format!("{SHORTEN}\n{line}\necho ran >> afterwards"),
    );
    cluster.check_nodes("n1,n2,n3");
    wait_for("the limit", || batch.show("Restarts") == "1");
    cluster.administer(&format!("scontrol update JobId={} TimeLimit=60", batch.id));
    batch.continues(1);
    batch.has_said("resumed from checkpoint 1");

    sandbox.succeed("sbatch --partition urgent --nodes 3 --exclusive --output /dev/null --wrap true");
    batch.continues(2);
    batch.has_said("resumed from checkpoint 2");

    cluster.check_nodes("n1,n2,n3");
    cluster.lose_node("n2");
    batch.continues(3);
    cluster.check_nodes("n1,n3");
    batch.finish();
    assert_eq!(sandbox.read("afterwards"), "ran\n");
}

#[test]
fn jobs_are_requeued_unless_they_are_cancelled() {
    let cluster = Cluster::configured(&[
        TIERS[0],
        TIERS[1],
        "PartitionName=wide Nodes=n[1-2] OverSubscribe=FORCE:4",
        "PartitionName=cheap Nodes=n3 PreemptMode=CANCEL GraceTime=600",
        "PartitionName=urgent Nodes=n3 PriorityTier=2",
        "KillWait=20",
        "JobRequeue=0",
    ]);
    side_by_side!(
        cluster,
        cancelled,
        limit_cut_short,
        grace_time,
        mpirun_requeued,
        srun_outside_twice,
        components,
        redirected_task,
        unsavable
    );
}

fn cancelled(_: &Cluster, sandbox: &Sandbox) {
    let mut batch =
        Batch::submit(sandbox, &format!("{WIDE} --time 1"), "ckpt-run -d ck -- ./simulate\ntouch afterwards");
    sandbox.succeed(&format!("scancel {}", batch.id));
    assert!(await_end(sandbox, &batch.id).starts_with("CANCELLED"));
    assert_eq!((batch.show("Restarts"), sandbox.path("afterwards").exists()), ("0".into(), false));
    // The job cannot have ended without its checkpoint, since its shell was held back.
    assert_eq!(sandbox.ask("status ck")["state"], "stopped");
    batch.job.finish();
}

/// ckpt has no warning but the signal, which the script would outlive.
fn limit_cut_short(_: &Cluster, sandbox: &Sandbox) {
    let mut batch = Batch::submit(
        sandbox,
        &format!("{WIDE} --time 5"),
        "trap : TERM\nckpt-run -d ck -- ./simulate\necho ran >> afterwards",
    );
    wait_for("ckpt to allow requeues", || batch.show("Requeue") == "1");
    sandbox.succeed(&format!("scontrol update JobId={} EndTime=now+2", batch.id));
    batch.continues(1);
    batch.finish();
    assert_eq!(sandbox.read("afterwards"), "ran\n");
}

/// Only the ranks are signalled, and Slurm would not requeue the job.
fn grace_time(_: &Cluster, sandbox: &Sandbox) {
    Mpi::Mpich.compile(sandbox, "test-programs/mpi/wildcards_keep_the_order.c", "");
    let mut batch =
        Batch::submit(sandbox, "--partition cheap --ntasks 3 --requeue", "ckpt-run -d ck -- srun --mpi pmi2 ./job");
    sandbox.succeed("sbatch --partition urgent --exclusive --output /dev/null --wrap true");
    batch.continues(1);
    batch.finish();
}

/// The launcher and its daemons on both nodes get the signal too.
fn mpirun_requeued(_: &Cluster, sandbox: &Sandbox) {
    Mpi::OpenMpi.compile(sandbox, "test-programs/mpi/wildcards_keep_the_order.c", "");
    let script =
        "ckpt-run -d ck -- sh -c 'mpirun.openmpi -n 3 ./job && srun -n 1 printenv SLURM_RESTART_COUNT > count'";
    let mut batch = Batch::submit(sandbox, &format!("{WIDE} --nodes 2 --ntasks 3 --requeue"), script);
    assert!(places(sandbox).iter().any(|(host, _)| host == "n2"));
    sandbox.succeed(&format!("scontrol requeue {}", batch.id));
    batch.continues(1);
    batch.finish();
    assert_eq!(sandbox.read("count"), "1\n");
}

fn srun_outside_twice(_: &Cluster, sandbox: &Sandbox) {
    Mpi::OpenMpi.compile(sandbox, "test-programs/mpi/wildcards_keep_the_order.c", "");
    sandbox.program(
        "step",
        r#"[ "$PMIX_RANK" != 0 ] || { echo $ROUND >> rounds; echo round $ROUND; }; [ $ROUND != 2 ] || exec ./job"#,
    );
    let script = "for round in 1 2 3; do ROUND=$round SLURM_PMIX_FENCE=ring srun --mpi pmix ckpt-run --stop-after 15s -- ./step; done";
    let mut batch = Batch::submit(sandbox, &format!("{WIDE} --nodes 2 --ntasks 3 --output log"), script);
    batch.continues(1);
    batch.finish();
    assert_eq!(sandbox.read("log"), "round 1\nround 2\nround 3\n");
    assert_eq!(sandbox.read("rounds"), "1\n2\n3\n");
}

/// The same line in both components of a heterogeneous job. Only one of them has a deadline.
fn components(_: &Cluster, sandbox: &Sandbox) {
    let line = |group, variables| {
        format!("{variables} srun --het-group {group} ckpt-run -- sh -c 'exec ./simulate > out.$PART' &\n")
    };
    let script = line(0, "PART=a CKPT_STOP_AFTER=8s") + &line(1, "PART=b") + "wait\necho ran >> afterwards";
    let id = sbatch(sandbox, &format!("{WIDE} --nodelist n1 : {WIDE} --nodelist n2"), &script);
    let files = ["out.a", "out.b"];
    wait_for("both to start", || files.iter().all(|file| sandbox.read(file).ends_with(" 0\n")));
    let tokens = files.map(|file| sandbox.read(file)[..16].to_owned());
    await_rerun(sandbox, &id, 1);
    sandbox.write("finish", "");
    assert_eq!(await_end(sandbox, &id), "COMPLETED 0:0");
    assert_eq!(files.map(|file| sandbox.read(file)), tokens.map(|token| format!("{token} 0\n{token} ok\n")));
    assert_eq!(sandbox.read("afterwards"), "ran\n");
}

/// The shell truncates the file that `srun` writes to, on another node.
fn redirected_task(_: &Cluster, sandbox: &Sandbox) {
    let mut batch = Batch::submit(
        sandbox,
        &format!("{WIDE} --nodes 2 --output log --requeue"),
        "srun -N 1 -n 1 -w n2 ckpt-run -- ./simulate > out",
    );
    sandbox.succeed(&format!("scontrol requeue {}", batch.id));
    batch.continues(1);
    batch.finish();
}

/// It answers the signal with status 0, and must not pass for finished.
fn unsavable(_: &Cluster, sandbox: &Sandbox) {
    sandbox.compile("tests/jobs/unsavable.c", "");
    let id = sbatch(
        sandbox,
        &format!("{WIDE} --time 5"),
        "exec ckpt-run -d ck -- sh -c 'trap \"exit 0\" TERM; ./job seccomp & wait'",
    );
    sandbox.write("gate1", "");
    wait_for("the job to become unsavable", || sandbox.read("out").contains(" 1\n"));
    sandbox.succeed(&format!("scontrol update JobId={id} EndTime=now+2"));
    assert!(await_end(sandbox, &id).starts_with("TIMEOUT"));
    assert!(sandbox.read("errors").contains("is not requeued: it has no checkpoint"), "{}", sandbox.read("errors"));
    assert_eq!(sandbox.ask("status ck")["state"], "interrupted");
}

#[test]
fn a_job_that_slurm_has_stopped_finishes_under_grid_engine() {
    let cluster = Cluster::configured(&[]);
    cluster.start_grid_engine();
    side_by_side!(cluster, moved_to_grid_engine, rescheduled_and_deleted);
}

fn qsub(sandbox: &Sandbox, options: &str, script: &str) -> String {
    sandbox.program("script", script);
    sandbox.succeed(&format!("qsub -terse -cwd -v PATH -o out -e errors {options} script")).stdout.trim().into()
}

fn is_known(sandbox: &Sandbox, id: &str) -> bool {
    sandbox.run(&format!("qstat -j {id}")).status == 0
}

#[track_caller]
fn await_attempt(sandbox: &Sandbox, job: &mut Job, attempt: u32) {
    job.process
        .until("another attempt", |_| sandbox.read("errors").matches("resumed from").count() as u32 + 1 >= attempt);
    job.advance();
}

fn moved_to_grid_engine(_: &Cluster, sandbox: &Sandbox) {
    let line = "ckpt-run -d ck --resume -- ./simulate";
    let mut batch = Batch::submit(
        sandbox,
        "--nodelist n1",
        &format!("CKPT_NO_REQUEUE=1 CKPT_STOP_AFTER=5s {line}\ntouch afterwards"),
    );
    assert_eq!(await_end(sandbox, &batch.id), "FAILED 75:0");
    let id =
        qsub(sandbox, "-l h_rt=12", &format!("CKPT_REQUEUE=1 CKPT_STOP_AFTER=never {line}\necho ran >> afterwards"));
    await_attempt(sandbox, &mut batch.job, 2);
    assert_eq!(sandbox.ask("status ck")["scheduler"]["name"], "Grid Engine");
    await_attempt(sandbox, &mut batch.job, 3);
    sandbox.write("finish", "");
    wait_for("the job to end", || !is_known(sandbox, &id));
    batch.job.check_output();
    assert_eq!(sandbox.read("afterwards"), "ran\n");
}

fn rescheduled_and_deleted(_: &Cluster, sandbox: &Sandbox) {
    let id = qsub(sandbox, "-r y -notify", "ckpt-run -d ck -- ./simulate\ntouch afterwards");
    let mut job = Job::watch(sandbox, sandbox.start("sh -c 'tail -F errors >&2'"));
    wait_for("Grid Engine to see the job run", || {
        sandbox
            .succeed("qstat -s r")
            .stdout
            .lines()
            .any(|line| line.trim_start().starts_with(&id) && line.contains(" r "))
    });
    sandbox.succeed(&format!("qmod -rj {id}"));
    await_attempt(sandbox, &mut job, 2);
    sandbox.succeed(&format!("qdel {id}"));
    wait_for("the job to end", || !is_known(sandbox, &id));
    assert_eq!(
        (sandbox.ask("status ck")["state"].as_str(), sandbox.path("afterwards").exists()),
        (Some("stopped"), false)
    );
    job.finish();
}

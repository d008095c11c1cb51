//! The prolog and the epilog, run by root.

use serde_json::json;

use crate::batch::{Batch, await_end};
use crate::cluster::Cluster;
use crate::harness::{Mpi, Sandbox, binaries, source};

const LOCAL: &str = "/run/scratch/ckpt";

fn disk(cluster: &Cluster, node: &str) -> String {
    cluster.administer_on(node, &format!("find {LOCAL} -mindepth 1 -printf '%P %u %m\\n'"))
}

#[test]
fn epilogs_gather_a_killed_job_without_its_key_and_nothing_drains_a_node() {
    let hooks = Sandbox::new();
    hooks.succeed(&format!("cp -r '{}/.' .", source("hooks").display()));
    hooks.write(
        "ckpt.conf",
        &format!("{}PATH={}:$PATH\nCKPT_LOCAL_DIR={LOCAL}\nSTRICT=1\n", hooks.read("ckpt.conf"), binaries().display()),
    );
    let [prolog, epilog] =
        ["Prolog", "Epilog"].map(|hook| format!("{hook}={}", hooks.path(&hook.to_lowercase()).display()));
    let cluster = Cluster::with_settings(Mpi::OpenMpi, "tests/jobs/mpi/table.c", &[&prolog, &epilog]);
    let sandbox = &cluster.sandbox;
    // Only root can make a directory here.
    ["n1", "n2", "n3"].into_iter().for_each(|node| _ = cluster.administer_on(node, &format!("mkdir -m 755 {LOCAL}")));
    sandbox.succeed("sh -c 'head -c 32 /dev/urandom > key'");

    let options = format!("-d ck --local-dir {LOCAL} --redundancy parity --key-file key");
    let mut batch = Batch::submit(
        sandbox,
        "--nodes 3",
        &format!("ckpt-run {options} -i never --drain-rate 1kB -- srun --mpi pmix ./job 8 own"),
    );
    assert!(disk(&cluster, "n2").lines().next().unwrap().ends_with(" alice 700"));
    batch.job.advance();
    sandbox.succeed("mv key hidden");
    sandbox.succeed(&format!("scancel {}", batch.id));
    await_end(sandbox, &batch.id);
    cluster.await_idle();
    assert_eq!(sandbox.ask("list ck")[0]["levels"], json!(["shared"]));
    assert!(sandbox.ask("status ck")["killed"].is_string());
    assert!(cluster.administer("find ck ! -user alice").is_empty());
    for node in ["n1", "n2", "n3"] {
        assert_eq!(
            disk(&cluster, node).lines().count(),
            1,
            "{node} keeps more than the user's directory:\n{}",
            disk(&cluster, node)
        );
    }

    // The user's directory now leads the hooks to a place of root's.
    sandbox.succeed("mv hidden key");
    cluster.administer("mkdir -p -m 700 private private/run private/run/n1");
    let bait = sandbox.path("private");
    sandbox.succeed(&format!(
        "ON=n1 sh -c 'cd {LOCAL}/* && mkdir a && ln -s {0} a/origin && ln -s {0}/run a/run && ln -s {0} b'",
        bait.display()
    ));
    let before = cluster.administer("ls -lR --full-time private");
    cluster.administer_on("n1", &format!("ckpt epilog --local-dir {LOCAL} --expire 1ms"));
    assert_eq!(cluster.administer("ls -lR --full-time private"), before);
    batch.id = crate::batch::sbatch(sandbox, "--nodelist n1 --ntasks 3", "ckpt restart ck --drain-rate unlimited");
    batch.job.advance();
    batch.finish();
    assert_eq!(sandbox.succeed("sinfo -h -t drain -o %N:%E").stdout.trim(), "");

    cluster.administer_on("n3", "mount -o remount,bind,ro /run/scratch");
    let prolog = hooks.path("prolog");
    assert_eq!(cluster.administer_on("n3", &format!("sh -c '{} alice; echo $?'", prolog.display())), "1\n");
}

//! `ckpt-run` is killed before each step in turn of its commits, drains and prunes. Whether or not the disks then lose
//! what was not synced, the newest checkpoint that it has acknowledged restarts.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::harness::{Process, Sandbox, wait_for};

/// Directories have no contents.
type Tree = BTreeMap<PathBuf, Option<Vec<u8>>>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Loss {
    Nothing,
    UnsyncedData,
    UnsyncedDataAndNames,
}

/// What is under a directory with this inode after the loss.
fn after(loss: Loss, sandbox: &Sandbox, path: &Path, inode: u64, tree: &mut Tree) {
    let synced = |inode: u64| fs::read(sandbox.path(&format!("synced/{inode}"))).unwrap_or_default();
    let entries: Vec<(u64, bool, String)> = if loss == Loss::UnsyncedDataAndNames {
        let parse = |line: &str| {
            line.split_once(' ').map(|(inode, rest)| (inode.parse().unwrap(), rest.starts_with('d'), rest[2..].into()))
        };
        String::from_utf8(synced(inode)).unwrap().lines().filter_map(parse).collect()
    } else {
        let about = |entry: fs::DirEntry| {
            (entry.metadata().unwrap().ino(), entry.path().is_dir(), entry.file_name().into_string().unwrap())
        };
        fs::read_dir(path).unwrap().flatten().map(about).collect()
    };
    for (inode, is_directory, name) in entries {
        let path = path.join(name);
        let contents = || if loss == Loss::Nothing { fs::read(&path).unwrap() } else { synced(inode) };
        tree.insert(path.clone(), (!is_directory).then(contents));
        if is_directory {
            after(loss, sandbox, &path, inode, tree);
        }
    }
}

/// The two directories themselves stay, as on a disk that has come back.
fn lay_out(sandbox: &Sandbox, tree: &Tree) {
    for entry in ["ck", "local"].iter().flat_map(|level| fs::read_dir(sandbox.path(level)).unwrap()) {
        let path = entry.unwrap().path();
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
    for (path, contents) in tree {
        match contents {
            None => DirBuilder::new().mode(0o700).create(path).unwrap(),
            Some(bytes) => fs::write(path, bytes)
                .and_then(|()| fs::set_permissions(path, PermissionsExt::from_mode(0o600)))
                .unwrap(),
        }
    }
}

/// Takes two checkpoints, of which the second has the first removed and repacked. Gives the newest that has been
/// acknowledged, the newest that has been listed as shared, and whether `ckpt-run` has lived through it all.
fn drive(sandbox: &Sandbox, run: &mut Process) -> (u64, u64, bool) {
    let (mut saved, mut shared) = (0, 0);
    for id in 1..=2 {
        let stage = format!(" {}\n", id - 1);
        wait_for("the next stage", || run.has_ended() || sandbox.read("out").contains(&stage));
        if run.has_ended() || sandbox.run("ckpt checkpoint ck").status != 0 {
            return (saved, shared, false);
        }
        saved = id;
        wait_for("the drain", || {
            let has_ended = run.has_ended();
            let listed = sandbox.ask("list ck");
            let is_shared = |entry: &&serde_json::Value| entry["levels"].as_array().unwrap().contains(&"shared".into());
            shared = listed
                .as_array()
                .unwrap()
                .iter()
                .rfind(is_shared)
                .map_or(shared, |entry| entry["id"].as_u64().unwrap());
            has_ended || shared == id
        });
        sandbox.write(&format!("gate{id}"), "");
    }
    // The answer to this comes after the last prune.
    (saved, shared, !run.has_ended() && sandbox.run("ckpt flush ck").status == 0 && !run.has_ended())
}

fn cut_at_every_step(options: &str, least_steps: u32) {
    let sandbox = Sandbox::with_heap();
    sandbox.succeed(&format!("gcc -O1 -shared -fPIC {} -o cut.so", sandbox.import("tests/jobs/power_cut.c")));
    sandbox.succeed("mkdir -m 700 ck local");
    for step in 0.. {
        lay_out(&sandbox, &Tree::new());
        sandbox.succeed("sh -c 'rm -rf synced gate* finish out; mkdir synced'");
        let line = format!(
            "CUT_AT={step} LD_PRELOAD=./cut.so ckpt-run -d \"$PWD/ck\" -i never --keep 1 {options} -- ./job 3 60 > out"
        );
        let mut run = sandbox.start(&line);
        let (saved, shared, has_lived) = drive(&sandbox, &mut run);
        run.crash();
        sandbox.write("finish", "");
        let trees = [Loss::Nothing, Loss::UnsyncedData, Loss::UnsyncedDataAndNames].map(|loss| {
            let mut tree = Tree::new();
            ["ck", "local"]
                .map(|level| sandbox.path(level))
                .iter()
                .for_each(|top| after(loss, &sandbox, top, top.metadata().unwrap().ino(), &mut tree));
            (format!("{loss:?}"), tree, saved)
        });
        let mut without_node = trees[2].1.clone();
        without_node.retain(|path, _| path.starts_with(sandbox.path("ck")));
        let without_node = Some(("the local disk too".into(), without_node, shared)).filter(|_| !options.is_empty());
        let mut cases: Vec<_> = trees.into_iter().chain(without_node).filter(|(.., newest)| *newest > 0).collect();
        cases.dedup_by(|one, other| one.1 == other.1);
        for (loss, tree, newest) in cases {
            lay_out(&sandbox, &tree);
            let outcome = sandbox.run("ckpt restart ck");
            let has_resumed = (newest..=2).any(|id| outcome.stderr.contains(&format!("resumed from checkpoint {id} ")));
            let is_right = outcome.status == 0 && sandbox.read("out").ends_with(" ok\n");
            assert!(
                has_resumed && is_right,
                "step {step}, losing {loss}, with checkpoint {newest}:\n{}",
                outcome.stderr
            );
        }
        if has_lived {
            assert!(step >= least_steps, "there were only {step} steps");
            return;
        }
    }
}

#[test]
fn in_commits_and_prunes() {
    cut_at_every_step("", 40);
}

#[test]
fn in_commits_drains_and_prunes_of_two_levels() {
    cut_at_every_step("--local-dir local", 100);
}

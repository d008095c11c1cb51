//! Many seeded faults of every kind, and the table of what they were taken for.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::faults::{Fault, Fault::*, Range};
use crate::harness::setting;
use crate::limit::Limit;

const KINDS: [Fault; 10] =
    [Kill, NodeLoss, BadNode, Freeze, FullDisk, OutOfMemory, MemoryLimit, Bug, Deadlock, FlakyBug];
const CAUSES: [&str; 5] = ["system", "resources", "program", "unknown", "none"];
const CLUSTERS: usize = 3;
const NODE_MEBIBYTES: usize = 700;

#[test]
#[ignore = "takes a quarter of an hour: scripts/test --test cluster campaign -- --ignored --nocapture"]
fn causes_are_named_and_recoverable_jobs_finish() {
    let (first, runs) = (setting("FIRST_SEED", 0), setting("RUNS", 110));
    let (next, table, unfinished) = (AtomicU64::new(first), Mutex::new(BTreeMap::new()), AtomicU64::new(0));
    let work = |cluster: usize| {
        let limits =
            ["n1", "n2", "n3"].map(|node| (node, Limit::new(&format!("{cluster}-{node}"), NODE_MEBIBYTES).unwrap()));
        let range = Range::new();
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| *seed < first + runs) {
            limits.iter().for_each(|(node, limit)| range.confine(node, &limit.members()));
            let fault = KINDS[seed as usize % KINDS.len()];
            let found = range.try_out(fault, seed);
            let cause = CAUSES.into_iter().find(|cause| found.diagnosis["cause"] == *cause).unwrap();
            let is_unfinished = fault.is_recoverable() && !found.has_finished_rightly;
            println!(
                "{}",
                if is_unfinished || cause != fault.cause() {
                    found.story
                } else {
                    format!("{fault:?} {seed}: {cause}")
                }
            );
            unfinished.fetch_add(is_unfinished.into(), Relaxed);
            *table.lock().unwrap().entry((fault, cause)).or_insert(0) += 1;
        }
    };
    std::thread::scope(|scope| (0..CLUSTERS).for_each(|cluster| _ = scope.spawn(move || work(cluster))));

    let table = table.into_inner().unwrap();
    let count = |fault, cause| table.get(&(fault, cause)).copied().unwrap_or(0u64);
    println!("| Fault | {} |", CAUSES.join(" | "));
    KINDS.iter().for_each(|fault| {
        println!("| {fault:?} | {} |", CAUSES.map(|cause| count(*fault, cause).to_string()).join(" | "))
    });
    let right: u64 = KINDS.iter().map(|fault| count(*fault, fault.cause())).sum();
    let blamed: u64 =
        KINDS.iter().filter(|fault| fault.cause() != "program").map(|fault| count(*fault, "program")).sum();
    assert_eq!(
        (unfinished.into_inner(), blamed),
        (0, 0),
        "recoverable jobs that did not finish, and innocent programs"
    );
    assert!(100 * right >= 95 * runs, "{right} of {runs} causes are right");
}

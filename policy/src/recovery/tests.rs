use super::*;

/// What a job can do: move within its allocation, go back, and be requeued.
struct Can(bool, bool, bool);

impl Means for Can {
    fn can_do_without(&self, _: &str) -> bool {
        self.0
    }

    fn has_older_checkpoint(&self) -> bool {
        self.1
    }

    fn can_requeue_without(&self, _: &str) -> bool {
        self.2
    }
}

fn crash(node: &str) -> Outcome {
    Outcome::Failed(Failure {
        place: Some("in solve+0x10".into()),
        ..Failure::new(Symptom::Fault("SIGSEGV".into()), node.into())
    })
}

/// An attempt on one node, from one second of the job's running time to another.
fn add(chronicle: &mut Chronicle, node: &str, [from, to]: [u64; 2], outcome: Outcome) {
    let (number, [position, ran]) = (chronicle.attempts.len() as u32 + 1, [from, to - from].map(Duration::from_secs));
    let began = SystemTime::UNIX_EPOCH;
    chronicle.begin(Attempt {
        number,
        began,
        ran,
        from: None,
        position,
        nodes: vec![node.into()],
        is_in_cluster: true,
        outcome,
    });
}

#[test]
fn a_bug_climbs_every_step_and_ends_the_retries() {
    let mut chronicle = Chronicle::default();
    let steps = [
        ("n1", 100, Cause::Unknown, Remedy::InPlace),
        ("n1", 100, Cause::Unknown, Remedy::Elsewhere),
        ("n2", 100, Cause::Program, Remedy::OlderCheckpoint),
        ("n2", 50, Cause::Program, Remedy::None),
    ];
    for (node, from, cause, remedy) in steps {
        add(&mut chronicle, node, [from, 130], crash(node));
        assert_eq!((chronicle.verdict().cause, chronicle.remedy(&Can(true, true, true))), (cause, remedy));
    }
    assert!(chronicle.verdict().suspect_nodes.is_empty());
}

#[test]
fn a_crash_that_follows_a_node_is_that_node_s() {
    let mut chronicle = Chronicle::default();
    (0..2).for_each(|_| add(&mut chronicle, "n1", [0, 30], crash("n1")));
    assert_eq!(chronicle.remedy(&Can(false, false, true)), Remedy::Requeue);
    add(&mut chronicle, "n2", [0, 31], Outcome::Open);
    assert_eq!(chronicle.verdict().cause, Cause::Unknown);
    add(&mut chronicle, "n2", [0, 60], Outcome::Stopped);
    assert_eq!((chronicle.verdict().cause, chronicle.verdict().suspect_nodes), (Cause::System, vec!["n1".to_owned()]));
}

#[test]
fn a_crash_that_an_older_checkpoint_cures_is_no_bug() {
    let mut chronicle = Chronicle::default();
    ["n1", "n2"].into_iter().for_each(|node| add(&mut chronicle, node, [100, 130], crash(node)));
    add(&mut chronicle, "n2", [50, 900], Outcome::Finished);
    assert_eq!(chronicle.verdict().cause, Cause::System);
}

#[test]
fn exits_that_pass_are_an_outage() {
    let mut chronicle = Chronicle::default();
    for node in ["n1", "n2"] {
        add(&mut chronicle, node, [0, 30], Outcome::Failed(Failure::new(Symptom::Exit(1), node.into())));
    }
    assert!(chronicle.back_off() > Duration::ZERO);
    add(&mut chronicle, "n2", [0, 60], Outcome::Finished);
    assert_eq!(chronicle.verdict().cause, Cause::System);
}

#[test]
fn a_flaky_bug_is_named_and_does_not_end_the_retries() {
    let mut chronicle = Chronicle::default();
    add(&mut chronicle, "n1", [0, 30], crash("n1"));
    (0..4).for_each(|_| add(&mut chronicle, "n2", [400, 430], crash("n2")));
    assert_eq!(
        (chronicle.verdict().cause, chronicle.remedy(&Can(true, true, true))),
        (Cause::Program, Remedy::InPlace)
    );
}

#[test]
fn kills_are_never_the_program_s_however_often_they_come() {
    let mut chronicle = Chronicle::default();
    for node in ["n1", "n2", "n3", "n4"] {
        add(
            &mut chronicle,
            node,
            [0, 30],
            Outcome::Failed(Failure::new(Symptom::Killed("SIGKILL".into()), node.into())),
        );
        assert_eq!(
            (chronicle.verdict().cause, chronicle.remedy(&Can(true, true, true))),
            (Cause::System, Remedy::InPlace)
        );
    }
}

#[test]
fn the_first_and_the_newest_checkpoints_are_remembered() {
    let mut chronicle = Chronicle::default();
    for id in 1..=10_000 {
        let (created, [position, pause, save]) = (SystemTime::UNIX_EPOCH, [Duration::ZERO; 3]);
        chronicle.add(Milestone { id, attempt: 1, created, position, memory_bytes: 0, stored_bytes: 0, pause, save });
    }
    assert!(chronicle.milestones.len() <= MILESTONES);
    assert!([1].into_iter().chain(9_900..=10_000).all(|id| chronicle.position_of(id).is_some()));
}

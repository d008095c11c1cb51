//! What a version has stored, every later one opens. `scripts/write-fixture` writes the stores.

use serde_json::json;

use crate::harness::{Sandbox, source};

fn for_each_format(test: impl Fn(&Sandbox)) {
    let formats: Vec<_> = source("tests/fixtures").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!formats.is_empty());
    for format in formats {
        let sandbox = Sandbox::new();
        // Git does not keep a store private.
        sandbox.succeed(&format!("sh -c 'umask 077 && cp -r \"$0\"/* .' '{}'", format.display()));
        test(&sandbox);
    }
}

#[track_caller]
fn check_listed(sandbox: &Sandbox, store: &str) {
    let listed = sandbox.ask(&format!("list {store}"));
    let rows: Vec<_> = listed.as_array().unwrap().iter().map(|row| [&row["id"], &row["processes"]]).collect();
    assert_eq!(json!(rows), json!([[1, 2], [2, 2]]));
    assert_eq!(sandbox.ask(&format!("status {store}"))["state"], "stopped");
}

#[track_caller]
fn check_opened(sandbox: &Sandbox, store: &str) {
    assert_eq!(sandbox.ask(&format!("verify {store}"))["intact"], json!([1, 2]));
    for (id, file) in [(1, "/ready"), (2, "/changed")] {
        let text = sandbox.succeed(&format!("ckpt inspect {store} --from {id}")).stdout;
        assert!(["(specimen)", "pipe:", "socket:", "eventpoll", file].iter().all(|word| text.contains(word)), "{text}");
    }
}

#[test]
fn a_plain_store_of_each_format_is_opened() {
    for_each_format(|sandbox| {
        check_listed(sandbox, "plain");
        check_opened(sandbox, "plain");
    });
}

#[test]
fn a_sealed_store_of_each_format_is_listed_without_its_key_and_opened_with_it() {
    for_each_format(|sandbox| {
        check_listed(sandbox, "sealed");
        for command in ["inspect", "verify"] {
            sandbox.run(&format!("ckpt {command} sealed")).exits(1).says("give its key with --key-file");
        }
        check_opened(sandbox, "sealed --key-file key");
    });
}

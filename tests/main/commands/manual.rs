//! What the manual tells users to type.

use std::fs;

use crate::harness::{Sandbox, source};

/// The text of each shell block.
fn scripts(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").filter_map(|block| block.strip_prefix("sh\n"))
}

#[test]
fn the_quick_start_counts_without_a_gap() {
    let (sandbox, page) = (Sandbox::new(), fs::read_to_string(source("docs/quick-start.md")).unwrap());
    sandbox.write("typed", &scripts(&page).collect::<String>());
    sandbox.succeed("bash -e typed").says("resumed from");
    let numbers: Vec<usize> = sandbox.read("numbers").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(numbers, (1..=numbers.len().max(1)).collect::<Vec<_>>());
}

#[test]
fn every_command_in_the_manual_has_options_that_exist() {
    let (sandbox, mut count) = (Sandbox::new(), 0);
    for path in fs::read_dir(source("docs")).unwrap().map(|entry| entry.unwrap().path()).chain([source("README.md")]) {
        let page = fs::read_to_string(path).unwrap();
        let quoted = page.lines().flat_map(|line| line.split('`').skip(1).step_by(2));
        for text in scripts(&page).flat_map(str::lines).chain(quoted).filter(|text| !text.contains(['[', '$', '='])) {
            let words = text.split_whitespace().take_while(|word| !["--", "#", ">", "&", "||"].contains(word));
            let words: Vec<&str> = words.skip_while(|word| !["ckpt", "ckpt-run"].contains(word)).collect();
            if words.len() > 1 {
                // The words before `--help` are checked, and nothing is done.
                sandbox.succeed(&format!("{} --help", words.join(" ")));
                count += 1;
            }
        }
    }
    assert!(count > 50, "only {count} commands were found");
}

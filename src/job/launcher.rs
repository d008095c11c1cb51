//! Tells the words of a launcher's command line that place its ranks from the rest.

use super::find_program;
use ckpt_core::types::BytePath;

/// The options of launchers that say where ranks go, with a value and without.
#[rustfmt::skip]
const PLACEMENT: [&str; 25] = [
    "H", "host", "hosts", "hostfile", "machinefile", "f", "rankfile", "rf", "w", "nodelist", "nodefile", "exclude", "N",
    "nodes", "ppn", "perhost", "npernode", "ntasks-per-node", "map-by", "rank-by", "bind-to", "cpu-bind", "m",
    "distribution", "relative",
];
const LOOSE_PLACEMENT: [&str; 3] = ["oversubscribe", "overcommit", "O"];

pub fn is_placement(option: &str) -> bool {
    option.strip_prefix('-').is_some_and(|name| PLACEMENT.contains(&name.trim_start_matches('-')))
}

/// A command line, less what tells a launcher where to put its ranks. The launcher's options are taken to end at
/// the first word that names a program.
pub fn without_placement(command: &[BytePath]) -> Vec<BytePath> {
    let (mut words, mut kept) = (command.iter(), Vec::new());
    kept.extend(words.next().cloned());
    let is_launcher = ckpt_abi::mpi::is_launcher(command[0].as_os_str().as_encoded_bytes());
    let mut is_launchers = is_launcher;
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let (name, value) = text.split_once('=').map_or((&*text, None), |(name, value)| (name, Some(value)));
        let option = name.strip_prefix('-').map(|name| name.trim_start_matches('-')).filter(|_| is_launchers);
        let is_attached = is_launchers
            && ["-N", "-w"].iter().any(|short| text.len() > 2 && text.starts_with(short) && !text.starts_with("-wd"));
        match option {
            Some(option) if PLACEMENT.contains(&option) => _ = value.is_none().then(|| words.next()),
            Some(option) if is_attached || LOOSE_PLACEMENT.contains(&option) => {}
            _ => {
                is_launchers =
                    text == ":" && is_launcher || is_launchers && (option.is_some() || find_program(word).is_none());
                kept.push(word.clone());
            }
        }
    }
    kept
}

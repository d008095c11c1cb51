//! Writes the manual pages and shell completions of both programs under the `share` directory that it is given.

use anyhow::{Context, Result};
use clap_complete::{Generator, Shell};
use std::fs::{self, File};
use std::path::PathBuf;

/// Each shell, where it looks, and what it puts around a program's name there.
const SHELLS: [(Shell, &str, [&str; 2]); 3] = [
    (Shell::Bash, "bash-completion/completions", ["", ""]),
    (Shell::Zsh, "zsh/site-functions", ["_", ""]),
    (Shell::Fish, "fish/vendor_completions.d", ["", ".fish"]),
];

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("name the directory to write to")?);
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    for mut command in ckpt::command_lines() {
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        let name = command.get_name().to_owned();
        command.set_bin_name(&name);
        command.build();
        for (shell, place, [before, after]) in SHELLS {
            shell.try_generate(&command, &mut File::create(folder(place)?.join([before, &name, after].concat()))?)?;
        }
    }
    Ok(())
}

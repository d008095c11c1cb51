//! What makes one job another.

use super::without_placement;
use anyhow::{Context, Result};
use ckpt_core::types::{BytePath, PathMap};
use minicbor::{Decode, Encode};
use std::ffi::OsString;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Identity {
    /// The words of the command line, which like paths are bytes.
    #[n(0)]
    command: Vec<BytePath>,
    #[n(1)]
    pub directory: BytePath,
    /// The regular file on standard input.
    #[n(2)]
    input: Option<BytePath>,
    #[n(3)]
    task: Task,
    /// The executable that the command led to. Like what follows, it is no part of the default directory's name.
    #[n(4)]
    program: Option<BytePath>,
    /// The hash of a standard input that was all there at the start and had no name, such as a here-document.
    #[n(5)]
    document: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
struct Task {
    #[n(0)]
    array_index: Option<String>,
    /// A job run by hand is like task 0 of a batch script.
    #[n(1)]
    number: Option<String>,
}

impl Identity {
    pub fn here(command: &[OsString]) -> Result<Self> {
        let input = std::fs::canonicalize("/proc/self/fd/0").ok().filter(|input| input.is_file());
        let is_own = |number: &String| number != "0" && crate::ranks::outside::rank().is_none();
        let number = std::env::var(crate::ranks::environment::SLURM_RANK).ok().filter(is_own);
        Ok(Self {
            command: command.iter().map(BytePath::from).collect(),
            directory: (&std::env::current_dir().context("cannot find the working directory")?).into(),
            input: input.as_ref().map(BytePath::from),
            task: Task { array_index: ckpt_policy::scheduler::array_index(), number },
            program: find_program(Path::new(&command[0])).as_ref().map(BytePath::from),
            document: document().map(|hash| hash.to_string()),
        })
    }

    /// The name of its default checkpoint directory.
    pub fn name(&self) -> String {
        let program = self.command[0].file_name().unwrap_or_default().to_string_lossy();
        let program: String = program
            .chars()
            .take(40)
            .map(|letter| if letter.is_alphanumeric() || "._+-".contains(letter) { letter } else { '_' })
            .collect();
        format!(
            "{}-{}",
            program.trim_start_matches('.'),
            &blake3::hash(
                &minicbor::to_vec(Self {
                    command: without_placement(&self.command),
                    program: None,
                    document: None,
                    ..self.clone()
                })
                .unwrap_or_default()
            )
            .to_hex()[..12]
        )
    }

    pub fn starts_with_launcher(&self) -> bool {
        ckpt_abi::mpi::is_launcher(self.command[0].as_os_str().as_encoded_bytes())
    }

    pub fn command_line(&self) -> String {
        self.command.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
    }

    /// How `earlier` differs from this, if it does.
    pub fn difference(&self, earlier: &Self) -> Option<String> {
        let words = |identity: &Self| {
            without_placement(&identity.command).iter().map(|word| word.as_os_str().to_owned()).collect::<Vec<_>>()
        };
        let input = earlier.input.as_ref().map_or("no file".into(), |input| input.display().to_string());
        let Task { array_index, number } = &earlier.task;
        let index = array_index.as_ref().map_or("no array".into(), |index| format!("array index {index}"));
        let program = |identity: &Self| {
            identity.program.as_ref().map(|program| program.canonicalize().unwrap_or(program.0.clone()))
        };
        let parts = [
            (words(self) != words(earlier), format!("its command line was `{}`", earlier.command_line())),
            (self.directory != earlier.directory, format!("its working directory was {}", earlier.directory.display())),
            (self.input != earlier.input, format!("its standard input was {input}")),
            (
                self.document.as_ref().zip(earlier.document.as_ref()).is_some_and(|(now, then)| now != then),
                "its standard input held other text".into(),
            ),
            (
                program(self).is_some() && program(self) != program(earlier),
                format!("it ran {}", program(earlier).unwrap_or_default().display()),
            ),
            (self.task != earlier.task, format!("it was task {} of {index}", number.as_deref().unwrap_or("0"))),
        ];
        parts.into_iter().find_map(|(differs, how)| differs.then_some(how))
    }

    pub fn relocate(&mut self, map: &PathMap) {
        [&mut self.directory]
            .into_iter()
            .chain(&mut self.input)
            .chain(&mut self.program)
            .for_each(|path| path.0 = map.apply(path));
    }

    pub fn program(&self) -> Option<&Path> {
        self.program.as_deref()
    }

    /// The executable, and each file that the command line names, alone or after an equals sign. A list of hosts is none.
    pub fn named_files(&self) -> Vec<PathBuf> {
        use std::os::unix::ffi::OsStrExt;
        let words = without_placement(&self.command);
        let values = words[1..].iter().flat_map(|word| {
            let bytes = word.as_os_str().as_bytes();
            [Some(bytes), bytes.splitn(2, |byte| *byte == b'=').nth(1)]
                .into_iter()
                .flatten()
                .map(|bytes| Path::new(std::ffi::OsStr::from_bytes(bytes)).to_owned())
        });
        let special = |path: &PathBuf| {
            ["/proc", "/sys", "/dev/fd", "/dev/stdout", "/dev/stderr"].iter().any(|dir| path.starts_with(dir))
        };
        self.program
            .iter()
            .map(|program| program.0.clone())
            .chain(values)
            .filter(move |path| !special(path))
            .filter_map(|path| std::path::absolute(path).ok())
            .collect()
    }
}

pub fn find_program(program: &Path) -> Option<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let places =
        if program.components().count() > 1 { vec![PathBuf::new()] } else { std::env::split_paths(&search).collect() };
    let runnable = |path: &PathBuf| path.is_file() && nix::unistd::access(path, nix::unistd::AccessFlags::X_OK).is_ok();
    std::path::absolute(places.into_iter().map(|place| place.join(program)).find(runnable)?).ok()
}

/// A shell passes a here-document as a pipe that it has closed, or as a file that it has removed. Neither is consumed.
fn document() -> Option<blake3::Hash> {
    let (input, path) = (std::io::stdin(), "/proc/self/fd/0");
    let (kind, mut hasher) = (std::fs::metadata(path).ok()?, blake3::Hasher::new());
    if kind.is_file() && kind.nlink() == 0 {
        hasher.update_reader(std::fs::File::open(path).ok()?).ok()?;
    } else if kind.file_type().is_fifo() && ckpt_core::sys::ready(&input, 0, Duration::ZERO) & libc::POLLHUP != 0 {
        let (copy, inlet) = std::io::pipe().ok()?;
        nix::fcntl::tee(&input, &inlet, i32::MAX as usize, nix::fcntl::SpliceFFlags::SPLICE_F_NONBLOCK)
            .ok()
            .filter(|bytes| *bytes > 0)?;
        drop(inlet);
        hasher.update_reader(copy).ok()?;
    } else {
        return None;
    }
    Some(hasher.finalize())
}

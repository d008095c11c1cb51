//! The files that the job has read and not written. If one changes, the job is another job.

use crate::files::{Files, Stamp};
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Inputs {
    /// By their real paths.
    files: BTreeMap<PathBuf, Input>,
    /// Names that led to inputs through symbolic links, which may be pointed elsewhere, and where they led.
    links: BTreeMap<PathBuf, PathBuf>,
    written: HashSet<PathBuf>,
}

struct Input {
    /// The file as it was when it was first read.
    stamp: Stamp,
    /// Whether the job has it open for writing too, as Fortran opens its inputs.
    may_write: bool,
}

impl Input {
    fn is_unchanged(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|now| Stamp::of(&now).resembles(&self.stamp))
    }
}

impl Inputs {
    pub fn has(&self, real: &Path) -> bool {
        self.files.contains_key(real)
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.keys()
    }

    pub fn written(&self) -> &HashSet<PathBuf> {
        &self.written
    }

    /// Says whether the file counts as an input.
    pub fn reading(&mut self, name: &Path, real: &Path, may_write: bool) -> bool {
        let Some(file) = fs::metadata(real).ok().filter(|file| file.is_file() && !self.written.contains(real)) else {
            return false;
        };
        self.files.entry(real.to_owned()).or_insert(Input { stamp: Stamp::of(&file), may_write }).may_write |=
            may_write;
        if name != real && !name.starts_with("/proc") {
            self.links.entry(name.to_owned()).or_insert_with(|| real.to_owned());
        }
        true
    }

    /// The job is about to write, remove or rename `path`. Only what is near the inputs need be remembered.
    pub fn changing(&mut self, path: &Path, remember: bool) {
        if self.files.remove(path).is_some() || remember {
            self.written.insert(path.to_owned());
        }
    }

    pub fn moving(&mut self, directory: &Path) {
        let below = self
            .files
            .range(directory.to_owned()..)
            .map(|(path, _)| path)
            .take_while(|path| path.starts_with(directory));
        below.cloned().collect::<Vec<_>>().iter().for_each(|path| _ = self.files.remove(path));
    }

    /// The job has closed a file that it could write, so any later change is not its own.
    pub fn closed(&mut self, path: &Path) {
        match self.files.get_mut(path) {
            Some(input) if input.is_unchanged(path) => input.may_write = false,
            Some(input) if input.may_write => self.changing(path, true),
            _ => {}
        }
    }

    pub fn enter(&mut self, files: &mut Files) {
        // It may also write through a descriptor that it was given.
        let outputs = self
            .files
            .extract_if(.., |path, input| (input.may_write || files.is_written(path)) && !input.is_unchanged(path));
        self.written.extend(outputs.map(|(path, _)| path));
        self.links.retain(|name, real| {
            self.files.contains_key(real)
                && !name.ancestors().any(|part| self.written.contains(part) && part.is_symlink())
                && name.symlink_metadata().is_ok()
        });
        self.files.iter().for_each(|(path, input)| files.read_earlier(path, input.stamp, true));
        self.links.iter().for_each(|(name, real)| files.read_earlier(name, self.files[real].stamp, false));
    }
}

//! Checks an image against this host before anything is started.

use anyhow::{Result, bail};
use ckpt_core::arch::cpu;
use ckpt_core::contents::Loader;
use ckpt_core::descriptors;
use ckpt_core::image::Image;
use ckpt_core::journal::History;
use ckpt_core::memory::Backing;
use ckpt_core::types::PathMap;
use ckpt_storage::private;

pub fn host(image: &Image, history: &History, map: &PathMap) -> Result<()> {
    if let Some(missing) = cpu::missing(&image.surroundings.cpu_features) {
        bail!(
            "this processor lacks {missing}, which the job may use; restart it on a node that has them (`ckpt-run --cpu` starts a job that needs fewer)"
        );
    }
    let has_level =
        image.surroundings.cpu_level.is_some_and(|level| level.features() == image.surroundings.cpu_features);
    if !has_level && cpu::has_more_registers(&image.surroundings.cpu_features) {
        bail!(
            "the job has no room for this processor's avx512f registers; restart it on a node like the one it started on"
        );
    }
    let directories = image.live().filter_map(|(_, live)| live.attributes.directory.as_deref());
    for path in directories.chain(descriptors::needed_paths(image)) {
        let (comes_back, path) = (image.scratch_directories.iter().any(|scratch| **scratch == *path), map.apply(path));
        private::check_way(&path)?;
        if !comes_back && !history.covers(&path) && path.symlink_metadata().is_err() {
            bail!(
                "{} is missing, and the job uses it; put it back, or name its new place with --map OLD=NEW",
                path.display()
            );
        }
    }
    Ok(image.scratch_directories.iter().try_for_each(|directory| private::check_way(&map.apply(directory)))?)
}

/// Verifies what is read only after files have been touched. Anonymous memory is verified as it is loaded.
pub fn contents(image: &Image, loader: Loader) -> Result<()> {
    let mappings = image.live().flat_map(|(_, live)| &live.memory.mappings);
    let over_files =
        mappings.filter(|mapping| mapping.backing != Backing::Anonymous).filter_map(|mapping| mapping.content);
    over_files
        .chain(image.system_v.iter().filter_map(|object| object.content()))
        .try_for_each(|content| loader.verify(content))
}

/// Fails if the job cannot do with ids that the agent translates. `why` says why it has no PID namespace.
pub fn without_namespace(image: &Image, why: &str) -> Result<()> {
    for (process, live) in image.live() {
        let need = match () {
            () if !live.hooked => "is a static or Go program",
            () if live.inherits_priority => "has priority-inheriting mutexes",
            () if live.threads.iter().any(|thread| thread.holds_robust_mutex) => "holds a robust mutex",
            () => continue,
        };
        bail!(
            "pid {} ({}) {need}, so it needs its old ids, and {why}; restart it where user namespaces are allowed",
            process.id,
            process.name
        );
    }
    Ok(())
}

/// Fails if a process's clock would run backwards. `offsets` are what the agent is to add to the monotonic clocks.
pub fn without_time_namespace(image: &Image, offsets: [i64; 2]) -> Result<()> {
    match image.live().find(|(_, live)| !live.hooked && offsets.iter().any(|offset| *offset > 0)) {
        Some((process, _)) => bail!(
            "pid {} ({}) is a static or Go program, whose clock would run backwards here without a time namespace (Linux 5.6)",
            process.id,
            process.name
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_processor_feature_is_refused_by_name() {
        let mut image = Image::default();
        image.surroundings.cpu_features = cpu::features();
        assert!(host(&image, &History::default(), &PathMap::default()).is_ok());
        image.surroundings.cpu_features.insert("avx1024".into());
        let refusal = host(&image, &History::default(), &PathMap::default()).unwrap_err();
        assert!(refusal.to_string().contains("lacks avx1024,"), "{refusal}");
    }
}

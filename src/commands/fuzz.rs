//! Mutants of a real job's record, summary and image, stored with right checksums and given to the commands that read
//! them. No mutant is restarted, since an image is code.

use super::*;
use crate::job::Record;
use ckpt_core::contents::{Loader, Meter};
use ckpt_core::image::Image;
use ckpt_core::memory::{Landing, Vdso};
use ckpt_storage::{Reader, Trust, private};
use std::path::Path;

/// A copy of one of the stores of `tests/fixtures`.
fn specimen(name: &str) -> (tempfile::TempDir, JobDir) {
    let (top, fixture) = (ckpt_fuzz::scratch(), Path::new("tests/fixtures/format-1"));
    let copy = r#"umask 077 && cp -r "$0" "$1""#;
    let copied = std::process::Command::new("sh").args(["-c", copy]).arg(fixture.join(name)).arg(top.path()).status();
    assert!(copied.unwrap().success());
    let mut dir = JobDir::open(Some(&top.path().join(name)), Trust::OwnerOnly).unwrap();
    dir.unlock((name == "sealed").then(|| fixture.join("key")).as_deref()).unwrap();
    (top, dir)
}

fn newest(dir: &JobDir) -> (Checkpoint, Reader) {
    let checkpoint = dir.ledger().unwrap().readable().next_back().unwrap().clone();
    let reader = checkpoint.directions_here()[0].reader(dir, 0).unwrap();
    (checkpoint, reader)
}

/// Makes these the only checkpoint.
fn store(dir: &JobDir, summary: &[u8], body: &[u8]) {
    ["manifests", "packs"].into_iter().for_each(|name| std::fs::remove_dir_all(dir.path.join(name)).unwrap());
    let batch = dir.store.begin(CheckpointId(1)).unwrap();
    let part = batch.writer(Duration::MAX).unwrap().finish(0, body).unwrap();
    batch.commit(vec![part], |_| summary.to_vec()).unwrap();
}

fn is_reported(dir: &JobDir) -> bool {
    let page = dir.path.join("page");
    [status::status(dir), diagnose::diagnose(dir, false, None), page::report(dir, &page)].iter().all(Result::is_ok)
}

#[test]
fn any_record_is_reported_or_refused() {
    for name in ["plain", "sealed"] {
        let (_top, dir) = specimen(name);
        let (path, stopped) = (dir.path.join("job"), dir.record().unwrap().unwrap());
        let died = newest(&dir).0.summary.record.clone();
        let samples = [stopped].into_iter().chain(Some(died).filter(|record| !record.is_veiled()));
        let samples: Vec<_> = samples.map(|record| minicbor::to_vec(record).unwrap()).collect();
        let outer: Record = minicbor::decode(&private::read(&path, Trust::OwnerOnly).unwrap().unwrap()).unwrap();
        ckpt_fuzz::run(&format!("job record, {name}"), 500, &samples, |bytes| {
            let sealed = dir.access.key.as_ref().map(|key| minicbor::to_vec(outer.around(key, bytes)).unwrap());
            private::write(&path, sealed.as_deref().unwrap_or(bytes)).unwrap();
            dir.verify_record().is_ok() & is_reported(&dir)
        });
    }
}

#[test]
fn any_summary_is_reported_or_refused() {
    for name in ["plain", "sealed"] {
        let (_top, dir) = specimen(name);
        let (checkpoint, reader) = newest(&dir);
        // The summary's copy then stands in.
        std::fs::remove_file(dir.path.join("job")).unwrap();
        ckpt_fuzz::run(&format!("summary, {name}"), 200, &[checkpoint.label.summary.to_vec()], |bytes| {
            store(&dir, bytes, reader.body());
            dir.ledger().unwrap().readable().any(|checkpoint| {
                let has_steps = checkpoint.summary.unveiled_steps(&dir.access).is_ok();
                has_steps & list::list(&dir).is_ok() & inspect::inspect(&dir, None).is_ok() & is_reported(&dir)
            })
        });
    }
}

#[test]
fn any_image_is_inspected_and_planned_for_or_refused() {
    let (_top, dir) = specimen("plain");
    let ((checkpoint, reader), vdso) = (newest(&dir), Vdso::own().unwrap());
    ckpt_fuzz::run("image", 1000, &[reader.body().to_vec()], |bytes| {
        let Ok(image) = Image::decode(bytes) else { return false };
        store(&dir, &checkpoint.label.summary, bytes);
        inspect::inspect(&dir, None).unwrap();
        _ = (image.memory_bytes(), image.unprotected_files().count(), image.private_objects());
        let loader = Loader { contents: &image.contents, reader: &reader, meter: &Meter::default() };
        // What comparing a file does, once that has been found to be long enough.
        let small = image.files.iter().filter(|file| file.stamp.size < 1 << 30);
        small.for_each(|file| _ = ckpt_core::contents::Window::covering(&file.covered));
        image.live().all(|(_, live)| Landing::plan(&live.memory, loader, &[], &vdso).is_ok())
    });
}

#[test]
fn an_absurd_date_is_damage() {
    let (_top, dir) = specimen("plain");
    let (checkpoint, reader) = newest(&dir);
    let mut summary = (*checkpoint.summary).clone();
    summary.created += Duration::from_secs(1 << 40);
    store(&dir, &minicbor::to_vec(summary).unwrap(), reader.body());
    let error = inspect::inspect(&dir, None).err().unwrap();
    assert!(ckpt_restart::is_damage(&error) && error.to_string().contains("1,000 years"), "{error}");
}

#[test]
fn an_image_of_a_newer_format_is_refused_by_name() {
    let (_top, dir) = specimen("plain");
    store(&dir, &newest(&dir).0.label.summary, &minicbor::to_vec((99, "anything")).unwrap());
    let error = inspect::inspect(&dir, None).err().unwrap();
    assert!(!ckpt_restart::is_damage(&error) && error.to_string().contains("is in format 99"), "{error}");
}

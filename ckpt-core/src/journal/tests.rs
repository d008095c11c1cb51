use super::*;
use crate::files::Aside;
use crate::types::PathMap;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use std::collections::BTreeMap;
use std::io::Write;

fn tree(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let kind = path.symlink_metadata().unwrap();
        if kind.is_dir() {
            found.extend(tree(&path));
        }
        let link = fs::read_link(&path).map(|target| target.into_os_string().into_encoded_bytes());
        found.insert(path.clone(), link.or_else(|_| fs::read(&path)).unwrap_or_else(|_| b"directory".to_vec()));
    }
    found
}

/// Makes one random change, announced as the agent announces it. Many of them fail, as a job's calls may.
fn change(random: &mut StdRng, work: &Path, recorder: &mut Recorder) {
    let mut pick = || {
        (0..random.random_range(1..=2))
            .fold(work.to_owned(), |path, _| path.join(["a", "b", "c"][random.random_range(0..3)]))
    };
    let (path, other) = (pick(), pick());
    if !path.parent().unwrap().is_dir() || !other.parent().unwrap().is_dir() {
        return;
    }
    let text = random.random::<u32>().to_string();
    match random.random_range(0..10) {
        kind @ 0..4 if !path.is_symlink() => {
            recorder
                .opening(
                    &path,
                    libc::O_CREAT | libc::O_WRONLY | [libc::O_TRUNC, libc::O_APPEND, libc::O_APPEND, 0][kind],
                )
                .unwrap();
            let file = fs::File::options()
                .create(true)
                .write(true)
                .truncate(kind == 0)
                .append(kind == 1 || kind == 2)
                .open(&path);
            _ = file.and_then(|mut file| file.write_all(text.as_bytes()));
        }
        4 => {
            recorder.removing(&path).unwrap();
            _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
        }
        5 | 6 => {
            recorder.renaming(&path, &other, 0).unwrap();
            _ = fs::rename(&path, &other);
        }
        kind => {
            recorder.creating(&path).unwrap();
            _ = match kind {
                7 => fs::create_dir(&path),
                8 => fs::hard_link(&other, &path),
                _ => std::os::unix::fs::symlink(text, &path),
            };
        }
    }
}

#[test]
fn any_sequence_of_changes_is_undone_back_to_any_checkpoint() {
    for seed in 0..700 {
        let (top, mut random) = (tempfile::tempdir_in("/dev/shm").unwrap(), StdRng::seed_from_u64(seed));
        let (work, base, away) = (top.path().join("work"), top.path().join("ck"), top.path().join("away"));
        let access = Access { key: (seed % 3 == 0).then(|| Key::new(b"key")), ..Access::default() };
        let journal = Journal::new(&base, top.path().join("spill"), &access);
        fs::create_dir(&base).unwrap();
        fs::create_dir(&work).unwrap();
        let (mut recorder, mut states) = (Recorder::new(journal.clone(), None), Vec::new());
        for segment in 1..=4 {
            for _ in 0..25 {
                // The checkpoint directory comes and goes.
                if seed % 4 == 0 && random.random_range(0..12) == 0 {
                    fs::rename(&base, &away).or_else(|_| fs::rename(&away, &base)).unwrap();
                }
                change(&mut random, &work, &mut recorder);
            }
            recorder.begin(segment);
            states.push(tree(&work));
        }
        _ = fs::rename(&away, &base);
        let segment = random.random_range(1..=3);
        let history = History::read(&journal, segment, |_| PathMap::default(), None).unwrap();
        history.check().unwrap_or_else(|error| panic!("seed {seed}: {error:#}"));
        history
            .undo(&mut Aside::new(top.path().join("kept")), &mut Vec::new())
            .unwrap_or_else(|error| panic!("seed {seed}: {error:#}"));
        assert_eq!(tree(&work), states[segment as usize - 1], "seed {seed}");
    }
}

#[test]
fn a_torn_last_entry_is_dropped_and_any_other_fault_is_damage() {
    let segment = tempfile::tempdir().unwrap();
    let entry = Entry { path: "/some/file".into(), was: Was::Absent, time: 1 }.framed(None).unwrap();
    let whole = entry.repeat(2);
    for length in 0..=whole.len() {
        fs::write(segment.path().join(LOG), &whole[..length]).unwrap();
        assert_eq!(Entry::read_all(segment.path(), None).unwrap().len(), length / entry.len());
    }
    for flipped in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[flipped] ^= 4;
        fs::write(segment.path().join(LOG), bytes).unwrap();
        assert!(Entry::read_all(segment.path(), None).is_err(), "byte {flipped}");
    }
}

/// Mutants are read and judged, and never undone: their paths may be anyone's.
#[test]
fn any_log_is_judged_or_refused() {
    for (key, kind) in [(None, "plain"), (Some(Key::new(b"key")), "sealed")] {
        let (top, mut random) = (ckpt_fuzz::scratch(), StdRng::seed_from_u64(1));
        let (work, access) = (top.path().join("work"), Access { key, ..Access::default() });
        let journal = Journal::new(top.path(), top.path().join("spill"), &access);
        let mut recorder = Recorder::new(journal.clone(), None);
        fs::create_dir(&work).unwrap();
        recorder.begin(1);
        (0..60).for_each(|_| change(&mut random, &work, &mut recorder));
        let segment = journal.segments().remove(0).1;
        let (log, entries) = (fs::read(segment.join(LOG)).unwrap(), Entry::read_all(&segment, journal.key()).unwrap());
        let accepts = |bytes: &[u8]| {
            fs::write(segment.join(LOG), bytes).unwrap();
            let history = History::read(&journal, 1, |_| PathMap::default(), None);
            journal.verify().is_empty() & history.and_then(|history| history.check()).is_ok()
        };
        ckpt_fuzz::run(&format!("journal log, {kind}"), 500, std::slice::from_ref(&log), accepts);
        let bodies: Vec<_> = entries.iter().map(|(_, entry)| minicbor::to_vec(entry).unwrap()).collect();
        ckpt_fuzz::run(&format!("journal entry, {kind}"), 1000, &bodies, |body| {
            accepts(&frame(body.into(), journal.key()))
        });
    }
}

#[test]
fn a_log_with_a_huge_hole_is_read_in_little_memory() {
    let segment = ckpt_fuzz::scratch();
    let entry = Entry { path: "/some/file".into(), was: Was::Absent, time: 1 }.framed(None).unwrap();
    let mut log = fs::File::create(segment.path().join(LOG)).unwrap();
    log.write_all(&entry).and_then(|()| log.set_len(256 << 20)).unwrap();
    let (entries, bytes) = ckpt_fuzz::peak_of(|| Entry::read_all(segment.path(), None).unwrap());
    assert!(entries.len() == 1 && bytes < 1 << 20, "{bytes} bytes");
}

/// The paths are all within a directory of the test's, or do not exist.
#[test]
fn any_notice_is_heard() {
    use ckpt_abi::notice::*;
    use zerocopy::{FromBytes, IntoBytes};
    let top = ckpt_fuzz::scratch();
    let (work, base) = (top.path().join("work"), top.path().join("ck"));
    [&work, &base].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
    fs::write(work.join("file"), "text").unwrap();
    let mut recorder = Recorder::new(Journal::new(&base, top.path().join("spill"), &Access::default()), None);
    recorder.begin(1);
    let mut witness = crate::witness::Witness::new(&work, &base, recorder);
    let samples = [OPEN, CREATE, REMOVE, RENAME, WATCH, TRUNCATE, CHANGE_MODE, IPC].map(|kind| {
        [Notice { kind, detail: libc::O_RDWR, directories: [libc::AT_FDCWD; 2] }.as_bytes(), b"file\0other\0"].concat()
    });
    ckpt_fuzz::run("notice", 4000, &samples, |bytes| {
        let Ok((notice, paths)) = Notice::read_from_prefix(bytes) else { return false };
        let within = |path| [work.as_os_str().as_encoded_bytes(), b"/", path].concat();
        let paths: Vec<_> = paths.split(|byte| *byte == 0).take(3).map(within).collect();
        witness.hear(nix::unistd::Pid::this(), notice, &paths.join(&0)).is_ok()
    });
}

//! Mutants of the frames of a link, and of what a shim and its supervisor tell each other.

use ckpt_mpi_coord::library::{FromLibrary, Greeting};
use ckpt_mpi_coord::{Instruction, Link, Tally};
use std::io::{Read, Seek, Write};

/// A file stands in for the socket, since it takes any number of bytes and then ends.
fn link_with(bytes: &[u8], dir: &std::path::Path) -> (Link, std::fs::File) {
    let mut file =
        std::fs::File::options().read(true).write(true).create(true).truncate(true).open(dir.join("link")).unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    (Link::new(file.try_clone().unwrap().into()), file)
}

fn reports() -> [FromLibrary; 4] {
    let tally = Tally { obstacle: Some("rank 1 is in MPI_Init".into()), ..Tally::default() };
    [FromLibrary::Ready(4096), FromLibrary::Report(7, tally), FromLibrary::Failed("no".into()), FromLibrary::Finished]
}

#[test]
fn a_link_survives_any_bytes() {
    let (dir, mut frames) = (ckpt_fuzz::scratch(), Vec::new());
    let (mut link, mut file) = link_with(&[], dir.path());
    reports().iter().for_each(|report| link.outbox.send(report).unwrap());
    file.rewind().and_then(|()| file.read_to_end(&mut frames)).unwrap();
    ckpt_fuzz::run("link frames", 5000, &[frames], |bytes| {
        let mut inbox = link_with(bytes, dir.path()).0.inbox;
        reports().iter().all(|_| inbox.receive::<FromLibrary>().is_ok())
    });
}

#[test]
fn an_absurd_length_is_refused_by_name() {
    let error = link_with(&[0xff; 8], ckpt_fuzz::scratch().path()).0.inbox.receive::<()>().unwrap_err();
    assert!(error.to_string().contains("1 GiB"), "{error}");
}

#[test]
fn the_messages_of_shims_survive_any_bytes() {
    ckpt_fuzz::decode("from a shim", 5000, &reports());
    ckpt_fuzz::decode("to a shim", 5000, &[(1u64, Instruction::Hold), (2, Instruction::Run(vec![(3, 4)], true))]);
    ckpt_fuzz::decode(
        "greeting",
        5000,
        &[Greeting { environment: vec![b"A=b".to_vec().into()], ..Greeting::default() }],
    );
}

//! The standard streams that a launcher forwards.

use super::RING;
use crate::harness::{Job, Mpi, Sandbox, lose_work, on_each_mpi, protected};

on_each_mpi!(
    forwarded_output_has_each_line_once,
    resuming_mends_a_truncated_output,
    an_outer_launcher_s_output_is_mended_too,
    forwarded_input_continues,
    files_that_the_launcher_would_empty_are_refused
);

fn forwarded_output_has_each_line_once(mpi: Mpi) {
    let sandbox = mpi.sandbox("tests/jobs/mpi/chatter.c");
    let mut job = Job::start(&sandbox, &format!("{} > said", mpi.line(2)));
    lose_work(&mut job, 2);
    job.restart();
    lose_work(&mut job, 2);
    job.finish();
    let mut counts = [0; 2];
    for line in sandbox.read("said").lines() {
        let rank = usize::from(line.starts_with('1'));
        assert_eq!(line, format!("{rank} {}", counts[rank]));
        counts[rank] += 1;
    }
    assert_eq!(counts, [sandbox.read("rounds").parse::<u32>().unwrap(); 2]);
}

fn resuming_mends_a_truncated_output(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let line = format!("FORWARD=1 {} > out", mpi.line(2));
    let mut job = Job::start(&sandbox, &line);
    lose_work(&mut job, 2);
    job.finish_with(&line);
}

fn an_outer_launcher_s_output_is_mended_too(mpi: Mpi) {
    let sandbox = mpi.sandbox(RING);
    let line = format!("FORWARD=1 {} {} > out", mpi.launcher(2), protected("./job"));
    let mut job = Job::start(&sandbox, &line);
    lose_work(&mut job, 2);
    job.finish_with(&line);
    job.finish_with(&line).says("has finished");
}

fn forwarded_input_continues(mpi: Mpi) {
    // MPICH's launcher gives up on more input than a pipe holds.
    const LINES: u32 = 5000;
    let sandbox = mpi.sandbox("tests/jobs/mpi/reader.c");
    sandbox.write("numbers", &(0..LINES).map(|number| format!("{number:07}\n")).collect::<String>());
    let line = format!("{} < numbers", mpi.line(2));
    let mut job = Job::start(&sandbox, &line);
    lose_work(&mut job, 2);
    job.restart();
    lose_work(&mut job, 2);
    job.finish_with(&line);
    assert_eq!(sandbox.read("lines"), LINES.to_string());
}

fn files_that_the_launcher_would_empty_are_refused(mpi: Mpi) {
    let sandbox = Sandbox::new();
    let option = if matches!(mpi, Mpi::Mpich) { "-outfile-pattern said" } else { "--output-filename said" };
    let launch = format!("{} {option} sh -c 'echo word; exec sleep 600'", mpi.launcher(1));
    let mut job = sandbox.start(&protected(&launch));
    job.until("it has spoken", |_| sandbox.run("grep -r word said").status == 0);
    sandbox.run("ckpt checkpoint ck").exits(1).says("/said").says("would empty it");
}

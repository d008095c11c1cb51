//! Debian's two MPI libraries, and jobs whose programs are staged by `test-programs/mpi/ranks.h`.

use std::fs;

use super::{Job, Sandbox, source};

#[derive(Clone, Copy, PartialEq)]
pub enum Mpi {
    Mpich,
    OpenMpi,
}

/// Makes the tests `name::mpich` and `name::openmpi` of each function `name(Mpi)`.
macro_rules! on_each_mpi {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn mpich() {
                super::$name($crate::harness::Mpi::Mpich);
            }

            #[test]
            fn openmpi() {
                super::$name($crate::harness::Mpi::OpenMpi);
            }
        }
    )+};
}
pub(crate) use on_each_mpi;

impl Mpi {
    /// The ending of its commands' names.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Mpich => "mpich",
            Self::OpenMpi => "openmpi",
        }
    }

    /// A sandbox that holds a C program of the repository, compiled as `./job`.
    pub fn sandbox(self, path: &str) -> Sandbox {
        let sandbox = Sandbox::new();
        self.compile(&sandbox, path, "");
        sandbox
    }

    pub fn compile(self, sandbox: &Sandbox, path: &str, flags: &str) {
        let compiler = if path.ends_with(".c") { "mpicc" } else { "mpifort" };
        let (program, headers) = (source(path), source("test-programs"));
        let (program, headers) = (program.display(), headers.display());
        let includes = format!("-I'{headers}' -I'{headers}/mpi'");
        sandbox.succeed(&format!("{compiler}.{} -O1 -pthread {includes} {flags} '{program}' -o job", self.suffix()));
    }

    /// The launcher, with no more settings than a small machine that runs several tests at once needs.
    pub fn launcher(self, ranks: u32) -> String {
        let options = match self {
            Self::Mpich => "",
            // A crash would leave the backing files in /dev/shm.
            Self::OpenMpi => {
                "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 \
                 --mca btl_vader_backing_directory $TMPDIR"
            }
        };
        format!("mpirun.{} {options} -n {ranks}", self.suffix())
    }

    /// The line that runs `ranks` copies of `./job` under `ckpt-run`.
    pub fn line(self, ranks: u32) -> String {
        protected(&format!("{} ./job", self.launcher(ranks)))
    }

    #[track_caller]
    pub fn protect(self, sandbox: &Sandbox, ranks: u32) -> Job<'_> {
        Job::start(sandbox, &self.line(ranks))
    }
}

/// The line that starts or resumes a command, with checkpoints in `ck` and only on request.
pub fn protected(command: &str) -> String {
    format!("ckpt-run --dir ck --interval never --resume -- {command}")
}

/// Takes a checkpoint of all ranks, lets the job do a stage, and kills it.
#[track_caller]
pub fn lose_work(job: &mut Job, ranks: u32) {
    assert_eq!(job.checkpoint()["ranks"], ranks);
    job.advance();
    job.crash();
}

/// Runs a command on `./job` by itself, and then under `ckpt-run` through two crashes.
pub fn ranks_survive_crashes(sandbox: &Sandbox, command: &str, ranks: u32) {
    // This tells a fault of the program, or of the library, from a fault of the checkpointer.
    let native = Sandbox::new();
    fs::hard_link(sandbox.path("job"), native.path("job")).unwrap();
    // MPICH's launcher fails if its input ends just as its ranks do.
    let mut job = Job::start(&native, &format!("{command} < /dev/null"));
    job.advance();
    job.complete();

    let mut job = Job::start(sandbox, &protected(command));
    // What one checkpoint has drained, the next must keep.
    job.checkpoint();
    lose_work(&mut job, ranks);
    job.restart();
    lose_work(&mut job, ranks);
    job.finish();
}

/// The host and process id of each rank, in order, as `ckpt status` gives them.
#[track_caller]
pub fn places(sandbox: &Sandbox) -> Vec<(String, u64)> {
    let mut processes = sandbox.ask("status ck")["processes"].as_array().unwrap().clone();
    processes.sort_by_key(|process| process["rank"].as_u64());
    assert!(processes.iter().zip(0..).all(|(process, rank)| process["rank"] == rank), "{processes:?}");
    processes.iter().map(|each| (each["host"].as_str().unwrap().into(), each["pid"].as_u64().unwrap())).collect()
}

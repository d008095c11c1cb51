//! Batch scripts, under commands that answer as the manuals of LSF and PBS say. `tests/cluster/` has real schedulers.

mod adapters;
mod deadlines;
mod epilog;
mod lines;

use crate::harness::{Process, Sandbox};

/// An LSF job whose state is in the file `bjobs.out`, and whose requeues are listed in `requeues`.
struct Lsf {
    sandbox: Sandbox,
}

impl Lsf {
    fn new(script: &str) -> Self {
        let sandbox = Sandbox::with_heap();
        sandbox.succeed("mkdir bin");
        sandbox.program("bin/bjobs", "cat \"$LS_SUBCWD/bjobs.out\"");
        sandbox.program("bin/brequeue", "echo \"$@\" >> \"$LS_SUBCWD/requeues\"");
        sandbox.program("batch", script);
        Self { sandbox }
    }

    /// The line that runs the script for the `run`th time.
    fn line(&self, run: u32) -> String {
        self.sandbox.write("bjobs.out", "RUN -\n");
        format!(
            "PATH=$PWD/bin:$PATH LS_SUBCWD=$PWD LSB_JOBID=7 LSB_JOBINDEX=0 LSB_MCPU_HOSTS='host{run} 4' LS_JOBPID={run} ./batch"
        )
    }

    /// Has the scheduler end the run at its limit, and waits until the script has gone.
    #[track_caller]
    fn expire(&self, process: &mut Process) {
        self.sandbox.write("bjobs.out", "RUN 0:0 L\n");
        process.signal_group(nix::sys::signal::Signal::SIGUSR2);
        process.wait().exits(crate::harness::STOPPED).says("requeueing LSF job 7");
    }
}

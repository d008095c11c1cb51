//! Drives a program that moves only when told to. See `test-programs/stages.h`.

use std::ffi::CString;
use std::ptr::null_mut;

use serde_json::Value;

use super::{Outcome, Process, STOPPED, Sandbox};

/// A staged program with its standard output in the file `out`.
///
/// Every line carries a random token that lives only in the job's memory, so starting over shows. Gates stay open: a
/// job restarted from an earlier stage repeats the later ones by itself.
pub struct Job<'a> {
    sandbox: &'a Sandbox,
    /// The command in charge of the job at present.
    pub process: Process,
    pub token: String,
    stage: u32,
}

impl<'a> Job<'a> {
    /// Runs `ckpt-run OPTIONS_AND_COMMAND` with checkpoints in `ck`, and by default only on request.
    #[track_caller]
    pub fn protect(sandbox: &'a Sandbox, options_and_command: &str) -> Self {
        Self::start(sandbox, &format!("CKPT_INTERVAL=never ckpt-run --dir ck {options_and_command} > out"))
    }

    /// Runs a whole command line, which must write to `out`, and waits until the program is set up.
    #[track_caller]
    pub fn start(sandbox: &'a Sandbox, line: &str) -> Self {
        sandbox.remove("out");
        Self::watch(sandbox, sandbox.start(line))
    }

    /// The same for a program that has been started already. `process` lasts for as long as it should.
    #[track_caller]
    pub fn watch(sandbox: &'a Sandbox, process: Process) -> Self {
        let mut job = Self { sandbox, process, token: String::new(), stage: 0 };
        job.process.until("the job is set up", |_| {
            job.token = sandbox.read("out");
            job.token.contains(" 0\n")
        });
        job.token.truncate(16);
        job
    }

    pub fn open_gate(&mut self) {
        self.stage += 1;
        self.sandbox.write(&format!("gate{}", self.stage), "");
    }

    pub fn has_arrived(&self) -> bool {
        self.sandbox.read("out").contains(&self.line(self.stage))
    }

    /// Lets the job do its next stage, and waits until it has.
    #[track_caller]
    pub fn advance(&mut self) {
        self.open_gate();
        let (sandbox, line) = (self.sandbox, self.line(self.stage));
        self.process.until(&format!("stage {}", self.stage), |_| sandbox.read("out").contains(&line));
    }

    /// From now on the job goes no further than the stage that it is restarted in, which should be `stage`.
    pub fn close_gates(&mut self, stage: u32) {
        (1..=self.stage).for_each(|gate| self.sandbox.remove(&format!("gate{gate}")));
        self.stage = stage;
    }

    #[track_caller]
    pub fn checkpoint(&mut self) -> Value {
        self.request("ckpt checkpoint ck --json")
    }

    /// Takes a last checkpoint, and waits for the command in charge to end.
    #[track_caller]
    pub fn stop(&mut self) -> Value {
        let taken = self.request("ckpt checkpoint ck --stop --json");
        self.process.wait().exits(STOPPED);
        taken
    }

    #[track_caller]
    fn request(&mut self, line: &str) -> Value {
        let mut outcome = self.sandbox.run(line);
        outcome.stderr += &self.process.stderr();
        outcome.exits(0).json()
    }

    pub fn crash(&mut self) {
        self.process.crash();
    }

    /// A crash that also takes the job's shared memory, semaphores and queues.
    pub fn reboot(&mut self) {
        self.crash();
        let Ok(token) = u64::from_str_radix(&self.token, 16) else { return };
        let (name, key) = (CString::new(format!("/{}", self.token)).unwrap(), (token & 0x7fff_ffff | 1) as i32);
        // SAFETY: the name ends in NUL, and IPC_RMID uses no buffer. Where there is no such object, each call fails.
        unsafe {
            libc::shm_unlink(name.as_ptr());
            libc::mq_unlink(name.as_ptr());
            libc::shmctl(libc::shmget(key, 0, 0), libc::IPC_RMID, null_mut());
            libc::semctl(libc::semget(key, 0, 0), 0, libc::IPC_RMID);
            libc::msgctl(libc::msgget(key, 0), libc::IPC_RMID, null_mut());
        }
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.continue_with("ckpt restart ck");
    }

    /// Puts another command in charge, and has the job prove that it lives by doing one more stage.
    #[track_caller]
    pub fn continue_with(&mut self, line: &str) {
        self.process = self.sandbox.start(line);
        self.advance();
        self.sandbox.await_running(&mut self.process);
    }

    /// Lets the running job end.
    #[track_caller]
    pub fn end(&mut self) -> Outcome {
        self.sandbox.write("finish", "");
        self.process.wait()
    }

    /// Lets the running job end, and checks its output.
    #[track_caller]
    pub fn complete(&mut self) {
        self.end().exits(0);
        self.check_output();
    }

    /// Runs a command with the job free to end, whatever comes of it.
    #[track_caller]
    pub fn run_out(&mut self, line: &str) -> Outcome {
        self.sandbox.write("finish", "");
        self.process = self.sandbox.start(line);
        self.process.wait()
    }

    /// Restarts the job, runs it to its end and checks its output.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        self.finish_with("ckpt restart ck")
    }

    #[track_caller]
    pub fn finish_with(&mut self, line: &str) -> Outcome {
        let outcome = self.run_out(line).exits(0);
        self.check_output();
        outcome
    }

    /// What the program prints after a stage, or with `"ok"` at its end.
    pub fn line(&self, word: impl std::fmt::Display) -> String {
        format!("{} {word}\n", self.token)
    }

    /// The output is that of an undisturbed run which ends at this stage.
    #[track_caller]
    pub fn check_output(&self) {
        let stages: String = (0..=self.stage).map(|stage| self.line(stage)).collect();
        assert_eq!(self.sandbox.read("out"), stages + &self.line("ok"));
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.reboot();
    }
}

//! A staged program in a batch job, through all its requeues.

use std::thread;

use crate::cluster::Cluster;
use crate::harness::{Job, Sandbox, source, wait_for};

pub struct Batch<'a> {
    pub sandbox: &'a Sandbox,
    pub job: Job<'a>,
    pub id: String,
}

/// The script under this heading of the manual.
pub fn recipe(heading: &str) -> String {
    let page = std::fs::read_to_string(source("docs/schedulers.md")).unwrap();
    let section = page.split_once(&format!("### {heading}\n")).unwrap().1;
    section.split("```").nth(1).unwrap().strip_prefix("sh\n").unwrap().into()
}

/// Runs stories on one cluster at once, since they mostly wait. Each has a directory with `./simulate` in it.
macro_rules! side_by_side {
    ($cluster:expr, $($story:ident),+ $(,)?) => {
        crate::batch::run_all(&$cluster, &[$((stringify!($story), $story)),+])
    };
}
pub(crate) use side_by_side;

type Story = fn(&Cluster, &Sandbox);

pub fn run_all(cluster: &Cluster, stories: &[(&str, Story)]) {
    let failed: Vec<&str> = thread::scope(|scope| {
        let start = |(name, story): &(&str, Story)| {
            let story = *story;
            let run = move || {
                let sandbox = cluster.admit(Sandbox::with_heap());
                sandbox.succeed("ln -s job simulate");
                story(cluster, &sandbox)
            };
            thread::Builder::new().name(name.to_string()).spawn_scoped(scope, run).unwrap()
        };
        let threads: Vec<_> = stories.iter().map(start).collect();
        threads
            .into_iter()
            .zip(stories)
            .filter_map(|(thread, (name, _))| thread.join().is_err().then_some(*name))
            .collect()
    });
    assert_eq!(failed, [""; 0]);
}

/// Gives the job's id. Slurm's notices and ckpt's go to `errors`.
pub fn sbatch(sandbox: &Sandbox, options: &str, script: &str) -> String {
    sandbox.program("batch", script);
    sandbox.succeed(&format!("sbatch --parsable --output out --error errors {options} batch")).stdout.trim().into()
}

/// A field of `scontrol show job`.
pub fn show(sandbox: &Sandbox, id: &str, field: &str) -> String {
    thread::sleep(std::time::Duration::from_millis(200));
    let text = sandbox.succeed(&format!("scontrol show job {id}")).stdout;
    text.split_whitespace().find_map(|pair| pair.strip_prefix(field)?.strip_prefix('=')).unwrap().into()
}

fn has_ended(state: &str) -> bool {
    ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"].contains(&state)
}

/// Gives the state and the exit status with which a job ends.
#[track_caller]
pub fn await_end(sandbox: &Sandbox, id: &str) -> String {
    wait_for("the job to end", || has_ended(&show(sandbox, id, "JobState")));
    [show(sandbox, id, "JobState"), show(sandbox, id, "ExitCode")].join(" ")
}

/// Waits until a job runs for at least the `times`th time after its first.
#[track_caller]
pub fn await_rerun(sandbox: &Sandbox, id: &str, times: u32) {
    let is_requeued = || {
        let state = show(sandbox, id, "JobState");
        assert!(!has_ended(&state), "the job is {state}:\n{}", sandbox.read("errors"));
        show(sandbox, id, "Restarts").parse::<u32>().unwrap() >= times
    };
    wait_for("a requeue", is_requeued);
    wait_for("the job to run again", || is_requeued() && show(sandbox, id, "JobState") == "RUNNING");
}

impl<'a> Batch<'a> {
    /// Returns when the program has done a stage.
    #[track_caller]
    pub fn submit(sandbox: &'a Sandbox, options: &str, script: &str) -> Self {
        let id = sbatch(sandbox, options, script);
        let mut job = Job::watch(sandbox, sandbox.start("sh -c 'tail -F errors >&2'"));
        job.advance();
        Self { sandbox, job, id }
    }

    pub fn show(&self, field: &str) -> String {
        show(self.sandbox, &self.id, field)
    }

    /// Waits until Slurm runs the job again, and it gets further than before.
    #[track_caller]
    pub fn continues(&mut self, times: u32) {
        await_rerun(self.sandbox, &self.id, times);
        self.job.advance();
    }

    #[track_caller]
    pub fn has_said(&self, words: &str) {
        assert!(self.sandbox.read("errors").contains(words), "no {words:?} in:\n{}", self.sandbox.read("errors"));
    }

    #[track_caller]
    pub fn finish(&self) {
        self.sandbox.write("finish", "");
        assert_eq!(await_end(self.sandbox, &self.id), "COMPLETED 0:0", "{}", self.sandbox.read("errors"));
        self.job.check_output();
    }
}

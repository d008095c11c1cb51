//! Requests to a running job's supervisor.
//!
//! On the job's own host they go over a socket that serves only its user. From anywhere else they are files under
//! `requests/`, which the supervisor looks for every second. No network port is needed.

use crate::job::owner::Owner;
use crate::job::{JobDir, entries};
use anyhow::{Result, anyhow, bail};
use ckpt_core::listener::Listener;
use ckpt_core::sys;
use ckpt_storage::private;
use serde::{Deserialize, Serialize};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const REQUESTS: &str = "requests";
const MESSAGE_BYTES: usize = 64 << 10;
/// A job that stops gives up its directory first, and then answers.
const LAST_WORD: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    Checkpoint {
        stop: bool,
    },
    Prune {
        keep: u32,
    },
    Flush,
    /// Another line of the batch script is about to have its job requeued.
    Leave,
}

/// What a command prints.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub json: serde_json::Value,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Progress(u64, u64),
    Note(String),
    Answer(Result<Report, String>),
}

/// Whoever has made a request.
pub enum Asker {
    Socket(OwnedFd),
    /// The path for the answer.
    File(PathBuf),
}

impl Asker {
    /// The next request on the socket, if one comes within `patience`.
    pub fn accept(listener: &Listener, patience: Duration) -> Option<(Request, Self)> {
        let (socket, _) = listener.accept(patience).filter(|(_, peer)| peer.trusted)?;
        let mut bytes = [0; 256];
        sys::ready(&socket, libc::POLLIN, Duration::from_secs(5));
        let (length, _) = sys::receive(&socket, &mut bytes, libc::MSG_DONTWAIT).ok()?;
        Some((serde_json::from_slice(&bytes[..length]).ok()?, Self::Socket(socket)))
    }

    /// Takes the requests that have come as files for the owner of this generation, and clears earlier owners'.
    pub fn collect(dir: &JobDir, generation: u64) -> Vec<(Request, Self)> {
        let take = |path: PathBuf| {
            let addressee: u64 = path.file_name()?.to_str()?.split_once('-')?.0.parse().ok()?;
            let is_request = path.extension().is_some_and(|extension| extension == "ask");
            let bytes = (is_request && addressee == generation).then(|| private::read(&path, dir.access.trust));
            // The owner before this one may have left an answer that has yet to be read.
            if is_request || addressee + 1 < generation {
                _ = fs::remove_file(&path);
            }
            Some((serde_json::from_slice(&bytes?.ok()??).ok()?, Self::File(path.with_extension("answer"))))
        };
        entries(&dir.path.join(REQUESTS)).filter_map(take).collect()
    }

    pub fn progress(&self, done: u64, total: u64) {
        if let Self::Socket(_) = self {
            self.send(&Message::Progress(done, total));
        }
    }

    pub fn note(&self, note: &str) {
        if let Self::Socket(_) = self {
            self.send(&Message::Note(note.into()));
        }
    }

    pub fn answer(self, answer: Result<Report>) {
        self.send(&Message::Answer(answer.map_err(|error| format!("{error:#}"))));
    }

    /// An asker that has gone, or does not read, is not waited for.
    fn send(&self, message: &Message) {
        let bytes = serde_json::to_vec(message).unwrap_or_default();
        match self {
            Self::Socket(socket) => _ = sys::send(socket, &bytes, &[], libc::MSG_DONTWAIT),
            Self::File(path) => _ = private::write(path, &bytes),
        }
    }
}

/// Asks the job's supervisor, and waits for the answer. Gives nothing if no job is running.
pub fn ask(dir: &JobDir, request: Request, progress: impl Fn(u64, u64)) -> Result<Option<Report>> {
    // Flushing is safe beside a job, so it need not wait until the job is certainly dead.
    let lives = if matches!(request, Request::Flush) { Owner::is_lively } else { Owner::lives };
    let Some(owner) = Owner::of(dir).filter(lives) else { return Ok(None) };
    if owner.claim.as_ref().is_none_or(|claim| claim.control.is_none()) {
        return Ok(None);
    }
    let request = serde_json::to_vec(&request)?;
    let mut next: Box<dyn FnMut() -> Result<Option<Vec<u8>>>> = match owner.connect() {
        Some(socket) => {
            _ = sys::send(&socket, &request, &[], 0);
            Box::new(move || {
                let mut bytes = vec![0; MESSAGE_BYTES];
                let length = sys::receive(&socket, &mut bytes, 0).map_or(0, |(length, _)| length);
                Ok((length > 0).then(|| bytes[..length].to_vec()))
            })
        }
        None => {
            let path = dir.path.join(REQUESTS).join(format!("{}-{:x}.ask", owner.generation, rand::random::<u64>()));
            private::create_dir(&dir.path.join(REQUESTS))?;
            private::write(&path, &request)?;
            Box::new(move || await_file(dir, &path, |now| now.generation == owner.generation && lives(now)))
        }
    };
    loop {
        match next()?.map(|bytes| serde_json::from_slice(&bytes)).transpose()? {
            Some(Message::Progress(done, total)) => progress(done, total),
            Some(Message::Note(note)) => crate::output::alert(note),
            Some(Message::Answer(answer)) => return answer.map(Some).map_err(|error| anyhow!(error)),
            None => bail!("the job in {} ended before it answered", dir.name.display()),
        }
    }
}

fn await_file(dir: &JobDir, request: &Path, is_there: impl Fn(&Owner) -> bool) -> Result<Option<Vec<u8>>> {
    let (answer, mut last_seen) = (request.with_extension("answer"), Instant::now());
    loop {
        _ = Owner::of(dir).is_some_and(|owner| is_there(&owner)).then(|| last_seen = Instant::now());
        let lives = last_seen.elapsed() < LAST_WORD;
        // Listing the directory makes a network file system look again for a name that it has found missing.
        let arrived = fs::read_dir(dir.path.join(REQUESTS))?.flatten().any(|entry| entry.path() == answer);
        if arrived || !lives {
            let bytes = private::read(&answer, dir.access.trust);
            [request, &answer].into_iter().for_each(|path| _ = fs::remove_file(path));
            return Ok(bytes?);
        }
        std::thread::sleep(POLL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_request_is_taken_or_dropped() {
        let listener = Listener::new().unwrap();
        let requests = [Request::Checkpoint { stop: true }, Request::Prune { keep: 2 }, Request::Flush];
        ckpt_fuzz::run("request", 3000, &requests.map(|request| serde_json::to_vec(&request).unwrap()), |bytes| {
            let socket = Listener::connect(listener.token).unwrap();
            sys::send(&socket, bytes, &[], 0).unwrap();
            Asker::accept(&listener, Duration::ZERO).is_some()
        });
    }

    #[test]
    fn any_answer_is_understood_or_refused() {
        let report = Report { json: serde_json::json!({"id": 1, "levels": ["local"]}), text: "saved".into() };
        let messages = [Message::Progress(1, 2), Message::Note("note".into()), Message::Answer(Ok(report))];
        ckpt_fuzz::run("answer", 3000, &messages.map(|message| serde_json::to_vec(&message).unwrap()), |bytes| {
            serde_json::from_slice::<Message>(bytes).is_ok()
        });
    }
}

//! POSIX message queues, with their messages.

use super::{DescriptionId, Held, Made, Resource, Table};
use crate::capture::Capture;
use crate::files::open_own;
use crate::proc;
use crate::restore::Restore;
use crate::sys;
use crate::types::Bytes;
use anyhow::{Context, Result, ensure};
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

const MQUEUE_MAGIC: i64 = 0x1980_0202;

#[derive(Debug, Encode, Decode)]
pub struct MessageQueue {
    #[n(0)]
    descriptions: Vec<DescriptionId>,
    /// Nothing if it has been unlinked.
    #[n(1)]
    name: Option<Bytes>,
    #[n(2)]
    mode: u32,
    /// The most messages, and the most bytes in one.
    #[n(3)]
    limits: [i64; 2],
    /// Each with its priority.
    #[n(4)]
    messages: Vec<(u32, Bytes)>,
}

/// Takes every message. The queue does not block.
fn drain(queue: &File, longest: i64) -> Vec<(u32, Bytes)> {
    let mut buffer = vec![0u8; longest as usize];
    let next = || {
        let mut priority = 0;
        // SAFETY: there is room for the longest message.
        let length =
            unsafe { libc::mq_receive(queue.as_raw_fd(), buffer.as_mut_ptr().cast(), buffer.len(), &mut priority) };
        Some((priority, buffer[..usize::try_from(length).ok()?].to_vec().into()))
    };
    std::iter::from_fn(next).collect()
}

fn refill(queue: &File, messages: &[(u32, Bytes)]) -> Result<()> {
    for (priority, message) in messages {
        // SAFETY: the length is the message's.
        Errno::result(unsafe { libc::mq_send(queue.as_raw_fd(), message.as_ptr().cast(), message.len(), *priority) })?;
    }
    Ok(())
}

impl MessageQueue {
    fn describe(held: &[&Held]) -> Result<Self> {
        let queue = open_own(&proc::own(&held[0].fd), libc::O_RDWR | libc::O_NONBLOCK)?;
        ensure!(
            proc::word(&std::io::read_to_string(&queue)?, "NOTIFY_PID", 10)? == 0,
            "it has a notification, which cannot be saved"
        );
        let mut attributes = [0i64; 8];
        // SAFETY: there is room for an `mq_attr`.
        Errno::result(unsafe { libc::mq_getattr(queue.as_raw_fd(), attributes.as_mut_ptr().cast()) })?;
        let messages = drain(&queue, attributes[2]);
        refill(&queue, &messages)?;
        let name =
            held[0].link.file_name().filter(|_| held[0].file.nlink() > 0).map(|name| name.as_bytes().to_vec().into());
        Ok(Self {
            descriptions: held.iter().map(|held| held.id).collect(),
            name,
            mode: held[0].file.mode(),
            limits: [attributes[1], attributes[2]],
            messages,
        })
    }
}

impl Resource for MessageQueue {
    fn claims(held: &Held) -> bool {
        held.file.is_file() && held.file_system() == MQUEUE_MAGIC
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        let mut queues: BTreeMap<u64, Vec<&Held>> = BTreeMap::new();
        held.iter().for_each(|held| queues.entry(held.file.ino()).or_default().push(held));
        queues
            .values()
            .map(|held| Self::describe(held).with_context(|| format!("{} (a message queue)", held[0])))
            .collect()
    }

    fn open(&self, restore: &mut Restore) -> Result<Made> {
        let passing = || format!("ckpt-{:x}", rand::random::<u64>()).into_bytes();
        let name = CString::new([b"/", &self.name.as_ref().map_or_else(passing, |name| name.to_vec())[..]].concat())?;
        let attributes = [0, self.limits[0], self.limits[1], 0, 0, 0, 0, 0];
        let flags = libc::O_RDWR | libc::O_CREAT | libc::O_NONBLOCK | libc::O_CLOEXEC;
        // SAFETY: the attributes are an `mq_attr`, and the call makes a descriptor.
        let queue = unsafe { sys::adopt(libc::mq_open(name.as_ptr(), flags, self.mode & 0o777, attributes.as_ptr())) };
        let queue = File::from(queue.with_context(|| format!("cannot make the message queue {name:?}"))?);
        let owner = std::os::unix::fs::MetadataExt::uid(&queue.metadata()?);
        anyhow::ensure!(owner == nix::unistd::geteuid().as_raw(), "another user has the message queue {name:?}");
        if self.name.is_none() {
            // SAFETY: the name is a string.
            unsafe { libc::mq_unlink(name.as_ptr()) };
        }
        drain(&queue, self.limits[1]);
        refill(&queue, &self.messages)?;
        let open = |id: &DescriptionId| {
            Ok((*id, open_own(&proc::own(&queue), restore.image.description(*id)?.flags & libc::O_ACCMODE)?.into()))
        };
        self.descriptions.iter().map(open).collect()
    }
}

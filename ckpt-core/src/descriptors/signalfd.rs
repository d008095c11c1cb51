//! signalfd: a set of signals. The signals themselves are the process's.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::restore::Restore;
use crate::sys;
use anyhow::Result;
use minicbor::{Decode, Encode};

#[derive(Debug, Encode, Decode)]
pub struct SignalFd {
    #[n(0)]
    id: DescriptionId,
    #[n(1)]
    signals: u64,
}

impl Resource for SignalFd {
    fn claims(held: &Held) -> bool {
        held.is_anonymous("signalfd")
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| Ok(Self { id: held.id, signals: held.info.radix("sigmask", 16)? }))
    }

    fn open(&self, _: &mut Restore) -> Result<Made> {
        // SAFETY: the set is 8 bytes long, and the call makes a descriptor.
        Ok(vec![(self.id, unsafe {
            sys::adopt(libc::syscall(libc::SYS_signalfd4, -1, &self.signals, 8, libc::SFD_CLOEXEC))
        }?)])
    }
}

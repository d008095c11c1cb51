//! eventfd: a counter.

use super::{DescriptionId, Held, Made, Resource, Table, each};
use crate::capture::Capture;
use crate::restore::Restore;
use anyhow::Result;
use minicbor::{Decode, Encode};
use nix::sys::eventfd::{self, EfdFlags};
use nix::unistd::{read, write};

#[derive(Debug, Encode, Decode)]
pub struct EventFd {
    #[n(0)]
    id: DescriptionId,
    #[n(1)]
    count: u64,
    #[n(2)]
    semaphore: bool,
}

/// Before Linux 6.5 only a read tells: a semaphore gives 1 however much it holds. The count is left as it was.
fn acts_as_semaphore(held: &Held, count: u64) -> Result<bool> {
    let add = |amount: u64| if amount == 0 { Ok(0) } else { write(&held.fd, &amount.to_ne_bytes()) };
    let take = || {
        let mut taken = [0; 8];
        read(&held.fd, &mut taken).map(|_| u64::from_ne_bytes(taken))
    };
    let raised = count.max(2);
    add(raised - count)?;
    let left = raised - take()?;
    if left > count {
        take()?;
    }
    add(count.saturating_sub(left))?;
    Ok(left > 0)
}

impl Resource for EventFd {
    fn claims(held: &Held) -> bool {
        held.is_anonymous("eventfd")
    }

    fn capture(held: &[&Held], _: &Table, _: &mut Capture) -> Result<Vec<Self>> {
        each(held, |held| {
            let count = held.info.radix("eventfd-count", 16)?;
            let semaphore = held
                .info
                .get("eventfd-semaphore")
                .map_or_else(|| acts_as_semaphore(held, count), |flag| Ok(flag == "1"))?;
            Ok(Self { id: held.id, count, semaphore })
        })
    }

    fn open(&self, _: &mut Restore) -> Result<Made> {
        let kind = if self.semaphore { EfdFlags::EFD_SEMAPHORE } else { EfdFlags::empty() };
        let counter = eventfd::EventFd::from_flags(kind | EfdFlags::EFD_CLOEXEC)?;
        counter.write(self.count)?;
        Ok(vec![(self.id, counter.into())])
    }
}

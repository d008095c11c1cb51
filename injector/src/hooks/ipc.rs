//! System V objects belong to no process, so the supervisor is told of those that the job uses. After a restart
//! their ids are translated.

use super::{Call, Outcome, tell};
use crate::aliases;
use ckpt_abi::notice::{IPC, Notice};
use ckpt_abi::settings::{MESSAGE_QUEUE, SEMAPHORES, SHARED_MEMORY};
use libc::*;

pub const CREATING: &[i64] = &[SYS_shmget, SYS_semget, SYS_msgget];
pub const USING: &[i64] =
    &[SYS_shmat, SYS_shmctl, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgsnd, SYS_msgrcv, SYS_msgctl];

/// For a call whose result the agent does not see.
pub fn announce(call: &Call) {
    if CREATING.contains(&call.number) {
        tell(Notice { kind: IPC, detail: -1, directories: [0; 2] }, [&[], &[]]);
    }
}

#[allow(non_upper_case_globals)]
pub fn translate(mut call: Call) -> Outcome {
    let kind = match call.number {
        SYS_shmget | SYS_shmat | SYS_shmctl => SHARED_MEMORY,
        SYS_semget | SYS_semop | SYS_semtimedop | SYS_semctl => SEMAPHORES,
        SYS_msgget | SYS_msgsnd | SYS_msgrcv | SYS_msgctl => MESSAGE_QUEUE,
        _ => return None,
    };
    if !CREATING.contains(&call.number) {
        call.args[0] = aliases(kind).real(call.args[0] as i32) as u64;
        return Some(call.make());
    }
    let id = call.make();
    if id < 0 {
        return Some(id);
    }
    tell(Notice { kind: IPC + kind as u32, detail: id as i32, directories: [0; 2] }, [&[], &[]]);
    Some(aliases(kind).known(id as i32).into())
}

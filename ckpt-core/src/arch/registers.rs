//! General registers, and the signal frames that hold them.

use super::vector::Vector;
use crate::proc::Memory;
use anyhow::Result;
use libc::user_regs_struct;
use minicbor::{Decode, Encode};
use std::ops::{Index, IndexMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use libc::{REG_R8 as R8, REG_RAX as RAX, REG_RBX as RBX, REG_RCX as RCX, REG_RIP as RIP, REG_RSP as RSP};

pub const ARGUMENTS: [i32; 6] = [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX, libc::REG_R10, R8, libc::REG_R9];
pub const CODE_SEGMENT: u64 = 0x33;
const STACK_SEGMENT: u64 = 0x2b;

/// In the order of a signal context, and indexed by libc's names for it.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Registers {
    #[n(0)]
    low: [u64; 9],
    #[n(1)]
    high: [u64; 9],
}

impl Index<i32> for Registers {
    type Output = u64;

    fn index(&self, name: i32) -> &u64 {
        &[&self.low, &self.high][name as usize / 9][name as usize % 9]
    }
}

impl IndexMut<i32> for Registers {
    fn index_mut(&mut self, name: i32) -> &mut u64 {
        &mut (if name < 9 { &mut self.low } else { &mut self.high })[name as usize % 9]
    }
}

#[rustfmt::skip]
fn in_order(user: &mut user_regs_struct) -> [&mut u64; 18] {
    let user_regs_struct {
        r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, eflags, ..
    } = user;
    [r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, eflags]
}

impl Registers {
    pub fn from_ptrace(mut user: user_regs_struct) -> Self {
        zerocopy::transmute!(in_order(&mut user).map(|register| *register))
    }

    /// `call` is the system call that the kernel is to believe the thread is in.
    pub fn into_ptrace(self, mut user: user_regs_struct, call: Option<i64>) -> user_regs_struct {
        for (name, register) in (0..).zip(in_order(&mut user)) {
            *register = self[name];
        }
        user_regs_struct { orig_rax: call.unwrap_or(-1) as u64, ..user }
    }

    pub fn arguments(&self) -> [u64; 6] {
        ARGUMENTS.map(|name| self[name])
    }

    pub fn set_arguments(&mut self, arguments: &[u64]) {
        for (name, value) in ARGUMENTS.into_iter().zip(arguments) {
            self[name] = *value;
        }
    }
}

/// The kernel's `ucontext`, through which `rt_sigreturn` sets everything about a thread at once.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Context {
    flags: u64,
    link: u64,
    pub signal_stack: [u64; 3],
    pub registers: Registers,
    segments: u64,
    fault: [u64; 4],
    vector: u64,
    reserved: [u64; 8],
    pub mask: u64,
}

impl Context {
    /// The part of a frame that a context takes. The vector state follows, and must be aligned to 64 bytes.
    pub const BYTES: usize = size_of::<Self>().next_multiple_of(64);

    pub fn vector(&self, memory: &Memory) -> Result<Vector> {
        Vector::from_frame(memory, self.vector)
    }

    /// A context and its vector state, to be placed at `address`.
    pub fn frame(address: u64, registers: Registers, vector: &Vector, mask: u64, signal_stack: [u64; 3]) -> Vec<u8> {
        const EXTENDED_STATE_AND_STRICT_SEGMENTS: u64 = 7;
        let context = Self {
            flags: EXTENDED_STATE_AND_STRICT_SEGMENTS,
            signal_stack,
            registers,
            segments: CODE_SEGMENT | STACK_SEGMENT << 48,
            vector: address + Self::BYTES as u64,
            mask,
            ..zerocopy::FromZeros::new_zeroed()
        };
        let mut frame = context.as_bytes().to_vec();
        frame.resize(Self::BYTES, 0);
        frame.extend(vector.to_frame());
        frame
    }
}

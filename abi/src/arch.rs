//! The x86-64 part of the agreement.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// The prefixes of instructions that address memory from a [`Base`].
pub const FS_PREFIX: u8 = 0x64;
pub const GS_PREFIX: u8 = 0x65;

/// A thread's two segment bases, numbered by the request to `arch_prctl` that sets each.
#[derive(Clone, Copy, PartialEq)]
pub enum Base {
    /// Nearly every program leaves this one at 0.
    Gs = 0x1001,
    /// The thread pointer.
    Fs = 0x1002,
}

impl Base {
    pub const fn setter(self) -> u64 {
        self as u64
    }

    pub const fn getter(self) -> u64 {
        match self {
            Self::Fs => 0x1003,
            Self::Gs => 0x1004,
        }
    }
}

/// The result that makes a hook translate its call's arguments afresh and try again.
pub const RETRY: i64 = -4000;

/// A thread's stack while the agent completes a call for it: the call runs with other arguments, then the program's
/// registers are put back. Whatever those arguments point to follows this.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Finish {
    pub rip: u64,
    pub rsp: u64,
    /// Bytes already transferred, which are added to the result.
    pub done: u64,
    /// `rdi`, `rsi`, `rdx` and `r10`.
    pub args: [u64; 4],
    pub number: u64,
    /// When the call times out, in nanoseconds on the supervisor's clock; 0 if that is not known.
    pub deadline: u64,
}

/// The most that a [`Finish`] and its data take.
pub const FINISH_WORDS: usize = 64;

/// Code that jumps anywhere.
pub fn far_jump(to: u64) -> [u8; 14] {
    let mut code = [0xff, 0x25, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    code[6..].copy_from_slice(&to.to_le_bytes());
    code
}

/// The most bytes from the start of a site to the end of its system call instruction.
pub const SITE_BYTES: usize = 24;
/// How far before the end of a site its call's number may be loaded.
pub const NUMBER_REACH: usize = 32;

/// The space for the copy of a site, and the jump to its hook.
pub const THUNK_BYTES: usize = 56;

/// The moves before `syscall` in the one function through which Go 1.18 and later make calls.
pub const GO_CALL: [u8; 12] = [0x49, 0x89, 0xf2, 0x48, 0x89, 0xfa, 0x48, 0x89, 0xce, 0x48, 0x89, 0xdf];

/// The jump that replaces the start of a site.
pub const JUMP_BYTES: usize = 5;

/// A system call instruction outside libc, which the supervisor has found for the agent to hook.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct OwnSite {
    pub address: u64,
    /// The start and end of its mapping.
    pub text: [u64; 2],
    /// As in a [`Site`](crate::Site).
    pub number: u64,
    /// A bit for each place in `code` that has a distance from the instruction pointer.
    pub relative: u32,
    /// How much of `code` is used: the instructions that lead up to the call.
    pub length: u32,
    pub code: [u8; SITE_BYTES],
}

impl OwnSite {
    /// The most that one message or call holds.
    pub const AT_ONCE: usize = 16;

    /// One that has no addresses yet, if `code` has room for a jump and fits in a thunk.
    pub fn new(code: &[u8], number: u64) -> Option<Self> {
        let length = Some(code.len()).filter(|length| (JUMP_BYTES..=SITE_BYTES - SYSCALL.len()).contains(length))?;
        let mut site = Self { address: 0, text: [0; 2], number, relative: 0, length: length as u32, code: [0; _] };
        site.code[..length].copy_from_slice(code);
        Some(site)
    }
}

/// If `code` ends with `mov eax, NUMBER`, plain moves to other registers, and `syscall`, gives the offset of that
/// first instruction and the number. This is how compilers emit nearly every system call.
/// The glibc of RHEL 8 passes some numbers through `ecx` instead, and ends the moves with `mov eax, ecx`. If those take
/// more than [`SITE_BYTES`], the offset is that of the first one that is within so many.
pub fn call_site(code: &[u8]) -> Option<(usize, u32)> {
    const RAX: u8 = 0;
    const RCX: u8 = 1;
    let (before, first) = (code.strip_suffix(&SYSCALL)?, code.len().saturating_sub(SITE_BYTES));
    let number_in = |register: u8, moves: &[u8], reach: usize| {
        (code.len().saturating_sub(reach)..moves.len()).rev().find_map(|start| {
            let [opcode, low, high @ (0 | 1), 0, 0, ..] = &moves[start..] else { return None };
            // After that prefix, the same bytes set `r9d`.
            if *opcode != 0xb8 + register || register == RCX && moves[..start].ends_with(&[0x41]) {
                return None;
            }
            let (mut site, mut next) = (start, start + 5);
            while next != moves.len() {
                site = if site < first { next } else { site };
                next += plain_move(moves.get(next..)?, register)?;
            }
            (site >= first).then_some((site, u32::from(u16::from_le_bytes([*low, *high]))))
        })
    };
    number_in(RAX, before, SITE_BYTES).or_else(|| number_in(RCX, before.strip_suffix(&[0x89, 0xc8])?, NUMBER_REACH))
}

/// The length of the first instruction, if it works the same at any address and leaves the register `kept` alone.
fn plain_move(code: &[u8], kept: u8) -> Option<usize> {
    let rex = code.first().copied().filter(|byte| byte & 0xf0 == 0x40);
    let (prefix, rex) = (usize::from(rex.is_some()), rex.unwrap_or(0));
    let (opcode, operands) = match *code.get(prefix..)? {
        [opcode @ 0xb8..=0xbf, ..] => {
            return (rex & 8 == 0 && (opcode != 0xb8 + kept || rex & 1 != 0)).then_some(prefix + 5);
        }
        // A conditional move has the operands of a plain one.
        [0x0f, 0x40..=0x4f, ..] => (0x8b, prefix + 2),
        [opcode, ..] => (opcode, prefix + 1),
        [] => return None,
    };
    let modrm = *code.get(operands)?;
    let (mode, register, base) = (modrm >> 6, (modrm >> 3 & 7) | (rex & 4) << 1, modrm & 7);
    let writes_kept = match opcode {
        0x89 | 0x31 => mode == 3 && base == kept && rex & 1 == 0,
        0x8b | 0x8d | 0x63 => register == kept,
        0x39 | 0x3b | 0x85 => false,
        // `cmp` with a constant of four bytes.
        0x81 if modrm >> 3 & 7 == 7 => false,
        _ => return None,
    };
    let (indexed, relative) = (mode != 3 && base == 4, mode == 0 && base == 5);
    let has_no_base = mode == 0 && indexed && code.get(operands + 1)? & 7 == 5;
    let displacement = if has_no_base { 4 } else { [0, 1, 4, 0][usize::from(mode)] };
    let constant = if opcode == 0x81 { 4 } else { 0 };
    (!writes_kept && !relative).then_some(operands + 1 + usize::from(indexed) + displacement + constant)
}

#[cfg(test)]
mod tests {
    use super::call_site;

    #[test]
    fn finds_the_number_across_plain_moves() {
        assert_eq!(call_site(&[0x90, 0xb8, 7, 0, 0, 0, 0x0f, 5]), Some((1, 7)));
        // mov esi, [r8 + 16]; mov r10d, 8
        assert_eq!(
            call_site(&[0xb8, 1, 1, 0, 0, 0x41, 0x8b, 0x70, 16, 0x41, 0xba, 8, 0, 0, 0, 0x0f, 5]),
            Some((0, 257))
        );
        // cmp rsi, 0x7fffffff
        assert_eq!(call_site(&[0xb8, 204, 0, 0, 0, 0x48, 0x81, 0xfe, 255, 255, 255, 127, 0x0f, 5]), Some((0, 204)));
    }

    #[test]
    fn follows_the_number_through_ecx() {
        // mov ecx, 13; mov r10d, 8; mov eax, ecx
        assert_eq!(call_site(&[0xb9, 13, 0, 0, 0, 0x41, 0xba, 8, 0, 0, 0, 0x89, 0xc8, 0x0f, 5]), Some((0, 13)));
        // mov ecx, 128; mov rdx, [rsp + 8]; mov rsi, rbp; mov r8d, eax; mov r10d, 8; mov rdi, [rsp]; mov eax, ecx
        let long = b"\xb9\x80\0\0\0\x48\x8b\x54\x24\x08\x48\x89\xee\x41\x89\xc0\x41\xba\x08\0\0\0\x48\x8b\x3c\x24\x89\xc8\x0f\x05";
        assert_eq!(call_site(long), Some((10, 128)));
        // mov ecx, 13; mov ecx, edx; mov eax, ecx
        assert_eq!(call_site(&[0xb9, 13, 0, 0, 0, 0x89, 0xd1, 0x89, 0xc8, 0x0f, 5]), None);
        // mov r9d, 13; mov eax, ecx
        assert_eq!(call_site(&[0x41, 0xb9, 13, 0, 0, 0, 0x89, 0xc8, 0x0f, 5]), None);
        // mov ecx, 13; mov r8d, ecx
        assert_eq!(call_site(&[0xb9, 13, 0, 0, 0, 0x41, 0x89, 0xc8, 0x0f, 5]), None);
    }

    #[test]
    fn gives_nothing_when_the_number_may_have_changed_or_the_code_cannot_move() {
        // mov eax, edx
        assert_eq!(call_site(&[0xb8, 7, 0, 0, 0, 0x89, 0xd0, 0x0f, 5]), None);
        // lea rsi, [rip + 0]
        assert_eq!(call_site(&[0xb8, 7, 0, 0, 0, 0x48, 0x8d, 0x35, 0, 0, 0, 0, 0x0f, 5]), None);
        assert_eq!(call_site(&[0xb8, 7, 0, 0, 0, 0xc3, 0x0f, 5]), None);
    }
}

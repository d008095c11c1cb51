//! The x86-64 part of the agreement.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SYSCALL: [u8; 2] = [0x0f, 0x05];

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
pub fn call_site(code: &[u8]) -> Option<(usize, u32)> {
    let before = code.strip_suffix(&SYSCALL)?;
    (code.len().saturating_sub(SITE_BYTES)..before.len()).rev().find_map(|start| {
        let [0xb8, low, high @ (0 | 1), 0, 0, between @ ..] = &before[start..] else { return None };
        let mut rest = between;
        while !rest.is_empty() {
            rest = rest.get(plain_move(rest)?..)?;
        }
        Some((start, u32::from(u16::from_le_bytes([*low, *high]))))
    })
}

/// The length of the first instruction, if it works the same at any address and leaves `rax` alone.
fn plain_move(code: &[u8]) -> Option<usize> {
    let rex = code.first().copied().filter(|byte| byte & 0xf0 == 0x40);
    let (prefix, rex) = (usize::from(rex.is_some()), rex.unwrap_or(0));
    let (opcode, operands) = match *code.get(prefix..)? {
        [opcode @ 0xb8..=0xbf, ..] => return (rex & 8 == 0 && (opcode != 0xb8 || rex & 1 != 0)).then_some(prefix + 5),
        // A conditional move has the operands of a plain one.
        [0x0f, 0x40..=0x4f, ..] => (0x8b, prefix + 2),
        [opcode, ..] => (opcode, prefix + 1),
        [] => return None,
    };
    let modrm = *code.get(operands)?;
    let (mode, register, base) = (modrm >> 6, (modrm >> 3 & 7) | (rex & 4) << 1, modrm & 7);
    let writes_rax = match opcode {
        0x89 | 0x31 => mode == 3 && base == 0 && rex & 1 == 0,
        0x8b | 0x8d | 0x63 => register == 0,
        0x39 | 0x3b | 0x85 => false,
        _ => return None,
    };
    let (indexed, relative) = (mode != 3 && base == 4, mode == 0 && base == 5);
    let has_no_base = mode == 0 && indexed && code.get(operands + 1)? & 7 == 5;
    let displacement = if has_no_base { 4 } else { [0, 1, 4, 0][usize::from(mode)] };
    (!writes_rax && !relative).then_some(operands + 1 + usize::from(indexed) + displacement)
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

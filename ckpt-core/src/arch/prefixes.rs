//! The instructions by which code reaches the thread's record.

use ckpt_abi::arch::FS_PREFIX;
use iced_x86::{Decoder, Instruction, Register};

/// Whether the instruction that starts here loads or checks the stack protector's canary. Every record of a process
/// has the same one.
fn is_canary(code: &[u8]) -> bool {
    matches!(code, [FS_PREFIX, 0x48 | 0x4c, 0x8b | 0x2b | 0x33 | 0x3b, operands, 0x25, 0x28, 0, 0, 0, ..] if operands & 0xc7 == 4)
}

/// The offsets of the prefixes that make instructions address memory from the FS base, but for the canary's. Nothing if
/// there may be some, and the bytes are not all instructions.
pub fn find(code: &[u8]) -> Option<Vec<usize>> {
    let mut found = Vec::new();
    if memchr::memchr_iter(FS_PREFIX, code).all(|offset| is_canary(&code[offset..])) {
        return Some(found);
    }
    let (mut decoder, mut instruction) = (Decoder::new(64, code, 0), Instruction::default());
    while decoder.can_decode() {
        let start = decoder.position();
        decoder.decode_out(&mut instruction);
        if instruction.is_invalid() {
            return None;
        }
        if instruction.segment_prefix() == Register::FS && !is_canary(&code[start..]) {
            found.push(start + memchr::memchr(FS_PREFIX, &code[start..])?);
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn finds_prefixes_and_no_other_bytes_of_that_value() {
        // mov [rsp + 8], r12; mov eax, fs:[rdx]; lock add fs:[rax], edx; mov rax, fs:0x28; mov rax, fs:0x10
        let canary = [0x64, 0x48, 0x8b, 0x04, 0x25, 0x28, 0, 0, 0];
        let own = [0x64, 0x48, 0x8b, 0x04, 0x25, 0x10, 0, 0, 0];
        let code = [&[0x4c, 0x89, 0x64, 0x24, 8, 0x64, 0x8b, 2, 0xf0, 0x64, 1, 0x10][..], &canary, &own].concat();
        assert_eq!(find(&code), Some(vec![5, 9, 21]));
    }

    #[test]
    fn data_is_in_doubt_only_if_it_has_such_a_byte() {
        assert_eq!(find(&[0x06, 0x07, 0x64, 0x8b, 2]), None);
        assert_eq!(find(&[0x06, 0x07, 0x65, 0x8b, 2]), Some(vec![]));
    }
}

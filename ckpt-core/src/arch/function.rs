//! Reads a function's machine code, to tell which system calls it makes and where a hook can go.

use crate::types::Span;
use ckpt_abi::arch::{JUMP_BYTES, SITE_BYTES, SYSCALL};
use iced_x86::{Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use std::collections::{HashMap, HashSet};

const KEPT_BY_CALLS: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

const ENDS: [FlowControl; 4] =
    [FlowControl::UnconditionalBranch, FlowControl::IndirectBranch, FlowControl::Return, FlowControl::Exception];

pub struct Function {
    pub span: Span,
    code: Vec<u8>,
    /// Each with the place in it of a distance from the instruction pointer, if it has one.
    instructions: Vec<(Instruction, Option<usize>)>,
    /// The indexes of the instructions that jump to each address.
    jumps: HashMap<u64, Vec<usize>>,
    /// Whether it jumps through a table, which may lead anywhere in it.
    has_table: bool,
}

/// The instructions before a system call that can run elsewhere, and that every way to it passes.
pub struct LeadUp<'a> {
    pub code: &'a [u8],
    /// A bit for the place of each distance from the instruction pointer.
    pub relative: u32,
    /// Whether the first is too short for a jump.
    pub joins: bool,
}

/// What an instruction leaves in a register.
enum Effect {
    Constant(i64),
    /// What one of these held before.
    From([Register; 2]),
    Unknown,
}

impl Function {
    /// Nothing if the bytes are not all instructions.
    pub fn decode(span: Span, code: Vec<u8>) -> Option<Self> {
        let (mut decoder, mut instructions) = (Decoder::with_ip(64, &code, span.start, 0), Vec::new());
        let mut jumps: HashMap<u64, Vec<usize>> = HashMap::new();
        while decoder.can_decode() {
            let instruction = Some(decoder.decode()).filter(|instruction| !instruction.is_invalid())?;
            if instruction.op0_kind() == OpKind::NearBranch64 {
                jumps.entry(instruction.near_branch_target()).or_default().push(instructions.len());
            }
            let place = || decoder.get_constant_offsets(&instruction).displacement_offset();
            instructions.push((instruction, instruction.is_ip_rel_memory_operand().then(place)));
        }
        let has_table = instructions.iter().any(|(instruction, relative)| {
            instruction.flow_control() == FlowControl::IndirectBranch && relative.is_none()
        });
        Some(Self { span, code, instructions, jumps, has_table })
    }

    /// The index of the instruction that starts at `address`, if that is a system call.
    pub fn system_call_at(&self, address: u64) -> Option<usize> {
        let index = self.instructions.binary_search_by_key(&address, |(instruction, _)| instruction.ip()).ok()?;
        (self.instructions[index].0.mnemonic() == Mnemonic::Syscall).then_some(index)
    }

    /// The numbers that the function gives a system call, and whether it can have no other.
    pub fn numbers(&self, call: usize) -> (Vec<i64>, bool) {
        let (mut numbers, mut seen, mut open) = (Vec::new(), HashSet::new(), vec![(call, Register::RAX)]);
        let (mut factory, mut are_all) = (InstructionInfoFactory::new(), true);
        while let Some((index, register)) = open.pop() {
            if !seen.insert((index, register)) {
                continue;
            }
            let instruction = &self.instructions[index].0;
            let falls =
                index.checked_sub(1).filter(|before| !ENDS.contains(&self.instructions[*before].0.flow_control()));
            let sources = Vec::from_iter(self.jumps_to(instruction.ip()).iter().copied().chain(falls));
            let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) && !self.has_table;
            are_all &= index > 0 && (!sources.is_empty() || is_padding);
            for source in sources {
                match self.effect(source, register, &mut factory) {
                    _ if Some(source) == falls && self.has_found_zero(source, register) => numbers.push(0),
                    Effect::Constant(number) => numbers.push(number),
                    Effect::From(registers) => open.extend(registers.map(|register| (source, register))),
                    Effect::Unknown => are_all = false,
                }
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        let are_all = are_all && !numbers.is_empty();
        (numbers, are_all)
    }

    fn jumps_to(&self, address: u64) -> &[usize] {
        self.jumps.get(&address).map_or(&[], Vec::as_slice)
    }

    /// The instruction before this one, if nothing else leads here.
    fn only_before(&self, index: usize) -> Option<&Instruction> {
        let (before, _) = &self.instructions[index.checked_sub(1)?];
        self.jumps_to(before.next_ip()).is_empty().then_some(before)
    }

    /// Whether this is a jump that is taken unless the register is zero. Older glibcs come by the number of `read` so.
    fn has_found_zero(&self, index: usize, register: Register) -> bool {
        let tests_it = |test: &Instruction| {
            let tested = test.op0_register();
            test.mnemonic() == Mnemonic::Test && tested == test.op1_register() && tested.full_register() == register
        };
        self.instructions[index].0.mnemonic() == Mnemonic::Jne && self.only_before(index).is_some_and(tests_it)
    }

    fn effect(&self, index: usize, register: Register, factory: &mut InstructionInfoFactory) -> Effect {
        let instruction = &self.instructions[index].0;
        let writes = match instruction.flow_control() {
            _ if instruction.mnemonic() == Mnemonic::Syscall => {
                [Register::RAX, Register::RCX, Register::R11].contains(&register)
            }
            FlowControl::Call | FlowControl::IndirectCall => !KEPT_BY_CALLS.contains(&register),
            _ => factory.info(instruction).used_registers().iter().any(|used| {
                used.register().full_register() == register
                    && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::None)
            }),
        };
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        let pushed = self.only_before(index).filter(|before| before.mnemonic() == Mnemonic::Push);
        let constant = |of: &Instruction, operand| {
            of.try_immediate(operand).map_or(Effect::Unknown, |number| Effect::Constant(number as i64))
        };
        match instruction.mnemonic() {
            _ if !writes => Effect::From([register; 2]),
            _ if to.full_register() != register || to.size() < 4 => Effect::Unknown,
            Mnemonic::Xor if to == from => Effect::Constant(0),
            Mnemonic::Mov | Mnemonic::Movsxd if from.is_gpr() => Effect::From([from.full_register(); 2]),
            Mnemonic::Mov => constant(instruction, 1),
            Mnemonic::Pop => pushed.map_or(Effect::Unknown, |push| constant(push, 0)),
            // A conditional move.
            _ if from.is_gpr() && instruction.condition_code() != iced_x86::ConditionCode::None => {
                Effect::From([register, from.full_register()])
            }
            _ => Effect::Unknown,
        }
    }

    /// Whether a jump to the instruction `target` only makes a call again as it was, which needs no second notice.
    fn repeats(&self, target: usize, call: usize, jump: usize) -> bool {
        let keeps_arguments = |index: usize| {
            let instruction = &self.instructions[index].0;
            let is_plain = match instruction.mnemonic() {
                Mnemonic::Mov => instruction.op0_register().full_register() == Register::RAX,
                other => matches!(other, Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Nop | Mnemonic::Ret),
            };
            let follows_call =
                index <= call || self.jumps_to(instruction.ip()).iter().all(|from| (call..=jump).contains(from));
            (is_plain || index == call || instruction.is_jcc_short_or_near() || index == jump) && follows_call
        };
        jump > call && !self.has_table && (target..=jump).all(keeps_arguments)
    }

    /// The shortest that starts with room for a jump, or else the shortest that has it in several instructions.
    pub fn lead_up(&self, call: usize) -> Option<LeadUp<'_>> {
        let end = self.instructions[call].0.ip();
        let movable = |with_repeats: bool| {
            self.instructions[..call].iter().enumerate().rev().take_while(move |(index, (instruction, _))| {
                let repeats = |jump: &usize| with_repeats && self.repeats(index + 1, call, *jump);
                instruction.flow_control() == FlowControl::Next
                    && self.jumps_to(instruction.next_ip()).iter().all(repeats)
                    && end - instruction.ip() <= (SITE_BYTES - SYSCALL.len()) as u64
            })
        };
        let (first, (instruction, _)) =
            (movable(true).find(|(_, (first, _))| first.len() >= JUMP_BYTES)).or_else(|| {
                movable(false).find(|(_, (first, _))| end - first.ip() >= JUMP_BYTES as u64 && !self.has_table)
            })?;
        let start = instruction.ip();
        let places = self.instructions[first..call]
            .iter()
            .filter_map(|(own, place)| Some((own.ip() - start) as usize + (*place)?));
        Some(LeadUp {
            code: &self.code[(start - self.span.start) as usize..(end - self.span.start) as usize],
            relative: places.map(|place| 1 << place).sum(),
            joins: instruction.len() < JUMP_BYTES,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The function, and the system call at `offset`.
    fn call_in(code: &[u8], offset: u64) -> (Function, Option<usize>) {
        let function = Function::decode(Span::at(0, code.len() as u64), code.to_vec()).unwrap();
        let call = function.system_call_at(offset);
        (function, call)
    }

    #[test]
    fn the_bytes_inside_another_instruction_are_no_call() {
        // mov eax, 0x50f
        assert_eq!(call_in(&[0xb8, 0x0f, 5, 0, 0], 1).1, None);
    }

    #[test]
    fn a_number_is_followed_through_registers_and_loops() {
        // mov r9d, 202; again: mov eax, r9d; syscall; jmp again
        let (function, call) = call_in(&[0x41, 0xb9, 202, 0, 0, 0, 0x44, 0x89, 0xc8, 0x0f, 5, 0xeb, 0xf9], 9);
        assert_eq!(function.numbers(call.unwrap()), (vec![202], true));
        assert!(function.lead_up(call.unwrap()).is_some_and(|lead| lead.code.len() == 9));
    }

    #[test]
    fn a_loop_that_changes_the_arguments_cannot_be_hooked_from_before_it() {
        // mov r9d, 87; again: mov eax, r9d; syscall; inc rdi; jmp again
        let code = [0x41, 0xb9, 87, 0, 0, 0, 0x44, 0x89, 0xc8, 0x0f, 5, 0x48, 0xff, 0xc7, 0xeb, 0xf6];
        let (function, call) = call_in(&code, 9);
        assert!(function.lead_up(call.unwrap()).is_none());
    }

    #[test]
    fn a_number_that_is_an_argument_is_not_known() {
        // mov rax, rdi; mov rdi, rsi; syscall
        let (function, call) = call_in(&[0x48, 0x89, 0xf8, 0x48, 0x89, 0xf7, 0x0f, 5], 6);
        assert_eq!(function.numbers(call.unwrap()), (vec![], false));
        assert!(function.lead_up(call.unwrap()).is_some_and(|lead| lead.joins && lead.code.len() == 6));
    }

    #[test]
    fn a_distance_from_the_instruction_pointer_is_marked() {
        // push 87; pop rax; lea rdi, [rip]; syscall
        let (function, call) = call_in(&[0x6a, 87, 0x58, 0x48, 0x8d, 0x3d, 0, 0, 0, 0, 0x0f, 5], 10);
        assert_eq!(function.numbers(call.unwrap()), (vec![87], true));
        assert!(function.lead_up(call.unwrap()).is_some_and(|lead| !lead.joins && lead.relative == 1 << 3));
    }
}

//! Reads a function's machine code, to tell which system calls it makes and where a hook can go.

use crate::types::Span;
use ckpt_abi::arch::{JUMP_BYTES, SITE_BYTES, SYSCALL};
use iced_x86::{Code, Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use std::collections::{HashMap, HashSet};

const KEPT_BY_CALLS: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

const ENDS: [FlowControl; 5] = [
    FlowControl::UnconditionalBranch,
    FlowControl::IndirectBranch,
    FlowControl::Return,
    FlowControl::Exception,
    FlowControl::Interrupt,
];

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

/// Decodes from the offset `first` up to the end, or to something that is no instruction.
fn decode_from(code: &[u8], start: u64, first: usize) -> impl Iterator<Item = (Instruction, Option<usize>)> {
    let mut decoder = Decoder::with_ip(64, &code[first..], start + first as u64, 0);
    std::iter::from_fn(move || {
        let instruction = Some(decoder.decode()).filter(|instruction| !instruction.is_invalid())?;
        let place = || decoder.get_constant_offsets(&instruction).displacement_offset();
        Some((instruction, instruction.is_ip_rel_memory_operand().then(place)))
    })
}

impl Function {
    /// So many bytes on each side of an address hold every short jump to it, and let decoding fall into step.
    pub const SURROUNDINGS: u64 = 256;

    fn new(span: Span, code: Vec<u8>, instructions: Vec<(Instruction, Option<usize>)>) -> Self {
        let mut jumps: HashMap<u64, Vec<usize>> = HashMap::new();
        for (index, (instruction, _)) in instructions.iter().enumerate() {
            if instruction.op0_kind() == OpKind::NearBranch64 {
                jumps.entry(instruction.near_branch_target()).or_default().push(index);
            }
        }
        let has_table = instructions.iter().any(|(instruction, relative)| {
            instruction.flow_control() == FlowControl::IndirectBranch && relative.is_none()
        });
        Self { span, code, instructions, jumps, has_table }
    }

    /// Nothing if the bytes are not all instructions.
    pub fn decode(span: Span, code: Vec<u8>) -> Option<Self> {
        let instructions = Vec::from_iter(decode_from(&code, span.start, 0));
        (instructions.last()?.0.next_ip() == span.end).then(|| Self::new(span, code, instructions))
    }

    /// The unbroken run of instructions around `address`, for bytes of which nothing says whether they are code.
    pub fn around(address: u64, span: Span, code: Vec<u8>) -> Self {
        let mut first = 0;
        loop {
            // Zeros decode as an addition that compilers have next to no use for.
            let run = decode_from(&code, span.start, first).take_while(|(own, _)| own.code() != Code::Add_rm8_r8);
            let run = Vec::from_iter(run);
            let end = run.last().map_or(span.start + first as u64, |(last, _)| last.next_ip());
            if end >= address {
                return Self::new(span, code, run).without_neighbours(address);
            }
            first = (end - span.start) as usize + 1;
        }
    }

    /// One function ends where nothing falls through or jumps across.
    fn without_neighbours(self, address: u64) -> Self {
        let inside = self.jumps.iter().filter(|(to, _)| self.span.contains(**to));
        let jumps = inside.flat_map(|(to, sources)| sources.iter().map(|from| (self.instructions[*from].0, *to)));
        let jumps = Vec::from_iter(jumps.filter(|(from, _)| from.flow_control() != FlowControl::Call));
        let is_crossed = |place: u64| jumps.iter().any(|(from, to)| (from.ip() < place) != (*to < place));
        let ends = self.instructions.iter().filter(|(own, _)| ENDS.contains(&own.flow_control()));
        let borders = Vec::from_iter(ends.map(|(own, _)| own.next_ip()).filter(|place| !is_crossed(*place)));
        let part = |place: u64| borders.partition_point(|border| *border <= place);
        let own = self.instructions.iter().filter(|(own, _)| part(own.ip()) == part(address)).copied().collect();
        Self::new(self.span, self.code, own)
    }

    /// Whether moves lead up to the call as in a function that takes the number as an argument. Data hardly ever looks so.
    pub fn passes_on_arguments(&self, call: usize) -> bool {
        let before = self.instructions[..call].iter().rev().map(|(instruction, _)| instruction);
        let moves = before.take(8).take_while(|own| own.flow_control() == FlowControl::Next);
        let is_copy = |own: &&Instruction| {
            matches!(own.mnemonic(), Mnemonic::Mov | Mnemonic::Movsxd) && own.op0_register().size() >= 4
        };
        let copies =
            Vec::from_iter(moves.filter(is_copy).filter(|own| {
                own.op1_register().is_gpr() || [Register::RSP, Register::RBP].contains(&own.memory_base())
            }));
        let sets = |register| copies.iter().any(|copy| copy.op0_register().full_register() == register);
        let returns = self.instructions.get(call + 1).is_some_and(|(next, _)| next.code() == Code::Retnq);
        let is_wide = |copy: &&Instruction| copy.op0_register() == Register::RAX && copy.op1_register().is_gpr();
        [Register::RAX, Register::RDI, Register::RSI].into_iter().all(sets) || returns && copies.iter().any(is_wide)
    }

    /// Whether this instruction only fills the gap after a jump or a return.
    fn is_padding(&self, index: usize) -> bool {
        let fills = |own: &Instruction| own.mnemonic() == Mnemonic::Nop && self.jumps_to(own.ip()).is_empty();
        let mut backwards = self.instructions[..=index].iter().rev().map(|(instruction, _)| instruction);
        fills(&self.instructions[index].0)
            && backwards.find(|own| !fills(own)).is_none_or(|own| ENDS.contains(&own.flow_control()))
    }

    /// The index of the instruction that starts at `address`, if that is a system call.
    pub fn system_call_at(&self, address: u64) -> Option<usize> {
        let index = self.instructions.binary_search_by_key(&address, |(instruction, _)| instruction.ip()).ok()?;
        (self.instructions[index].0.mnemonic() == Mnemonic::Syscall).then_some(index)
    }

    /// The numbers that the function gives a system call, and whether it can have no other.
    pub fn numbers(&self, call: usize) -> (Vec<i64>, bool) {
        self.values(call, Register::RAX)
    }

    /// A system call's first argument, if it is always the same.
    pub fn first_argument(&self, call: usize) -> Option<u64> {
        let (values, are_all) = self.values(call, Register::RDI);
        (are_all && values.len() == 1).then(|| values[0] as u64)
    }

    fn values(&self, call: usize, register: Register) -> (Vec<i64>, bool) {
        let (mut numbers, mut seen, mut open) = (Vec::new(), HashSet::new(), vec![(call, register)]);
        let (mut factory, mut are_all) = (InstructionInfoFactory::new(), true);
        while let Some((index, register)) = open.pop() {
            if !seen.insert((index, register)) {
                continue;
            }
            let instruction = &self.instructions[index].0;
            let before =
                index.checked_sub(1).filter(|before| !ENDS.contains(&self.instructions[*before].0.flow_control()));
            let falls = before.filter(|before| !self.is_padding(*before));
            let sources = Vec::from_iter(self.jumps_to(instruction.ip()).iter().copied().chain(falls));
            are_all &= index > 0 && !sources.is_empty() && (falls == before || !self.has_table);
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
            Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                Effect::Constant(instruction.ip_rel_memory_address() as i64)
            }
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
                    && !self.is_padding(*index)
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
    fn a_function_is_found_among_zeros_and_its_padding_takes_no_hook() {
        // ret; nop of five bytes; mov rax, rcx; syscall; ret
        let code = [0, 0, 0, 0xc3, 0x0f, 0x1f, 0x44, 0, 0, 0x48, 0x89, 0xc8, 0x0f, 5, 0xc3, 0, 0];
        let function = Function::around(12, Span::at(0, code.len() as u64), code.to_vec());
        let call = function.system_call_at(12).unwrap();
        assert!(function.passes_on_arguments(call) && function.lead_up(call).is_none());
    }

    #[test]
    fn a_distance_from_the_instruction_pointer_is_marked() {
        // push 87; pop rax; lea rdi, [rip]; syscall
        let (function, call) = call_in(&[0x6a, 87, 0x58, 0x48, 0x8d, 0x3d, 0, 0, 0, 0, 0x0f, 5], 10);
        assert_eq!(function.numbers(call.unwrap()), (vec![87], true));
        assert!(function.lead_up(call.unwrap()).is_some_and(|lead| !lead.joins && lead.relative == 1 << 3));
    }
}

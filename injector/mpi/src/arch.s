.macro symbol name
    .balign 16
    .globl \name
    .hidden \name
\name:
.endm

// Calls target(eax, arguments). The arguments in registers are pushed next to those on the stack, to make one array.
// The result is returned as a double too.
.macro gathering name, target
symbol \name
    .cfi_startproc
    pop r11
    .cfi_adjust_cfa_offset -8
    .cfi_register rip, r11
    .irp register, r9, r8, rcx, rdx, rsi, rdi, r11, r11
    push \register
    .cfi_adjust_cfa_offset 8
    .endr
    .cfi_offset rip, -56
    mov edi, eax
    lea rsi, [rsp + 16]
    call \target
    mov r11, [rsp + 8]
    .cfi_register rip, r11
    add rsp, 64
    .cfi_adjust_cfa_offset -64
    push r11
    .cfi_adjust_cfa_offset 8
    movq xmm0, rax
    ret
    .cfi_endproc
.endm

.text

gathering shim_entry, {dispatch}
gathering shim_guest_call, {guest_call}

// Stands for a `syscall` instruction, so it may change only rax, rcx and r11.
symbol shim_guest_mmap
    push rbp
    mov rbp, rsp
    .irp register, r9, r8, r10, rdx, rsi, rdi
    push \register
    .endr
    mov edi, 9
    mov rsi, rsp
    and rsp, -16
    call {guest_syscall}
    lea rsp, [rbp - 48]
    .irp register, rdi, rsi, rdx, r10, r8, r9, rbp
    pop \register
    .endr
    ret

// The guest's dynamic linker comes here as to a program's entry point.
symbol shim_guest_main
    and rsp, -16
    xor edi, edi
    call {guest_started}

symbol shim_guest_thread
    pop rdi
    pop rsi
    pop rdx
    and rsp, -16
    call {guest_thread}

symbol shim_spawn
    mov r10, rcx
    mov eax, 56 // clone
    syscall
    test rax, rax
    jz 2f
    ret
2:  xor edx, edx
    xor ebp, ebp
    pop rax
    jmp rax

symbol shim_escapable
    .cfi_startproc
    .irp register, rbx, rbp, r12, r13, r14, r15
    push \register
    .cfi_adjust_cfa_offset 8
    .cfi_rel_offset \register, 0
    .endr
    sub rsp, 8
    .cfi_adjust_cfa_offset 8
    mov rbx, rdi
    lea rax, [rip + 2f]
    mov [rbx + {way_out}], rax
    mov [rbx + {stack}], rsp
    mov rdi, rdx
    call rsi
    mov qword ptr [rbx + {stack}], 0
2:  add rsp, 8
    .cfi_adjust_cfa_offset -8
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop \register
    .cfi_adjust_cfa_offset -8
    .endr
    ret
    .cfi_endproc

// MPI gives a reduction's function nothing to tell one operation from another, so each has an entry of its own.
symbol shim_ops
    .set slot, 0
    .rept {max_ops}
    .balign {op_bytes}
    mov r8d, offset slot
    jmp {apply_op}
    .set slot, slot + 1
    .endr

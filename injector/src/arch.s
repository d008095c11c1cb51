.macro symbol name
    .globl \name
    .hidden \name
\name:
.endm

// Goes to the label unless the call in rax is one that is hooked. Changes r11 and the flags.
.macro unless_wanted label
    cmp rax, {calls}
    jae \label
    lea r11, [rip + {wanted}]
    cmp byte ptr [r11 + rax], 0
    je \label
.endm

.hidden __ehdr_start
.hidden _etext

.section .rodata
.balign 8
symbol ckpt_layout
    .quad {version}
    .quad __ehdr_start - ckpt_layout
    .quad _etext - ckpt_layout
    .quad ckpt_enter - ckpt_layout
    .quad ckpt_finish - ckpt_layout
    .quad .Lpass - ckpt_layout
    .quad .Lhold - ckpt_layout
    .quad {stack} + {stack_bytes} - ckpt_layout
    .quad {buffer} - ckpt_layout
    .quad {state} - ckpt_layout
    .quad {settings} - ckpt_layout

.text

// rdi: token. rsi: the signal context to leave through; or 0 under a tracer; or 1 in a process that is yet to be
// restored, and has nothing to go back to.
ckpt_enter:
    mov rbx, rsi
    and rsp, -16
    cld
    call {park}
    cmp rbx, 1
    jb 2f
    je 3f
    mov rsp, rbx
    jmp ckpt_restorer
3:  mov edi, 125
    mov eax, 231 // exit_group
    syscall
2:  mov eax, 34 // pause, until the tracer takes the thread back
    syscall
    jmp 2b

// Unwinders know a signal frame by these exact bytes, provided that no unwind table covers the byte before them.
    nop
symbol ckpt_restorer
    .byte 0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0 // mov rax, rt_sigreturn
    syscall

// The kernel has pushed the action's restorer, which is where the program's own action is kept.
symbol ckpt_signal
    mov rcx, [rsp]
    lea rax, [rip + ckpt_restorer]
    mov [rsp], rax
    push rdi
    push rsi
    push rdx
    call {on_signal}
    pop rdx
    pop rsi
    pop rdi
    test rax, rax
    jz 2f
    mov r11, rax
    xor eax, eax
    jmp r11
2:  ret

symbol ckpt_spawn
    mov r8, rsi
    mov r9, rdx
    mov rsi, rdi
    mov edi, {thread_flags}
    mov eax, 56 // clone
    syscall
    test rax, rax
    jz 2f
    ret
2:  mov rdi, r8
    mov rsi, r9
    jmp ckpt_enter

// rsp points at a Finish. The unwind rules, for a thread that is cancelled here, read rip and rsp from it.
ckpt_finish:
    .cfi_startproc
    .cfi_escape 0x0f, 3, 0x77, 8, 0x06
    .cfi_escape 0x10, 16, 2, 0x77, 0
    syscall
    mov rcx, [rsp + {done}]
    test rax, rax
    jns 2f
    jrcxz 3f
    xor eax, eax
2:  add rax, rcx
3:  mov rdi, [rsp + {args}]
    mov rsi, [rsp + {args} + 8]
    mov rdx, [rsp + {args} + 16]
    mov r10, [rsp + {args} + 24]
    mov rcx, [rsp]
    mov rsp, [rsp + 8]
    jmp rcx
    .cfi_endproc

// The number stays in rbx, where the supervisor finds it.
symbol ckpt_pass
    .cfi_startproc
    push rbx
    .cfi_adjust_cfa_offset 8
    .cfi_offset rbx, -16
    mov rbx, rdi
    mov rax, rdi
    mov rdi, [rsi]
    mov rdx, [rsi + 16]
    mov r10, [rsi + 24]
    mov r8, [rsi + 32]
    mov r9, [rsi + 40]
    mov rsi, [rsi + 8]
.Lpass:
    syscall
    pop rbx
    .cfi_adjust_cfa_offset -8
    ret
    .cfi_endproc

// The context stays in r8.
symbol ckpt_held
    mov r8, rsi
    lea rsi, [rsp - 8]
    mov edx, 1
    xor eax, eax // read
.Lhold:
    syscall
    ret

symbol ckpt_with_stack
    push rbp
    mov rbp, rsp
    sub rsp, rdx
    and rsp, -16
    mov rax, rsi
    mov rsi, rsp
    call rax
    leave
    ret

// Thunks come here with the address of libc's `syscall` instruction in rcx. Like that instruction, this may change
// only rax, rcx and r11. It goes on at the instruction, or after it if the hook has made the call.
symbol ckpt_hook_result
    add rcx, 2
    test rax, rax
    jle .Lleave
    sub rcx, 2
    bts rax, {result_tag}
    jmp .Lintercept
symbol ckpt_hook_linker
    bts rax, {loaded_tag}
    jmp .Lintercept
.Lleave:
    jmp rcx
symbol ckpt_hook
    unless_wanted .Lleave
.Lintercept:
    .cfi_startproc
    .cfi_signal_frame
    .cfi_def_cfa rsp, 0
    .cfi_register rip, rcx
    lea rsp, [rsp - 128]
    push rbp
    mov rbp, rsp
    .cfi_def_cfa rbp, 136
    .cfi_offset rbp, -136
    push rcx
    .cfi_offset rip, -144
    .irp register, r9, r8, r10, rdx, rsi, rdi, rax
    push \register
    .endr
    mov rdi, rsp
    sub rsp, 256
    and rsp, -16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rsp + 16 * \n], xmm\n
    .endr
    call {intercept}
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps xmm\n, [rsp + 16 * \n]
    .endr
    lea rsp, [rbp - 64]
    .irp register, rax, rdi, rsi, rdx, r10, r8, r9, rcx, rbp
    pop \register
    .endr
    lea rsp, [rsp + 128]
    jmp rcx
    .cfi_endproc

// The same for a program's own instruction, across which a compiler may keep the flags.
symbol ckpt_hook_own
    lea rsp, [rsp - 128]
    pushfq
    push rcx
    unless_wanted 2f
    lea rcx, [rip + 2f]
    bts rax, {announce_tag}
    jmp .Lintercept
2:  pop rcx
    popfq
    lea rsp, [rsp + 128]
    jmp rcx

// The same for Go, whose stacks have no room to spare. Its threads take turns on a stack of the agent's.
symbol ckpt_hook_go
    unless_wanted .Lleave
    mov r11, rsp
2:  lock bts qword ptr [rip + .Lgo_lock], 0
    jnc 3f
    pause
    jmp 2b
3:  lea rsp, [rip + .Lgo_stack]
    push r11
    push rcx
    lea rcx, [rip + 4f]
    bts rax, {announce_tag}
    jmp .Lintercept
4:  pop rcx
    pop rsp
    mov qword ptr [rip + .Lgo_lock], 0
    jmp rcx

.bss
.balign 16
    .skip 8192
.Lgo_stack:
.Lgo_lock:
    .skip 8

.text

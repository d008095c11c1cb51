// The functions that compiled code expects of a C library.
.macro function name
    .globl \name
    .hidden \name
\name:
.endm

.text
function memcpy
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret

function memset
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

function memcmp
function bcmp
    xor eax, eax
    xor r8d, r8d
2:  cmp r8, rdx
    je 3f
    movzx eax, byte ptr [rdi + r8]
    movzx ecx, byte ptr [rsi + r8]
    inc r8
    sub eax, ecx
    jz 2b
3:  ret

function strlen
    mov rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret

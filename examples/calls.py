"""Adds up 1 to 1000, with a checkpoint half way."""

import ckpt

STRIDE = 1024

ckpt.on(ckpt.Event.RESTART, lambda: print("hook", flush=True))
scratch = bytearray(1 << 20)
total = 0

with ckpt.exclude(scratch):
    for step in range(1, 1001):
        # A restart between filling the scratch memory and reading it would find zeros.
        with ckpt.hold():
            scratch[: step * STRIDE] = b"\1" * (step * STRIDE)
            total += sum(scratch[: step * STRIDE : STRIDE])

        if step == 500 and ckpt.checkpoint() == ckpt.Outcome.RESTARTED:
            print("restarted", flush=True)

print("sum", total, flush=True)

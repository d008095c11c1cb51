"""The calls that a program may make to ckpt. Without ckpt-run they do nothing."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import enum
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import _native

__all__ = ["Event", "Exclusion", "Outcome", "checkpoint", "exclude", "hold", "on"]


class Outcome(enum.IntEnum):
    """What `checkpoint` gives. Without ckpt-run that is FAILED."""

    FAILED = -1
    CONTINUING = 0
    RESTARTED = 1


class Event(enum.IntEnum):
    """When a hook runs: before a checkpoint, after one that was taken or has failed, or after a restart."""

    CHECKPOINT = 0
    CONTINUE = 1
    RESTART = 2


class _Thread(threading.local):
    holds = 0
    is_in_hook = False


_thread = _Thread()
_hooks: list[_native.Hook] = []
_exclusions: set[Exclusion] = set()
_is_exiting = False


def checkpoint() -> Outcome:
    """Checkpoint here. Under MPI every rank calls it.

    Raises RuntimeError inside a hold or a hook, where it would wait for itself.
    """
    if _thread.holds or _thread.is_in_hook:
        raise RuntimeError("ckpt.checkpoint() would wait for itself inside a hold or a hook; call it outside")
    return Outcome(_native.checkpoint())


@contextlib.contextmanager
def hold() -> Iterator[None]:
    """Keep checkpoints out of a `with` block. Holds nest. After two minutes a waiting checkpoint fails."""
    if _thread.is_in_hook:
        # A hold waits for the hooks, and the checkpoint is already waiting for this one.
        yield
        return
    process = os.getpid()
    try:
        _thread.holds += 1
        # Inside the `try`, since Ctrl-C during the wait is raised once the hold has been taken.
        _native.hold()
        yield
    finally:
        # A child that was forked in the block has no hold to release.
        if os.getpid() == process:
            _thread.holds -= 1
            _native.release()


class Exclusion:
    """A buffer that is left out of checkpoints until `close`, or the end of a `with` block.

    Until then it is kept alive and cannot be resized, even if this object is dropped: memory that was freed while
    excluded would be used again for data that matters.
    """

    def __init__(self, buffer: Any) -> None:
        self._view = memoryview(buffer)
        try:
            if self._view.readonly or not self._view.contiguous or self._view.format == "O":
                raise ValueError("only a writable, contiguous buffer of plain data can be excluded")
            self._start = _native.address(self._view)
            # A length of 0 would take back another range.
            if self._view.nbytes and not _is_exiting:
                _exclusions.add(self)
                if _native.exclude(self._start, self._view.nbytes) != 0:
                    _exclusions.remove(self)
                    raise RuntimeError("cannot exclude the buffer: at most 256 can be excluded at once")
        except Exception:
            self._view.release()
            raise

    def close(self) -> None:
        """Have the buffer saved again, and let go of it."""
        if self in _exclusions:
            _native.exclude(self._start, 0)
            _exclusions.discard(self)
        self._view.release()

    def __enter__(self) -> Exclusion:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def exclude(buffer: Any) -> Exclusion:
    """Leave out the whole pages of a bytearray, array, NumPy array or the like. They read as zeros after a restart."""
    return Exclusion(buffer)


def on(event: Event, hook: Callable[[], object]) -> None:
    """Run `hook` at each such event, on a thread of ckpt's, until the interpreter exits.

    An exception in it is printed, and stops nothing. Raises RuntimeError beyond 64 hooks.
    """
    event = Event(event)
    if not callable(hook):
        raise TypeError(f"a hook must be callable, and {hook!r} is not")
    if not _native.IS_PROTECTED or _is_exiting:
        return

    def run(_: ctypes.c_void_p) -> None:
        _thread.is_in_hook = True
        try:
            hook()
        finally:
            _thread.is_in_hook = False

    entry = _native.Hook(run)
    _hooks.append(entry)
    if not entry.register(event):
        _hooks.remove(entry)
        raise RuntimeError("cannot add the hook: a process has at most 64")


@atexit.register
def _withdraw() -> None:
    """The process may be checkpointed long after its interpreter has gone, as while it waits in MPI_Finalize."""
    global _is_exiting
    _is_exiting = True
    for exclusion in list(_exclusions):
        exclusion.close()
    if _hooks:
        with hold():
            for entry in _hooks:
                entry.disarm()


def _forget_holds() -> None:
    _thread.holds = 0


os.register_at_fork(after_in_child=_forget_holds)

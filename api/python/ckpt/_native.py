"""The agent's functions, and the raw memory that they deal in."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p
from typing import Any

# Calls through it release the GIL, which the hooks that they wait for need.
_process = ctypes.CDLL(None)

IS_PROTECTED = hasattr(_process, "ckpt_checkpoint")


def _find(name: str, otherwise: int | None, *arguments: Any) -> Callable[..., Any]:
    if not IS_PROTECTED:
        return lambda *_: otherwise
    return ctypes.CFUNCTYPE(None if otherwise is None else c_int, *arguments)((name, _process))


checkpoint: Callable[[], int] = _find("ckpt_checkpoint", -1)
hold: Callable[[], None] = _find("ckpt_hold", None)
release: Callable[[], None] = _find("ckpt_release", None)
exclude: Callable[[int, int], int] = _find("ckpt_exclude", 0, c_void_p, c_size_t)
_on: Callable[[int, int, int], int] = _find("ckpt_on", 0, c_int, c_void_p, c_void_p)


def _python(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of the interpreter's, leaving alone the prototypes that `ctypes.pythonapi` shares with others."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_make_immortal = _python("Py_IncRef", None, ctypes.py_object)
_get_buffer = _python("PyObject_GetBuffer", c_int, ctypes.py_object, c_void_p, c_int)
_release_buffer = _python("PyBuffer_Release", None, c_void_p)
_PYBUF_STRIDES = 0x18


class _PyBuffer(ctypes.Structure):
    _fields_ = [("buf", c_ssize_t), ("rest", c_void_p * 10)]


def address(view: memoryview) -> int:
    """Where the view's memory starts. `from_buffer` would refuse an array in Fortran order."""
    buffer = _PyBuffer()
    _get_buffer(view, ctypes.byref(buffer), _PYBUF_STRIDES)
    start: int = buffer.buf
    _release_buffer(ctypes.byref(buffer))
    return start


@functools.cache
def _relay() -> int:
    """A C function that calls the function to which its argument points. ckpt runs on x86-64 alone."""
    code = bytes.fromhex("f30f1efa ff27")  # endbr64; jmp *(%rdi)
    page = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(code)
    _make_immortal(page)
    return address(memoryview(page))


class Hook:
    """A callback that can be disarmed.

    The agent never forgets a hook, and a ctypes callback crashes once the interpreter has gone. So the agent is given
    a relay, whose target can change.
    """

    def __init__(self, function: Callable[[c_void_p], None]) -> None:
        self._callback = ctypes.CFUNCTYPE(None, c_void_p)(function)
        self._target = c_void_p(ctypes.cast(self._callback, c_void_p).value)

    def register(self, event: int) -> bool:
        _make_immortal(self._target)
        return _on(event, _relay(), ctypes.addressof(self._target)) == 0

    def disarm(self) -> None:
        self._target.value = ctypes.cast(_process.getuid, c_void_p).value

"""Children that run Python in their parent's memory until they exec, as after vfork.

Forking an interpreter costs three times as much as all the rest of a trivial job: its page tables
are copied and then torn down, and both sides copy each page on which they count a reference.
Here nothing is copied. The parent sleeps meanwhile, and must find its interpreter as it left it,
so the child may not exec from inside Python. It follows a chain of C calls, each in a context
(see makecontext(3)) that names the next:

    prepare, in Python -> intact = 1 -> execve -> intact = 0 -> recover, in Python
"""

import ctypes
import os
import signal
from collections.abc import Callable
from ctypes import addressof, c_char_p, c_int, c_size_t, c_void_p
from typing import NoReturn

from rota_agent.keeper.child import Program

_CLONE_VM, _CLONE_VFORK, _CLONE_PARENT = 0x100, 0x4000, 0x8000
_FLAGS = _CLONE_VM | _CLONE_VFORK | _CLONE_PARENT | signal.SIGCHLD.value
_STACK_BYTES = 4 << 10
_CLEARANCE_BYTES = 32 << 10
_RSP = 15
_Callback = ctypes.CFUNCTYPE(None)
_libc = ctypes.CDLL(None)

SUPPORTED = (
    os.uname().machine == "x86_64"
    and ctypes.sizeof(c_void_p) == 8
    and hasattr(_libc, "gnu_get_libc_version")
)


class _Context(ctypes.Structure):
    """glibc's ucontext_t on x86-64."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", c_void_p),
        ("stack", c_void_p),
        ("stack_flags", c_int),
        ("stack_size", c_size_t),
        ("registers", c_size_t * 23),
        ("rest", ctypes.c_char * 4096),
    )


class _Link:
    """One call of the chain. Each run of it needs a new `aim`."""

    def __init__(self, following: "_Link | None") -> None:
        self._context = context = _Context()
        self.pointer = ctypes.byref(context)
        _libc.getcontext(self.pointer)
        # Python checks where its stack is, so they all use the real one, well below our frames.
        # Each lies below the next, whose stack it therefore cannot grow into.
        if following:
            context.link = addressof(following._context)
            context.stack = following._context.stack - _STACK_BYTES
        else:
            context.stack = context.registers[_RSP] - _CLEARANCE_BYTES
        context.stack_size = _STACK_BYTES
        self.below = c_void_p(context.stack)

    def aim(self, function: object, *arguments: object) -> None:
        self._held = arguments
        _libc.makecontext(self.pointer, function, len(arguments), *arguments)


class Vfork:
    """A child calls `prepare`, and execs the result. If that fails it calls `recover`."""

    def __init__(
        self, prepare: Callable[[], Program], recover: Callable[[Program], NoReturn]
    ) -> None:
        self._prepare, self._recover = prepare, recover
        self._intact = ctypes.c_bool()
        self._on_start = _Callback(self._start)
        self._on_failure = _Callback(lambda: recover(self._program))
        self._failure = _Link(None)
        self._unmark = _Link(self._failure)
        self._exec = _Link(self._unmark)
        self._mark = _Link(self._exec)
        self._first = _Link(self._mark)

    def run(self) -> None:
        """Start one child, as our parent's, and return once it has exec'd.

        If it ends in any other way then so does this process, whose memory may be half changed.
        """
        self._intact.value = False
        self._mark.aim(_libc._exit, 1)  # Should `prepare` raise, the last program must not run.
        self._first.aim(self._on_start)
        _libc.clone(_libc.setcontext, self._first.below, _FLAGS, self._first.pointer)
        if not self._intact.value:
            os._exit(0)

    def _start(self) -> None:
        self._program = program = self._prepare()
        try:
            variables = _strings(list(map(b"=".join, program.variables.items())))
            self._exec.aim(_libc.execve, program.path, _strings(program.arguments), variables)
        except (ValueError, MemoryError):
            self._recover(program)
        intact, size = ctypes.byref(self._intact), c_size_t(1)
        self._failure.aim(self._on_failure)
        self._unmark.aim(_libc.memset, intact, 0, size)
        self._mark.aim(_libc.memset, intact, 1, size)


def _strings(strings: list[bytes]) -> ctypes.Array[c_char_p]:
    if b"\0" in b"".join(strings):
        raise ValueError
    return (c_char_p * (len(strings) + 1))(*strings)

"""How a scheduler shows its watchdog that it is getting somewhere.

It writes the name of each phase that it enters to a pipe. Only the main loop does so, never a
timer, so silence means that the loop is stuck, and the last line says where.
"""

import asyncio
import contextlib
import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

PROGRESS_FD = "ROTA_PROGRESS_FD"
STACK_FD = "ROTA_STACK_FD"
STACK_SIGNAL = signal.SIGUSR1


class Progress:
    """Does nothing in a process that has no watchdog."""

    def __init__(self) -> None:
        self._pipe = int(os.environ.get(PROGRESS_FD, -1))
        if self._pipe < 0:
            return
        os.set_blocking(self._pipe, False)
        self._stacks = int(os.environ[STACK_FD])
        # faulthandler shows a loop that is busy; one that is waiting must show its tasks itself.
        asyncio.get_running_loop().add_signal_handler(STACK_SIGNAL, self._dump_tasks)
        faulthandler.register(STACK_SIGNAL, self._stacks, chain=True)

    def __call__(self, phase: str) -> None:
        if self._pipe < 0:
            return
        try:
            os.write(self._pipe, f"{phase}\n".encode())
        except BlockingIOError:
            pass
        except BrokenPipeError:
            sys.exit("the watchdog is gone; stopping, since a stall would now go unnoticed")

    def _dump_tasks(self) -> None:
        stacks = ("\n".join(_awaiting(task.get_coro())) for task in asyncio.all_tasks())
        with contextlib.suppress(OSError):
            os.write(self._stacks, "".join(f"Task:\n{stack}\n" for stack in stacks).encode())


def _awaiting(coroutine: Any) -> Iterator[str]:
    while frame := getattr(coroutine, "cr_frame", None):
        code = frame.f_code
        yield f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}'
        coroutine = coroutine.cr_await

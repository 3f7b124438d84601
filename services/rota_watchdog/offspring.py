"""Starting processes that cannot outlive the watchdog."""

import asyncio
import ctypes
import signal
import sys
from functools import partial
from typing import Any

_PR_SET_PDEATHSIG = 1
# Before the exec, since a child that asked for itself would be orphaned during its imports.
_die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)


async def run_module(module: str, *arguments: str, **options: Any) -> asyncio.subprocess.Process:
    command = sys.executable, "-P", "-m", module, *arguments
    return await asyncio.create_subprocess_exec(*command, preexec_fn=_die_with_parent, **options)

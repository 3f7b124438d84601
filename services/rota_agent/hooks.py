"""Running Prolog, Epilog and HealthCheckProgram, as the agent's own user."""

import asyncio
import contextlib
import glob
import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from rota.model.hooks import Hooks

log = logging.getLogger(__name__)

HEALTH_CHECK_S = 60
_AT_ONCE = 32
_LAST_WORDS = 200

Variables = Mapping[bytes, bytes]


class HookRunner:
    """A failure sets `fault` and `news`. The node clears `fault` once the tracker has it."""

    def __init__(self, news: asyncio.Event) -> None:
        self.hooks = Hooks()
        self.fault = ""
        self._news = news
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def prolog(self, job: int, variables: Variables) -> str:
        """Empty, or why it failed."""
        hooks = self.hooks
        return await self._run("Prolog", job, hooks.prolog, hooks.prolog_timeout, variables)

    async def epilog(self, job: int, variables: Variables) -> None:
        await self._run("Epilog", job, self.hooks.epilog, self.hooks.epilog_timeout, variables)

    async def check_health(self, variables: Variables) -> None:
        await self._run("HealthCheck", 0, [self.hooks.health_check], HEALTH_CHECK_S, variables)

    async def _run(
        self, kind: str, job: int, patterns: Sequence[str], timeout: int, variables: Variables
    ) -> str:
        context = {b"SLURM_SCRIPT_CONTEXT": f"{kind.lower()}_slurmd".encode()} if job else {}
        async with self._turns:
            path = patterns[0]
            try:
                async with asyncio.timeout(timeout):
                    for path in await asyncio.to_thread(_expand, patterns):
                        if cause := await _execute(path, {**variables, **context}):
                            break
                    else:
                        return ""
            except TimeoutError:
                cause = f"took more than {timeout} s"
        fault = f"{kind} error{f' for job {job}' if job else ''}: {path} {cause}"
        if job:  # A failing health check repeats, and the drain says as much.
            log.error("%s", fault)
        self.fault = self.fault or fault
        self._news.set()
        return fault


def _expand(patterns: Sequence[str]) -> list[str]:
    """As in Slurm, what a wildcard matches runs in reverse order of name."""
    each = (sorted(glob.glob(p), reverse=True) if glob.has_magic(p) else [p] for p in patterns)
    return [path for paths in each for path in paths]


async def _execute(path: str, variables: Variables) -> str:
    """Empty, or what went wrong. Output goes to a file, which a daemon may keep open."""
    try:
        with open(os.memfd_create("hook"), "rb") as output:  # noqa: ASYNC230
            process = await asyncio.create_subprocess_exec(
                path,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=variables,
                cwd="/",
                start_new_session=True,
            )
            try:
                status = await process.wait()
            except asyncio.CancelledError:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            size = os.fstat(output.fileno()).st_size
            tail = os.pread(output.fileno(), _LAST_WORDS, max(size - _LAST_WORDS, 0))
    except OSError as error:
        return f"cannot be run: {error.strerror}"
    how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
    last_line = tail.decode(errors="replace").strip().rpartition("\n")[2]
    return ": ".join(filter(None, (how, last_line))) if status else ""

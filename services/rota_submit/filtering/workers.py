"""The filter's processes. One that hangs is killed, and a user occupies only one at a time."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

import msgspec

from rota import limits
from rota.errors import RotaError
from rota_submit.filtering.worker import Verdict

_MOST = 4
_START_S = 20
_TURN_S = 10
_PATIENCE_S = 2  # Less than an agent waits for the answer to `sbatch`.
_PATIENCE_PER_JOB_S = 0.005
_LEAST_BATCH_S = 1


class Workers:
    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[Process] = []
        self._room = asyncio.Semaphore(_MOST)
        self._turns = WeakValueDictionary[int, asyncio.Lock]()

    async def check(self) -> None:
        """Refuses a filter that cannot be loaded."""
        self._idle.append(await self._start())

    async def ask(self, uid: int, jobs: list[dict[str, object]]) -> list[Verdict]:
        batch_s = max(_PATIENCE_PER_JOB_S * len(jobs), _LEAST_BATCH_S) if len(jobs) > 1 else 0
        patience_s = batch_s + _PATIENCE_S  # The last job that is begun has all of its time.
        async with self._turn(uid):
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            try:
                worker = self._idle.pop() if self._idle else await self._start()
                question = msgspec.json.encode([patience_s, batch_s, jobs]) + b"\n"
                answer = await self._exchange(worker, question, patience_s)
            except RotaError as error:
                return len(jobs) * [Verdict(failure=error.message)]
            self._idle.append(worker)
        return msgspec.json.decode(answer, type=list[Verdict])

    @contextlib.asynccontextmanager
    async def _turn(self, uid: int) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            try:
                async with asyncio.timeout(_TURN_S):
                    await held.enter_async_context(self._turns.setdefault(uid, asyncio.Lock()))
                    await held.enter_async_context(self._room)
            except TimeoutError:
                raise RotaError("unavailable", "the submit filter is busy") from None
            yield

    async def _start(self) -> Process:
        command = (sys.executable, "-uP", "-m", Verdict.__module__, self._name)
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, limit=64 * limits.MIB, start_new_session=True
        )
        if cause := msgspec.json.decode(await self._exchange(worker, b"", _START_S)):
            raise self._broken(f"cannot be loaded: {cause}")
        return worker

    async def _exchange(self, worker: Process, question: bytes, patience_s: float) -> bytes:
        assert worker.stdin
        assert worker.stdout
        answer = b""
        try:
            async with asyncio.timeout(patience_s):
                worker.stdin.write(question)
                answer = await worker.stdout.readuntil()
        except TimeoutError:
            raise self._broken(f"took longer than {patience_s:.0f} s") from None
        except (OSError, RuntimeError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise self._broken("has ended its process") from None
        finally:
            if not answer:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
        return answer

    def _broken(self, how: str) -> RotaError:
        return RotaError("invalid", f"submit_filter {self._name} {how}")

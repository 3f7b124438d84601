"""Batches take turns, so that a wave of them is refused early and starves no other request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rota.errors import RotaError

MOST_WAITING = 10_000  # Jobs: a second or two of work.
_AT_ONCE = 2  # One is prepared while the other is written.
_SMALL = 10  # No more jobs than this need no turn.


class Bulk:
    def __init__(self) -> None:
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._waiting = 0

    @contextlib.asynccontextmanager
    async def turn(self, jobs: int) -> AsyncIterator[None]:
        if jobs <= _SMALL:
            yield
            return
        if self._waiting + jobs > MOST_WAITING:
            raise RotaError("throttled", f"{self._waiting} jobs are waiting to be submitted")
        self._waiting += jobs
        try:
            async with self._room:
                yield
        finally:
            self._waiting -= jobs

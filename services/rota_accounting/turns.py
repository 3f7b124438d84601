"""Keeps long listings from taking the machine, however many clients ask for them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from rota.errors import RotaError

MOST_WAITING = 200
_LONGEST_REST_S = 0.05


class Turns:
    """One at a time and, while there is a queue, only half of the time.

    A client asks for its next page when it has the last, so this paces all that handle them.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._present = 0
        self._rest_s = 0.0

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        if self._present > MOST_WAITING:
            raise RotaError("unavailable", f"{MOST_WAITING} listings of history are under way")
        self._present += 1
        try:
            async with self._lock:
                await asyncio.sleep(self._rest_s)
                began = time.monotonic()
                yield
                self._rest_s = min(time.monotonic() - began, _LONGEST_REST_S) * (self._present > 1)
        finally:
            self._present -= 1

"""Group commit: what arrives during one write goes into the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from rota.errors import RotaError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Every write costs a sync and a log entry, so under load it pays to let the next one fill.
_LINGER_PER_ITEM_S = 0.0005
_LONGEST_LINGER_S = 0.01
_FEW = 4


class Batcher(Generic[Item, Result]):
    """`write` returns one result per item. Keep `run()` running."""

    def __init__(
        self, write: Callable[[list[Item]], Awaitable[Sequence[Result]]], size: int
    ) -> None:
        self._write = write
        self._size = size
        self._queue = asyncio.Queue[tuple[Item, asyncio.Future[Result]]](maxsize=32 * size)

    async def __call__(self, item: Item) -> Result:
        if self._queue.full():
            raise RotaError("unavailable", "too many requests are waiting for the store")
        future = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((item, future))
        result: Result = await future
        return result

    async def run(self) -> None:
        while True:
            batch = [await self._queue.get()]
            while len(batch) < self._size and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            try:
                results = await self._write([item for item, _ in batch])
            except RotaError as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            if len(batch) > _FEW and self._queue.qsize() < self._size // 2:
                await asyncio.sleep(min(len(batch) * _LINGER_PER_ITEM_S, _LONGEST_LINGER_S))

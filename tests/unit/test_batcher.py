"""Group commit, when writes are slower than what arrives."""

import asyncio

import pytest

from rota.errors import RotaError
from rota.service.batcher import Batcher


def outcomes(failure, **options):
    """Of three items that queue behind a slow write of two, and of one that comes afterwards."""

    async def write(items):
        if 0 in items:
            await asyncio.sleep(0.6)
            if failure:
                raise failure
        return items

    async def main():
        batcher = Batcher(write, size=2, **options)
        running = asyncio.create_task(batcher.run())
        found = await asyncio.gather(*map(batcher, range(5)), return_exceptions=True)
        found.append(await batcher(5))
        running.cancel()
        return [getattr(one, "code", one) for one in found]

    return asyncio.run(main())


def test_without_a_limit_to_its_patience_every_item_is_written():
    assert outcomes(None) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (None, [0, 1, *["throttled"] * 3, 5]),
        (RotaError("unavailable", "Redis is away"), [*["unavailable"] * 5, 5]),
    ],
)
def test_what_has_waited_too_long_is_told_why(failure, expected):
    assert outcomes(failure, patience_s=0.5) == expected

"""The alert ClockSkew."""

import asyncio
import contextlib
from collections.abc import Mapping

from rota.errors import RotaError
from rota.limits import SKEW_MS
from rota.model.alerts import Finding
from rota.store import skews
from rota.store.connection import Store

_READ_S = 1
_MOST_NAMED = 3
_MOST_DETAILS = 20


def judge(ahead_ms: Mapping[str, int]) -> Finding | None:
    """One for all clocks, the furthest off first."""
    names = sorted(ahead_ms, key=lambda name: (-round(abs(ahead_ms[name]) / 1000), name))
    wrong = [(name, _describe(ahead_ms[name])) for name in names if abs(ahead_ms[name]) > SKEW_MS]
    if not wrong:
        return None
    summary = ", ".join(f"{name} is {how}" for name, how in wrong[:_MOST_NAMED])
    rest = ", and more" if len(wrong) > _MOST_NAMED else ""
    details = dict(wrong[:_MOST_DETAILS])
    return Finding("ClockSkew", f"clocks differ from the cluster's: {summary}{rest}", "", details)


def _describe(ahead_ms: int) -> str:
    return f"{abs(ahead_ms) / 1000:.0f} s {'ahead' if ahead_ms > 0 else 'behind'}"


class SkewWatch:
    """`finding` stands through an outage of Redis."""

    def __init__(self, store: Store) -> None:
        self.finding: Finding | None = None
        self._store = store

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_READ_S)
            with contextlib.suppress(RotaError):
                if self._store.clock.id:
                    self.finding = judge(await skews.read(self._store))

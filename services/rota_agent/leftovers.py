"""What the agent must kill by itself: the jobs of a dead keeper, and those of a lost spool."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container

import tenacity

from rota_agent import survivors
from rota_agent.keeper import journal, protocol
from rota_agent.keeper.jobs import SHORTAGES
from rota_agent.keeper.journal import Journal
from rota_agent.keeper.protocol import End, now_ms
from rota_agent.spool import Spool
from rota_agent.survivors import Survivors

log = logging.getLogger(__name__)

_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, OSError) and e.errno in SHORTAGES),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_never,
    reraise=True,
)


class Leftovers:
    """`fault` stands for as long as one of them will not die."""

    def __init__(self, spool: Spool) -> None:
        self.fault = ""
        self._spool = spool

    @_patiently
    async def end_abandoned(
        self, journals: dict[str, Journal], on_end: Callable[[End], None]
    ) -> None:
        log.warning("the keeper died: ending its %d jobs", len(journals))
        tops = [written.top for written in journals.values() if written.top]
        await self._kill(Survivors(tops, map(self._spool.mark, journals)), "whose keeper died")
        for key in journals:
            end = End(key, "lost", now_ms(), detail="its keeper died")
            with contextlib.suppress(OSError):  # The next agent would come to the same end.
                journal.append_end(self._spool.journal_path(key), end)
            on_end(end)

    @_patiently
    async def end_forgotten(self, known: Container[str]) -> None:
        """Attempts that came from this spool and have no journal in it. Nothing else would ever
        stop them, while the tracker gives their resources to others."""
        marks = set((await asyncio.to_thread(survivors.marks)).values())
        keys = filter(None, map(self._spool.key_in, marks))
        if forgotten := [key for key in keys if key not in known]:
            log.warning("killing %d jobs whose journals were lost", len(forgotten))
            await self._kill(Survivors((), map(self._spool.mark, forgotten)), "that was forgotten")

    async def _kill(self, doomed: Survivors, which: str) -> None:
        deadline = time.monotonic() + protocol.UNKILLABLE_S
        while not await asyncio.to_thread(doomed.kill, 1):
            if time.monotonic() > deadline:
                self.fault = f"a process of a job {which} cannot be killed"
        self.fault = ""

"""Follows the event log into the database, and trims the log behind itself."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from rota.errors import RotaError
from rota.model.events import Entry
from rota.service.process import Outage, now_ms
from rota.store import log as event_log
from rota.store.connection import Store
from rota_accounting import writes
from rota_accounting.database import Database
from rota_accounting.fold import Cursor, fold, restored_at
from rota_accounting.happenings import EventRow

log = logging.getLogger(__name__)

PAUSE_S = 0.2  # Lets changes gather, so that a short job is written once.
LEAST_PAUSE_S = 0.02  # However many queries ask for haste.
CATCH_UP_S = 3
TRIM_AGE_S = 60  # Other readers follow the log too.
REPORT_S = 1
BATCH_EVENTS = 5000

# Hears of the events that were committed. None: another process may have recorded some.
Listener = Callable[[Sequence[EventRow] | None], Awaitable[None]]


class Follower:
    """Keep `run()` running."""

    def __init__(self, store: Store, database: Database, listener: Listener | None = None) -> None:
        self._listener = listener
        self._store = store
        self._database = database
        self._cursor: Cursor | None = None
        self._asked = asyncio.Event()
        self._next_round = asyncio.Event()  # Set when a round that has yet to begin is complete.
        self._trim_mark = Cursor(0, "")
        self._marked_at = time.monotonic()
        self._reported_at = 0.0

    async def catch_up(self) -> None:
        """Return once history holds all that the log held at the call."""
        self._asked.set()
        try:
            await asyncio.wait_for(self._next_round.wait(), CATCH_UP_S)
        except TimeoutError:
            raise RotaError("unavailable", "accounting is behind the event log") from None

    async def drain(self) -> None:
        """As `catch_up`, but do the work here: for a tool that runs beside the service."""
        head = await self._store.barrier()
        while not await self._advance():
            if self._cursor and self._cursor.seq >= head:
                return

    async def run(self) -> None:
        outage = Outage("accounting")
        while True:
            complete, self._next_round = self._next_round, asyncio.Event()
            self._asked.clear()
            with outage:
                while not await self._advance():
                    await self._report()
                complete.set()
                await self._report()
            await asyncio.sleep(PAUSE_S if outage.ongoing else LEAST_PAUSE_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), PAUSE_S)

    async def _advance(self) -> bool:
        """Record one batch. True if it reached the end of the log."""
        # Forgotten unless all goes well: a failed commit may have taken effect.
        cursor, self._cursor = self._cursor, None
        if cursor is None:
            store_id = await event_log.store_id(self._store)
            if not store_id:  # Nothing has been written to it yet.
                return True
            cursor = await self._database.write(writes.open_cursor, store_id, now_ms())
        entries, at_end = await self._gather(cursor.seq)
        # Asked after reading, so that no entry of a new store is taken for the old one's.
        if await event_log.store_id(self._store) != cursor.store_id:
            log.warning("the store has been replaced: history goes on in a new generation")
            return False
        if entries:
            batch = await asyncio.to_thread(fold, cursor, entries)
            events = await self._database.write(writes.record, batch)
            if self._listener:
                await self._listener(events)
            if events is None:
                return False
            for gap in batch.gaps:
                log.error("history is incomplete, as the event log has a gap: %s", gap)
            cursor = batch.after
        self._cursor = cursor
        return at_end

    async def _gather(self, after: int) -> tuple[list[Entry], bool]:
        entries: list[Entry] = []
        events = 0
        while events < BATCH_EVENTS:
            more = await event_log.read(self._store, after)
            if not more:
                return entries, True
            if entries and restored_at(more[0]):
                break
            entries += more
            events += sum(len(entry.events) or 1 for entry in more)
            after = more[-1].seq
        return entries, False

    async def _report(self) -> None:
        """Tell the store how far history goes, and let it drop what was recorded a while ago."""
        cursor, now, trim = self._cursor, time.monotonic(), 0
        if cursor is None or now - self._reported_at < REPORT_S:
            return
        if now - self._marked_at >= TRIM_AGE_S:
            trim = self._trim_mark.seq if self._trim_mark.store_id == cursor.store_id else 0
            self._trim_mark, self._marked_at = cursor, now
        await event_log.mark_accounted(self._store, cursor.store_id, cursor.seq, trim)
        self._reported_at = now

"""Accounting: turns the event log into SQL history, and answers questions about it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import sqlalchemy as sa

from rota.api.history import HistoryQuery, UsageQuery
from rota.bus import subjects
from rota.bus.connection import Bus
from rota.errors import RotaError
from rota.service.process import Outage, now_ms, together
from rota.service.settings import Settings
from rota.store.connection import Store
from rota_accounting import listing, usage, writes
from rota_accounting.database import Database, explain
from rota_accounting.follower import Follower

VERBS: dict[str, tuple[Callable[..., object], Any]] = {
    "history": (listing.page, HistoryQuery),
    "usage": (usage.report, UsageQuery),
}


async def serve(settings: Settings) -> None:
    with Database(settings.database_url) as database:
        await _prepare(database)
        async with Store(settings) as store, Bus(settings, subjects.service("accounting")) as bus:
            follower = Follower(store, database)

            async def answer(
                read: Callable[..., object], body_type: Any, sender: str, body: bytes
            ) -> object:
                if sender != subjects.service("submit"):  # Which knows who may see what.
                    raise RotaError("denied", "history is served through the submit service")
                query = msgspec.json.decode(body, type=body_type)
                if "after" not in query:
                    await follower.catch_up()
                return await database.read(read, query, now_ms())

            await bus.serve("accounting", {verb: partial(answer, *VERBS[verb]) for verb in VERBS})
            await together(bus.run(), follower.run())


async def _prepare(database: Database) -> None:
    outage = Outage("accounting")
    while True:
        try:
            with outage:
                return await database.write(writes.prepare)
        except sa.exc.DBAPIError as error:  # It may not create tables, or the file is no database.
            raise RotaError("invalid", explain(error)) from None
        await asyncio.sleep(1)

"""Accounting: turns the event log into SQL history, and answers questions about it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
import sqlalchemy as sa

from rota.api.events import EventQuery
from rota.api.history import HistoryQuery, UsageQuery
from rota.bus import subjects
from rota.bus.connection import Bus
from rota.errors import RotaError
from rota.service.process import Outage, now_ms, together
from rota.service.settings import Settings
from rota.store.connection import Store
from rota_accounting import listing, migrations, retention, usage
from rota_accounting.database import Database, explain
from rota_accounting.feed import Feed
from rota_accounting.follower import Follower
from rota_accounting.mail.sender import Sender

Answer = Callable[[Any], Awaitable[object]]


async def serve(settings: Settings) -> None:
    with Database(settings.database_url) as database:
        await _prepare(database)
        async with Store(settings) as store, Bus(settings, subjects.service("accounting")) as bus:
            feed = Feed(bus, database)
            follower = Follower(store, database, feed.announce)

            def reading(read: Callable[..., object]) -> Answer:
                return lambda query: database.read(read, query, now_ms())

            async def answer(respond: Answer, body_type: Any, sender: str, body: bytes) -> object:
                if sender != subjects.service("submit"):  # Which knows who may see what.
                    raise RotaError("denied", "history is served through the submit service")
                query = msgspec.json.decode(body, type=body_type)
                if "after" not in query or respond == feed.page:
                    await follower.catch_up()
                return await respond(query)

            verbs = {
                "history": partial(answer, reading(listing.page), HistoryQuery),
                "usage": partial(answer, reading(usage.report), UsageQuery),
                "events": partial(answer, feed.page, EventQuery),
            }
            await bus.serve("accounting", verbs)
            loops = [bus.run(), follower.run(), Sender(store, database).run()]
            if settings.history_days:
                loops.append(retention.keep(database, settings.history_days))
            await together(*loops)


async def _prepare(database: Database) -> None:
    outage = Outage("accounting")
    while True:
        try:
            with outage:
                return await database.write(migrations.prepare)
        except sa.exc.DBAPIError as error:  # It may not create tables, or the file is no database.
            raise RotaError("invalid", explain(error)) from None
        await asyncio.sleep(1)

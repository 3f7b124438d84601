"""Asks the submit services, as whoever a token names. They check it: web holds no key."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec.structs import replace

from rota.api.cluster import Clock
from rota.bus.connection import Bus
from rota.bus.messages import Call
from rota.client.attempts import Attempts, Reading
from rota.client.retrying import repeat
from rota.errors import RotaError
from rota.service.process import now_ms

log = logging.getLogger(__name__)

T = TypeVar("T")

_ATTEMPT_S = 3
_PATIENCE_S = 5
_TOKEN_HEADER = "X-SLURM-USER-TOKEN"


class Backend:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._reading: Reading | None = None

    async def ask(
        self,
        verb: str,
        body: object,
        into: type[T],
        token: str = "",
        timeout: float = _ATTEMPT_S,
        begun: bool = False,
    ) -> T:
        """A request takes effect once at most, and not after this has raised.

        Over the user's rate, work that has `begun` waits for its turn, and new work is refused.
        """
        passing = ("unavailable", "throttled") if begun else ("unavailable",)
        attempts = Attempts(verb, _PATIENCE_S, timeout, passing)
        encoded = msgspec.Raw(msgspec.json.encode(body))
        call = Call(os.urandom(12).hex(), uid=0, gid=0, sent_at=now_ms(), body=encoded, token=token)
        log.debug("asking for %s", verb, extra={"request": call.id})

        async def attempt() -> T:
            deadline = attempts.deadline(await self._read_clock(call)) if attempts.write else None
            copy = replace(call, deadline=deadline)
            return await self._bus.ask("submit", verb, copy, into, timeout)

        return await repeat(attempts, attempt)

    async def _read_clock(self, call: Call) -> Reading:
        if not (self._reading and self._reading.fresh):
            asking = replace(call, body=msgspec.Raw(b"{}"))
            self._reading = Reading(
                await self._bus.ask("submit", "clock", asking, Clock, _ATTEMPT_S)
            )
        return self._reading

    async def pages(
        self, verb: str, query: Mapping[str, object], token: str
    ) -> AsyncIterator[list[Any]]:
        """The rows of a paged listing."""
        page = await self.ask(verb, query, dict[str, Any], token)
        yield page["rows"]
        while page["next"] is not None:
            onward = {**query, "after": page["next"]}
            page = await self.ask(verb, onward, dict[str, Any], token, begun=True)
            yield page["rows"]


BACKEND = web.AppKey("backend", Backend)


def token_of(request: web.Request) -> str:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    token = request.headers.get(_TOKEN_HEADER) or (bearer if scheme.lower() == "bearer" else "")
    if not (token.strip() and token.isascii()):
        raise RotaError("unauthenticated", "this needs a token: `scontrol token` issues one")
    return token.strip()

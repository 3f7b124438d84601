"""Asks the submit services, as whoever a token names. They check it: web holds no key."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from tenacity import AsyncRetrying, retry_if_exception, stop_before_delay, wait_exponential

from rota.bus.connection import Bus
from rota.bus.messages import Call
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

    async def ask(
        self,
        verb: str,
        body: object,
        into: type[T],
        token: str = "",
        timeout: float = _ATTEMPT_S,
        begun: bool = False,
    ) -> T:
        """Repeats go out under one request id, so a request takes effect once.

        Over the user's rate, work that has `begun` waits for its turn, and new work is refused.
        """
        passing = ("unavailable", "throttled") if begun else ("unavailable",)
        encoded = msgspec.Raw(msgspec.json.encode(body))
        call = Call(os.urandom(12).hex(), uid=0, gid=0, sent_at=now_ms(), body=encoded, token=token)
        log.debug("asking for %s", verb, extra={"request": call.id})
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda e: isinstance(e, RotaError) and e.code in passing),
            stop=stop_before_delay(_PATIENCE_S),
            wait=wait_exponential(0.1, max=1),
            reraise=True,
        )
        return await retrying(self._bus.ask, "submit", verb, call, into, timeout)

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

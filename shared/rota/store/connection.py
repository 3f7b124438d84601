"""The one way to talk to Redis: functions of the library, durably, and plain reads."""

import asyncio
import contextlib
import logging
from typing import Any, TypeVar

import msgspec
import redis.exceptions

from rota.errors import RotaError
from rota.service.clock import cluster_date, monotonic_ms
from rota.service.process import Outage
from rota.service.settings import Settings
from rota.store import keys
from rota.store.clock import Reading, StoreClock
from rota.store.deadlines import DEADLINE, LATE
from rota.store.library import library
from rota.store.link import Command, Link, as_dict
from rota.store.sentinel import Replicated

log = logging.getLogger(__name__)

T = TypeVar("T")

DOUBTS = {  # See past.py.
    "unproved": "Redis has restarted, and history and the nodes have yet to confirm its state",
    "went_back": "the store has gone back, and waits for an administrator's `rota recover`",
}

_CLOCK_S = 1
_POSTMARKS = 3  # How often a call is sent, if the store finds it late.


class Store:
    """Use as `async with Store(settings) as store`. An outage is a retryable RotaError."""

    def __init__(self, settings: Settings) -> None:
        self.clock = StoreClock()
        self.replicated = bool(settings.redis_sentinels)
        self._server: Link | Replicated
        if self.replicated:
            self._server = Replicated(settings)
            self._write = self._server.write
        else:
            self._server = Link(settings.redis_url, settings.redis_password, settings.tls_ca)
            self._write = self._server.execute  # Redis syncs its file before it answers anyone.

    async def __aenter__(self) -> "Store":
        """Waits for as long as Redis is away."""
        outage = Outage("opening the store")
        while True:
            with outage:
                await self.open()
                return self
            await asyncio.sleep(0.1)

    async def __aexit__(self, *_: object) -> None:
        await self._server.close()

    async def open(self) -> None:
        """Refuses a Redis that could lose jobs by design, or that a later release has written."""
        info = await self.info("default")
        if int((version := info["redis_version"]).partition(".")[0]) < 7:
            raise RotaError("invalid", f"Rota needs Redis 7.0 or later, and this is {version}")
        if (policy := info["maxmemory_policy"]) != "noeviction":
            raise RotaError(
                "invalid", f"Redis could evict jobs: maxmemory-policy is {policy}, not noeviction"
            )
        if (found := await self.write("open", None, int)) > keys.FORMAT:
            raise RotaError(
                "invalid",
                f"the store has format {found}, and this Rota knows only {keys.FORMAT}: "
                "run the release that wrote it, or a later one",
            )
        await self._read_clock()
        if info["aof_enabled"] != "1" or await self._config("appendfsync") not in ("always", None):
            log.warning(
                "Redis does not persist every write, so a crash could lose acknowledged jobs: "
                "set appendonly yes and appendfsync always"
            )

    async def keep_time(self) -> None:
        """One of a service's loops: holds `clock` and `now_ms` to the store's clocks."""
        while True:
            await asyncio.sleep(_CLOCK_S)
            with contextlib.suppress(RotaError):  # Both run on through an outage.
                if self.clock.id:
                    await self._read_clock()

    async def _read_clock(self) -> None:
        asked_at = monotonic_ms()
        answer = await self._call(("FCALL", f"{library().name}_clock", 0, "{}"), self.execute)
        reading = msgspec.json.decode(answer, type=Reading)
        self.clock.observe(reading, asked_at)
        cluster_date.observe(reading.now, asked_at)

    async def info(self, section: str) -> dict[str, str]:
        (text,) = await self.execute(("INFO", section))
        return dict(line.split(":", 1) for line in text.decode().split() if ":" in line)

    async def _config(self, name: str) -> str | None:
        try:
            return as_dict((await self.execute(("CONFIG", "GET", name)))[0]).get(name)
        except redis.exceptions.ResponseError:
            return None  # Managed services disable CONFIG.

    async def write(self, function: str, argument: object, into: type[T], *raw: bytes) -> T:
        """Call a function of the library. On return, what it wrote and read is durable."""
        command = ("FCALL", f"{library().name}_{function}", 0, msgspec.json.encode(argument), *raw)
        return msgspec.json.decode(
            await self._call(command, self._write, DEADLINE.get()), type=into
        )

    async def query(self, function: str, argument: object, into: type[T]) -> T:
        command = ("FCALL_RO", f"{library().name}_{function}", 0, msgspec.json.encode(argument))
        return msgspec.json.decode(await self._call(command, self.execute), type=into)

    async def _call(
        self, command: tuple[Any, ...], send: Any, deadline: int | None = None
    ) -> bytes:
        """A call that reaches Redis late does nothing, and is answered with the clocks."""
        for _ in range(_POSTMARKS):
            asked_at = monotonic_ms()
            answer = await self._send((*command, self.clock.postmark(deadline)), send)
            if answer == b"expired":
                raise RotaError("unavailable", LATE)
            if not answer.startswith(b"!"):
                return answer
            self.clock.observe(msgspec.json.decode(answer[1:], type=Reading), asked_at)
        raise RotaError("unavailable", "calls reach Redis too late")

    async def _send(self, command: tuple[Any, ...], send: Any) -> bytes:
        try:
            replies: list[bytes] = await send(command)
        except redis.exceptions.ResponseError as error:
            if doubt := DOUBTS.get(str(error).removeprefix("DOUBT ")):
                raise RotaError("unavailable", doubt) from None
            if "Function not found" not in str(error):
                raise
            await send(("FUNCTION", "LOAD", "REPLACE", library().source))
            return await self._send(command, send)
        return replies[-1]

    async def barrier(self) -> int:
        """The head of the log, which is durable on return."""
        return await self.write("barrier", None, int)

    async def execute(self, *commands: Command) -> list[Any]:
        """Send the commands in one round trip. A failover may yet take back what they read."""
        return await self._server.execute(*commands)

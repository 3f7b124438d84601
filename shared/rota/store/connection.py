"""The one way to talk to Redis. Any failure to get an answer is a retryable RotaError."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import redis.exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from tenacity import retry, retry_if_exception, stop_never, wait_fixed

from rota.errors import RotaError
from rota.service.process import Outage
from rota.service.settings import Settings
from rota.store import keys
from rota.store.library import library

log = logging.getLogger(__name__)

T = TypeVar("T")
Command = Sequence[str | bytes | int]

TIMEOUT_S = 2  # Of one round trip. Blocking reads must be shorter.
_PASSING = ("BUSY", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY", "UNBLOCKED")


def is_retryable(error: BaseException) -> bool:
    return isinstance(error, RotaError) and error.retryable


class Store:
    """Use as `async with Store(settings) as store`."""

    def __init__(self, settings: Settings) -> None:
        pool = BlockingConnectionPool.from_url(
            settings.redis_url,
            password=settings.redis_password or None,
            max_connections=16,
            timeout=TIMEOUT_S,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),  # The library's own retries can run a function twice.
            protocol=2,
        )
        self._redis = Redis.from_pool(pool)
        self._opening = Outage("opening the store")

    async def __aenter__(self) -> "Store":
        """Waits for as long as Redis is away."""
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._redis.aclose()

    @retry(retry=retry_if_exception(is_retryable), wait=wait_fixed(0.1), stop=stop_never)
    async def _open(self) -> None:
        with self._opening:
            first = {"format": keys.FORMAT, "id": secrets.token_hex(8)}
            if (found := await self.write("open", first, int)) > keys.FORMAT:
                raise RotaError(
                    "invalid",
                    f"the store has format {found}, and this Rota knows only {keys.FORMAT}: "
                    "run the release that wrote it, or a later one",
                )
            return
        raise RotaError("unavailable", "Redis is unreachable")

    async def write(self, function: str, argument: object, into: type[T], *raw: bytes) -> T:
        """Call a function of the library. On return, what it wrote and read is durable."""
        return await self._call("FCALL", function, argument, into, raw)

    async def query(self, function: str, argument: object, into: type[T]) -> T:
        return await self._call("FCALL_RO", function, argument, into, ())

    async def _call(
        self, verb: str, function: str, argument: object, into: type[T], raw: Sequence[bytes]
    ) -> T:
        command = (verb, f"{library().name}_{function}", 0, msgspec.json.encode(argument), *raw)
        try:
            (reply,) = await self.execute(command)
        except redis.exceptions.ResponseError as error:
            if "Function not found" not in str(error):
                raise
            _, reply = await self.execute(
                ("FUNCTION", "LOAD", "REPLACE", library().source), command
            )
        return msgspec.json.decode(reply, type=into)

    async def execute(self, *commands: Command) -> list[Any]:
        """Send the commands in one round trip, and return their replies as they come."""
        pool = self._redis.connection_pool
        try:
            connection = await pool.get_connection()
            try:
                await connection.send_packed_command(connection.pack_commands(commands))
                return [await connection.read_response() for _ in commands]
            except BaseException:
                await connection.disconnect(nowait=True)  # Replies may be left unread.
                raise
            finally:
                await pool.release(connection)
        except redis.exceptions.OutOfMemoryError:
            raise RotaError("limit", "the store is full: try again when jobs have ended") from None
        except (redis.exceptions.ConnectionError, redis.exceptions.TimeoutError) as error:
            raise RotaError("unavailable", f"Redis is unreachable: {error}") from None
        except redis.exceptions.ResponseError as error:
            if isinstance(error, redis.exceptions.ReadOnlyError) or str(error).startswith(_PASSING):
                raise RotaError("unavailable", f"Redis is not ready: {error}") from None
            raise


def as_dict(flat: list[bytes]) -> dict[str, str]:
    """The reply of HGETALL."""
    return {key.decode(): value.decode() for key, value in zip(flat[::2], flat[1::2], strict=True)}

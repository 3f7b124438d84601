"""Requests that outlast an outage, and submissions that travel together."""

import asyncio
import os
import warnings
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace
from tenacity import (
    AsyncRetrying,
    retry_if_exception,
    stop_after_delay,
    wait_random_exponential,
)

from rota import limits
from rota.api import v1
from rota.errors import RotaError
from rota.sdk import requests
from rota.sdk.transports import LocalTransport, NatsTransport

T = TypeVar("T")

_OPEN_REQUESTS = 64
_COURIERS = 3  # Batches on their way at a time.
_BATCH_JOBS = 500
_ENVELOPE_BYTES = 256
_REQUEST_ID_S = 600  # Well within the time for which submit remembers one.
# A repeat is known by its place in its batch. This keeps the place of a job that is settled or
# given up, and is refused as empty.
_BLANK = msgspec.Raw(b"{}")


class _Letter(NamedTuple):
    job: msgspec.Raw
    origin: v1.Origin | None
    outcome: asyncio.Future[v1.Outcome]


class Session:
    def __init__(self, transport: LocalTransport | NatsTransport, patience: float) -> None:
        self._transport = transport
        self._patience = patience
        self._room = asyncio.Semaphore(_OPEN_REQUESTS)
        self._letters = deque[_Letter]()
        self._couriers: set[asyncio.Task[None]] = set()

    async def ask(self, verb: str, body: object, into: type[T]) -> T:
        """Every verb is safe to repeat."""
        return await self._repeat(partial(self._transport.ask, verb, body, into))

    async def _repeat(self, attempt: Callable[[], Awaitable[T]]) -> T:
        retrying = AsyncRetrying(
            retry=retry_if_exception(_passes),
            stop=stop_after_delay(self._patience),
            wait=wait_random_exponential(0.05, max=1),
            reraise=True,
        )
        async with self._room:
            return await retrying(attempt)

    async def submit(self, job: v1.JobRequest) -> v1.Outcome:
        """Those that are made while others are on their way go as one batch."""
        if self._patience > _REQUEST_ID_S and not job.idempotency_key:
            job = replace(job, idempotency_key=os.urandom(12).hex())
        origin = requests.origin() if isinstance(self._transport, LocalTransport) else None
        outcome = asyncio.get_running_loop().create_future()
        self._letters.append(_Letter(msgspec.Raw(msgspec.json.encode(job)), origin, outcome))
        self._couriers = {courier for courier in self._couriers if not courier.done()}
        if len(self._couriers) < _COURIERS:
            self._couriers.add(asyncio.create_task(self._deliver()))
        return cast(v1.Outcome, await outcome)

    async def close(self) -> None:
        for courier in self._couriers:
            courier.cancel()
        while self._letters:
            self._letters.pop().outcome.cancel()
        await self._transport.close()

    async def _deliver(self) -> None:
        while batch := self._next_batch():
            await self._carry(batch)

    async def _carry(self, batch: list[_Letter]) -> None:
        """Each job is answered as soon as it is settled, whatever becomes of the others."""
        envelope: dict[str, object] = {"request_id": os.urandom(12).hex()}
        if origin := batch[0].origin:
            envelope["origin"] = origin
        troubles: dict[int, RotaError] = {}  # By place.

        def note(place: int, error: RotaError) -> None:
            # "Nothing was done" is untrue once an attempt has had an unknown outcome.
            if error.code != "throttled" or place not in troubles:
                troubles[place] = error

        async def attempt() -> None:
            if all(letter.outcome.done() for letter in batch):
                return
            jobs = [_BLANK if letter.outcome.done() else letter.job for letter in batch]
            try:
                reply = await self._transport.ask(
                    "submit_batch", envelope | {"jobs": jobs}, v1.Outcomes
                )
            except RotaError as error:
                for place in range(len(batch)):
                    note(place, error)
                raise
            for place, (letter, outcome) in enumerate(zip(batch, reply.jobs, strict=True)):
                if outcome.error and (trouble := raised(outcome.error)).retryable:
                    note(place, trouble)
                elif not letter.outcome.done():
                    letter.outcome.set_result(outcome)
            for place, letter in enumerate(batch):
                if not letter.outcome.done():
                    raise troubles[place]

        try:
            await self._repeat(attempt)
        except Exception as error:
            for place, letter in enumerate(batch):
                if not letter.outcome.done():
                    letter.outcome.set_exception(troubles[place] if _passes(error) else error)
        finally:
            for letter in batch:
                letter.outcome.cancel()  # Unless it is done: the session was closed.

    def _next_batch(self) -> list[_Letter]:
        batch: list[_Letter] = []
        room = limits.MESSAGE_BYTES - _ENVELOPE_BYTES
        while self._letters and len(batch) < _BATCH_JOBS:
            job, origin, outcome = self._letters[0]
            if batch and (len(job) >= room or origin != batch[0].origin):
                break
            letter = self._letters.popleft()
            if not outcome.cancelled():
                room -= len(job) + 1 + (0 if batch else len(msgspec.json.encode(origin)))
                batch.append(letter)
        return batch


def raised(error: v1.Error) -> RotaError:
    return RotaError(cast(Any, error.code), error.message)


def accepted(outcome: v1.Outcome) -> int:
    """For a client's `submit` to return: any warnings name the line that called that."""
    if outcome.error:
        raise raised(outcome.error)
    for text in outcome.warnings:
        warnings.warn(text, stacklevel=3)
    assert outcome.job_id
    return outcome.job_id


def _passes(error: BaseException) -> bool:
    return isinstance(error, RotaError) and error.retryable

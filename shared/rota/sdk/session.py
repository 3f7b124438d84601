"""Requests that outlast an outage, and submissions that travel together."""

import asyncio
import os
import warnings
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from tenacity import (
    AsyncRetrying,
    retry_if_exception,
    retry_if_result,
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

    async def ask(
        self, verb: str, body: object, into: type[T], again: Callable[[T], bool] = lambda _: False
    ) -> T:
        """Every verb is safe to repeat. `again` tells a reply that is worth another try."""
        retrying = AsyncRetrying(
            retry=retry_if_exception(_passes) | retry_if_result(again),
            stop=stop_after_delay(self._patience),
            wait=wait_random_exponential(0.05, max=1),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        attempt: Callable[..., Awaitable[T]] = self._transport.ask
        async with self._room:
            return await retrying(attempt, verb, body, into)

    async def submit(self, job: v1.JobRequest) -> v1.Outcome:
        """Those that are made while others are on their way go as one batch."""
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
            body: dict[str, object] = {"jobs": [letter.job for letter in batch]}
            body["request_id"] = os.urandom(12).hex()
            if origin := batch[0].origin:
                body["origin"] = origin
            try:
                reply = await self.ask("submit_batch", body, v1.Outcomes, _is_unsettled)
                for letter, outcome in zip(batch, reply.jobs, strict=True):
                    if not letter.outcome.done():
                        letter.outcome.set_result(outcome)
            except Exception as error:
                for letter in batch:
                    if not letter.outcome.done():
                        letter.outcome.set_exception(error)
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


def _is_unsettled(reply: v1.Outcomes) -> bool:
    return any(job.error and raised(job.error).retryable for job in reply.jobs)

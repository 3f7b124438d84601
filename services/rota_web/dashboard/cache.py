"""Answers that browsers share, so that a hundred of them cost submit what one does."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from rota.errors import RotaError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_REFUSAL_S = 1  # How long a refusal is kept.
_LONGEST_REST_S = 30  # An answer that waited out a failover was slow, and not costly.
_MOST_KEPT = 1024


class Dated(NamedTuple, Generic[T_co]):
    value: T_co
    at: float  # When it was asked for, by the monotonic clock.


class Cache(Generic[T]):
    """Keeps an answer for `keep_s`, or for `rest` times as long as it took, if that is longer."""

    def __init__(self, keep_s: float, rest: float = 0, at_once: int = 16) -> None:
        self._keep_s, self._rest, self._at_once = keep_s, rest, at_once
        self._answers: dict[Hashable, asyncio.Task[Dated[T] | RotaError]] = {}
        self._expires: dict[Hashable, float] = {}  # Not of those that are still being fetched.

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> Dated[T]:
        if time.monotonic() >= self._expires.get(key, math.inf):
            self._forget(key)
        if key not in self._answers:
            if len(self._answers) - len(self._expires) >= self._at_once:
                raise RotaError("unavailable", "the dashboard is busy")
            if len(self._expires) >= _MOST_KEPT:
                self._forget(next(iter(self._expires)))
            self._answers[key] = asyncio.create_task(self._fetch(key, fetch))
        answer = await asyncio.shield(self._answers[key])  # Others wait for it too.
        if isinstance(answer, RotaError):
            raise RotaError(answer.code, answer.message)
        return answer

    async def _fetch(
        self, key: Hashable, fetch: Callable[[], Awaitable[T]]
    ) -> Dated[T] | RotaError:
        began, keep_s = time.monotonic(), float(_REFUSAL_S)
        try:
            value = await fetch()
            rest_s = min(self._rest * (time.monotonic() - began), _LONGEST_REST_S)
            keep_s = max(self._keep_s, rest_s)
            return Dated(value, began)
        except RotaError as error:
            return error
        finally:
            self._expires[key] = time.monotonic() + keep_s

    def _forget(self, key: Hashable) -> None:
        del self._answers[key], self._expires[key]

"""The deadline, on the store's steady clock, that goes with every write which a task makes."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

DEADLINE = ContextVar[int | None]("deadline", default=None)
LATE = "the request was held up past its deadline"


@contextlib.contextmanager
def until(deadline: int | None) -> Iterator[None]:
    token = DEADLINE.set(deadline)
    try:
        yield
    finally:
        DEADLINE.reset(token)

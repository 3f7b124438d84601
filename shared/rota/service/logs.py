"""What a log record is about, whichever module writes it."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

_tags = ContextVar[Mapping[str, int | str]]("tags", default=MappingProxyType({}))


@contextlib.contextmanager
def about(**tags: int | str) -> Iterator[None]:
    """Tag the records of this task, as with `job=7` or `request="..."`."""
    token = _tags.set({**_tags.get(), **tags})
    try:
        yield
    finally:
        _tags.reset(token)

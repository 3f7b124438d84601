"""Long listings, a message at a time."""

from collections.abc import Iterable

import msgspec

from rota import limits
from rota.api import Page

_MOST_EXAMINED = 20_000  # Bounds the time for which a page keeps other requests waiting.


def page(
    rows: Iterable[tuple[object, object | None]], limit: int | None = None
) -> Page[msgspec.Raw]:
    """`rows` are (cursor, row), with None for a row that was examined and passed over."""
    taken, size = [], 0
    for examined, (cursor, row) in enumerate(rows, 1):
        if row is not None:
            data = msgspec.json.encode(row)
            taken.append(msgspec.Raw(data))
            size += len(data)
        if size >= limits.PAGE_BYTES or examined >= _MOST_EXAMINED or len(taken) == limit:
            return {"rows": taken, "next": str(cursor)}
    return {"rows": taken, "next": None}

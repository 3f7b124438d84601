"""One page of history, in the order of job numbers and array indices."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import Any

import msgspec
import sqlalchemy as sa

from rota import limits
from rota.api import Page
from rota.api.history import HistoryQuery, HistoryStep
from rota.errors import RotaError
from rota.model import tasks
from rota.syntax import hostlist
from rota.syntax.array import parse_indices
from rota_accounting import bulk, views
from rota_accounting.schema import LISTING, RUN, SEVERAL, generations, jobs, steps
from rota_accounting.selection import Condition, Selection, among

Columns = dict[str, Sequence[Any]]

PAGE_VALUES = 20_000  # Rows times fields: about as many as fill a page.
PAGE_ROWS = 2000
PAGE_STEPS = 2000  # About as many as fill a page.
_ROOM_BYTES = limits.MESSAGE_BYTES - 4 * limits.KIB  # For the rows, without commas or frame.
_ORDER = [jobs.c[name] for name in LISTING]
_IDS = limits.JOB_ID + 1
# What the parts of a query that SQL does not settle have to see.
_CONSULTED = {
    "jobs": ["tasks"],
    "steps": ["started_at"],
    "nodes": ["nodelist"],
    "partitions": ["partition", "req_partitions"],
}


def page(connection: sa.Connection, query: HistoryQuery, now: int) -> Page[msgspec.Raw]:
    """Encoded HistoryRows. A page may be empty and still have a `next`."""
    names = list(dict.fromkeys(query.get("fields") or views.FIELDS))
    if unknown := set(names) - views.FIELDS.keys():
        raise RotaError("invalid", f"history has no field {min(unknown)!r}")
    selection, most = Selection(query, now), min(PAGE_VALUES // len(names), PAGE_ROWS)
    clusters = {row.generation: row.cluster for row in connection.execute(generations.select())}
    needed = {*LISTING, *(source for name in names for source in views.FIELDS[name].sources)}
    needed.update(name for key in _CONSULTED.keys() & query.keys() for name in _CONSULTED[key])
    select = sa.select(*(column for column in jobs.c if column.name in needed))
    select = select.where(*_conditions(connection, query, selection, clusters))
    found = _fetch(connection, select.order_by(*_ORDER).limit(most))

    if query.get("steps") and (enough := _rows_to_fill(connection, found)) < len(found["id"]):
        found, most = {name: column[:enough] for name, column in found.items()}, enough

    count = len(found["id"])
    keys = list(zip(*(found[name] for name in LISTING), strict=True))
    found["now"] = [now] * count
    found["cluster"] = [clusters[generation] for generation in found["generation"]]
    found["steps"] = _steps(connection, found, now) if query.get("steps") else [()] * count
    tests = [[True] * count, *_placements(query, found)]
    if "jobs" in query:
        tests.append(_narrow_tasks(selection, found))

    rows: list[msgspec.Raw] = []
    size, last = 0, ()
    viewed = zip(keys, views.rows(names, found), strict=True)
    for key, view in compress(viewed, map(all, zip(*tests, strict=True))):
        if len(row := msgspec.json.encode(view)) > _ROOM_BYTES:
            row = _abridged(view)
        if rows and size + len(row) > _ROOM_BYTES:
            return {"rows": rows, "next": _token(last)}
        rows.append(msgspec.Raw(row))
        size, last = size + len(row), key
        if size >= limits.PAGE_BYTES:
            return {"rows": rows, "next": _token(key)}
    return {"rows": rows, "next": _token(keys[-1]) if count == most else None}


def _abridged(view: dict[str, Any]) -> bytes:
    """A run with more steps than fit a message must not end every listing that comes to it."""
    if not (own := view.get("steps")):
        return msgspec.json.encode(view)
    room = _ROOM_BYTES - len(msgspec.json.encode(view | {"steps": [views.rest(own)]}))
    shown = bisect(list(accumulate(len(msgspec.json.encode(step)) + 1 for step in own)), room)
    return msgspec.json.encode(view | {"steps": [*own[:shown], views.rest(own[shown:])]})


def _conditions(
    connection: sa.Connection, query: HistoryQuery, selection: Selection, known: Mapping[int, str]
) -> Iterator[Condition]:
    wanted = [number for number, name in known.items() if name in query.get("clusters", [name])]
    yield from selection.conditions(jobs)
    # Only then: given this, SQLite would walk a generation from its start and not from `after`.
    if "jobs" in query or len(wanted) < len(known):
        yield among(jobs.c.generation, wanted)
    if "jobs" in query:
        yield selection.named(connection)
    if not query.get("duplicates"):
        yield ~selection.superseded(wanted)
    if "after" in query:
        yield _after(query["after"])
    elif "jobs" not in query:
        yield _first_since(connection, selection.since)


def _fetch(connection: sa.Connection, select: sa.Select[Any]) -> Columns:
    result = connection.execute(select)
    names = list(result.keys())
    return dict(zip(names, list(zip(*result.all(), strict=True)) or [()] * len(names), strict=True))


def _token(key: Iterable[int]) -> str:
    return ".".join(map(str, key))


def _after(token: str) -> Condition:
    try:
        key = [msgspec.convert(part, int, strict=False) for part in token.split(".")]
    except ValueError:
        key = []
    if len(key) != len(LISTING) or not all(0 <= part < _IDS for part in key):
        raise RotaError("invalid", f"{token!r} is not the `next` of a page of history")
    return sa.tuple_(*_ORDER) > tuple(key)


def _first_since(connection: sa.Connection, since: int) -> Condition:
    """Skips the years of jobs that ended before the window, by way of the index of ends."""
    c = jobs.c
    place = c.generation * _IDS + c.family
    unfinished = sa.select(place).where(c.ended_at.is_(None))
    firsts = (
        unfinished.order_by(c.ended_at, c.generation, c.family).limit(1),
        sa.select(sa.func.min(place)).where(c.ended_at >= since),
    )
    first = min(filter(None, map(connection.scalar, firsts)), default=None)
    return sa.tuple_(c.generation, c.family) >= divmod(first, _IDS) if first else sa.false()


def _placements(query: HistoryQuery, found: Columns) -> Iterator[list[bool]]:
    """Which rows pass each of the filters on lists that are stored as one text."""
    if "partitions" in query:
        partitions = set(query["partitions"])
        own = zip(found["partition"], found["req_partitions"], strict=True)
        yield [not partitions.isdisjoint((given or asked).split(",")) for given, asked in own]
    if "nodes" in query:
        try:
            nodes = set(hostlist.expand(query["nodes"]))
        except ValueError as error:
            raise RotaError("invalid", f"Invalid node list: {error}") from None
        yield [not nodes.isdisjoint(hostlist.expand(text or "")) for text in found["nodelist"]]


def _narrow_tasks(selection: Selection, found: Columns) -> list[bool]:
    """Leaves each row only the tasks that were named. Returns which rows have any."""
    texts, positions = list(found["tasks"]), list(found["position"])
    kept = [True] * len(texts)
    for row, wanted in enumerate(map(selection.named_tasks, found["id"], found["family"])):
        if wanted is not None:
            mask = parse_indices(texts[row], limits.ARRAY_SIZE) & wanted if texts[row] else 0
            kept[row], texts[row] = bool(mask), tasks.describe(tasks.from_mask(mask))
            positions[row] = mask.bit_length() - 1 if mask.bit_count() == 1 else SEVERAL
    found["tasks"], found["position"] = texts, positions
    return kept


def _rows_to_fill(connection: sa.Connection, found: Columns) -> int:
    """Or every page would read the steps of all the rows that are left for the next."""
    select = "SELECT id, count(*) FROM steps WHERE id IN (SELECT value FROM {given}) GROUP BY id"
    counts = dict(bulk.ask(connection, select, found["id"]))
    return bisect(list(accumulate(counts.pop(job, 0) for job in found["id"])), PAGE_STEPS) + 1


def _steps(connection: sa.Connection, found: Columns, now: int) -> list[Sequence[HistoryStep]]:
    by_run: dict[tuple[int, ...], list[HistoryStep]] = defaultdict(list)
    if ids := set(compress(found["id"], found["started_at"])):
        select = steps.select().where(among(steps.c.id, ids)).order_by(steps.c.started_at)
        result = connection.execute(select)
        names = list(result.keys())
        for row in result.all():
            step = dict(zip(names, row, strict=True))
            by_run[step["id"], step["generation"], step["restarts"]].append(views.step(step, now))
    return [by_run.get(run, ()) for run in zip(*(found[name] for name in RUN), strict=True)]

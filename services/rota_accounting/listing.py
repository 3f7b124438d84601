"""One page of history, in the order of job numbers and array indices."""

import base64
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from rota import limits
from rota.api import Page
from rota.api.history import HistoryQuery, HistoryRow, HistoryStep, Resources
from rota.errors import RotaError
from rota.model import tasks
from rota.syntax import hostlist
from rota.syntax.array import parse_indices
from rota_accounting.schema import LISTING, SEVERAL, generations, jobs, steps
from rota_accounting.selection import Condition, Selection, among

Stored = Mapping[Any, Any]

PAGE_ROWS = 500
_ORDER = [jobs.c[name] for name in LISTING]
_IDS = limits.JOB_ID + 1


def page(connection: sa.Connection, query: HistoryQuery, now: int) -> Page[msgspec.Raw]:
    """Encoded HistoryRows. A page may be empty and still have a `next`."""
    selection = Selection(query, now)
    fits = _placement_filter(query)
    known = connection.execute(generations.select()).all()
    clusters = {
        row.generation: row.cluster
        for row in known
        if "clusters" not in query or row.cluster in query["clusters"]
    }
    conditions = list(selection.conditions(jobs))
    # Only then: given this, SQLite would walk a generation from its start and not from `after`.
    if "jobs" in query or len(clusters) < len(known):
        conditions.append(among(jobs.c.generation, clusters))
    if "jobs" in query:
        conditions.append(selection.named(connection))
    if not query.get("duplicates"):
        conditions.append(~selection.superseded(clusters))
    if "after" in query:
        conditions.append(_after(query["after"]))
    elif "jobs" not in query:
        conditions.append(_first_since(connection, selection.since))
    select = jobs.select().where(*conditions).order_by(*_ORDER).limit(PAGE_ROWS)
    found = _fetch(connection, select)
    steps_of = _steps(connection, found, now) if query.get("steps") else {}

    rows: list[msgspec.Raw] = []
    size = 0
    for job in found:
        part = _tasks(job, selection.named_tasks(job["id"], job["family"]))
        if part and fits(job):
            own_steps = steps_of.get((job["id"], job["generation"], job["restarts"]), [])
            view = _view(job, clusters.get(job["generation"], ""), *part, own_steps, now)
            rows.append(msgspec.Raw(msgspec.json.encode(view)))
            size += len(rows[-1])
        if size >= limits.PAGE_BYTES or (job is found[-1] and len(found) == PAGE_ROWS):
            return {"rows": rows, "next": ".".join(str(job[name]) for name in LISTING)}
    return {"rows": rows, "next": None}


def _fetch(connection: sa.Connection, select: sa.Select[Any]) -> list[Stored]:
    result = connection.execute(select)
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]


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
    first = sa.select(sa.func.min(c.generation * _IDS + c.family))
    places = [
        connection.scalar(first.where(end)) for end in (c.ended_at.is_(None), c.ended_at >= since)
    ]
    place = min(filter(None, places), default=None)
    return sa.tuple_(c.generation, c.family) >= divmod(place, _IDS) if place else sa.false()


def _placement_filter(query: HistoryQuery) -> Callable[[Stored], bool]:
    """The filters on lists that are stored as one text."""
    partitions = set(query["partitions"]) if "partitions" in query else None
    try:
        nodes = set(hostlist.expand(query["nodes"])) if "nodes" in query else None
    except ValueError as error:
        raise RotaError("invalid", f"Invalid node list: {error}") from None

    def fits(job: Stored) -> bool:
        if partitions is not None and partitions.isdisjoint(_partition(job).split(",")):
            return False
        return nodes is None or not nodes.isdisjoint(hostlist.expand(job["nodelist"] or ""))

    return fits


def _tasks(job: Stored, wanted: int | None) -> tuple[str, bool] | None:
    """The row's wanted tasks, and whether that is one on its own. None if there are none."""
    alone = bool(job["tasks"]) and job["position"] != SEVERAL
    if wanted is None:
        return job["tasks"], alone
    mask = job["tasks"] and parse_indices(job["tasks"], limits.ARRAY_SIZE) & wanted
    return (tasks.describe(tasks.from_mask(mask)), mask.bit_count() == 1) if mask else None


def _steps(
    connection: sa.Connection, found: Sequence[Stored], now: int
) -> dict[tuple[int, int, int], list[HistoryStep]]:
    ids = {job["id"] for job in found if job["started_at"]}
    select = steps.select().where(among(steps.c.id, ids)).order_by(steps.c.started_at)
    by_run: dict[tuple[int, int, int], list[HistoryStep]] = defaultdict(list)
    for step in _fetch(connection, select):
        by_run[step["id"], step["generation"], step["restarts"]].append(
            {
                "id": step["step"],
                "name": step["name"],
                "state": step["state"],
                "exit_code": step["exit_code"],
                "exit_signal": step["exit_signal"],
                "start_time": step["started_at"] // 1000,
                "end_time": _seconds(step["ended_at"]),
                "elapsed": _between(step["started_at"], step["ended_at"] or now),
                "nodelist": step["nodelist"],
                "tasks": step["tasks"],
                "allocated": _resources(step),
                "user_ms": step["user_ms"],
                "system_ms": step["system_ms"],
                "max_rss_kib": step["max_rss_kib"],
            }
        )
    return by_run


def _view(
    job: Stored, cluster: str, indices: str, alone: bool, own_steps: list[HistoryStep], now: int
) -> HistoryRow:
    started_at, ended_at = job["started_at"], job["ended_at"]
    eligible_at = None if job["blocker"] else job["eligible_at"]
    return {
        "cluster": cluster,
        "id": job["id"],
        "restarts": job["restarts"],
        "array_id": job["family"] if indices else None,
        "array_tasks": indices or None,
        "array_split": alone,
        "array_throttle": job["throttle"] or None,
        "name": job["name"],
        "uid": job["uid"],
        "gid": job["gid"],
        "user": job["user_name"],
        "group": job["group_name"],
        "account": job["account"],
        "qos": job["qos"],
        "reservation": job["reservation"],
        "partition": _partition(job),
        "comment": job["comment"],
        "wckey": job["wckey"],
        "constraint": job["features"],
        "licenses": job["licenses"],
        "priority": job["priority"],
        "workdir": _base64(job["workdir"]),
        "stdin": _base64(job["stdin"]),
        "stdout": _base64(job["stdout"]),
        "stderr": _base64(job["stderr"]),
        "state": job["state"],
        "blocker": job["blocker"],
        "reason": job["reason"],
        "reason_detail": job["detail"],
        "cancelled_by": job["cancelled_by"],
        "exit_code": job["exit_code"],
        "exit_signal": job["exit_signal"],
        "submit_time": job["submitted_at"] // 1000,
        "eligible_time": _seconds(eligible_at),
        "start_time": _seconds(started_at),
        "end_time": _seconds(ended_at),
        "waited": _between(eligible_at, started_at or ended_at or now),
        "elapsed": _between(started_at, ended_at or now),
        "time_limit": job["time_limit"] or job["req_time_limit"],
        "nodelist": job["nodelist"] or "",
        "requested": _resources(job, "req_"),
        "allocated": _resources(job) if started_at else None,
        "user_ms": job["user_ms"],
        "system_ms": job["system_ms"],
        "steps": own_steps,
    }


def _partition(job: Stored) -> str:
    return str(job["partition"] or job["req_partitions"])


def _resources(row: Stored, prefix: str = "") -> Resources:
    return {
        "nodes": row[prefix + "nodes"],
        "cpus": row[prefix + "cpus"],
        "memory": row[prefix + "memory"],
        "gpus": row[prefix + "gpus"],
    }


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _seconds(instant: int | None) -> int | None:
    return instant // 1000 if instant else None


def _between(start: int | None, end: int) -> int:
    """The difference of the instants as they are shown, in whole seconds."""
    return max(end // 1000 - start // 1000, 0) if start else 0

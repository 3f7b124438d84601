"""What `sacct -P` prints, Slurm's or Rota's, with any columns that say enough."""

import csv
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TypeVar

from rota.limits import UNLIMITED
from rota.syntax.memory import UNITS
from rota.syntax.numbers import is_number
from rota_simulator.trace import Entry, Trace, Unusable

T = TypeVar("T")

EXAMPLE = "sacct -aXP -S 2026-01-01 -o JobID,User,Partition,Submit,Start,Elapsed,Timelimit,ReqTRES"

_TRES = ("ReqTRES", "AllocTRES")
_CPUS = ("ReqCPUS", "NCPUS", "AllocCPUS")
_NODES = ("ReqNodes", "NNodes", "AllocNodes")
# What must be known, and the columns that can tell it.
_NEEDED = {
    "submit time": ("Submit", "Eligible"),
    "time limit": ("Timelimit", "TimelimitRaw"),
    "run time": ("Elapsed", "ElapsedRaw", "Start and End"),
    "size": (*_CPUS, *_TRES, *_NODES),
}
_NOTHING = ("", "unknown", "none", "invalid", "partition_limit")
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED")
_DURATION = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)(?:\.\d+)?")
_AMOUNT = re.compile(rf"(\d+(?:\.\d+)?)([{UNITS}]?)([cn?]?)")


def is_header(line: str) -> bool:
    known = {"jobid", *(column.lower() for columns in _NEEDED.values() for column in columns)}
    return not line.startswith((";", "#")) and not known.isdisjoint(_split(line.lower(), line))


def read(header: str, lines: Iterable[str]) -> Trace:
    names, trace = _split(header.lower(), header), Trace()
    for what, choices in _NEEDED.items():
        if not any({*choice.lower().split(" and ")} <= {*names} for choice in choices):
            raise ValueError(f"no column gives the {what} ({' or '.join(choices)}); try {EXAMPLE}")

    def parse(line: str) -> Entry:
        if len(cells := _split(line, header)) != len(names):
            raise Unusable("not as many fields as the header")
        return _Row(zip(names, cells, strict=True)).entry()

    for line in lines:
        if line != header:  # Several outputs may have been joined.
            trace.add(parse, line)
    return trace


def _split(line: str, header: str) -> list[str]:
    """sacct quotes nothing, but its `--delimiter` or a spreadsheet may have changed the `|`."""
    delimiter = max("|\t;,", key=header.count)
    if delimiter == "|" and '"' not in header:
        return [cell.strip() for cell in line.split("|")]
    try:
        (cells,) = csv.reader([line], delimiter=delimiter)
    except csv.Error:  # A field of over 128 KiB.
        return []
    return [cell.strip() for cell in cells]


class _Row(dict[str, str]):
    """Its cells, by the column's name in lower case."""

    def entry(self) -> Entry:
        self._check_is_finished_job()
        start, end = self._first(_instant, "Start"), self._first(_instant, "End")
        submit = self._first(_instant, "Submit", "Eligible")
        run = self._first(_duration, "Elapsed") or self._first(int, "ElapsedRaw")
        tres = self._first(_tres, *_TRES) or {}
        cpus = self._first(_count, *_CPUS) or tres.get("cpu", 0)
        nodes = self._first(_count, *_NODES) or tres.get("node", 0)
        memory = tres.get("mem") or self._first(lambda text: _memory(text, cpus, nodes), "ReqMem")
        return Entry(
            submit=-1 if submit is None else submit,
            run=run or (0 if start is None or end is None else end - start),
            limit=self._limit(),
            cpus=cpus,
            user=self._first(str, "User", "UID") or "",
            start=start,
            nodes=nodes,
            memory=memory or 0,
            gpus=tres.get("gres/gpu", 0),
            partition=self.get("partition", ""),
        )

    def _check_is_finished_job(self) -> None:
        job, limit = self._first(str, "JobID", "JobIDRaw"), self.get("timelimit")
        # Without an id, a step is known by having no limit.
        if "." in job if job else not (limit or self.get("timelimitraw")):
            raise Unusable("a job step")
        if self.get("state") in _UNFINISHED or self.get("end") == "Unknown":
            raise Unusable("not finished")

    def _limit(self) -> int | None:
        if "UNLIMITED" in (self.get("timelimit"), self.get("timelimitraw")):
            return 60 * UNLIMITED
        minutes = self._first(int, "TimelimitRaw")
        return self._first(_duration, "Timelimit") if minutes is None else 60 * minutes

    def _first(self, parse: Callable[[str], T], *columns: str) -> T | None:
        """The first of these cells that says something."""
        for column in columns:
            if (text := self.get(column.lower(), "")).lower() not in _NOTHING:
                try:
                    return parse(text)
                except (ValueError, OverflowError):
                    raise Unusable(f"an unreadable {column}") from None
        return None


def _match(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (found := pattern.fullmatch(text)):
        raise ValueError(text)
    return found.groups("")


def _instant(text: str) -> int:
    return int(text) if is_number(text) else int(datetime.fromisoformat(text).timestamp())


def _duration(text: str) -> int:
    days, hours, minutes, seconds = (int(part or 0) for part in _match(_DURATION, text))
    return ((24 * days + hours) * 60 + minutes) * 60 + seconds


def _count(text: str) -> int:
    """Slurm writes 2048 nodes as 2K."""
    number, unit, _ = _match(_AMOUNT, text)
    return round(float(number) * (1024 ** (1 + UNITS.index(unit)) if unit else 1))


def _memory(text: str, cpus: int = 1, nodes: int = 1) -> int:
    """Before Slurm 21.08, ReqMem was for each CPU (`c`) or node (`n`)."""
    number, unit, each = _match(_AMOUNT, text)
    count = {"c": cpus, "n": nodes}.get(each) or 1
    return int(float(number) * 1024.0 ** (UNITS.index(unit or "M") - 1) * count)


def _tres(text: str) -> dict[str, int]:
    parsers = {"cpu": _count, "node": _count, "gres/gpu": _count, "mem": _memory}
    pairs = (item.partition("=") for item in text.split(","))
    return {name: parsers[name](amount) for name, _, amount in pairs if name in parsers}

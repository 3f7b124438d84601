"""Judges a campaign by what its jobs wrote, what its clients were told, and its history. Pure.

Jobs append to one ledger, so the order of its lines is the order of events and no clock is needed.
An attempt certainly held its resources from its first line to its last.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rota.syntax import hostlist


class Submission(NamedTuple):
    token: str  # The job's name.
    tasks: tuple[int | None, ...]  # (None,) unless it is an array.
    exit_code: int
    job: int | None  # None: the client gave up, so there may be one job or none.


class Attempt(NamedTuple):
    token: str
    task: int | None
    submitted_as: int  # The array's id, or the job's own.
    job: int
    restarts: int
    node: str
    cpus: int
    gpus: tuple[str, ...]
    licences: int
    first: int  # These two are line numbers.
    last: int
    finished: bool


class Row(NamedTuple):
    """A line of `sacct --duplicates`."""

    token: str
    task: int | None
    submitted_as: int
    job: int
    restarts: int
    node: str  # A host list.
    state: str
    exit_code: str
    ended_at: float

    def had(self, node: str) -> bool:
        return self.node != "None assigned" and node in hostlist.expand(self.node)


class Upset(NamedTuple):
    """A time during which a fault gave a node cause to fail its jobs."""

    node: str
    since: float
    until: float


class Capacity(NamedTuple):
    cpus: Mapping[str, int]
    gpus: Mapping[str, int]
    licences: int


class Evidence(NamedTuple):
    capacity: Capacity
    submissions: Sequence[Submission]
    attempts: Sequence[Attempt]
    history: Sequence[Row]
    upsets: Sequence[Upset] = ()
    audit: Sequence[str] = ()  # What `rota audit` objects to.


class Breach(NamedTuple):
    rule: str
    detail: str


def read_ledger(lines: Iterable[str]) -> list[Attempt]:
    """Each line is `start|alive|end`, the script's pid, and then the fields of an Attempt."""
    attempts: list[Attempt] = []
    latest: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        event, _, identity = line.partition(" ")
        if event == "start":
            _, token, task, array, job, restarts, node, cpus, gpus, licences = identity.split(" ")
            ids = (token, int(task) if task else None, int(array or job), int(job), int(restarts))
            held = (node, int(cpus), tuple(gpus.split(",")) if gpus else (), int(licences))
            latest[identity] = len(attempts)
            attempts.append(Attempt(*ids, *held, number, number, False))
        at = latest[identity]
        attempts[at] = attempts[at]._replace(last=number, finished=event == "end")
    return attempts


HISTORY_FIELDS = "JobName,JobID,JobIDRaw,Restarts,NodeList,State,ExitCode,End"


def read_history(lines: Iterable[str]) -> list[Row]:
    """From `sacct -P` with HISTORY_FIELDS, and times in seconds."""
    rows = []
    for line in lines:
        token, label, job, restarts, node, state, exit_code, end = line.split("|")
        array, _, task = label.partition("_")
        ids = (token, int(task) if task.isdigit() else None, int(array), int(job), int(restarts))
        rows.append(Row(*ids, node, state, exit_code, int(end) if end.isdigit() else 0))
    return rows


def check(evidence: Evidence) -> list[Breach]:
    return [Breach(rule, detail) for rule, find in RULES.items() for detail in find(evidence)]


def _lost(evidence: Evidence) -> Iterator[str]:
    """Every task runs to its end, unless its last attempt failed with its node."""
    finished = {(a.token, a.task, a.submitted_as) for a in evidence.attempts if a.finished}
    last = {
        (row.token, row.task, row.submitted_as): row.state
        for row in sorted(evidence.history, key=lambda row: row.restarts)
    }
    for one in evidence.submissions:
        for task in one.tasks if one.job else ():
            key = one.token, task, one.job
            if key not in finished and last.get(key) != "NODE_FAIL":
                state = last.get(key, "unknown")
                yield f"{_name(one.token, task)}, acknowledged as job {one.job}, is {state}"


def _doubled(evidence: Evidence) -> Iterator[str]:
    records = [*evidence.attempts, *evidence.history]
    told = [(one.token, one.job) for one in evidence.submissions if one.job]
    submitted = [*told, *((record.token, record.submitted_as) for record in records)]
    tasks = [(_name(r.token, r.task), r.job) for r in records if r.task is not None]
    for name, jobs in _ambiguous([*submitted, *tasks]):
        yield f"{name} became jobs {jobs}"
    for job, tokens in _ambiguous((job, token) for token, job in submitted):
        yield f"id {job} was given to {tokens}"


def _ran_twice(evidence: Evidence) -> Iterator[str]:
    for (job, restarts), runs in _by_attempt(evidence.attempts).items():
        if len(runs) > 1:
            places = [f"{run.node} at line {run.first}" for run in runs]
            yield f"job {job}, restart {restarts}, ran on {' and on '.join(places)}"


def _overbooked(evidence: Evidence) -> Iterator[str]:
    capacity = evidence.capacity
    offered = {"licences": capacity.licences}
    offered |= {f"CPUs of {node}": count for node, count in capacity.cpus.items()}
    offered |= {f"GPU {n} of {node}": 1 for node, has in capacity.gpus.items() for n in range(has)}
    # A node that is declared down gives its licences back, though it may only be out of touch.
    written_off = {(row.job, row.restarts) for row in evidence.history if row.state == "NODE_FAIL"}
    changes = []
    for one in evidence.attempts:
        held = [
            (f"CPUs of {one.node}", one.cpus),
            *((f"GPU {n} of {one.node}", 1) for n in one.gpus),
        ]
        if (one.job, one.restarts) not in written_off:
            held.append(("licences", one.licences))
        for what, amount in held:
            changes += [(one.first, what, amount), (one.last + 0.5, what, -amount)]
    used = Counter[str]()
    for line, what, amount in sorted(changes):
        used[what] += amount
        if amount > 0 and used[what] > offered.get(what, 0):
            yield f"{what}: {used[what]} of {offered.get(what, 0)} in use at line {line}"


def _misrecorded(evidence: Evidence) -> Iterator[str]:
    """History has one row for each attempt, and says what the attempt itself does."""
    runs, rows = _by_attempt(evidence.attempts), _by_attempt(evidence.history)
    codes = {one.token: one.exit_code for one in evidence.submissions}
    for key in sorted(runs.keys() | rows.keys()):
        name = "job {}, restart {},".format(*key)
        if len(rows[key]) != 1:
            yield f"{name} has {len(rows[key])} rows"
            continue
        (row,) = rows[key]
        code = codes.get(row.token)
        ending = "FAILED" if code else "COMPLETED", f"{code}:0"
        if row.restarts and not any(
            r.state == "NODE_FAIL" for r in rows[row.job, row.restarts - 1]
        ):
            yield f"{name} follows no failure of a node"
        if any(run.token != row.token or not row.had(run.node) for run in runs[key]):
            yield f"{name} is not {row.token} on {row.node}"
        if row.state == "NODE_FAIL":
            continue
        if not any(run.finished for run in runs[key]):
            yield f"{name} is {row.state}, and never ran to its end"
        elif (row.state, row.exit_code) != ending:
            yield f"{name} is {row.state} {row.exit_code}, and exited with {code}"


def _failed_needlessly(evidence: Evidence) -> Iterator[str]:
    """No fault in the control plane ends a job."""
    for row in evidence.history:
        excused = (row.had(u.node) and u.since <= row.ended_at <= u.until for u in evidence.upsets)
        if row.state == "NODE_FAIL" and not any(excused):
            yield f"job {row.job} failed with {row.node}, which was sound at {row.ended_at}"


RULES = {
    "lost": _lost,
    "doubled": _doubled,
    "ran twice": _ran_twice,
    "over-booked": _overbooked,
    "misrecorded": _misrecorded,
    "failed needlessly": _failed_needlessly,
    "audit": lambda evidence: evidence.audit,
}


def _name(token: str, task: int | None) -> str:
    return token if task is None else f"{token}[{task}]"


def _ambiguous(pairs):
    """The keys that come with several values."""
    values = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return [(key, sorted(found)) for key, found in values.items() if len(found) > 1]


def _by_attempt(records):
    grouped = defaultdict(list)
    for record in records:
        grouped[record.job, record.restarts].append(record)
    return grouped

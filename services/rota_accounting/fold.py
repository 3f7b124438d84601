"""Log entries in, rows out. Pure, and each run is written once however often it changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rota.model import tasks
from rota.model.events import Entry, JobChanged, NodeChanged, SiteChanged
from rota.model.job import BATCH, Job, Spec, Status, Step, Usage
from rota.model.record import Record
from rota.model.resources import Allocation, Share
from rota.model.sizing import requested
from rota.model.states import ENDED, State
from rota.syntax import hostlist
from rota_accounting.capacity import News
from rota_accounting.schema import SEVERAL, storable

Columns = dict[str, Any]

# A restore begins the log anew: an entry whose `previous` is this and the time, and then every job
# that is unfinished in the restored store.
RESTORED = "restored at "

_UNALLOCATED: Columns = dict.fromkeys(
    ("started_at", "partition", "nodelist", "time_limit", "nodes", "cpus", "memory", "gpus")
)


class Cursor(Record, frozen=True):
    """The last entry of one store's log that history holds."""

    generation: int
    store_id: str
    seq: int = 0
    stamp: str = ""


@dataclass
class Batch:
    before: Cursor
    after: Cursor
    cluster: str | None = None
    restored_at: int = 0  # If it begins with a restore, which ends every run that came before.
    jobs: list[Columns] = field(default_factory=list)  # Whole rows.
    statuses: list[Columns] = field(default_factory=list)  # For rows whose spec is unchanged.
    steps: list[Columns] = field(default_factory=list)
    withdrawn: list[Columns] = field(default_factory=list)  # Runs whose launch was refused.
    node_news: list[News] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)


def fold(cursor: Cursor, entries: Sequence[Entry]) -> Batch:
    """`entries` follow the cursor, there is at least one, and only the first may be a restore."""
    after = Cursor(cursor.generation, cursor.store_id, entries[-1].seq, entries[-1].stamp)
    batch = Batch(cursor, after, restored_at=restored_at(entries[0]), gaps=_gaps(cursor, entries))
    specs: dict[int, Spec] = {}
    runs: dict[tuple[int, int], tuple[Status, Spec | None]] = {}
    steps = defaultdict[tuple[int, int], dict[str, Step]](dict)  # A record soon drops ended ones.
    for entry in entries:
        for event in entry.events:
            if isinstance(event, JobChanged):
                status = event.status
                if event.spec:
                    specs[status.id] = event.spec
                runs[status.id, status.restarts] = status, specs.get(status.id)
                if status.steps:
                    steps[status.id, status.restarts] |= {step.id: step for step in status.steps}
            elif isinstance(event, SiteChanged | NodeChanged):
                batch.node_news.append((_written_at(entry), event))
                if isinstance(event, SiteChanged):
                    batch.cluster = storable(event.site.cluster)

    for status, spec in runs.values():
        key = {"id": status.id, "generation": cursor.generation, "restarts": status.restarts}
        started = status.started_at and status.state is not State.PENDING
        allocation = status.allocation if started else None
        row = key | _status(status, allocation)
        if spec:
            batch.jobs.append(row | _spec(Job(spec, status)))
        else:
            batch.statuses.append(row)
        if allocation:
            own = steps[status.id, status.restarts].values()
            batch.steps += [key | _step(step, allocation.shares[0]) for step in own]
        elif status.attempt:
            batch.withdrawn.append(key)
    return batch


def restored_at(entry: Entry) -> int:
    """0 for an ordinary entry."""
    return int(entry.previous.removeprefix(RESTORED)) if RESTORED in entry.previous else 0


def _written_at(entry: Entry) -> int:
    """A stamp is Redis's TIME: seconds, a dot, and a count of microseconds."""
    seconds, _, microseconds = entry.stamp.partition(".")
    return int(seconds) * 1000 + int(microseconds) // 1000


def _gaps(cursor: Cursor, entries: Sequence[Entry]) -> list[str]:
    gaps = []
    seq, stamp = cursor.seq, cursor.stamp
    for entry in entries:
        if restored_at(entry):
            pass
        elif entry.seq != seq + 1:
            gaps.append(f"entries {seq + 1} to {entry.seq - 1} are missing")
        elif seq and entry.previous != stamp:
            gaps.append(f"entry {entry.seq} does not follow the entry {seq} that was recorded")
        seq, stamp = entry.seq, entry.stamp
    return gaps


def _spec(job: Job) -> Columns:
    spec = job.spec
    size = requested(spec.request)
    return {
        "name": storable(spec.name),
        "user_name": spec.owner.user,
        "group_name": spec.owner.group,
        "account": storable(spec.account),
        "qos": storable(spec.qos),
        "reservation": storable(spec.reservation),
        "comment": storable(spec.comment),
        "wckey": storable(spec.wckey),
        "features": storable(spec.request.constraint),
        "licenses": ",".join(f"{name}:{count}" for name, count in spec.request.licenses),
        "workdir": spec.workdir,
        "stdin": spec.stdin,
        "stdout": spec.stdout,
        "stderr": spec.stderr,
        "uid": spec.owner.uid,
        "gid": spec.owner.gid,
        "throttle": spec.array.throttle if spec.array else 0,
        "eligible_at": max(job.status.submitted_at, spec.begin),
        "req_partitions": ",".join(spec.partitions),
        "req_nodes": size.nodes,
        "req_cpus": size.cpus,
        "req_memory": size.memory,
        "req_gpus": size.gpus,
        "req_time_limit": spec.time_limit,
    }


def _status(status: Status, allocation: Allocation | None) -> Columns:
    state, ended_at = _outcome(status)
    usages = [step.usage for step in status.steps if step.usage and step.id == BATCH]
    usages += filter(None, [status.step_usage])
    row = {
        "family": status.array_id or status.id,
        "position": _position(status),
        "tasks": tasks.describe(status.tasks),
        "state": state.value,
        "blocker": "" if allocation else status.hold or ("Dependency" if status.dependency else ""),
        "reason": status.reason,
        "detail": storable(status.detail),
        "priority": max(allocation.priority, 1) if allocation else 0,
        "submitted_at": status.submitted_at,
        "exit_code": status.exit_code,
        "exit_signal": status.exit_signal,
        "user_ms": sum(usage.user_ms for usage in usages),
        "system_ms": sum(usage.system_ms for usage in usages),
        "ended_at": ended_at,
        "cancelled_by": status.cancelled_by,
    }
    if allocation is None:
        return row | _UNALLOCATED
    return row | {
        "started_at": status.started_at,
        "partition": allocation.partition,
        "nodelist": hostlist.compress(allocation.nodes),
        "time_limit": allocation.time_limit,
        "nodes": len(allocation.shares),
        "cpus": allocation.cpus,
        "memory": allocation.memory,
        "gpus": allocation.gpus,
    }


def _outcome(status: Status) -> tuple[State, int | None]:
    """History has no COMPLETING: a job has ended once its fate is sealed."""
    if status.state is not State.COMPLETING:
        return status.state, None if status.state is State.PENDING else status.ended_at or None
    if status.stop and status.stop.outcome in ENDED:
        return status.stop.outcome, status.stop.at
    return State.RUNNING, None


def _position(status: Status) -> int:
    if not status.tasks:
        return 0
    alone = tasks.count(status.tasks) == 1 and (status.id != status.array_id or status.attempt)
    return status.tasks[0][0] if alone else SEVERAL


def _step(step: Step, first: Share) -> Columns:
    """The batch step is one task, with the job's share of its first node."""
    usage, shares = step.usage or Usage(), step.shares or (first,)
    killed = step.state is State.FAILED and step.exit_signal  # Slurm calls that step cancelled.
    return {
        "step": step.id,
        "name": storable(step.name) or step.id,
        "state": (State.CANCELLED if killed else step.state).value,
        "nodelist": hostlist.compress(share.node for share in shares),
        "started_at": step.started_at,
        "ended_at": step.ended_at or None,
        "exit_code": step.exit_code,
        "exit_signal": step.exit_signal,
        "tasks": sum(share.tasks for share in step.shares) or 1,
        "nodes": len(shares),
        "cpus": sum(share.cpus for share in shares),
        "memory": sum(share.memory for share in shares),
        "gpus": sum(len(share.gpus) for share in shares),
        "user_ms": usage.user_ms,
        "system_ms": usage.system_ms,
        "max_rss_kib": usage.max_rss_kib if step.usage else None,
    }

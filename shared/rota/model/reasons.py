"""Why a job waits.

GATES is the precedence. The planner admits a job to its queue when no gate objects, and readers
name the first gate that does, so the check that stops a job is the one that explains it. Past the
gates, the reason is the planner's verdict on the job's shape.
"""

from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from rota.model import dependencies
from rota.model.cluster import Cluster
from rota.model.job import Job, Spec
from rota.model.site import Partition
from rota.model.sizing import requested


class Blocker(NamedTuple):
    reason: str  # Slurm's spelling.
    detail: str = ""
    until: int = 0  # When time alone may lift it.


def shape_of(spec: Spec) -> str:
    """Jobs of one shape can start on the same nodes, and so share a verdict."""
    traits = (spec.partitions, spec.request, spec.time_limit, spec.account, spec.qos)
    return blake2b(msgspec.json.encode(traits), digest_size=8).hexdigest()


def _held(job: Job, cluster: Cluster, now: int) -> Blocker | None:
    return Blocker(job.status.hold, job.status.detail) if job.status.hold else None


def _dependency(job: Job, cluster: Cluster, now: int) -> Blocker | None:
    if job.status.dependency is None:
        return None
    mine = dependencies.task_mask(job)
    met, never, recheck_at = dependencies.standing(job, cluster, now)
    if mine & met:
        return None
    return Blocker("Dependency" if mine & ~never else "DependencyNeverSatisfied", until=recheck_at)


def throttle_room(job: Job, cluster: Cluster) -> int | None:
    """How many more of the array's tasks may run; None for any number."""
    array = job.spec.array
    if array is None or not array.throttle:
        return None
    return array.throttle - cluster.arrays[job.status.array_id].active.bit_count()


def _throttle(job: Job, cluster: Cluster, now: int) -> Blocker | None:
    room = throttle_room(job, cluster)
    return Blocker("JobArrayTaskLimit") if room is not None and room <= 0 else None


def partition_blocker(spec: Spec, name: str, cluster: Cluster) -> Blocker | None:
    partition = cluster.site.partitions.get(name)
    if partition is None:
        return Blocker("PartitionConfig", f"partition {name} no longer exists")
    if partition.state in ("DOWN", "INACTIVE"):
        state = partition.state.lower()
        return Blocker(f"Partition{state.title()}", f"partition {name} is {state}")
    return limit_blocker(spec, partition, cluster)


def limit_blocker(spec: Spec, partition: Partition, cluster: Cluster) -> Blocker | None:
    """A limit of the partition that the job exceeds."""
    size, name = requested(spec.request), partition.name
    most = min(partition.max_nodes, len(partition.nodes))
    if size.nodes > most:
        return Blocker("PartitionNodeLimit", f"needs {size.nodes} nodes, {name} allows {most}")
    if (spec.request.max_nodes or spec.request.min_nodes or most) < partition.min_nodes:
        return Blocker("PartitionNodeLimit", f"{name} requires {partition.min_nodes} nodes")
    if partition.time_limit(spec.time_limit) > partition.max_time:
        return Blocker("PartitionTimeLimit", f"{name} allows {partition.max_time} minutes")
    if size.cpus > (cpus := cluster.partition_cpus[name]):
        return Blocker("PartitionConfig", f"needs {size.cpus} CPUs, {name} has {cpus}")
    return None


def _partitions(job: Job, cluster: Cluster, now: int) -> Blocker | None:
    found = [partition_blocker(job.spec, name, cluster) for name in job.spec.partitions]
    return found[0] if all(found) else None


def _begin_time(job: Job, cluster: Cluster, now: int) -> Blocker | None:
    return Blocker("BeginTime", until=job.spec.begin) if now < job.spec.begin else None


def _paused(job: Job, cluster: Cluster, now: int) -> Blocker | None:
    return Blocker("SchedulingPaused", cluster.site.paused) if cluster.site.paused else None


GATES: tuple[Callable[[Job, Cluster, int], Blocker | None], ...] = (
    _held,
    _dependency,
    _throttle,
    _partitions,
    _begin_time,
    _paused,
)


def blockers(job: Job, cluster: Cluster, now: int) -> Iterator[Blocker]:
    return filter(None, (gate(job, cluster, now) for gate in GATES))


def waiting_reason(job: Job, cluster: Cluster, now: int, stalled: bool) -> Blocker:
    """The reason of a pending job. There always is one."""
    if blocker := next(blockers(job, cluster, now), None):
        return blocker
    verdict = cluster.verdicts.get(shape_of(job.spec))
    if verdict is None:
        return Blocker("SchedulerStalled" if stalled else "WaitingForScheduling")
    if verdict.first and verdict.first != job.id:
        return Blocker("Priority", f"behind job {verdict.first}")
    return Blocker(verdict.reason, verdict.detail)

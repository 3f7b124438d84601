"""The whole state in memory, as the event log builds it, with the indexes that the gates need."""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field

from rota.limits import UNLIMITED
from rota.model import tasks
from rota.model.arrays import ArrayState
from rota.model.events import (
    Event,
    JobChanged,
    JobPurged,
    NodeChanged,
    SiteChanged,
    TasksFailed,
    Verdict,
    VerdictChanged,
)
from rota.model.job import Job, Spec
from rota.model.node import NodeStatus
from rota.model.site import Site
from rota.model.states import ACTIVE, State


@dataclass(slots=True)
class Namesakes:
    """One user's unfinished jobs of one name."""

    pending: list[int] = field(default_factory=list)  # Sorted.
    active: int = 0


class Cluster:
    def __init__(self) -> None:
        self.site = Site()
        self.site_version = 0
        self.partition_cpus: dict[str, int] = {}
        self.nodes: dict[str, NodeStatus] = {}
        self.jobs: dict[int, Job] = {}
        self.arrays: dict[int, ArrayState] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.on_node: dict[str, set[int]] = {}  # Active jobs.
        self.census = Counter[State]()  # Array tasks count singly.
        self._namesakes: dict[tuple[int, str], Namesakes] = {}

    def apply(self, event: Event) -> None:
        match event:
            case JobChanged(status, spec):
                old = self.jobs.get(status.id)
                # With neither, a snapshot missed the job because it has since been purged.
                if spec := spec or (old.spec if old else None):
                    self._replace(old, Job(spec, status))
            case JobPurged(job_id):
                if old := self.jobs.pop(job_id, None):
                    self._index(old, -1)
                # An array's first record is the last to go.
                self.arrays.pop(job_id, None)
            case TasksFailed(array_id, ranges):
                self._array(array_id).failed_and_purged |= tasks.to_mask(ranges)
            case NodeChanged(node):
                self.nodes[node.name] = node
            case SiteChanged(version, site):
                self.site, self.site_version = site, version
                self.partition_cpus = {
                    name: sum(site.nodes[node].cpus for node in partition.nodes)
                    for name, partition in site.partitions.items()
                }
            case VerdictChanged(shape, None):
                self.verdicts.pop(shape, None)
            case VerdictChanged(shape, Verdict() as verdict):
                self.verdicts[shape] = verdict

    def node(self, name: str) -> NodeStatus:
        return self.nodes.get(name) or NodeStatus(name)

    def time_limit(self, job: Job) -> int:
        """Minutes. Until a job starts, the default is that of its first partition."""
        asked, allocation = job.spec.time_limit, job.status.allocation
        if allocation:
            return asked or allocation.time_limit
        partition = self.site.partitions.get(job.spec.partitions[0])
        return partition.time_limit(asked) if partition else asked or UNLIMITED

    def namesakes(self, spec: Spec) -> Namesakes:
        return self._namesakes.get((spec.owner.uid, spec.name)) or Namesakes()

    def _replace(self, old: Job | None, new: Job) -> None:
        if old:
            self._index(old, -1)
        self.jobs[new.id] = new
        self._index(new, +1)

    def _array(self, array_id: int) -> ArrayState:
        if array_id not in self.arrays:
            self.arrays[array_id] = ArrayState()
        return self.arrays[array_id]

    def _index(self, job: Job, sign: int) -> None:
        status = job.status
        self.census[status.state] += sign * (tasks.count(status.tasks) or 1)
        if status.array_id:
            array = self._array(status.array_id)
            (array.add if sign > 0 else array.remove)(job)
        if status.state is State.PENDING or status.state in ACTIVE:
            self._index_name(job, sign)
        if status.state in ACTIVE and status.allocation:
            for share in status.allocation.shares:
                here = self.on_node.setdefault(share.node, set())
                (here.add if sign > 0 else here.discard)(job.id)

    def _index_name(self, job: Job, sign: int) -> None:
        key = (job.spec.owner.uid, job.spec.name)
        namesakes = self._namesakes[key] = self.namesakes(job.spec)
        if job.status.state in ACTIVE:
            namesakes.active += sign
        elif sign > 0:
            insort(namesakes.pending, job.id)
        else:
            del namesakes.pending[bisect_left(namesakes.pending, job.id)]
        if not (namesakes.active or namesakes.pending):
            del self._namesakes[key]

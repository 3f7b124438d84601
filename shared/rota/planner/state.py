"""What the planner knows: the cluster, a queue per shape, and what changed since the last plan.

Events only mark things. `advance` then sends the marked jobs through the gates, and `settle`
records a committed plan. None of them costs more than what changed, but for a change of site.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from rota.model import dependencies
from rota.model.cluster import Cluster
from rota.model.events import Event, JobChanged, NodeChanged, SiteChanged, Verdict
from rota.model.job import Job, Spec
from rota.model.reasons import blockers, partition_blocker, shape_of
from rota.model.states import ACTIVE, State
from rota.planner.fleet import Fleet, Mask
from rota.planner.placement import Placer


class Rank(NamedTuple):
    """Sorts jobs into the order of scheduling: priority, then submission."""

    minus_priority: int
    submission: int
    first_task: int
    job: int


class Judgement(NamedTuple):
    verdict: Verdict | None  # None: nothing of the group is left waiting.
    holds: Mask | None = None  # Nodes that later jobs may not take, so that this one gets them.


@dataclass(slots=True)
class Group:
    """The jobs of one shape that have passed every gate."""

    spec: Spec
    placers: list[Placer]  # One for each partition that admits them.
    scope: Mask  # The nodes that any placer could use.
    queue: list[Rank] = field(default_factory=list)
    judgement: Judgement | None = None  # None: to be judged, whatever else has changed.


def rank(job: Job) -> Rank:
    status = job.status
    first_task = status.tasks[0][0] if status.tasks else 0
    return Rank(-job.priority, status.array_id or job.id, first_task, job.id)


class PlannerState:
    """`focus` hears which job is being worked on, then 0, so that a fault can be blamed on it."""

    def __init__(self, focus: Callable[[int], None] = lambda job: None) -> None:
        self.focus = focus
        self.cluster = Cluster()
        self._dependents: dict[int, set[int]] = {}
        self.rebuild()

    def rebuild(self) -> None:
        cluster = self.cluster
        self.fleet = fleet = Fleet(cluster.site)
        self.free = fleet.idle.copy()
        self.available = fleet.mask(name for name, node in cluster.nodes.items() if node.available)
        self.groups: dict[str, Group] = {}
        self.doomed: set[int] = set()  # To be cancelled: their dependencies can never be met.
        self.touched = fleet.mask()  # Nodes on which a waiting job may now fare differently.
        self.licenses_touched = False
        self.changed = True
        self._queued: dict[int, tuple[str, Rank]] = {}
        self._to_gate: set[int] = set()
        self._backlog: list[int] = []  # Being gated, over several cycles if there are many.
        self._moved: set[int] = set()  # Jobs and arrays whose dependents must be gated again.
        self._timers: list[tuple[int, int]] = []
        for job in cluster.jobs.values():
            if job.status.state is State.PENDING:
                self._to_gate.add(job.id)
            elif job.status.state in ACTIVE and job.status.allocation:
                self.free.book(job.status.allocation)

    def apply(self, event: Event) -> None:
        jobs = self.cluster.jobs
        old = jobs.get(event.status.id) if isinstance(event, JobChanged) else None
        self.cluster.apply(event)
        match event:
            case JobChanged(status) if status.id in jobs:
                if old:
                    self._note(old, -1)
                self._note(jobs[status.id], +1)
            case NodeChanged(node) if node.name in self.fleet.row:
                row = self.fleet.row[node.name]
                if self.available[row] != node.available:
                    self.available[row] = node.available
                    self.touched[row] = self.changed = True
            case SiteChanged():
                self.rebuild()

    def advance(self, now: int, budget: int = 10_000) -> bool:
        """Bring the queues up to date. Call `plan` only after this has returned True."""
        while self._timers and self._timers[0][0] <= now:
            self._to_gate.add(heappop(self._timers)[1])
        for parent in self._moved:
            self._to_gate |= self._dependents.get(parent, set())
            if array := self.cluster.arrays.get(parent):
                self._to_gate |= array.waiting
        self._moved.clear()
        for _ in range(budget):
            if not self._backlog:
                self._backlog, self._to_gate = sorted(self._to_gate, reverse=True), set()
            if not self._backlog:
                break
            self.focus(self._backlog[-1])
            self._gate(self._backlog.pop(), now)
        self.focus(0)
        behind = bool(self._backlog or self._to_gate)
        self.changed |= behind
        return not behind

    def next_timer(self) -> int | None:
        return self._timers[0][0] if self._timers else None

    def settle(self, judgements: dict[str, Judgement], unjudged: list[str]) -> None:
        """Record that a plan was committed, before applying any further event."""
        self.touched[:] = self.licenses_touched = False
        self.changed = bool(unjudged or self.doomed)
        for shape, judgement in judgements.items():
            self.groups[shape].judgement = judgement if judgement.verdict else None
        for shape in unjudged:
            self._reopen(self.groups[shape])

    def reconsider(self) -> None:
        """Forget all judgements: the store did not do as the plan said."""
        for group in self.groups.values():
            group.judgement = None
        self.changed = True

    def _note(self, job: Job, sign: int) -> None:
        """Take a job's record into account, or out of it."""
        status = job.status
        self._to_gate.add(job.id)
        self._to_gate.update(self.cluster.namesakes(job.spec).pending[:2])  # For `singleton`.
        self._moved.update((job.id, status.array_id))
        for term in status.dependency.terms if status.dependency else ():
            dependents = self._dependents.setdefault(term.job, set())
            (dependents.add if sign > 0 else dependents.discard)(job.id)
            if not dependents or not term.job:
                del self._dependents[term.job]
        if status.state in ACTIVE and (allocation := status.allocation):
            self.free.book(allocation, sign)
            self.licenses_touched |= bool(allocation.licenses)
            self.changed = True
            for share in allocation.shares if sign < 0 else ():
                if (row := self.fleet.row.get(share.node)) is not None:
                    self.touched[row] = True

    def _gate(self, job_id: int, now: int) -> None:
        self.doomed.discard(job_id)
        job = self.cluster.jobs.get(job_id)
        place = None
        if job and job.status.state is State.PENDING:
            blocker = next(blockers(job, self.cluster, now), None)
            if blocker is None:
                place = (shape_of(job.spec), rank(job))
            elif blocker.until:
                heappush(self._timers, (blocker.until, job_id))
            if job.status.hold != "JobHeldAdmin" and self.doomed_tasks(job, now):
                self.doomed.add(job_id)
                self.changed = True
        if (before := self._queued.get(job_id)) == place:
            return
        if job and place:
            self._enqueue(job, *place)
        if before:
            self._dequeue(*before)
        if place:
            self._queued[job_id] = place
        else:
            del self._queued[job_id]

    def doomed_tasks(self, job: Job, now: int) -> int:
        if not (job.status.dependency and job.spec.kill_on_invalid_dep):
            return 0
        return dependencies.task_mask(job) & dependencies.standing(job, self.cluster, now).never

    def _enqueue(self, job: Job, shape: str, place: Rank) -> None:
        if shape not in self.groups:
            placers = placers_for(job.spec, self.cluster, self.fleet)
            scope = self.fleet.mask()
            for placer in placers:
                scope |= placer.capable
            self.groups[shape] = Group(job.spec, placers, scope)
        group = self.groups[shape]
        insort(group.queue, place)
        if group.queue[0] == place or not group.judgement:
            self._reopen(group)

    def _dequeue(self, shape: str, place: Rank) -> None:
        group = self.groups[shape]
        position = bisect_left(group.queue, place)
        del group.queue[position]
        if position == 0:
            self._reopen(group)
        if not group.queue:
            del self.groups[shape]

    def _reopen(self, group: Group) -> None:
        if group.judgement and group.judgement.holds is not None:
            self.touched |= group.judgement.holds
        group.judgement = None
        self.changed = True


def placers_for(spec: Spec, cluster: Cluster, fleet: Fleet) -> list[Placer]:
    """In the order to try them: by tier, then as the user listed them."""
    names = [name for name in spec.partitions if not partition_blocker(spec, name, cluster)]
    partitions = sorted((cluster.site.partitions[n] for n in names), key=lambda p: -p.priority_tier)
    return [Placer(spec, partition, fleet) for partition in partitions]

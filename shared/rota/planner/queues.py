"""The jobs that have passed every gate, kept so that a cycle can merge them lazily.

A group is the jobs of one shape, whose fit is judged once. A lane is those of a group that share
their limits and every factor of priority but age, so that their order never changes. A job
whose partitions differ in tier waits in a group for each tier, or a job that was preempted in the
lower would come back by its rank in the higher.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from rota.model.access import route
from rota.model.cluster import Cluster, span_ms
from rota.model.events import Verdict
from rota.model.job import Job, Spec
from rota.model.priority import Priorities, accrues_from
from rota.model.resources import Allocation
from rota.planner.fleet import Fleet, bits
from rota.planner.placement import Placer

_BY_HEAD = attrgetter("head")


class Ticket(NamedTuple):
    """A job's place in its lane."""

    accrues_from: int  # 0 where age does not count.
    submission: int
    first_task: int
    job: int


class Rank(NamedTuple):
    """Sorts jobs into the order of scheduling."""

    precedence: tuple[int, int, int]
    minus_priority: int
    ticket: Ticket


class Outlook(NamedTuple):
    """How a group would fare if no job were running."""

    verdict: Verdict | None  # What would stop it even then.
    least: Allocation | None = None  # What it would be given. None if waiting is not enough.

    def least_in(self, placers: list[Placer]) -> Allocation | None:
        least = self.least
        return (
            least if least and any(p.partition.name == least.partition for p in placers) else None
        )


class Rest(NamedTuple):
    """A limit stopped a lane once it had been placed. That stands until the next pass."""

    pass_number: int
    ticket: Ticket  # The jobs before it may have slots.
    verdict: Verdict | None


class Group:
    def __init__(self, spec: Spec, cluster: Cluster, fleet: Fleet, shape: str = "") -> None:
        """With no shape, it spans all of the job's tiers."""
        self.shape, self.spec, known = shape, spec, route(spec, cluster)
        self.partitions = known.shapes[shape] if shape else known.partitions
        self.placers = [Placer(spec, one, fleet) for one in self.partitions]
        self.scope = fleet.mask()  # The nodes that any placer could use.
        for placer in self.placers:
            self.scope |= placer.capable
        self.bits = bits(self.scope)
        self.reservation = cluster.policy.reservations.get(spec.reservation)
        self.lanes: dict[object, Lane] = {}
        self.order: list[Lane] = []  # By the rank of their first jobs.
        self.no_room = False  # Stands until something comes free that it could use.
        self.held_back_in = 0  # The pass in which only slots were in its way.
        self.outlook: Outlook | None = None

    def end(self, placer: Placer, start: int) -> int:
        end = start + span_ms(placer.time_limit)
        return min(end, self.reservation.end) if self.reservation else end


@dataclass(slots=True, eq=False)
class Lane:
    group: Group
    spec: Spec
    shapes: tuple[str, ...]  # All in which its jobs wait, from the highest tier.
    tickets: list[Ticket] = field(default_factory=list)
    head: Rank = field(init=False)
    precedence: tuple[int, int, int] = (0, 0, 0)
    ageless: float = 0
    parked: bool = False  # A limit stops it, and is known not to have eased.
    rest: Rest | None = None


class Place(NamedTuple):
    shapes: tuple[str, ...]
    lane: object
    ticket: Ticket


class Queues:
    def __init__(self, cluster: Cluster, fleet: Fleet) -> None:
        self.groups: dict[str, Group] = {}
        self.priorities = Priorities(cluster, 0)
        self._cluster, self._fleet = cluster, fleet
        self._places: dict[int, Place] = {}
        self._to_rank: list[Group] = []

    def rank(self, lane: Lane, ticket: Ticket) -> Rank:
        priority = self.priorities.aged(lane.spec, lane.ageless, ticket.accrues_from)
        return Rank(lane.precedence, -priority, ticket)

    def reprioritise(self, now: int) -> None:
        self.priorities = Priorities(self._cluster, now)
        self._to_rank = list(self.groups.values())

    def refresh(self, now: int, budget: int) -> bool:
        """Rank about `budget` lanes by the latest priorities. True if there were any."""
        drifts = self.priorities.drifts
        if drifts and not self._to_rank and now >= self.priorities.stale_at + len(self._places):
            self.reprioritise(now)
        ranked = 0
        while self._to_rank and ranked < budget:
            order = self._to_rank.pop().order
            for lane in order:
                self._weigh(lane)
                lane.head = self.rank(lane, lane.tickets[0])
            order.sort(key=_BY_HEAD)
            ranked += len(order)
        return ranked > 0

    def _weigh(self, lane: Lane) -> None:
        partitions = lane.group.partitions
        lane.precedence = self.priorities.precedence(lane.spec, partitions)
        lane.ageless = self.priorities.ageless(lane.spec, (one.name for one in partitions))

    def _place_of(self, job: Job) -> Place:
        spec, status, cluster = job.spec, job.status, self._cluster
        ticket = Ticket(
            accrues_from(job, cluster) if self.priorities.ages else 0,
            status.array_id or job.id,
            status.tasks[0][0] if status.tasks else 0,
            job.id,
        )
        shapes = tuple(route(spec, cluster).shapes)
        lane = shapes, spec.partitions, spec.account, spec.owner.uid, spec.nice, spec.priority
        return Place(shapes, lane, ticket)

    def put(self, job: Job) -> None:
        """The new place is taken first, so that a group outlives the move of its only job."""
        if (place := self._place_of(job)) != self._places.get(job.id):
            for shape in place.shapes:
                self._join(shape, place, job.spec)
            self.remove(job.id)
            self._places[job.id] = place

    def remove(self, job_id: int) -> None:
        if place := self._places.pop(job_id, None):
            for shape in place.shapes:
                self._leave(shape, place)

    def _join(self, shape: str, place: Place, spec: Spec) -> None:
        shapes, key, ticket = place
        if shape not in self.groups:
            self.groups[shape] = Group(spec, self._cluster, self._fleet, shape)
        group = self.groups[shape]
        if key not in group.lanes:
            group.lanes[key] = Lane(group, spec, shapes)
            self._weigh(group.lanes[key])
        lane = group.lanes[key]
        if leads := not lane.tickets or ticket < lane.tickets[0]:
            self._unlist(lane)
        insort(lane.tickets, ticket)
        if leads:
            self._enlist(lane)

    def _leave(self, shape: str, place: Place) -> None:
        _, key, ticket = place
        group = self.groups[shape]
        lane = group.lanes[key]
        if (position := bisect_left(lane.tickets, ticket)) == 0:
            self._unlist(lane)
        del lane.tickets[position]
        if not lane.tickets:
            del group.lanes[key]
            if not group.lanes:
                del self.groups[shape]
        elif position == 0:
            self._enlist(lane)

    def _unlist(self, lane: Lane) -> None:
        if lane.tickets:
            order = lane.group.order
            del order[order.index(lane, bisect_left(order, lane.head, key=_BY_HEAD))]

    def _enlist(self, lane: Lane) -> None:
        lane.head = self.rank(lane, lane.tickets[0])
        insort(lane.group.order, lane, key=_BY_HEAD)

"""The jobs that have passed every gate, kept so that a cycle can merge them lazily.

A group is the jobs of one shape, whose fit is judged once. A lane is those of a group that share
their limits and every factor of priority but age, so that their order never changes. A job
whose partitions differ in tier waits in a group for each tier, or a job that was preempted in the
lower would come back by its rank in the higher.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, TypeVar

from msgspec import Struct

from rota.model.access import route
from rota.model.cluster import Cluster, span_ms
from rota.model.events import Verdict
from rota.model.job import Job, Spec
from rota.model.priority import Priorities, accrues_from
from rota.model.resources import Allocation
from rota.planner.fleet import Fleet, bits
from rota.planner.placement import Placer

T = TypeVar("T")

_BY_HEAD, _NAME = attrgetter("head"), attrgetter("name")


class Ticket(Struct, frozen=True, order=True, gc=False):
    """A job's place in its lane."""

    accrues_from: int  # 0 where age does not count.
    submission: int
    first_task: int
    job: int


class Rank(Struct, frozen=True, order=True, gc=False):
    """Sorts jobs into the order of scheduling."""

    precedence: tuple[int, int, int]
    minus_priority: int
    ticket: Ticket


def _ticket(job: Job, cluster: Cluster, priorities: Priorities) -> Ticket:
    status = job.status
    return Ticket(
        accrues_from(job, cluster) if priorities.ages else 0,
        status.array_id or job.id,
        status.tasks[0][0] if status.tasks else 0,
        job.id,
    )


def rank_of(job: Job, cluster: Cluster, priorities: Priorities) -> Rank:
    """In its highest tier, for those who keep no queues."""
    precedence = priorities.precedence(job.spec, route(job.spec, cluster).partitions)
    return Rank(precedence, -priorities.of(job), _ticket(job, cluster, priorities))


class Outlook(NamedTuple):
    """How a group would fare if no job were running."""

    verdict: Verdict | None  # What would stop it even then.
    least: Allocation | None = None  # What it would be given. None if waiting is not enough.
    surplus: frozenset[str] = frozenset()  # The TRES in which that is not what it asks for.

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


@dataclass(eq=False)
class Toll:
    """Stands for the lanes that ask the same of the same limits. It names one of them."""

    spec: Spec
    placers: list[Placer]


@dataclass(slots=True, eq=False)
class Lane:
    group: Group
    spec: Spec
    shapes: tuple[str, ...]  # All in which its jobs wait, from the highest tier.
    tickets: list[Ticket] = field(default_factory=list)
    head: Rank = field(init=False)
    precedence: tuple[int, int, int] = (0, 0, 0)
    ageless: float = 0
    toll: Toll | None = None  # Known once a limit has stopped it.
    rest: Rest | None = None


class Place(Struct, frozen=True, gc=False):
    shapes: tuple[str, ...]
    lane: object
    ticket: Ticket


@lru_cache(maxsize=8192)
def _shared(value: T) -> T:
    """One copy, since there are nearly as many lanes as jobs."""
    return value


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

    @property
    def refresh_ms(self) -> int:
        """How old the order may get. 0 if time alone cannot change it."""
        priorities = self.priorities
        return priorities.stale_at - priorities.at + len(self._places) if priorities.drifts else 0

    def reprioritise(self, now: int) -> None:
        self.priorities = Priorities(self._cluster, now)
        self._to_rank = list(self.groups.values())

    def refresh(self, now: int, budget: int) -> bool:
        """Rank about `budget` lanes by the latest priorities. True if there were any."""
        period = self.refresh_ms
        if period and not self._to_rank and now >= self.priorities.at + period:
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
        lane.precedence = _shared(self.priorities.precedence(lane.spec, partitions))
        lane.ageless = self.priorities.ageless(lane.spec, (one.name for one in partitions))

    def _place_of(self, job: Job) -> Place:
        spec, ticket = job.spec, _ticket(job, self._cluster, self.priorities)
        known = route(spec, self._cluster)
        where = spec.partitions, *map(_NAME, known.partitions)
        lane = where, spec.account, spec.owner.uid, spec.nice, spec.priority
        return Place(_shared(tuple(known.shapes)), _shared(lane), ticket)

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
        if (group := self.groups.get(shape)) is None:
            group = self.groups[shape] = Group(spec, self._cluster, self._fleet, shape)
        if (lane := group.lanes.get(place.lane)) is None:
            lane = group.lanes[place.lane] = Lane(group, spec, place.shapes)
            self._weigh(lane)
        ticket = place.ticket
        if leads := not lane.tickets or ticket < lane.tickets[0]:
            self._unlist(lane)
        insort(lane.tickets, ticket)
        if leads:
            self._enlist(lane)

    def _leave(self, shape: str, place: Place) -> None:
        group, key, ticket = self.groups[shape], place.lane, place.ticket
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

"""One scheduling cycle: `plan(state, now) -> Plan`.

Jobs are taken in order of rank, merging the lanes lazily. One that is within its limits starts if
it fits around the slots of those before it. If not, it preempts, or takes a slot of its own while
backfill has depth left, or else settles the verdict for the rest of its group. In a full cluster
most groups have none of these to hope for, which is seen without looking at their jobs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from rota.model import dependencies, tasks
from rota.model.decisions import Cancel, Evict, Mark, Start
from rota.model.events import Verdict
from rota.model.job import Job
from rota.model.reasons import own_verdict_key, throttle_room
from rota.model.resources import Allocation
from rota.planner import obstacles
from rota.planner.backfill import NEVER, Backfill, Leader
from rota.planner.fleet import Column, Free, within
from rota.planner.marks import marks
from rota.planner.placement import Placer
from rota.planner.preemption import Preemptor
from rota.planner.queues import Group, Lane, Outlook, Rank, Rest, Ticket
from rota.planner.quota import Quota
from rota.planner.state import Findings, PlannerState
from rota.planner.timeline import Timeline


class Budget(NamedTuple):
    """The most work for one cycle. What is left over is picked up by the next."""

    starts: int = 500
    judgements: int = 400
    searches: int = 3  # For victims. Each looks at every job that could be one.
    shares: int = 10_000  # Of the jobs that start: one for each node of each.
    evictions: int = 2000


@dataclass(slots=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    cancels: list[Cancel] = field(default_factory=list)
    evictions: list[Evict] = field(default_factory=list)
    verdicts: dict[str, Verdict | None] = field(default_factory=dict)  # Only those that change.
    findings: Findings | None = None
    marks: list[Mark] = field(default_factory=list)

    @property
    def acts(self) -> bool:
        return bool(self.starts or self.cancels or self.evictions or self.verdicts or self.marks)


class _Next(Enum):
    """What is still worth looking at, after a job."""

    JOB = auto()
    LANE = auto()
    GROUP = auto()
    CYCLE = auto()


# A rank, spelled out since tuples compare faster; and a lane in the group's order, and its job.
_Cursor = tuple[tuple[int, int, int], int, Ticket, Rank, Group, int, int]
_BEHIND = Verdict("Priority")
_PLACED_IN_VAIN = 6  # Judgements: the cost of finding a job nodes that a limit then denies it.


def plan(state: PlannerState, now: int, budget: Budget = Budget()) -> Plan:  # noqa: B008
    return _Cycle(state, now, budget).run() if state.changed else Plan()


class _Focus:
    """Says which job is being worked on."""

    def __init__(self, tell: Callable[[int], None]) -> None:
        self._tell, self._job = tell, 0

    def __call__(self, job: int) -> None:
        self._job = job
        self._tell(job)

    @contextmanager
    def aside(self, job: int) -> Iterator[None]:
        """For work that was put off. After a fault the focus stays on that job."""
        interrupted = self._job
        self(job)
        yield
        self(interrupted)


class _Cycle:
    """Its parts must not refer back to it: their arrays would wait for the garbage collector."""

    def __init__(self, state: PlannerState, now: int, budget: Budget) -> None:
        self.state, self.cluster, self.now, self.budget = state, state.cluster, now, budget
        self.found, self.focus = Findings(), _Focus(state.focus)
        self.plan = Plan(findings=self.found)
        timeline, depth = (
            Timeline(state.free, state.releases, now),
            self.cluster.site.backfill_depth,
        )
        self.backfill = Backfill(
            timeline, state.available, depth, self.cluster.verdicts, self.focus.aside
        )
        self.quota = Quota(self.cluster.ledger, state.fleet, now, self.backfill.has_slot)
        self.preemptor = Preemptor(
            state.tenants, self.cluster, self.backfill, self.quota, budget.evictions
        )
        self.verdicts: dict[str, Verdict] = {}
        self.parked = state.parking.parked.copy()
        self.no_room: set[Group] = set()
        self.held_back: set[Group] = set()
        self.hopeless: dict[object, int] = {}  # By request: the soonest end that finds no room.
        self.hopeful: set[object] = set()  # Those with room but for slots, until the next start.
        self.contested = defaultdict[str, int](int)  # The nodes that jobs wait for, by reservation.
        # The tasks that have been started, or for which room is being made.
        self.served = defaultdict[int, int](int)  # By job, as a mask.
        self.served_count = Counter[int]()  # By array.
        self.judgements = self.shares = 0

    def run(self) -> Plan:
        self._walk()
        self.focus(0)
        self._publish()
        self.found.no_room, self.found.held_back = list(self.no_room), list(self.held_back)
        most, jobs = self.budget.starts, self.cluster.jobs
        self.plan.cancels = [self._cancel(jobs[id_]) for id_ in islice(self.state.doomed, most)]
        self.found.marked = list(islice(self.state.mismarked, most))
        if mismarked := [jobs[id_] for id_ in self.found.marked]:
            self.plan.marks = list(marks(mismarked, self.plan.starts, self.cluster, self.now))
        self.plan.evictions = list(self.preemptor.evictions.values())
        for status in (jobs[id_].status for id_ in islice(self.state.overdue, most)):
            self.plan.evictions.append(Evict(status.id, status.attempt, status.preemption))
        return self.plan

    def _walk(self) -> None:
        heads = [head for group in self.state.groups.values() if (head := self._first(group, 0))]
        heapify(heads)
        closed: set[Group] = set()
        while heads:
            _, _, _, rank, group, index, position = heappop(heads)
            if group in closed:
                continue
            lane = group.order[index]
            self.focus(rank.ticket.job)
            step = self._consider(lane, rank)
            if step is _Next.CYCLE:
                self.found.unfinished = True
                return
            if step is _Next.GROUP:
                closed.add(group)
                continue
            if position == 0 and (head := self._first(group, index + 1)):
                heappush(heads, head)
            if step is _Next.JOB and position + 1 < len(lane.tickets):
                following = self.state.queues.rank(lane, lane.tickets[position + 1])
                heappush(heads, _cursor(following, group, index, position + 1))

    def _first(self, group: Group, since: int) -> _Cursor | None:
        """The next lane that is not parked."""
        order, parked = group.order, self.parked
        for index in range(since, len(order)):
            if order[index].toll not in parked:
                return _cursor(order[index].head, group, index, 0)
        return None

    def _consider(self, lane: Lane, rank: Rank) -> _Next:
        rest = lane.rest
        if rest and rest.pass_number == self.state.pass_number and rest.ticket <= rank.ticket:
            return self._rest(lane, rank, rest.verdict)
        if self._can_only_wait(lane.group):
            return _Next.GROUP
        if lane.toll in self.parked:
            return _Next.LANE
        job = self.cluster.jobs[rank.ticket.job]
        for task in self._ready_tasks(job):
            if (step := self._try(job, task, lane, rank)) is not _Next.JOB:
                return step
        return _Next.JOB

    def _can_only_wait(self, group: Group) -> bool:
        """Gives the verdict, if it would be the same whichever of its jobs the limits let by."""
        outlook, contested = group.outlook, self.contested[group.spec.reservation]
        if not (outlook and within(group.bits, contested)):
            return False
        verdict = self.verdicts.get(group.shape) or self._obstacle(group, outlook) or _BEHIND
        if (
            self.backfill.is_closed_to(group, _kind(group, verdict))
            and outlook.surplus.isdisjoint(self.cluster.ledger.limited)
            and not self.preemptor.has_prey(group)
            and self._lacks_room(group)
        ):
            self.verdicts[group.shape] = verdict
            return True
        return False

    def _lacks_room(self, group: Group) -> bool:
        """False may be wrong."""
        if self._blocked(group):
            return True
        if not self._may_fit(group, slots=False):
            self.no_room.add(group)
            return True
        if self.backfill.concerns(group):
            self.backfill.place_all()
            if not self._may_fit(group, slots=True):
                self.held_back.add(group)
                return True
        return False

    def _may_fit(self, group: Group, slots: bool) -> bool:
        """Many groups differ only in their time limits, and room shrinks as a cycle goes on."""
        for placer in group.placers:
            key = placer.request, group.spec.reservation, placer.partition.name, slots
            if key in self.hopeful:
                return True
            end = group.end(placer, self.now) if slots else 0
            if end >= self.hopeless.get(key, NEVER):
                continue
            free = self._free(group, placer) if slots else self.backfill.timeline.free
            if placer.may_fit(free, self.state.available):
                if not slots:
                    self.hopeful.add(key)
                return True
            self.hopeless[key] = end
        return False

    def _free(self, group: Group, placer: Placer, slots: bool = True) -> Free:
        end = group.end(placer, self.now)
        return self.backfill.timeline.window(self.now, end, group.spec.reservation, slots)

    def _ready_tasks(self, job: Job) -> Iterator[int]:
        status = job.status
        if not (status.tasks or status.dependency or job.id in self.served):
            return iter((0,))
        met = dependencies.standing(job, self.cluster, self.now).met
        room = throttle_room(job, self.cluster)
        if room is not None:
            room = max(room - self.served_count[status.array_id or job.id], 0)
        return islice(tasks.indices(dependencies.task_mask(job) & met & ~self.served[job.id]), room)

    def _serve(self, job: Job, task: int) -> None:
        self.served[job.id] |= 1 << task
        self.served_count[job.status.array_id or job.id] += 1

    def _try(self, job: Job, task: int, lane: Lane, rank: Rank) -> _Next:
        group, budget, preemptor = lane.group, self.budget, self.preemptor
        if (
            len(self.plan.starts) >= budget.starts
            or self.shares >= budget.shares
            or preemptor.searches >= budget.searches
            or len(preemptor.evictions) >= budget.evictions
        ):
            return _Next.CYCLE
        if self.judgements >= budget.judgements:
            self.found.mid_pass = True
            return _Next.CYCLE
        limits = self.quota.standing(lane.spec, group.placers)
        hopeful = limits.open and not self._blocked(group)
        placed = self._place(job, lane, limits.open) if hopeful else None
        if isinstance(placed, Allocation):
            self._start(job, task, group, replace(placed, priority=-rank.minus_priority))
            return _Next.JOB
        if limits.clear:
            if limit := placed or self._foresee(lane, limits.clear):
                return self._rest(lane, rank, limit)
            step = self._wait(job, task, lane, limits.clear)
            if step is _Next.JOB or len(limits.clear) == len(group.placers):
                return step
            self.judgements += 1  # Other lanes may be let into the group's other partitions.
            return self._rest(lane, rank, self.verdicts[group.shape])
        if limits.open and self._preempts_on_counted_nodes(job, task, lane, limits.open):
            return _Next.JOB
        # Readers find these limits in the ledger, so there is no verdict to give.
        if limits.open:
            self._rest(lane, rank, None)
        elif not limits.stops_all_users:
            self.judgements += 1
            toll = self.state.parking.toll(lane, self.cluster.ledger)
            self.parked.add(toll)
            self.found.parked.append((toll, limits))
        return _Next.GROUP if limits.stops_all_users else _Next.LANE

    def _blocked(self, group: Group) -> bool:
        return group.no_room or group in self.no_room or self._is_held_back(group)

    def _is_held_back(self, group: Group) -> bool:
        return group in self.held_back or group.held_back_in == self.state.pass_number

    def _place(self, job: Job, lane: Lane, placers: list[Placer]) -> Allocation | Verdict | None:
        """First as if no slot were promised: if that fails, none needs to be worked out."""
        group, backfill = lane.group, self.backfill
        claimed = self.preemptor.claimed(job.id, group)
        placed, obstacle = self._fit(lane, placers, claimed, slots=False), self.no_room
        if isinstance(placed, Allocation) and backfill.concerns(group):
            backfill.place_all()
            placed, obstacle = self._fit(lane, placers, claimed, slots=True), self.held_back
        if placed is None and len(placers) == len(group.placers):
            obstacle.add(group)
            self.judgements += 1
        self.judgements += _PLACED_IN_VAIN * isinstance(placed, Verdict)
        return placed

    def _fit(
        self, lane: Lane, placers: list[Placer], claimed: Column | None, slots: bool
    ) -> Allocation | Verdict | None:
        limit = None
        for placer in placers:
            free = self._free(lane.group, placer, slots)
            placed = self.quota.place(lane.spec, placer, free, self.state.available, claimed)
            if isinstance(placed, Allocation):
                return placed
            limit = limit or placed
        return limit

    def _start(self, job: Job, task: int, group: Group, allocation: Allocation) -> None:
        status, qos = job.status, self.cluster.policy.qos[job.spec.qos]
        placer = next(one for one in group.placers if one.partition.name == allocation.partition)
        self.backfill.timeline.start(allocation, group.end(placer, self.now))
        self.quota.charge(job.spec, allocation)
        self._serve(job, task)
        self.hopeful.clear()
        self.shares += len(allocation.shares)
        allocation = replace(allocation, usage_factor=qos.usage_factor)
        self.plan.starts.append(
            Start(job.id, status.version, allocation, task if status.array_id else None)
        )

    def _rest(self, lane: Lane, rank: Rank, verdict: Verdict | None) -> _Next:
        self.found.rested.append((lane, Rest(self.state.pass_number, rank.ticket, verdict)))
        if verdict:
            self.verdicts[own_verdict_key(lane.group.shape, lane.spec)] = verdict
        return _Next.LANE

    def _outlook(self, group: Group) -> Outlook:
        if group.outlook is None:
            state, self.judgements = self.state, self.judgements + 1
            group.outlook = obstacles.outlook(group, state.fleet, state.available, self.now)
        return group.outlook

    def _foresee(self, lane: Lane, placers: list[Placer]) -> Verdict | None:
        sized = self._outlook(lane.group).least_in(placers)
        return self.quota.foresee(lane.spec, sized) if sized else None

    def _wait(self, job: Job, task: int, lane: Lane, placers: list[Placer]) -> _Next:
        group = lane.group
        outlook = self._outlook(group)
        if group.shape not in self.verdicts:
            self.verdicts[group.shape] = self._obstacle(group, outlook) or self._turn(job, group)
        least, kind = outlook.least, _kind(group, self.verdicts[group.shape])
        leader = Leader(job.id, group, placers)
        if least and (cleared := self.preemptor.make_room(job, leader)):
            leader = leader._replace(cleared=cleared)
            self._serve(job, task)
        elif not (least and self.backfill.has_depth_for(leader, kind)):
            return _Next.GROUP
        self.backfill.admit(leader, kind)
        # Room that is kept in a higher tier would stop the job itself in the lower.
        if group.shape == lane.shapes[-1] and (sized := outlook.least_in(placers)):
            self.quota.promise(job.id, lane.spec, sized)
        return _Next.JOB

    def _preempts_on_counted_nodes(
        self, job: Job, task: int, lane: Lane, placers: list[Placer]
    ) -> bool:
        """For a job at a limit on nodes, which may still run where that limit's jobs do."""
        group = lane.group
        if not (self.preemptor.has_prey(group) and (outlook := self._outlook(group)).least):
            return False
        leader = Leader(job.id, group, placers)
        if not (cleared := self.preemptor.make_room(job, leader)):
            self.judgements += _PLACED_IN_VAIN
            return False
        if group.shape not in self.verdicts:
            self.verdicts[group.shape] = self._obstacle(group, outlook) or self._turn(job, group)
        self._serve(job, task)
        kind = _kind(group, self.verdicts[group.shape])
        self.backfill.admit(leader._replace(cleared=cleared), kind)
        return True

    def _obstacle(self, group: Group, outlook: Outlook) -> Verdict | None:
        pools = group.spec.request.pools
        short = obstacles.shortage(pools, self.backfill.timeline.free) if pools else None
        return short or outlook.verdict

    def _turn(self, job: Job, group: Group) -> Verdict:
        reservation = group.spec.reservation
        behind = self._is_held_back(group) or group.bits & self.contested[reservation]
        self.contested[reservation] |= group.bits
        return _BEHIND if behind else Verdict("Resources", first=job.id)

    def _publish(self) -> None:
        backfill, stored = self.backfill, self.cluster.verdicts
        if backfill.unplaced and self.now >= self.state.estimate_at:
            backfill.place_all()
            self.found.estimated_at = self.now
        self.found.estimates_owed = bool(backfill.unplaced)
        backfill.put_off()
        for key, verdict in self.verdicts.items():
            if slots := backfill.slots.get(key):
                verdict = replace(verdict, slots=tuple(slots))
            if verdict != stored.get(key):
                self.plan.verdicts[key] = verdict
        for key in stored.keys() - self.verdicts.keys():
            if not (self.found.unfinished and key.partition(":")[0] in self.state.groups):
                self.plan.verdicts[key] = None

    def _cancel(self, job: Job) -> Cancel:
        doomed = self.state.doomed_tasks(job, self.now)
        return Cancel(job.id, job.status.version, tasks.bounded_split(job.status.tasks, doomed))


def _cursor(rank: Rank, group: Group, index: int, position: int) -> _Cursor:
    return rank.precedence, rank.minus_priority, rank.ticket, rank, group, index, position


def _kind(group: Group, verdict: Verdict) -> tuple[str, str]:
    """Jobs that wait for a licence or for maintenance to pass must not use up the others' depth."""
    return group.spec.reservation, "Resources" if verdict.reason == "Priority" else verdict.reason

"""One scheduling cycle: `plan(state, now) -> Plan`.

Jobs are taken in order of rank, merging the groups' queues lazily. The first job of a group that
cannot start settles the verdict for all behind it, and holds the nodes that it could use against
later jobs, so that wide jobs do not starve. A group is skipped, and its verdict stands, unless its
head changed or something happened on its nodes.
"""

from collections import Counter
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import NamedTuple

from rota.model import dependencies, tasks
from rota.model.decisions import Cancel, Start
from rota.model.events import Verdict
from rota.model.job import Job
from rota.model.reasons import throttle_room
from rota.model.resources import Allocation
from rota.planner.state import Group, Judgement, PlannerState
from rota.syntax import hostlist


class Budget(NamedTuple):
    """The most work for one cycle. What is left over is picked up by the next."""

    starts: int = 500
    judgements: int = 1000


@dataclass(slots=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    cancels: list[Cancel] = field(default_factory=list)
    verdicts: dict[str, Verdict | None] = field(default_factory=dict)  # Only those that change.
    judgements: dict[str, Judgement] = field(default_factory=dict)
    unjudged: list[str] = field(default_factory=list)


def plan(state: PlannerState, now: int, budget: Budget = Budget()) -> Plan:  # noqa: B008
    return _Cycle(state, now, budget).run() if state.changed else Plan()


class _Cycle:
    def __init__(self, state: PlannerState, now: int, budget: Budget) -> None:
        self.state = state
        self.now = now
        self.budget = budget
        self.plan = Plan()
        self.free = state.free.copy()
        self.held = state.fleet.mask()
        self.touched = state.touched.copy()
        self.started = Counter[int]()  # By array.

    def run(self) -> Plan:
        groups, result = self.state.groups, self.plan
        heads = [(group.queue[0], shape, 0) for shape, group in groups.items()]
        heapify(heads)
        while heads:
            place, shape, position = heappop(heads)
            group = groups[shape]
            if position == 0 and group.judgement and not self._affected(group):
                if group.judgement.holds is not None:
                    self.held |= group.judgement.holds
                continue
            job = self.state.cluster.jobs[place.job]
            self.state.focus(job.id)
            all_started = self._within_budget() and self._start(job, group)
            if not self._within_budget():
                result.unjudged.append(shape)
                self.touched |= group.scope
            elif not all_started:
                self._record(shape, group, self._explain(job, group))
            elif position + 1 < len(group.queue):
                heappush(heads, (group.queue[position + 1], shape, position + 1))
            else:
                self._record(shape, group, Judgement(None))
        self.state.focus(0)

        for shape in self.state.cluster.verdicts.keys() - groups.keys():
            result.verdicts[shape] = None
        result.cancels = [
            self._cancel(id_) for id_ in islice(self.state.doomed, self.budget.starts)
        ]
        return result

    def _within_budget(self) -> bool:
        done, budget = self.plan, self.budget
        return len(done.starts) < budget.starts and len(done.judgements) < budget.judgements

    def _affected(self, group: Group) -> bool:
        if group.spec.request.licenses and self.state.licenses_touched:
            return True
        return bool((group.scope & self.touched).any())

    def _start(self, job: Job, group: Group) -> bool:
        """Start the job, or all that may start of an array. False if room or budget ran out."""
        status, cluster = job.status, self.state.cluster
        ready = dependencies.task_mask(job) & dependencies.standing(job, cluster, self.now).met
        room = throttle_room(job, cluster)
        if room is not None:
            room = max(room - self.started[status.array_id], 0)
        if status.dependency and any(term.kind == "singleton" for term in status.dependency.terms):
            room = 1 if room is None else min(room, 1)
        for task in islice(tasks.indices(ready), room):
            if not (self._within_budget() and (allocation := self._place(group))):
                return False
            self.free.book(allocation)
            self.started[status.array_id] += 1
            index = task if status.array_id else None
            self.plan.starts.append(Start(job.id, status.version, allocation, index))
        return True

    def _place(self, group: Group) -> Allocation | None:
        usable = group.scope & self.state.available & ~self.held
        if self._short_licenses(group) or not usable.any():
            return None
        return next(filter(None, (p.place(self.free, usable) for p in group.placers)), None)

    def _short_licenses(self, group: Group) -> list[str]:
        free, total = self.free.licenses, self.state.fleet.site.licenses
        return [
            f"{name}: needs {count}, {max(free.get(name, 0), 0)} of {total.get(name, 0)} free"
            for name, count in group.spec.request.licenses
            if count > free.get(name, 0)
        ]

    def _explain(self, job: Job, group: Group) -> Judgement:
        """Why `_place` found nothing, in the order of precedence."""
        fleet, available = self.state.fleet, self.state.available
        if short := self._short_licenses(group):
            return Judgement(Verdict("Licenses", "; ".join(short)))
        if not any(placer.place(fleet.idle, available) for placer in group.placers):
            if not any(placer.place(fleet.idle, group.scope) for placer in group.placers):
                return Judgement(Verdict("BadConstraints", "no nodes of the site can meet this"))
            away = hostlist.compress(fleet.names(group.scope & ~available))
            return Judgement(Verdict(f"ReqNodeNotAvail, UnavailableNodes:{away}"))
        holds = group.scope & available
        if (holds & self.held).any():
            return Judgement(Verdict("Priority"), holds)
        return Judgement(Verdict("Resources", first=job.id), holds)

    def _record(self, shape: str, group: Group, judgement: Judgement) -> None:
        self.plan.judgements[shape] = judgement
        if judgement.verdict != self.state.cluster.verdicts.get(shape):
            self.plan.verdicts[shape] = judgement.verdict
        if judgement.holds is not None:
            self.held |= judgement.holds
        # Holds that came, went or moved down the order change things for the groups behind.
        before = group.judgement
        if not before or before.verdict != judgement.verdict:
            for holds in (before.holds if before else None, judgement.holds):
                if holds is not None:
                    self.touched |= holds

    def _cancel(self, job_id: int) -> Cancel:
        job = self.state.cluster.jobs[job_id]
        doomed = self.state.doomed_tasks(job, self.now)
        return Cancel(job_id, job.status.version, tasks.split(job.status.tasks, doomed))

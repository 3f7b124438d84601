"""Choosing which running jobs give way to one that may preempt them.

Victims are tried largest first, one more per node in each round, until the job fits. Then every
one that can be spared is. No victim is needless, though a cleverer choice might now and then do
with fewer.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rota.model.cluster import Cluster
from rota.model.decisions import Evict
from rota.model.job import Job, Preemption, Spec
from rota.model.policy import Qos
from rota.model.resources import Allocation, Share
from rota.model.site import Partition
from rota.model.sizing import requested
from rota.model.states import State
from rota.planner.backfill import Backfill, Leader
from rota.planner.fleet import Free, Mask, bits
from rota.planner.placement import Placer
from rota.planner.queues import Group
from rota.planner.quota import Quota
from rota.planner.timeline import Timeline

Class = tuple[str, str]  # The QOS and partition of running jobs.


def terms_for(victim: Class, spec: Spec, partition: Partition, cluster: Cluster) -> tuple[str, int]:
    """How a job may preempt those of a class, and their grace time. The mode OFF: not at all."""
    site, (qos, partition_name) = cluster.site, victim
    theirs: Qos | Partition | None
    if site.preempt_by == "qos":
        allowed, theirs = qos in cluster.policy.qos[spec.qos].preempts, cluster.policy.qos.get(qos)
    else:
        theirs = lower = site.partitions.get(partition_name)
        allowed = bool(lower and lower.priority_tier < partition.priority_tier)
    if not (allowed and theirs):
        return "OFF", 0
    return theirs.preempt_mode or site.preempt_mode, theirs.grace_time


class Survey(NamedTuple):
    """The running jobs that are in one job's way, and that it may preempt."""

    terms: dict[int, tuple[int, bool]]  # By job: when it would be gone, and whether requeued.
    horizon: int  # When all of them would be, and those that are leaving. 0 if there are none.


class Preemptor:
    """One cycle's."""

    def __init__(
        self, running: Mapping[Class, set[int]], cluster: Cluster, backfill: Backfill, quota: Quota
    ) -> None:
        self.evictions: dict[int, Evict] = {}
        self.searches = 0  # Those that found victims.
        self._running, self._cluster = running, cluster
        self._backfill, self._quota = backfill, quota
        self._surveys: dict[object, Survey] = {}

    def has_prey(self, group: Group) -> bool:
        preempts = self._cluster.site.preempt_by != "none"
        return preempts and any(self._survey(group.spec, one).horizon for one in group.placers)

    def make_room(self, job: Job, leader: Leader, available: Mask) -> bool:
        """True if enough jobs are leaving now, and its limits will let it take their place."""
        backfill, jobs = self._backfill, self._cluster.jobs
        if self._cluster.site.preempt_by == "none" or backfill.is_full:
            return False
        for placer in leader.placers:
            if not (survey := self._survey(job.spec, placer)).horizon:
                continue
            backfill.place_all()
            search = _Search(job.spec, leader.group, placer, available, self._cluster)
            candidates = survey.terms.keys() - self.evictions.keys()
            victims = search.run(backfill.timeline, survey.horizon, candidates, self._quota)
            if victims:
                self.searches += 1
                for one in victims:
                    notice = Preemption(job.id, *survey.terms[one])
                    self.evictions[one] = Evict(one, jobs[one].status.attempt, notice)
                ends = {one: survey.terms[one][0] for one in victims}
                backfill.timeline = backfill.timeline.hastened(ends)
            if victims is not None:
                return True
        return False

    def _survey(self, spec: Spec, placer: Placer) -> Survey:
        pools = frozenset(name for name, _ in spec.request.pools)
        key = spec.qos, spec.reservation, placer.partition.name, pools, bits(placer.capable)
        if key not in self._surveys:
            self._surveys[key] = self._look(spec, placer, pools)
        return self._surveys[key]

    def _look(self, spec: Spec, placer: Placer, pools: frozenset[str]) -> Survey:
        cluster, terms, horizon = self._cluster, {}, 0
        nodes = set(placer.fleet.names(placer.capable))
        for kind, members in self._running.items():
            mode, grace = terms_for(kind, spec, placer.partition, cluster)
            due = self._backfill.timeline.now + 1000 * grace
            for job in map(cluster.jobs.__getitem__, members if mode != "OFF" else ()):
                held = _allocation(job)
                if nodes.isdisjoint(held.nodes) and pools.isdisjoint(dict(held.pools)):
                    continue
                if job.spec.reservation and not spec.reservation:
                    continue  # It would outrank the job that it gave way to.
                if job.status.state is State.COMPLETING or job.status.preemption:
                    horizon = max(horizon, cluster.latest_end(job))
                else:
                    terms[job.id] = due, mode == "REQUEUE" and job.spec.requeue
                    horizon = max(horizon, due)
        return Survey(terms, horizon)


def _allocation(job: Job) -> Allocation:
    assert job.status.allocation
    return job.status.allocation


class _Search:
    """For one job's victims in one partition."""

    def __init__(
        self, spec: Spec, group: Group, placer: Placer, available: Mask, cluster: Cluster
    ) -> None:
        self._spec, self._group, self._placer = spec, group, placer
        self._available, self._cluster, self._fleet = available, cluster, placer.fleet
        self._pools = dict(spec.request.pools)

    def run(
        self, timeline: Timeline, horizon: int, candidates: set[int], quota: Quota
    ) -> list[int] | None:
        """None if the job could not start even so; empty if enough jobs are leaving already."""
        self._timeline, self._horizon = timeline, max(horizon, timeline.soon)
        self._candidates = candidates

        def allowed(victims: Iterable[int]) -> Allocation | None:
            placed = quota.place(self._spec, self._placer, self._without(victims), self._available)
            return placed if isinstance(placed, Allocation) else None

        if self._group.end(self._placer, self._horizon) <= self._horizon:
            return None  # Its reservation would be over.
        victims: list[int] = []
        if not (placed := allowed(victims)) and allowed(candidates):
            placed = allowed(victims := self._choose())
        if placed:
            quota.expect(self._spec, placed)
        return victims if placed else None

    def _allocation(self, job: int) -> Allocation:
        return _allocation(self._cluster.jobs[job])

    def _without(self, victims: Iterable[int]) -> Free:
        start, group = self._horizon, self._group
        ends = dict.fromkeys(victims, start)
        timeline = self._timeline.hastened(ends) if ends else self._timeline
        return timeline.window(start, group.end(self._placer, start), group.spec.reservation)

    def _fit(self, victims: Iterable[int]) -> Allocation | None:
        return self._placer.place(self._without(victims), self._available)

    def _choose(self) -> list[int]:
        victims = self._for_pools()
        victims += [one for one in self._for_nodes(victims) if one not in victims]
        for one in victims[::-1]:
            if self._fit(rest := [other for other in victims if other != one]):
                victims = rest
        return victims

    def _for_pools(self) -> list[int]:
        victims: list[int] = []
        for name in self._pools:
            held = {job: dict(self._allocation(job).pools).get(name, 0) for job in self._candidates}
            missing = self._pools[name] - self._without(victims).in_pool(name)
            holders = filter(held.__getitem__, held)
            for job in sorted(holders, key=lambda job: (-min(held[job], missing), self._loss(job))):
                if self._without(victims).in_pool(name) >= self._pools[name]:
                    break
                victims += {job}.difference(victims)
        return victims

    def _for_nodes(self, certain: list[int]) -> list[int]:
        queues = self._by_node()
        by_loss = sorted(self._candidates, key=self._loss)
        tiebreak = {job: place / 1e12 for place, job in enumerate(by_loss)}
        cost, released = np.zeros(len(self._fleet.nodes)), set(certain)
        for depth in range(1 + max(map(len, queues.values()), default=0)):
            free = self._without(released)
            if found := self._placer.place(free, self._available, cost):
                rows = (self._fleet.row[node] for node in found.nodes)
                return list(dict.fromkeys(job for row in rows for job in queues[row][:depth]))
            fits = self._placer.fits(free)
            for row, queue in queues.items():
                for job in queue[depth : depth + 1]:
                    released.add(job)
                    cost[row] += 0 if fits[row] else self._price(job) + tiebreak[job]
        return list(self._candidates)

    def _by_node(self) -> defaultdict[int, list[int]]:
        size, gains = requested(self._group.spec.request), defaultdict(list)

        def gain(share: Share) -> float:
            pairs = (
                (share.cpus, size.cpus),
                (share.memory, size.memory),
                (len(share.gpus), size.gpus),
            )
            return sum(min(has * size.nodes / wants, 1) for has, wants in pairs if wants)

        for job in self._candidates:
            for share in self._allocation(job).shares:
                gains[self._fleet.row[share.node]].append(
                    (-gain(share), self._price(job), self._loss(job), job)
                )
        return defaultdict(list, {row: [e[-1] for e in sorted(on)] for row, on in gains.items()})

    def _price(self, job: int) -> float:
        """Per node, since a wide victim frees several at once."""
        return 1 / min(len(self._allocation(job).shares), self._placer.min_nodes)

    def _loss(self, job: int) -> tuple[int, int, int, int]:
        """Of victims that would do as well: the lowest in priority, the smallest, the newest."""
        allocation = self._allocation(job)
        started_at = self._cluster.jobs[job].status.started_at
        return allocation.priority, allocation.cpus, -started_at, -job

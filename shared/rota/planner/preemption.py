"""Choosing which running jobs give way to one that may preempt them.

Victims are tried largest first, one more per node in each round, until the job fits. Then every
one that can be spared is. No victim is needless, though a cleverer choice might now and then do
with fewer.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from rota.model.cluster import Cluster
from rota.model.decisions import Evict
from rota.model.job import Job, Preemption, Spec
from rota.model.policy import Qos
from rota.model.resources import Allocation, Share
from rota.model.site import Partition
from rota.model.sizing import requested
from rota.model.states import State
from rota.planner.fleet import Free, Mask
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


class Preemptor:
    """One job's search in one partition."""

    def __init__(
        self, job: Job, group: Group, placer: Placer, available: Mask, cluster: Cluster
    ) -> None:
        self._job, self._group, self._placer = job, group, placer
        self._available, self._cluster, self._fleet = available, cluster, placer.fleet
        self._pools = dict(group.spec.request.pools)
        self._horizon = 0
        self._notices: dict[int, Preemption] = {}

    def evictions(self, timeline: Timeline, quota: Quota) -> list[Evict] | None:
        """None if the job could not start even so; empty if enough jobs are leaving already."""
        self._timeline, self._horizon = timeline, max(self._horizon, timeline.soon)
        victims = [] if self._fit(()) else self._choose()
        if victims is None or self._group.end(self._placer, self._horizon) <= self._horizon:
            return None
        placed = quota.place(self._job.spec, self._placer, self._without(victims), self._available)
        if not isinstance(placed, Allocation):
            return None
        quota.expect(self._job.spec, placed)
        jobs = self._cluster.jobs
        return [Evict(one, jobs[one].status.attempt, self._notices[one]) for one in victims]

    def survey(self, running: Mapping[Class, set[int]], taken: set[int], now: int) -> bool:
        """Find the candidates, and the time by which they and those leaving would be gone."""
        cluster, found = self._cluster, False
        for kind, members in running.items():
            mode, grace = terms_for(kind, self._group.spec, self._placer.partition, cluster)
            jobs = map(cluster.jobs.__getitem__, members if mode != "OFF" else ())
            for job in filter(self._is_in_the_way, jobs):
                found, gone = True, now + 1000 * grace
                if job.status.state is State.COMPLETING or job.status.preemption:
                    gone = cluster.latest_end(job)
                elif job.id not in taken:
                    requeue = mode == "REQUEUE" and job.spec.requeue
                    self._notices[job.id] = Preemption(self._job.id, gone, requeue)
                self._horizon = max(self._horizon, gone)
        return found

    def _is_in_the_way(self, job: Job) -> bool:
        allocation = self._allocation(job.id)
        if job.spec.reservation and not self._job.spec.reservation:
            return False  # It would outrank the job that it gave way to.
        return any(name in self._pools for name, _ in allocation.pools) or any(
            self._placer.capable[self._fleet.row[node]] for node in allocation.nodes
        )

    def _allocation(self, job: int) -> Allocation:
        allocation = self._cluster.jobs[job].status.allocation
        assert allocation
        return allocation

    def _without(self, victims: Iterable[int]) -> Free:
        start, group = self._horizon, self._group
        timeline = self._timeline.hastened(dict.fromkeys(victims, start))
        return timeline.window(start, group.end(self._placer, start), group.spec.reservation)

    def _fit(self, victims: Iterable[int]) -> Allocation | None:
        return self._placer.place(self._without(victims), self._available)

    def _choose(self) -> list[int] | None:
        if not self._fit(self._notices):
            return None
        victims = self._for_pools()
        victims += [one for one in self._for_nodes(victims) if one not in victims]
        for one in victims[::-1]:
            if self._fit(rest := [other for other in victims if other != one]):
                victims = rest
        return victims

    def _for_pools(self) -> list[int]:
        victims: list[int] = []
        for name in self._pools:
            held = {job: dict(self._allocation(job).pools).get(name, 0) for job in self._notices}
            missing = self._pools[name] - self._without(victims).in_pool(name)
            for job in sorted(held, key=lambda job: (-min(held[job], missing), self._loss(job))):
                if self._without(victims).in_pool(name) >= self._pools[name]:
                    break
                victims += {job}.difference(victims)
        return victims

    def _for_nodes(self, certain: list[int]) -> list[int]:
        queues = self._by_node()
        by_loss = sorted(self._notices, key=self._loss)
        tiebreak = {job: place / 1e12 for place, job in enumerate(by_loss)}
        cost, released = np.zeros(len(self._fleet.nodes)), set(certain)
        for depth in range(1 + max(map(len, queues.values()), default=0)):
            free = self._without(released)
            if found := self._placer.place(free, self._available, cost):
                rows = (self._fleet.row[node] for node in found.nodes)
                return list(dict.fromkeys(job for row in rows for job in queues[row][:depth]))
            fits = self._placer.room(free).fits
            for row, queue in queues.items():
                for job in queue[depth : depth + 1]:
                    released.add(job)
                    cost[row] += 0 if fits[row] else self._price(job) + tiebreak[job]
        return list(self._notices)

    def _by_node(self) -> defaultdict[int, list[int]]:
        size, gains = requested(self._group.spec.request), defaultdict(list)

        def gain(share: Share) -> float:
            pairs = (
                (share.cpus, size.cpus),
                (share.memory, size.memory),
                (len(share.gpus), size.gpus),
            )
            return sum(min(has * size.nodes / wants, 1) for has, wants in pairs if wants)

        for job in self._notices:
            for share in self._allocation(job).shares:
                gains[self._fleet.row[share.node]].append(
                    (-gain(share), self._price(job), self._loss(job), job)
                )
        return defaultdict(list, {row: [e[-1] for e in sorted(on)] for row, on in gains.items()})

    def _price(self, job: int) -> float:
        """Per node, since a wide victim frees several at once."""
        return 1 / min(len(self._allocation(job).shares), self._placer.min_nodes)

    def _loss(self, job: int) -> tuple[int, int, int]:
        """Of victims that would do as well: the lowest in priority, the smallest, the newest."""
        allocation = self._allocation(job)
        return allocation.priority, allocation.cpus, -self._cluster.jobs[job].status.started_at

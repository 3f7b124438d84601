"""Which running jobs a waiting one may preempt, and giving them notice."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from rota.model.cluster import Cluster
from rota.model.decisions import Evict
from rota.model.job import Job, Preemption, Spec
from rota.model.policy import Qos
from rota.model.resources import Allocation
from rota.model.site import Partition
from rota.planner.backfill import Backfill, Leader
from rota.planner.fleet import Column, Mask, bits
from rota.planner.placement import Placer
from rota.planner.queues import Group
from rota.planner.quota import Quota
from rota.planner.tenants import Kind, Tenants
from rota.planner.timeline import Relief
from rota.planner.victims import Search


class Terms(NamedTuple):
    mode: str  # OFF: not at all.
    grace_time: int = 0


def terms_for(victim: Kind, spec: Spec, partition: Partition, cluster: Cluster) -> Terms:
    """How a job may preempt those of a kind."""
    site = cluster.site
    theirs: Qos | Partition | None
    if site.preempt_by == "qos":
        allowed = victim.qos in cluster.policy.qos[spec.qos].preempts
        theirs = cluster.policy.qos.get(victim.qos)
    else:
        theirs = lower = site.partitions.get(victim.partition)
        allowed = bool(lower and lower.priority_tier < partition.priority_tier)
    # One in a reservation would outrank the job outside that it gave way to.
    if not (allowed and theirs) or (victim.reserved and not spec.reservation):
        return Terms("OFF")
    return Terms(theirs.preempt_mode or site.preempt_mode, theirs.grace_time)


class Preemptor:
    """One cycle's. Jobs with the same terms for every kind have the same *prey*."""

    def __init__(
        self, tenants: Tenants, cluster: Cluster, backfill: Backfill, quota: Quota, most: int
    ) -> None:
        self.evictions: dict[int, Evict] = {}  # At most `most`.
        self.searches = 0  # Those that found victims.
        self._tenants, self._holdings, self._most = tenants, tenants.holdings, most
        self._cluster, self._backfill, self._quota = cluster, backfill, quota
        self._dues: dict[object, tuple[int, ...]] = {}
        self._horizons: dict[object, int] = {}
        self._all_gone: dict[tuple[int, ...], Relief] = {}

    def has_prey(self, group: Group) -> bool:
        preempts = self._cluster.site.preempt_by != "none"
        return preempts and any(self._horizon(group.spec, one) for one in group.placers)

    def make_room(self, job: Job, leader: Leader, available: Mask) -> bool:
        """True if enough jobs are leaving now, and its limits will let it take their place."""
        if self._cluster.site.preempt_by == "none" or self._backfill.is_full:
            return False
        return any(self._clear(job, leader.group, one, available) for one in leader.placers)

    def _clear(self, job: Job, group: Group, placer: Placer, available: Mask) -> bool:
        spec, timeline = job.spec, self._backfill.timeline
        if not (horizon := self._horizon(spec, placer)):
            return False
        start = max(horizon, timeline.soon)
        if group.end(placer, start) <= start:
            return False  # Its reservation would be over.
        self._backfill.place_all()
        search, dues = Search(group, placer, available, timeline, start), self._due(spec, placer)

        def allowed(relief: Relief | None) -> Allocation | None:
            placed = self._quota.place(spec, placer, search.free(relief), available)
            return placed if isinstance(placed, Allocation) else None

        if not search.has_hope(all_gone := self._relief(dues)):
            return False
        if not (placed := allowed(None)):
            if not allowed(all_gone):
                return False
            candidates = self._candidates(dues) & self._in_the_way(spec, placer)
            victims = search.run(self._holdings.select(candidates))
            if not (placed := allowed(victims)):
                return False
            self._give_notice(job, placer, victims)
        self._quota.expect(spec, placed)
        return True

    def _give_notice(self, job: Job, placer: Placer, victims: Relief) -> None:
        """Those beyond the cycle's budget are left to the search of a later one."""
        backfill, cluster, ends = self._backfill, self._cluster, {}
        for id_ in islice(victims.jobs, self._most - len(self.evictions)):
            victim = cluster.jobs[id_]
            assert victim.status.allocation
            kind = Kind.of(victim, victim.status.allocation)
            mode, grace_time = terms_for(kind, job.spec, placer.partition, cluster)
            due = ends[id_] = backfill.timeline.now + 1000 * grace_time
            notice = Preemption(job.id, due, mode == "REQUEUE" and victim.spec.requeue)
            self.evictions[id_] = Evict(id_, victim.status.attempt, notice)
        backfill.timeline = backfill.timeline.hastened(ends)
        self.searches += 1
        self._all_gone.clear()

    def _due(self, spec: Spec, placer: Placer) -> tuple[int, ...]:
        """By kind: when a job that was given notice now would be gone, or 0 if it is no prey."""
        key = spec.qos, bool(spec.reservation), placer.partition.name
        if key not in self._dues:
            now, kinds = self._backfill.timeline.now, self._tenants.kinds
            each = (terms_for(kind, spec, placer.partition, self._cluster) for kind in kinds)
            self._dues[key] = (
                0,
                *(0 if t.mode == "OFF" else now + 1000 * t.grace_time for t in each),
            )
        return self._dues[key]

    def _horizon(self, spec: Spec, placer: Placer) -> int:
        """When all the prey in the job's way could be gone. 0 if there is none."""
        if not any(dues := self._due(spec, placer)):
            return 0
        key = dues, frozenset(name for name, _ in spec.request.pools), bits(placer.capable)
        if key not in self._horizons:
            due, leaves_by = self._by_holding(dues), self._holdings.leaves_by
            gone = np.where(leaves_by > 0, leaves_by, due)
            self._horizons[key] = int(
                gone[(due > 0) & self._in_the_way(spec, placer)].max(initial=0)
            )
        return self._horizons[key]

    def _relief(self, dues: tuple[int, ...]) -> Relief:
        if dues not in self._all_gone:
            relief = self._all_gone[dues] = Relief(self._backfill.timeline)
            relief.add(self._holdings.job[self._candidates(dues)].tolist())
        return self._all_gone[dues]

    def _by_holding(self, dues: tuple[int, ...]) -> Column:
        return np.array(dues, np.int64)[self._holdings.kind]

    def _candidates(self, dues: tuple[int, ...]) -> Mask:
        """The holdings of the prey that is not leaving already."""
        staying = (self._holdings.leaves_by == 0) & ~np.isin(self._holdings.job, [*self.evictions])
        candidates: Mask = staying & (self._by_holding(dues) > 0)
        return candidates

    def _in_the_way(self, spec: Spec, placer: Placer) -> Mask:
        fleet = placer.fleet
        wanted = np.zeros(len(fleet.idle.amounts), np.bool_)
        wanted[: len(fleet.nodes)] = placer.capable
        wanted[[fleet.pools[name] for name, _ in spec.request.pools if name in fleet.pools]] = True
        return wanted[self._holdings.cell]

"""What is free, and when a job would start: the planner's view, for those who only ask."""

from collections.abc import Callable

from rota.model.cluster import Cluster
from rota.model.events import Slot
from rota.model.job import Spec
from rota.planner.backfill import Leader, find_slot
from rota.planner.fleet import Fleet
from rota.planner.queues import Group
from rota.planner.timeline import Releases, Timeline


class Forecast:
    """Running jobs use all their time. Of waiting ones, only those with a slot are counted."""

    def __init__(
        self, cluster: Cluster, fleet: Fleet, now: int, is_ahead: Callable[[int], bool]
    ) -> None:
        self._cluster, self._fleet = cluster, fleet
        self.available = fleet.mask(name for name, node in cluster.nodes.items() if node.available)
        free, releases = fleet.idle.copy(), Releases()
        for job in map(cluster.jobs.__getitem__, cluster.active):
            if allocation := job.status.allocation:
                releases.add(job.id, free.book(allocation), cluster.latest_end(job))
        self.timeline = Timeline(free, releases, now)
        promised = (slot for verdict in cluster.verdicts.values() for slot in verdict.slots)
        self.slots = [slot for slot in promised if slot.start > now and is_ahead(slot.job)]
        for slot in self.slots:
            self.timeline.hold(slot)

    def group_of(self, spec: Spec) -> Group:
        return Group(spec, self._cluster, self._fleet)

    def slot_for(self, spec: Spec) -> Slot | None:
        group = self.group_of(spec)
        since = max(
            self.timeline.now, spec.begin, group.reservation.start if group.reservation else 0
        )
        return find_slot(Leader(0, group, group.placers), self.timeline, self.available, since)

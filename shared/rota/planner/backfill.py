"""Slots for the leading jobs that cannot start, which later jobs must fit around.

Finding one is the dearest thing that a cycle does, so it is put off until a later job could get in
the way, or an estimate is due. A job keeps the slot that it had unless it can do better or a job
that outranks it has taken it: what is backfilled never moves it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from typing import NamedTuple

import numpy as np

from rota.model.cluster import span_ms
from rota.model.events import Slot, Verdict
from rota.model.resources import Allocation
from rota.planner.fleet import Column, Free, Mask, within
from rota.planner.placement import Placer
from rota.planner.queues import Group
from rota.planner.timeline import Timeline

MOST_SLOTS = 200
NEVER = 1 << 62


class Leader(NamedTuple):
    job: int
    group: Group
    placers: list[Placer]
    previous: Slot | None = None
    cleared: Allocation | None = None  # Where preemption is making room for it.


def find_slot(
    leader: Leader, timeline: Timeline, available: Mask, since: int, before: int = NEVER
) -> Slot | None:
    """The earliest, over all of the job's partitions."""
    group, best = leader.group, None
    before = min(before, group.reservation.end) if group.reservation else before
    for placer in leader.placers:
        if slot := _slot_in(placer, leader, timeline, available, since, before):
            best, before = slot, slot.start
    return best


def _slot_in(
    placer: Placer, leader: Leader, timeline: Timeline, available: Mask, since: int, before: int
) -> Slot | None:
    group = leader.group
    # Nodes that are busy until then go first, which leaves the free ones to backfill.
    cost = placer.fits(timeline.free).astype(np.float64)
    # Any other room may be what is being cleared for a later job.
    own = placer.fleet.total([leader.cleared]) if leader.cleared else None

    def free(start: int) -> Free:
        window = timeline.window(start, group.end(placer, start), group.spec.reservation)
        return window if own is None else window.at_most(own)

    def fits(start: int) -> bool:
        return placer.has_room(free(start), available, cost)

    start = timeline.earliest(fits, span_ms(placer.time_limit), since, before)
    if start is None or not (allocation := placer.place(free(start), available, cost)):
        return None
    return Slot(leader.job, start, group.end(placer, start), allocation)


class Backfill:
    def __init__(
        self,
        timeline: Timeline,
        available: Mask,
        depth: int,
        verdicts: Mapping[str, Verdict],
        blame: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        self.timeline = timeline
        self.slots = defaultdict[str, list[Slot]](list)  # By shape.
        self.unplaced = deque[Leader]()
        self.available = available
        self._verdicts, self._blame = verdicts, blame
        self._admitted = Counter[tuple[str, int]]()  # By shape and job: an array may have several.
        self._count = 0
        # For each kind of wait, the nodes that at least 1, 2, ... of its leaders could use.
        self._layers = defaultdict[object, list[int]](lambda: [0] * depth)
        self._nodes = self._newcomers = 0
        self._pools: set[str] = set()

    @property
    def is_full(self) -> bool:
        return self._count >= MOST_SLOTS

    def has_depth_for(self, leader: Leader, kind: object) -> bool:
        """Depth is counted per node, so that one busy corner does not use up the others'.

        A job that has a slot loses it only to a newcomer, whatever it has come to wait for.
        """
        wanted = leader.group.bits
        stays = self._previous(leader) and not wanted & self._newcomers
        return bool(stays or not within(wanted, self._layers[kind][-1])) and not self.is_full

    def is_closed_to(self, group: Group, kind: object) -> bool:
        """Whether there is no depth for any of its jobs."""
        verdict = self._verdicts.get(group.shape)
        had_slots = verdict and verdict.slots
        return self.is_full or (not had_slots and within(group.bits, self._layers[kind][-1]))

    def promised(self, job: int, group: Group) -> Column | None:
        """What its slots held before this cycle."""
        allocations = [slot.allocation for slot in self._had(job, group)]
        return self.timeline.free.fleet.total(allocations) if allocations else None

    def _had(self, job: int, group: Group) -> Iterator[Slot]:
        verdict = self._verdicts.get(group.shape)
        return (slot for slot in (verdict.slots if verdict else ()) if slot.job == job)

    def _previous(self, leader: Leader) -> Slot | None:
        own = self._had(leader.job, leader.group)
        return next(islice(own, self._admitted[leader.group.shape, leader.job], None), None)

    def admit(self, leader: Leader, kind: object) -> None:
        group, carried = leader.group, leader.group.bits
        layers = self._layers[kind]
        for index, layer in enumerate(layers):
            layers[index], carried = layer | carried, layer & carried
        self._nodes |= group.bits
        self._pools.update(name for name, _ in group.spec.request.pools)
        previous = self._previous(leader)
        self._newcomers |= 0 if previous else group.bits
        self.unplaced.append(leader._replace(previous=previous))
        self._admitted[group.shape, leader.job] += 1
        self._count += 1

    def concerns(self, group: Group) -> bool:
        """Whether any leader wants what this group does."""
        pools = group.spec.request.pools
        return bool(group.bits & self._nodes) or any(name in self._pools for name, _ in pools)

    def place_all(self) -> None:
        while self.unplaced:
            leader = self.unplaced.popleft()
            with self._blame(leader.job):
                self._place(leader)

    def _place(self, leader: Leader) -> None:
        timeline = self.timeline
        kept = leader.previous if self._still_good(leader) else None
        before = kept.start if kept else NEVER
        if slot := find_slot(leader, timeline, self.available, timeline.now + 1, before) or kept:
            timeline.hold(slot)
            self.slots[leader.group.shape].append(slot)

    def has_slot(self, job: int) -> bool:
        self.place_all()
        return any(slot.job == job for slots in self.slots.values() for slot in slots)

    def put_off(self) -> None:
        """Let the old slots stand as estimates."""
        for leader in self.unplaced:
            if leader.previous:
                self.slots[leader.group.shape].append(leader.previous)

    def _still_good(self, leader: Leader) -> bool:
        slot, group, fleet = leader.previous, leader.group, self.timeline.free.fleet
        if slot is None or slot.start <= self.timeline.now:
            return False
        if leader.cleared and leader.cleared.shares != slot.allocation.shares:
            return False
        placer = next(
            (p for p in leader.placers if p.partition.name == slot.allocation.partition), None
        )
        if placer is None or slot.end != group.end(placer, slot.start):
            return False
        usable, rows = self.available & placer.capable, map(fleet.row.get, slot.allocation.nodes)
        if not all(row is not None and usable[row] for row in rows):
            return False
        free = self.timeline.window(slot.start, slot.end, group.spec.reservation)
        return free.has_room_for(slot.allocation)

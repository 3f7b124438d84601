"""Lanes that a limit stops, which cycles pass over until it eases.

A user at a limit may have a lane in every group. The limit sees few differences between them, so
they are parked, and judged again, by the toll that they have in common.
"""

from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakValueDictionary

from rota.model.ledger import Ledger
from rota.model.rules import Meter
from rota.planner.queues import Lane, Toll
from rota.planner.quota import Standing, asks, standing


class Parking:
    """For one version of the site and of the policy."""

    def __init__(self) -> None:
        self.parked: set[Toll] = set()
        self._tolls = WeakValueDictionary[object, Toll]()
        self._behind = defaultdict[Meter, set[Toll]](set)
        self._eased: set[Meter] = set()

    def toll(self, lane: Lane, ledger: Ledger) -> Toll:
        if lane.toll is None:
            spec, placers = lane.spec, lane.group.placers
            lane.toll = self._tolls.setdefault(asks(spec, placers, ledger), Toll(spec, placers))
        return lane.toll

    def park(self, toll: Toll, limits: Standing) -> None:
        self.parked.add(toll)
        for excess in limits.excesses:
            self._behind[excess.rule.meter].add(toll)

    def ease(self, meters: Iterable[Meter]) -> None:
        self._eased.update(meters)

    def review(self, ledger: Ledger, now: int) -> None:
        """Let go of what the meters that have eased no longer stop."""
        tolls = {toll for meter in self._eased for toll in self._behind.pop(meter, ())}
        self._eased.clear()
        for toll in tolls & self.parked:
            if (limits := standing(toll.spec, toll.placers, ledger, now)).open:
                self.parked.remove(toll)
            else:
                self.park(toll, limits)

    def clear(self) -> None:
        self.parked.clear()
        self._behind.clear()

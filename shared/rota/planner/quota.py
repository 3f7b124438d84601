"""Placing a job within its limits.

Most limits can be judged from the request. But a job may be given more than it asks for, and a
limit on nodes counts each once, so the allocation is checked as well.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rota.limits import UNLIMITED
from rota.model.job import Spec
from rota.model.ledger import Ask, Excess, Ledger
from rota.model.reasons import excesses
from rota.model.resources import Allocation
from rota.model.sizing import demand
from rota.planner.fleet import Fleet, Free, Mask
from rota.planner.placement import Placer


class Standing(NamedTuple):
    """A job's partitions, by what its limits say of each."""

    clear: list[Placer]
    open: list[Placer]  # Those too in which it could share nodes that are counted already.
    excesses: list[Excess]

    @property
    def stops_all_users(self) -> bool:
        return all(excess.rule.binds_all_users for excess in self.excesses)


class Quota:
    """One cycle's ledger, which counts the cycle's own starts."""

    def __init__(self, ledger: Ledger, fleet: Fleet, now: int) -> None:
        self._ledger, self._fleet, self._now = ledger.fork(), fleet, now

    def standing(self, spec: Spec, placers: list[Placer]) -> Standing:
        standing = Standing([], [], [])
        for placer in placers:
            found = excesses(spec, placer.partition, self._fleet.site, self._ledger, self._now)
            shares_nodes = not (spec.request.exclusive or placer.partition.exclusive)
            firm = [e for e in found if e.alone or not (shares_nodes and e.rule.counts_nodes)]
            if not found:
                standing.clear.append(placer)
            if not firm:
                standing.open.append(placer)
            # One that stops every user saves looking at the others.
            standing.excesses.extend(
                sorted(firm or found, key=lambda e: not e.rule.binds_all_users)[:1]
            )
        return standing

    def place(
        self, spec: Spec, placer: Placer, free: Free, usable: Mask
    ) -> Allocation | Excess | None:
        first = None
        for allocation in filter(None, self._attempts(spec, placer, free, usable)):
            if (excess := self._excess(spec, allocation, Ask.placed(allocation))) is None:
                return allocation
            first = first or excess
        return first

    def foresee(self, spec: Spec, allocation: Allocation) -> Excess | None:
        """A limit that an allocation of this size would exceed, on nodes not yet known."""
        ask = Ask.placed(allocation)._replace(nodes=demand(spec.request).required)
        return self._excess(spec, allocation, ask)

    def charge(self, spec: Spec, allocation: Allocation) -> None:
        self._ledger.count_running(
            spec.charge(allocation.partition), Ask.placed(allocation), self._now
        )

    def _excess(self, spec: Spec, allocation: Allocation, ask: Ask) -> Excess | None:
        return next(self._ledger.excesses(spec.charge(allocation.partition), ask, self._now), None)

    def _attempts(
        self, spec: Spec, placer: Placer, free: Free, usable: Mask
    ) -> Iterator[Allocation | None]:
        """From what the job would like best to what its limits are likeliest to allow."""
        enough, cost = UNLIMITED, None
        for rule in self._ledger.rules(spec.charge(placer.partition.name)):
            if rule.counts_nodes:
                counted = self._ledger.use(rule.meter).nodes
                cost = (~self._fleet.mask(counted)).astype(np.float64) + (
                    0 if cost is None else cost
                )
                enough = min(enough, rule.cap - len(counted))
            elif (rule.name, rule.tres) == ("MaxTRES", "node"):
                enough = min(enough, rule.cap)
        yield (wanted := placer.place(free, usable, cost, enough))
        if wanted and len(wanted.shares) > placer.min_nodes:
            yield placer.place(free, usable, cost, placer.min_nodes)
        if wanted and cost is not None:
            yield placer.place(free, usable & (cost == 0), None, placer.min_nodes)

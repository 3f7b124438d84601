"""What will be free when, if every job runs to its limit.

Running jobs give resources back, backfill's slots take them for a while, and so do reservations,
from all jobs but their own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from rota.model.events import Slot
from rota.model.resources import Allocation
from rota.planner.fleet import Claim, Column, Fleet, Free, Reserved

_OVERDUE_MS = 5000  # A job past its end is expected to go at the next multiple of this.


class Releases:
    """The claims of running jobs and when they end, in columns that can be summed at once."""

    def __init__(self) -> None:
        self.table = np.zeros((3, 0), dtype=np.int64)  # Cells, amounts and ends.
        self.places: dict[int, list[int]] = {}  # By job.
        self._vacant: list[int] = []

    def add(self, job: int, claim: Claim, end: int) -> None:
        while len(self._vacant) < len(claim):
            size = self.table.shape[1]
            self.table = np.pad(self.table, ((0, 0), (0, size + 64)))
            self._vacant += range(size, 2 * size + 64)
        places = self.places[job] = [self._vacant.pop() for _ in claim]
        table = self.table
        for place, (cell, amount) in zip(places, claim, strict=True):
            table[0, place], table[1, place], table[2, place] = cell, amount, end

    def move(self, job: int, end: int) -> None:
        self.table[2, self.places[job]] = end

    def remove(self, job: int) -> None:
        for place in self.places.pop(job):
            self.table[1, place] = self.table[2, place] = 0
            self._vacant.append(place)


class _Taken(NamedTuple):
    start: int
    end: int
    cells: Column
    amounts: Column


class Timeline:
    """One cycle's. It leaves the `free` and `releases` that it begins with unchanged."""

    def __init__(self, free: Free, releases: Releases, now: int) -> None:
        self.now = now
        self.soon = (now // _OVERDUE_MS + 1) * _OVERDUE_MS
        self.free = free.copy()  # Now.
        self._fleet = free.fleet
        self._initial = free.amounts
        self._releases = releases
        self._hastened: dict[int, int] = {}
        self._started: list[tuple[Claim, int]] = []
        self._slots: list[_Taken] = []
        self._dips = {one.terms.start for one in free.fleet.reserved.values()}  # And of slots.
        self._known: dict[int, Column] = {}
        self._windows: dict[object, Free] = {}  # Those that start now.

    def start(self, allocation: Allocation, end: int) -> None:
        claim = self.free.book(allocation)
        self._started.append((claim, end))
        self._windows.clear()
        if len(self._known) > len(self._dips) + 1:  # The others served only a search for a slot.
            self._known = {t: self._known[t] for t in self._known.keys() & {self.now, *self._dips}}
        for instant, amounts in self._known.items():
            for cell, amount in claim if instant < end else ():
                amounts[cell] -= amount

    def hold(self, slot: Slot) -> None:
        cells, amounts = np.array(self._fleet.claim(slot.allocation), np.int64).reshape(-1, 2).T
        self._slots.append(_Taken(slot.start, slot.end, cells, amounts))
        self._dips.add(slot.start)
        self._windows.clear()
        for instant, known in self._known.items():
            if slot.start <= instant < slot.end:
                known[cells] -= amounts

    def hastened(self, ends: Mapping[int, int]) -> "Timeline":
        """The same, were these running jobs to end by these times."""
        other = Timeline(self.free, self._releases, self.now)
        other._initial, other._hastened = self._initial, self._hastened | dict(ends)
        other._started, other._slots = self._started.copy(), self._slots.copy()
        other._dips = self._dips.copy()
        return other

    @cached_property
    def _ends(self) -> Column:
        ends: Column = self._releases.table[2].copy()
        if self._hastened:
            each = [self._releases.places[job] for job in self._hastened]
            places = np.fromiter(chain.from_iterable(each), np.int64)
            sooner = np.repeat([*self._hastened.values()], [*map(len, each)])
            ends[places] = np.minimum(ends[places], sooner)
        ends[ends <= self.now] = self.soon
        return ends

    @cached_property
    def _distinct_ends(self) -> Column:
        ends = np.sort(self._ends)
        return ends[np.diff(ends, prepend=0) > 0]

    def _at(self, instant: int) -> Column:
        if instant not in self._known:
            known = self._known[instant] = self._initial.copy()
            cells, amounts, _ = self._releases.table
            (due,) = (self._ends <= instant).nonzero()
            np.add.at(known, cells[due], amounts[due])
            for claim, end in self._started:
                for cell, amount in claim if instant < end else ():
                    known[cell] -= amount
            for slot in self._slots:
                if slot.start <= instant < slot.end:
                    known[slot.cells] -= slot.amounts
        return self._known[instant]

    def window(self, start: int, end: int, reservation: str, slots: bool = True) -> Free:
        """What stays free throughout, for a job of that reservation or of none.

        Without `slots`, the window must start now, and backfill's promises are disregarded.
        """
        fleet = self._fleet
        dips = self._dips if slots else [one.terms.start for one in fleet.reserved.values()]
        instants = {instant for instant in dips if start < instant < end}
        if start == self.now and not (instants or fleet.reserved):
            return self.free
        key = start, len(instants), reservation, slots
        if (found := self._windows.get(key)) is None:
            at = self._at if slots else self._unpromised
            least = seen_from(reservation, at(start), start, fleet).copy()
            for instant in instants:
                np.minimum(least, seen_from(reservation, at(instant), instant, fleet), out=least)
            found = Free(fleet, least, (self.free if start == self.now else fleet.idle).gpus_in_use)
            if start == self.now:
                self._windows[key] = found
        return found

    def _unpromised(self, instant: int) -> Column:
        if instant == self.now:
            return self.free.amounts
        amounts = self._at(instant).copy()
        for slot in self._slots:
            if slot.start <= instant < slot.end:
                amounts[slot.cells] += slot.amounts
        return amounts

    def earliest(
        self, fit: Callable[[int], Allocation | None], span: int, since: int, before: int
    ) -> tuple[int, Allocation] | None:
        """The first start, from `since` and up to `before`, at which `fit` finds room for `span`.

        A later start can only do better, until its window reaches the next slot or reservation.
        So each such stretch takes one try at its end, and the first that succeeds a bisection.
        """
        for stretch in self._stretches(span, since, before):
            low, high = 0, len(stretch) - 1
            if found := fit(int(stretch[high])):
                while low < high:
                    middle = (low + high) // 2
                    if better := fit(int(stretch[middle])):
                        found, high = better, middle
                    else:
                        low = middle + 1
                return int(stretch[high]), found
        return None

    def _stretches(self, span: int, since: int, before: int) -> Iterator[Column]:
        others = [since, *(end for _, end in self._started), *(slot.end for slot in self._slots)]
        others += (one.terms.end for one in self._fleet.reserved.values())
        ends, others = self._distinct_ends, sorted({t for t in others if since <= t < before})
        ends = ends[ends.searchsorted(since) : ends.searchsorted(before)]
        starts = np.insert(ends, ends.searchsorted(others), others)
        edges = starts.searchsorted(sorted(dip - span for dip in self._dips), side="right").tolist()
        return (starts[a:b] for a, b in pairwise([0, *edges, len(starts)]) if a < b)


def seen_from(reservation: str, amounts: Column, instant: int, fleet: Fleet) -> Column:
    """The amounts, less the CPUs that reservations keep from such a job at that instant."""
    if not fleet.reserved:
        return amounts
    seen, own = amounts.copy(), fleet.reserved.get(reservation)
    others: Iterable[Reserved] = () if own and own.terms.maintenance else fleet.reserved.values()
    for other in others:
        if other is not own and other.terms.start <= instant < other.terms.end:
            unused = amounts[list(other.cells.values())] if other.cells else fleet.cpus[other.rows]
            seen[other.rows] -= np.maximum(unused, 0)
    if own and own.cells:
        seen[own.rows] = np.minimum(seen[own.rows], amounts[list(own.cells.values())])
    return seen

"""Fitting one request onto nodes.

Each node's room is computed for all nodes at once; then nodes are chosen, tightest first, so that
large ones and GPU nodes stay whole; then tasks and GPUs are dealt out among them.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rota.limits import UNLIMITED
from rota.model import tres
from rota.model.job import Spec
from rota.model.resources import GPU, Allocation, Gres, Share
from rota.model.site import Partition
from rota.model.sizing import ceil_div, demand
from rota.planner.fleet import Column, Fleet, Free, Mask
from rota.syntax import hostlist
from rota.syntax.constraint import holds, parse_constraint

Cost = NDArray[np.float64]  # Of each node.

_ANY_GPU = Gres(GPU, 1)


class Room(NamedTuple):
    """The most that each node could take of one request."""

    fits: Mask  # At least the request's floor.
    tasks: Column
    gpus: Column


class Placer:
    """One shape of request in one partition."""

    def __init__(self, spec: Spec, partition: Partition, fleet: Fleet) -> None:
        self._request = request = spec.request
        self._demand = wanted = demand(request)
        self.partition = partition
        self.fleet = fleet
        self._reservation = spec.reservation
        self.time_limit = partition.time_limit(spec.time_limit)
        self._exclusive = request.exclusive or partition.exclusive
        self.min_nodes = max(wanted.min_nodes, partition.min_nodes)
        self._max_nodes = min(wanted.max_nodes, partition.max_nodes)
        # Given a range of node counts, Slurm takes as many as it can get.
        self._greedy = (request.max_nodes or 0) > self.min_nodes
        self._required = [fleet.row.get(name, -1) for name in wanted.required]
        self._other_gres = [gres for gres in request.gres if gres.name != GPU]

        allowed = fleet.members[partition.name] & (fleet.tmp_disk >= request.tmp_disk)
        if request.threads_per_core:
            allowed &= fleet.threads_per_core >= request.threads_per_core
        if request.exclude:
            allowed &= ~fleet.mask(hostlist.expand(request.exclude))
        if reserved := fleet.reserved.get(spec.reservation):
            allowed &= fleet.mask(reserved.terms.nodes)
        if wanted.among:
            allowed &= fleet.mask(wanted.among)
        spreads = self._greedy or wanted.tasks or wanted.gpus
        if wanted.required and len(wanted.required) >= (
            self._max_nodes if spreads else self.min_nodes
        ):
            allowed &= fleet.mask(wanted.required)
        self._alternatives = [allowed & mask for mask in _matching(request.constraint, fleet)]

    @cached_property
    def capable(self) -> Mask:
        """The nodes that could take part, were they idle."""
        mask: Mask = np.logical_or.reduce(self._alternatives) & self.room(self.fleet.idle).fits
        return mask

    def place(
        self, free: Free, usable: Mask, cost: Cost | None = None, enough: int = UNLIMITED
    ) -> Allocation | None:
        """Nodes of least `cost` are taken first. Of a range of node counts, `enough` will do."""
        request = self._request
        if free.short_of(request.pools) or not (shares := self.shares(free, usable, cost, enough)):
            return None
        return Allocation(
            self.partition.name,
            self.time_limit,
            shares,
            request.licenses,
            request.burst_buffer,
            self._reservation,
            tres.given(shares, request, self.partition, self.fleet.site),
        )

    def shares(
        self, free: Free, usable: Mask, cost: Cost | None = None, enough: int = UNLIMITED
    ) -> tuple[Share, ...]:
        """As `place`, for the nodes alone. Empty if it does not fit."""
        room = self.room(free)
        fitting = room.fits & usable
        for allowed in self._alternatives if fitting.any() else ():
            if rows := self._choose(fitting & allowed, room, free, cost, enough):
                return tuple(self._shares(sorted(rows), room, free))
        return ()

    def room(self, free: Free) -> Room:
        request, wanted, fleet = self._request, self._demand, self.fleet
        cpus, memory, core = free.cpus, free.memory, fleet.cpus_per_core
        fits = memory >= (fleet.memory if request.mem_per_node == 0 else request.mem_per_node or 0)
        if self._exclusive:
            fits &= cpus == fleet.cpus
        for gres in self._other_gres:
            fits &= free.count(gres) >= gres.count
        if request.mem_per_cpu:
            cpus = np.minimum(cpus, memory // request.mem_per_cpu)
        cpus = cpus // core * np.minimum(core, request.threads_per_core or core)
        fits &= cpus >= max(request.min_cpus or 1, request.cpus_per_task or 1)

        spread = wanted.task_ceiling if request.overcommit else cpus // (request.cpus_per_task or 1)
        tasks = np.minimum(np.full_like(cpus, wanted.task_ceiling), spread)
        gpus = np.zeros_like(cpus)
        if wanted.gpu_floor or wanted.gpus_per_task:
            gpus = free.count(wanted.gpu)
            if request.cpus_per_gpu:
                gpus = np.minimum(gpus, cpus // request.cpus_per_gpu)
            if request.mem_per_gpu:
                gpus = np.minimum(gpus, memory // request.mem_per_gpu)
            if wanted.gpus_per_task:
                tasks = np.minimum(tasks, gpus // wanted.gpus_per_task)
            fits &= gpus >= wanted.gpu_floor
        return Room(fits & (tasks >= wanted.task_floor), tasks, gpus)

    def _choose(
        self, candidates: Mask, room: Room, free: Free, cost: Cost | None, enough: int
    ) -> list[int]:
        wanted, required = self._demand, self._required
        if not all(row >= 0 and candidates[row] for row in required):
            return []
        rows = np.flatnonzero(candidates)
        count = max(self.min_nodes, min(self._max_nodes, len(rows), enough) if self._greedy else 0)
        if not count <= min(len(rows), self._max_nodes):
            return []
        if required:
            rows = np.setdiff1d(rows, required)
        tightness = (free.cpus[rows], free.count(_ANY_GPU)[rows], self.fleet.weight[rows])
        rows = rows[np.lexsort(tightness if cost is None else (*tightness, cost[rows]))]

        for order in self._orders(rows, room, count):
            if required:
                order = np.concatenate([required, order])
            covers = (room.tasks[order].cumsum() >= wanted.tasks) & (
                room.gpus[order].cumsum() >= wanted.gpus
            )
            if len(order) >= count and covers[-1]:
                needed = max(count, int(covers.argmax()) + 1)
                if needed <= self._max_nodes:
                    return [int(row) for row in order[:needed]]
        return []

    def _orders(self, rows: Column, room: Room, count: int) -> Iterator[Column]:
        """Nodes that can take an even part of the job; failing that, the roomiest first."""
        tasks, gpus = room.tasks[rows], room.gpus[rows]
        wanted = self._demand
        yield rows[(tasks * count >= wanted.tasks) & (gpus * count >= wanted.gpus)]
        if wanted.gpus:
            yield rows[np.lexsort((-tasks, -gpus))]
        if wanted.tasks:
            yield rows[np.lexsort((-gpus if wanted.gpus else 0 * gpus, -tasks))]

    def _shares(self, rows: list[int], room: Room, free: Free) -> Iterator[Share]:
        wanted = self._demand
        # With -N, Slurm fills each node before the next; without, it balances the tasks.
        deal = _fill if self._request.min_nodes and not self._request.overcommit else _balance
        tasks = deal(wanted.tasks, wanted.task_floor, [int(room.tasks[row]) for row in rows])
        gpus = _fill(wanted.gpus, wanted.gpu_floor, [int(room.gpus[row]) for row in rows])
        for row, task_count, gpu_count in zip(rows, tasks, gpus, strict=True):
            gpu_count = max(gpu_count, task_count * wanted.gpus_per_task)
            yield self._share(row, task_count, gpu_count, free)

    def _share(self, row: int, tasks: int, gpus: int, free: Free) -> Share:
        request, node = self._request, self.fleet.nodes[row]
        cpus = max(
            (1 if request.overcommit else tasks) * (request.cpus_per_task or 1),
            gpus * (request.cpus_per_gpu or 0),
            request.min_cpus or 1,
        )
        core = node.cpus_per_core
        cpus = ceil_div(cpus, min(core, request.threads_per_core or core)) * core
        gpu, others = Gres(GPU, gpus, self._demand.gpu.type), self._other_gres
        if self._exclusive:
            cpus, gpu = node.cpus, Gres(GPU, len(self.fleet.gpu_types[row]))
            others = [gres for gres in node.gres if gres.name != GPU]

        if request.mem_per_node is not None:
            memory = request.mem_per_node or node.memory
        elif request.mem_per_cpu:
            memory = cpus * request.mem_per_cpu
        elif request.mem_per_gpu and gpus:
            memory = gpus * request.mem_per_gpu
        else:
            memory = node.memory * cpus // node.cpus
        # Only memory that was not asked for in so many words can exceed what is free.
        memory = min(memory, int(free.memory[row]))
        gres = tuple(part for wanted in others for part in _take_gres(wanted, row, free))
        return Share(node.name, tasks, cpus, memory, _take_gpus(gpu, row, free), gres)


def _matching(constraint: str, fleet: Fleet) -> list[Mask]:
    if not constraint:
        return [~fleet.mask()]
    return [
        np.array([holds(choice, have) for have in fleet.feature_sets], np.bool_)[fleet.feature_set]
        for choice in parse_constraint(constraint)
    ]


def _fill(total: int, floor: int, room: list[int]) -> list[int]:
    left = max(total - floor * len(room), 0)
    amounts = []
    for most in room:
        extra = min(left, most - floor)
        amounts.append(floor + extra)
        left -= extra
    return amounts


def _balance(total: int, floor: int, room: list[int]) -> list[int]:
    amounts = [floor] * len(room)
    # From the smallest up, so that what one node cannot take falls to those that can.
    ascending = sorted(range(len(room)), key=lambda position: (room[position], -position))
    for done, position in enumerate(ascending):
        amounts[position] = max(floor, min(room[position], total // (len(room) - done)))
        total -= amounts[position]
    return amounts


def _take_gpus(wanted: Gres, row: int, free: Free) -> tuple[int, ...]:
    if not wanted.count:
        return ()
    in_use, types = free.gpus_in_use[row], free.fleet.gpu_types[row]
    unused = [index for index in range(len(types)) if not in_use >> index & 1]
    indices: list[int] = []
    for part in _take_gres(wanted, row, free):
        indices += [index for index in unused if types[index] == part.type][: part.count]
    return tuple(sorted(indices))


def _take_gres(wanted: Gres, row: int, free: Free) -> Iterator[Gres]:
    left = wanted.count
    for kind, column in free.kinds(wanted):
        if (count := min(left, int(column[row]))) > 0:
            left -= count
            yield Gres(wanted.name, count, kind)

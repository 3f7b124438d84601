"""Nodes as numpy columns: what they are, and what is free on them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rota.model.resources import GPU, Allocation, Gres
from rota.model.site import Site

Column = NDArray[np.int64]
Mask = NDArray[np.bool_]


def _column(values: Iterable[int]) -> Column:
    return np.fromiter(values, dtype=np.int64)


class Fleet:
    """Fixed for one version of the site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.nodes = list(site.nodes.values())
        self.row = {node.name: row for row, node in enumerate(self.nodes)}
        self.cpus = _column(node.cpus for node in self.nodes)
        self.cpus_per_core = _column(node.cpus_per_core for node in self.nodes)
        self.threads_per_core = _column(node.threads_per_core for node in self.nodes)
        self.memory = _column(node.memory for node in self.nodes)
        self.tmp_disk = _column(node.tmp_disk for node in self.nodes)
        self.weight = _column(node.weight for node in self.nodes)
        self.gpu_types = [node.gpu_types for node in self.nodes]
        self.members = {name: self.mask(part.nodes) for name, part in site.partitions.items()}
        self.feature_sets = list(dict.fromkeys(node.features for node in self.nodes))
        position = {features: index for index, features in enumerate(self.feature_sets)}
        self.feature_set = _column(position[node.features] for node in self.nodes)

        gres: dict[tuple[str, str], Column] = {}
        for row, node in enumerate(self.nodes):
            for kind in node.gres:
                if (kind.name, kind.type) not in gres:
                    gres[kind.name, kind.type] = np.zeros_like(self.cpus)
                gres[kind.name, kind.type][row] = kind.count
        unused = [0] * len(self.nodes)
        self.idle = Free(self, self.cpus, self.memory, gres, unused, dict(site.licenses))

    def mask(self, names: Iterable[str] = ()) -> Mask:
        mask = np.zeros(len(self.nodes), dtype=np.bool_)
        mask[[self.row[name] for name in names if name in self.row]] = True
        return mask

    def names(self, mask: Mask) -> list[str]:
        return [self.nodes[row].name for row in np.flatnonzero(mask)]


@dataclass(slots=True)
class Free:
    """What is not booked. An amount is negative where an offer was lowered under running jobs."""

    fleet: Fleet
    cpus: Column
    memory: Column
    gres: dict[tuple[str, str], Column]  # By name and type, GPUs included.
    gpus_in_use: list[int]  # Device indices, as bits.
    licenses: dict[str, int]

    def copy(self) -> "Free":
        return Free(
            self.fleet,
            self.cpus.copy(),
            self.memory.copy(),
            {kind: column.copy() for kind, column in self.gres.items()},
            self.gpus_in_use.copy(),
            self.licenses.copy(),
        )

    def count(self, wanted: Gres) -> Column:
        """Per node, how many of this kind are free."""
        total = np.zeros(len(self.cpus), dtype=np.int64)
        for (name, kind), column in self.gres.items():
            if name == wanted.name and wanted.type in ("", kind):
                total += np.maximum(column, 0)
        return total

    def book(self, allocation: Allocation, sign: int = 1) -> None:
        for share in allocation.shares:
            row = self.fleet.row.get(share.node)
            if row is None:
                continue  # Only while a mirror replays what its snapshot has already seen.
            self.cpus[row] -= sign * share.cpus
            self.memory[row] -= sign * share.memory
            types = self.fleet.gpu_types[row]
            for index in share.gpus:
                self.gpus_in_use[row] ^= 1 << index
                if index < len(types):
                    self.gres[GPU, types[index]][row] -= sign
            for gres in share.gres:
                if (column := self.gres.get((gres.name, gres.type))) is not None:
                    column[row] -= sign * gres.count
        for name, count in allocation.licenses:
            self.licenses[name] = self.licenses.get(name, 0) - sign * count

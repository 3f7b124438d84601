"""Which ranks run on each node of a step, and which GPUs each may use. Pure."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def block(counts: Sequence[int]) -> list[list[int]]:
    return cyclic(counts, max(counts))


def cyclic(counts: Sequence[int], plane: int) -> list[list[int]]:
    """Each node in turn takes `plane` ranks, while it has room."""
    ranks: list[list[int]] = [[] for _ in counts]
    following, total = 0, sum(counts)
    while following < total:
        for own, count in zip(ranks, counts, strict=True):
            taken = min(plane, count - len(own))
            own += range(following, following + taken)
            following += taken
    return ranks


def arbitrary(nodes: Sequence[str], hosts: Sequence[str]) -> list[list[int]]:
    """`hosts` names the node of each rank."""
    ranks: dict[str, list[int]] = {node: [] for node in nodes}
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    return list(ranks.values())


def devices(rule: str, numbers: Sequence[int], gpus: Sequence[int], local: int) -> list[int] | None:
    """For the task with this local id, out of its node's `gpus`. None: all of them.

    A rule that runs past the last GPU starts again at the first.
    """
    if rule == "none" or not gpus:
        return None
    if rule == "single":
        places = [local // numbers[0]]
    elif rule == "per_task":
        places = [local * numbers[0] + index for index in range(min(numbers[0], len(gpus)))]
    else:
        mask = numbers[local % len(numbers)]
        places = [bit for bit in range(mask.bit_length()) if mask >> bit & 1]
    return sorted({gpus[place % len(gpus)] for place in places})

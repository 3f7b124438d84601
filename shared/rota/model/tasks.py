"""Sets of array indices: stored as ranges, and computed with as the bits of an integer."""

import re
from collections.abc import Iterator

from rota.model.record import Record

Ranges = tuple[tuple[int, int, int], ...]  # (first, last, step): ascending, and not interleaved.


class Split(Record, frozen=True):
    """A record's tasks, divided into those that a change is for and the others."""

    taken: Ranges
    rest: Ranges


def split(ranges: Ranges, chosen: int) -> Split | None:
    """None if every task is chosen."""
    mask = to_mask(ranges)
    return Split(from_mask(mask & chosen), from_mask(mask & ~chosen)) if mask & ~chosen else None


def count(ranges: Ranges) -> int:
    return sum((last - first) // step + 1 for first, last, step in ranges)


def to_mask(ranges: Ranges) -> int:
    mask = 0
    for first, last, step in ranges:
        if first == last:
            mask |= 1 << first
        elif step == 1:
            mask |= (1 << last + 1) - (1 << first)
        else:
            mask |= int("1".rjust(step, "0") * ((last - first) // step + 1), 2) << first
    return mask


def from_mask(mask: int) -> Ranges:
    """Runs of neighbours become one range each, and so do evenly spaced lone indices."""
    ranges: list[tuple[int, int, int]] = []
    for run in re.finditer("1+", f"{mask:b}"[::-1]):
        first, last = run.start(), run.end() - 1
        if ranges and first == last:
            start, end, step = ranges[-1]
            if start == end or first - end == step:
                ranges[-1] = (start, first, first - end)
                continue
        ranges.append((first, last, 1))
    return tuple(ranges)


def indices(mask: int) -> Iterator[int]:
    """Ascending, and lazily: a cycle usually wants the first few of very many."""
    offset = 0
    while mask:
        skip = (mask & -mask).bit_length()
        offset += skip
        mask >>= skip
        yield offset - 1


def describe(ranges: Ranges) -> str:
    """In the spelling of --array."""
    return ",".join(_describe(*span) for span in ranges)


def _describe(first: int, last: int, step: int) -> str:
    if first == last:
        return str(first)
    if step == 1:
        return f"{first}-{last}"
    members = range(first, last + 1, step)
    # Slurm spells out a stepped range of up to ten members.
    return ",".join(map(str, members)) if len(members) <= 10 else f"{first}-{last}:{step}"

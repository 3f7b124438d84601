"""--array: "0-15", "1,3,5-7", "0-15:4", each with an optional "%N"."""

import re

from rota.model.tasks import to_mask

_RANGE = re.compile(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", re.ASCII)
_MOST_WORK = 20_000_000  # Indices spanned by stepped ranges, which cost time to lay out.


def parse_indices(text: str, size: int) -> int:
    """The indices as the bits of an integer. Each must be below `size`."""
    mask = work = 0
    for item in text.removeprefix("[").removesuffix("]").split(","):
        match = _RANGE.fullmatch(item.strip())
        if not match:
            raise ValueError(f"{item!r} is not an index or a range")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if first > last or step == 0:
            raise ValueError(f"the range {item} does not rise")
        if last >= size:
            raise ValueError(f"index {last} is not below MaxArraySize ({size})")
        work += last - first if step > 1 else 0
        if work > _MOST_WORK:
            raise ValueError("too many stepped ranges")
        mask |= to_mask(((first, last if first + step <= last else first, step),))
    return mask


def parse_array(text: str, size: int) -> tuple[int, int]:
    """The indices, and how many tasks may run at once (0 for any number)."""
    indices, percent, throttle = text.partition("%")
    if percent and not re.fullmatch(r"\d{1,9}", throttle, re.ASCII):
        raise ValueError(f"{throttle!r} is not a number of tasks")
    return parse_indices(indices, size), int(throttle or 0)

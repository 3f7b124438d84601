"""Amounts of memory, which Rota counts in MiB."""

from rota import limits
from rota.syntax.numbers import is_number, quote

_KIB_PER_UNIT = {"": 1 << 10} | {
    letter + tail: 1 << 10 * power
    for power, letter in enumerate("KMGT")
    for tail in ("", "B", "IB")
}


def parse_memory(text: str) -> int:
    """A whole number with an optional K, M, G or T, rounded up to MiB."""
    unit = text.lstrip("0123456789")
    number = text.removesuffix(unit)
    if not is_number(number) or unit.upper() not in _KIB_PER_UNIT:
        raise ValueError(f"{quote(text)} is not a whole number with an optional K, M, G or T")
    mib = -(-int(number) * _KIB_PER_UNIT[unit.upper()] // 1024)
    if mib > limits.MEMORY_MIB:
        raise ValueError(f"{text} is more than {limits.MEMORY_MIB >> 20}T")
    return mib


def format_memory(mib: int) -> str:
    """In the largest unit that divides it: 2G, 1500M."""
    if not mib:
        return "0"
    for unit in "MGT":
        if mib % 1024:
            return f"{mib}{unit}"
        mib //= 1024
    return f"{mib}P"

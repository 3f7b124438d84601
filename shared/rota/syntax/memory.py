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
    """For display, in the largest unit of which it is a whole number or a half: 1.50G, 1500M."""
    if not mib:
        return "0"
    amount, power = float(mib), 0
    while amount >= 1024 and amount % 512 == 0 and power < 3:
        amount, power = amount / 1024, power + 1
    return f"{amount:.{0 if amount.is_integer() else 2}f}{'MGTP'[power]}"

"""The Standard Workload Format: comments after `;`, then a job a line in 18 numbers."""

import math
import re
from collections.abc import Iterable

from rota_simulator.trace import Entry, Trace, Unusable

_SIZE = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*(\d{1,9})\b", re.IGNORECASE)
_FIELDS = 18


def read(lines: Iterable[str]) -> Trace:
    trace, sizes = Trace(), {}
    for line in map(str.strip, lines):
        if not line.startswith((";", "#")):
            trace.add(_entry, line)
        elif found := _SIZE.match(line):
            sizes[found[1].lower()] = int(found[2])
    trace.processors = sizes.get("maxprocs") or sizes.get("maxnodes", 0)
    return trace


def _entry(line: str) -> Entry:
    fields = line.partition(";")[0].split()
    if len(fields) < _FIELDS:
        raise Unusable(f"fewer than {_FIELDS} fields")
    try:
        submit, wait, run, given, _, _, asked, limit = (math.ceil(float(n)) for n in fields[1:9])
    except (ValueError, OverflowError):
        raise Unusable("a field that is not a number") from None
    start = submit + wait if wait >= 0 else None
    user = "" if fields[11].startswith("-") else fields[11]
    return Entry(submit, run, limit, max(asked if asked > 0 else given, 0), user, start)

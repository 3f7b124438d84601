"""From a file to a trace. The content says which format it is, and whether it is gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from rota import limits
from rota_simulator import sacct, swf
from rota_simulator.trace import Trace

_GZIP = b"\x1f\x8b"
_PREAMBLE = 20  # Lines that may come before sacct's header.


def read_trace(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            with io.TextIOWrapper(data, "utf-8-sig", errors="replace") as text:
                return _parse(_lines(text))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}: the gzip data is damaged: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _lines(text: io.TextIOBase) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, limits.MIB), ""), 1):
        if len(line) == limits.MIB:
            raise ValueError(f"line {number} is longer than 1 MiB")
        if line.strip():
            yield line.strip(" \r\n")  # A tab may border an empty cell.


def _parse(lines: Iterator[str]) -> Trace:
    first = list(islice(lines, _PREAMBLE))
    for index, line in enumerate(first):
        if sacct.is_header(line):
            return sacct.read(line, chain(first[index:], lines))
    trace = swf.read(chain(first, lines))
    if not (trace.entries or trace.processors):
        raise ValueError(
            "found neither a job in the Standard Workload Format nor, in UTF-8, the header that "
            f"this prints: {sacct.EXAMPLE}"
        )
    return trace

"""What a process says of itself over HTTP: /healthz, /readyz and /metrics.

The answers come from the service's own loop, so one that is stuck gives none. The server is a few
lines of asyncio, and the metrics library is loaded by the first scrape: an agent on every node pays
for neither until someone looks.
"""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from importlib import import_module
from typing import NamedTuple

from rota.service.settings import endpoint

log = logging.getLogger(__name__)

TEXT = "text/plain; charset=utf-8"
METRICS = "text/plain; version=0.0.4; charset=utf-8"
_HEAD_BYTES = 16_384
_MOST_CONNECTIONS = 32
_PATIENCE_S = 5
_REBIND_S = 2


class Gauge(NamedTuple):
    about: str
    label: str
    read: Callable[[], Mapping[str, float]]  # It must not wait.


_probes: dict[str, Callable[[], object]] = {}
gauges: dict[str, Gauge] = {}  # A service's own, by metric name.
answers = Counter[tuple[str, str]]()  # By verb, and "ok" or the error's code.
answering_s = defaultdict[str, float](float)  # By verb.


class Answer(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = TEXT


def needs(name: str, probe: Callable[[], object]) -> None:
    """This process is ready only while `probe()`, which must not wait, is true."""
    _probes[name] = probe


def count_answer(verb: str, outcome: str, took_s: float) -> None:
    """Both become labels, so neither may be the sender's own text."""
    answers[verb, outcome] += 1
    answering_s[verb] += took_s


def readiness() -> dict[str, bool]:
    return {name: bool(probe()) for name, probe in _probes.items()}


async def healthz() -> Answer:
    return Answer(HTTPStatus.OK, b"ok\n")


async def readyz() -> Answer:
    found = readiness() or {"starting": False}
    lines = "".join(f"{name}: {'ok' if met else 'NOT READY'}\n" for name, met in found.items())
    status = HTTPStatus.OK if all(found.values()) else HTTPStatus.SERVICE_UNAVAILABLE
    return Answer(status, lines.encode())


class Monitor:
    def __init__(self, service: str) -> None:
        self._service = service
        self._open: dict[asyncio.StreamWriter, None] = {}  # Oldest first.
        self._routes: dict[bytes, Callable[[], Awaitable[Answer]]] = {
            b"/healthz": healthz,
            b"/readyz": readyz,
            b"/metrics": self._metrics,
        }

    async def run(self, address: str) -> None:
        """A port that is taken is no reason to stop scheduling: it is tried until it is free."""
        host, port = endpoint(address)
        refused = False
        while True:
            try:
                server = await asyncio.start_server(self._attend, host, port, limit=_HEAD_BYTES)
            except (OSError, OverflowError, UnicodeError) as error:
                if not refused:
                    log.error("cannot serve monitor_listen %s: %s", address, error)
                refused = True
                await asyncio.sleep(_REBIND_S)
                continue
            log.info("monitoring on %s:%d", host or "*", server.sockets[0].getsockname()[1])
            with contextlib.closing(server):
                await asyncio.Event().wait()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One request for each connection. Idle ones make way, so they cannot lock a probe out."""
        self._open[writer] = None
        if len(self._open) > _MOST_CONNECTIONS:
            del self._open[oldest := next(iter(self._open))]
            oldest.transport.abort()
        try:
            async with asyncio.timeout(_PATIENCE_S):
                response = await self._respond(await reader.readuntil(b"\r\n\r\n"))
            if not writer.is_closing():
                writer.write(response)
        except (OSError, EOFError, asyncio.LimitOverrunError):
            pass
        finally:
            self._open.pop(writer, None)
            writer.close()

    async def _respond(self, head: bytes) -> bytes:
        method, _, rest = head.partition(b" ")
        route = self._routes.get(rest.partition(b" ")[0].partition(b"?")[0])
        if method not in (b"GET", b"HEAD"):
            answer = Answer(HTTPStatus.METHOD_NOT_ALLOWED, b"only GET and HEAD\n")
        elif route is None:
            answer = Answer(HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n")
        else:
            answer = await route()
        return (
            f"HTTP/1.1 {answer.status.value} {answer.status.phrase}\r\n"
            f"Content-Type: {answer.content_type}\r\nContent-Length: {len(answer.body)}\r\n"
            "Allow: GET, HEAD\r\nConnection: close\r\n\r\n"
        ).encode() + (answer.body if method != b"HEAD" else b"")

    async def _metrics(self) -> Answer:
        exposition = await asyncio.to_thread(import_module, "rota.service.exposition")
        return Answer(HTTPStatus.OK, exposition.render(self._service), METRICS)

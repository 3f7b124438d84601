"""The slow checks, each made by another process: whether jobs could start, and whether they run."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable

import msgspec

from rota.model.alerts import Finding, Opinion
from rota.service.process import now_ms
from rota.service.settings import Settings
from rota_watchdog.checks import Assessor
from rota_watchdog.offspring import run_module

log = logging.getLogger(__name__)

_OPINION_S = 600
_REST_PER_WORK = 10  # Keeps second opinions on a large queue to a tenth of a core.
_PROBE_S = 30
_PROBE_STUCK = 1  # Its other statuses: through, and waiting behind other jobs.


async def _run(module: str, *arguments: str, timeout: float, **variables: str) -> tuple[int, str]:
    process = await run_module(
        module, *arguments, stdout=asyncio.subprocess.PIPE, env=os.environ | variables
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), timeout)
    except TimeoutError:
        return -1, "no result in time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    return process.returncode or 0, output.decode(errors="replace").strip()


class Doubts:
    """A job that could start counts only once the leader's order has had time to catch up."""

    def __init__(self) -> None:
        self._last_start_at: int | None = None
        self._since = 0

    def pending(self, job: int, last_start_at: int, doubt_ms: int, now: int) -> int:
        """When to ask again, or 0 if the opinion stands."""
        if not job or last_start_at != self._last_start_at:
            self._last_start_at, self._since = last_start_at if job else None, now
        self._since = min(self._since, now)  # The date may have been set back.
        sure_at = self._since + doubt_ms
        return sure_at if job and now < sure_at else 0


class Examiners:
    """They work only while `on_duty`, so that one watchdog does for all."""

    def __init__(self, settings: Settings, assessor: Assessor, on_duty: Callable[[], bool]) -> None:
        self._settings = settings
        self._assessor = assessor
        self._on_duty = on_duty
        self._stuck: tuple[Finding, int] | None = None  # With the last start at the time.
        self._probe: Finding | None = None
        self._closed: Finding | None = None

    def findings(self) -> list[Finding]:
        vitals = self._assessor.vitals
        if self._stuck and (self._stuck[1] != vitals.last_start_at or vitals.paused):
            self._stuck = None
        if not self._long_held():
            self._closed = None
        return list(filter(None, (self._stuck and self._stuck[0], self._probe, self._closed)))

    def _long_held(self) -> bool:
        vitals = self._assessor.vitals
        return 0 < vitals.held_at < vitals.now - 1000 * self._settings.node_closed_s

    async def watch_holds(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not (self._on_duty() and self._long_held() and self._assessor.vitals.jobs):
                self._closed = None
            elif self._assessor.connected:
                began = time.monotonic()
                status, output = await _run("rota_watchdog.holds", timeout=_OPINION_S)
                if status == 0 and output:
                    self._closed = msgspec.json.decode(output, type=Finding | None)
                else:
                    log.warning("cannot tell if jobs wait for held nodes: %s", output or status)
                work_s = time.monotonic() - began
                await asyncio.sleep(min(_REST_PER_WORK * work_s, self._settings.node_closed_s))

    async def watch_starts(self) -> None:
        assessor, patience = self._assessor, self._settings.starts_stall_s
        judged_seq, due_at, doubts = 0, 0, Doubts()
        while True:
            await asyncio.sleep(1)
            vitals = assessor.vitals
            if not (self._on_duty() and vitals.jobs):
                self._stuck, judged_seq = None, 0
                continue
            news = vitals.seq != judged_seq or 0 < due_at < now_ms()
            # A scheduler that does not cycle at all has an alert of its own.
            if not (news and assessor.idle_s > patience and assessor.stalled_s < 1):
                continue
            began = time.monotonic()
            status, output = await _run("rota_watchdog.opinion", timeout=_OPINION_S)
            work_ms = int(1000 * (time.monotonic() - began))
            if status == 0 and output:
                judged_seq, opinion = vitals.seq, msgspec.json.decode(output, type=Opinion)
                job, due_at, work_ms = opinion.job, opinion.due_at, opinion.work_ms
                if sure_at := doubts.pending(job, vitals.last_start_at, opinion.doubt_ms, now_ms()):
                    job, due_at = 0, min(due_at or sure_at, sure_at)
                finding = Finding("StartsStalled", f"job {job} fits free nodes, but nothing starts")
                self._stuck = (finding, vitals.last_start_at) if job else None
            else:
                log.warning("got no second opinion on the queue: %s", output or f"status {status}")
            await asyncio.sleep(max(patience, _REST_PER_WORK * work_ms / 1000))

    async def probe(self) -> None:
        settings = self._settings
        if not settings.probe_interval_s:
            await asyncio.Event().wait()
        while True:
            await asyncio.sleep(settings.probe_interval_s or 0)
            if not self._on_duty():
                self._probe = None
            elif self._assessor.connected and not self._assessor.vitals.paused:
                command = ("rota_cli.rota", "probe", f"--timeout={_PROBE_S}")
                status, text = await _run(
                    *command, timeout=3 * _PROBE_S, ROTA_SOCKET=settings.socket
                )
                failed = status == _PROBE_STUCK or status < 0
                last_line = text.rpartition("\n")[2]
                self._probe = Finding("ProbeFailed", last_line) if failed else None

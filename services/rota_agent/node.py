"""The attempts on this node, from the first Run to the acknowledgement of their end.

An attempt is journalled before a keeper hears of it and forgotten only after the tracker has its
report, so it starts at most once. Until it is journalled nothing has run: if the agent dies then,
the tracker simply sends the Run again.
"""

import asyncio
import logging
import math
import os
import sysconfig
import time
from dataclasses import dataclass, field
from signal import SIGKILL
from typing import cast, get_args

from rota.bus.messages import Cause, EndReport, Heartbeat, Held, Orders, Run, StepRun
from rota.errors import RotaError
from rota.limits import TEXT_LENGTH
from rota.model.hooks import Hooks
from rota.model.job import Usage
from rota.service.settings import Settings
from rota_agent import instructions, variables
from rota_agent.containment import Containment
from rota_agent.hooks import HookRunner
from rota_agent.instructions import key_of
from rota_agent.keeper import cgroups, journal, protocol
from rota_agent.keeper.child import LAUNCH_FAILED
from rota_agent.keeper.journal import Journal
from rota_agent.keeper.processes import SHORTAGES
from rota_agent.keeper.protocol import End, now_ms
from rota_agent.leftovers import Leftovers
from rota_agent.link import KeeperLink
from rota_agent.parts import Parts
from rota_agent.spool import Spool
from rota_agent.usage.monitor import Monitor
from rota_agent.variables import Host

log = logging.getLogger(__name__)

_REPORTS_PER_SYNC = 250  # With the longest details they still fit a message.
_PREPARING = 32  # Launches that may hold their parts in memory at a time.
_WAIT_S = 0.02
_FORGOTTEN_S = 5  # The longest that a launch waits for what a lost spool left running to die.


@dataclass(slots=True, eq=False)
class Attempt:
    """Or one of its steps."""

    job: int
    number: int
    step: str = ""
    run: Run | None = None  # None for an adopted one, until the tracker repeats its Run.
    stray: bool = False
    launching: asyncio.Task[None] | None = None
    keeper: int | None = None  # The version of the keeper that was given it.
    abandoned: bool = False  # That keeper died, and the agent is killing what is left.
    report: EndReport | None = None
    epilog_due: bool = False  # Its report waits for that.
    let_go: asyncio.Event = field(default_factory=asyncio.Event)  # Its job is not `seating`.
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        self.key = key_of(self.job, self.number, self.step)

    @property
    def orders(self) -> Run | StepRun | None:
        if self.run and self.step:
            return next((step for step in self.run.steps if step.id == self.step), None)
        return self.run

    @property
    def is_awaited_seat(self) -> bool:
        """It has been taken, and the job's script waits to hear that."""
        taken = self.keeper is not None and not self.report
        return taken and bool(self.run and self.run.seating and not self.run.has_script)


class Node:
    """`news` is set whenever the tracker should hear from us at once."""

    def __init__(
        self,
        settings: Settings,
        spool: Spool,
        parts: Parts,
        containment: Containment,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.news = asyncio.Event()
        self._name, socket = settings.node, settings.socket
        self._monitor = Monitor(settings, spool, self.news.set)
        self._hooks = HookRunner(self.news)
        self._briefed = asyncio.Event()  # The first orders have come.
        self._spool = spool
        self._parts = parts
        self._containment = containment
        self._tasks = tasks
        self._host = Host("", os.fsencode(os.path.abspath(socket)), sysconfig.get_path("scripts"))
        self._orders = Orders("", 0, ())
        self._attempts: dict[str, Attempt] = {}
        self._steps: dict[tuple[int, int], set[Attempt]] = {}  # By job and attempt.
        self._links: dict[int, KeeperLink] = {}
        self._preparing = asyncio.Semaphore(_PREPARING)
        self._writing = asyncio.Lock()
        self._spool_id = os.urandom(8).hex()  # An agent without a spool remembers nothing.
        self._booted_at = int(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))
        self._spool_fault = ""
        self._leftovers = Leftovers(spool, containment.subtree)
        self._forgetting: asyncio.Task[None] | None = None
        self._open_spool()
        tasks.create_task(self._check_health())
        tasks.create_task(self._monitor.run())

    def heartbeat(self) -> Heartbeat:
        held, seated, ended = [], [], list[EndReport]()
        # A step's report counts only while its job's has yet to come.
        for attempt in sorted(self._attempts.values(), key=lambda attempt: not attempt.step):
            if attempt.report and len(ended) < _REPORTS_PER_SYNC and not self._lingers(attempt):
                ended.append(attempt.report)
            elif not attempt.step:
                held.append(
                    Held(attempt.job, attempt.number, attempt.run.version if attempt.run else 0)
                )
                if attempt.is_awaited_seat:
                    seated.append(held[-1])
        faults = [self._hooks.fault, self._spool_fault, self._leftovers.fault]
        faults += (link.fault for link in self._links.values())
        heartbeat = Heartbeat(
            incarnation=f"{self._spool_id}-{self._spool.boot_id}",
            booted_at=self._booted_at,
            held=tuple(held),
            ended=tuple(ended),
            seated=tuple(seated),
            fault=journal.one_line(next(filter(None, faults), ""))[:TEXT_LENGTH],
            hardware=self._containment.hardware,
            containment=self._containment.mode,
        )
        return self._monitor.enrich(heartbeat)

    def _lingers(self, attempt: Attempt) -> bool:
        """Its epilog has yet to end or, as when their keeper dies, one of its steps."""
        steps = () if attempt.step else self._steps.get((attempt.job, attempt.number), ())
        return attempt.epilog_due or any(not step.report for step in steps)

    def obey(self, sent: Heartbeat, orders: Orders) -> None:
        """`orders` is the reply to `sent`."""
        self._orders, self._hooks.hooks = orders, orders.hooks or Hooks()
        self._briefed.set()
        self._monitor.delivered(sent)
        if sent.fault == journal.one_line(self._hooks.fault):
            self._hooks.fault = ""
        self._host = self._host._replace(cluster=orders.cluster)
        if self._containment.learn(orders.node):
            self.news.set()
        for held in orders.strays:
            if attempt := self._attempts.get(key_of(held.job, held.attempt)):
                attempt.stray = True
                self._pursue(attempt)
        for run in orders.runs:
            for step in ("", *(step.id for step in run.steps)):
                attempt = self._attempts.get(key_of(run.job, run.attempt, step))
                attempt = attempt or self._add(Attempt(run.job, run.attempt, step))
                before, attempt.run = attempt.orders, run
                if not run.seating:
                    attempt.let_go.set()
                if attempt.orders != before:
                    self._pursue(attempt)
        for report in sent.ended:
            self._forget(self._attempts[key_of(report.job, report.attempt, report.step)])
        if orders.more or len(sent.ended) == _REPORTS_PER_SYNC:
            self.news.set()
        if self._spool_fault and sent.fault:  # Never cleared before the tracker has heard of it.
            self._open_spool()

    def _add(self, attempt: Attempt) -> Attempt:
        self._attempts[attempt.key] = attempt
        if attempt.step:
            self._steps.setdefault((attempt.job, attempt.number), set()).add(attempt)
        return attempt

    def _forget(self, attempt: Attempt) -> None:
        del self._attempts[attempt.key]
        self._spool.forget(attempt.key)
        if attempt.step:
            (siblings := self._steps[attempt.job, attempt.number]).remove(attempt)
            if not siblings:
                del self._steps[attempt.job, attempt.number]

    def _pursue(self, attempt: Attempt) -> None:
        """Do what the attempt's latest orders ask. Safe to repeat."""
        run, orders = attempt.run, attempt.orders
        if attempt.report or attempt.abandoned:
            return
        if attempt.keeper is not None:
            link = self._links[attempt.keeper]
            if attempt.stray:
                link.send(protocol.Stop(attempt.key, None, True))
            elif orders:
                for message in instructions.changes(attempt.key, orders):
                    link.send(message)
        elif attempt.stray or (run and (run.stop or not orders or orders.stop)):
            if attempt.launching:
                attempt.launching.cancel()
            self._on_end(End(attempt.key, "exited", now_ms(), 0, SIGKILL if attempt.step else 0))
        elif run and not attempt.launching:
            launch = self._launch_step if attempt.step else self._launch
            attempt.launching = self._tasks.create_task(launch(attempt, run))

    async def _launch_step(self, attempt: Attempt, run: Run) -> None:
        """The keeper ends at once a step whose attempt it does not have."""
        parent = self._attempts.get(key_of(run.job, run.attempt))
        while parent and parent.keeper is None and not parent.report:  # noqa: ASYNC110
            await asyncio.sleep(_WAIT_S / 4)
        step = next(step for step in run.steps if step.id == attempt.step)
        async with self._writing:
            now = int(time.time())
            launch = instructions.step_launch(run, step, self._orders, self._host, self._spool, now)
            launch = self._containment.number_gpus(launch, run, step.share.gpus)
            await self._hand_over(attempt, launch, instructions.STEP_SCRIPT)
        self._pursue(attempt)

    async def _launch(self, attempt: Attempt, run: Run) -> None:
        try:
            await self._outlast_older(attempt)
            await self._monitor.pacer.turn()
            if self._hooks.hooks.prolog and (
                fault := await self._hooks.prolog(run.job, self._hook_variables(run))
            ):
                self._on_end(End(attempt.key, "refused", now_ms(), detail=fault))
                return
            if run.has_script:
                await attempt.let_go.wait()  # Or is cancelled, by a stop.
            async with self._preparing:
                strings = run.spec.script, run.spec.arguments, run.spec.environment
                script, arguments, environment = [
                    await self._parts.join(run, digests if run.has_script else ())
                    for digests in strings
                ]
                inherited = instructions.inheritance(environment)
                async with self._writing:
                    await asyncio.sleep(0)  # One write a turn, so that heartbeats go on.
                    now = int(time.time())
                    launch = instructions.launch(
                        run, self._orders, inherited, arguments, self._host, self._spool, now
                    )
                    await self._hand_over(attempt, self._containment.confine(launch, run), script)
        except (RotaError, ValueError) as error:
            end = End(attempt.key, "launch_failed", now_ms(), 0, LAUNCH_FAILED, detail=str(error))
            self._on_end(end)
        else:
            if attempt.is_awaited_seat:
                self.news.set()
            if attempt.run is not run or run.signals:
                self._pursue(attempt)

    async def _outlast_older(self, attempt: Attempt) -> None:
        """Two attempts of a job would write to the same files."""
        if self._forgetting and not self._forgetting.done():
            await asyncio.wait([self._forgetting], timeout=_FORGOTTEN_S)
        for older in [other for other in self._attempts.values() if other.job == attempt.job]:
            if older.number < attempt.number:
                older.stray = True
                self._pursue(older)
                await older.ended.wait()

    async def _hand_over(self, attempt: Attempt, launch: protocol.Launch, script: bytes) -> None:
        while not (refusal := self._spool_fault):
            link = self._links[protocol.VERSION]
            await link.drain()
            if link.connected:
                try:
                    self._spool.admit(attempt.key, protocol.VERSION, script, launch.uid, launch.gid)
                except OSError as error:
                    if error.errno not in SHORTAGES:
                        # Refuse now: a spool with room for a probe would soon count as usable.
                        self._on_spool_error(error)
                        continue
                else:
                    attempt.keeper, attempt.launching = protocol.VERSION, None
                    link.send(launch)
                    return
            elif refusal := link.fault:
                break
            await asyncio.sleep(_WAIT_S)
        self._on_end(End(attempt.key, "refused", now_ms(), detail=refusal))

    def _on_end(self, end: End) -> None:
        attempt = self._attempts.get(end.key)
        if not attempt or attempt.report:
            return
        if end.cause == "refused" and attempt.keeper is not None:
            self._on_spool_error(end.detail)
        usage = Usage(end.user_ms, end.system_ms, end.max_rss_kib)
        attempt.report = EndReport(
            job=attempt.job,
            attempt=attempt.number,
            cause=cast(Cause, end.cause if end.cause in get_args(Cause) else "lost"),
            ended_at=end.ended_at,
            exit_code=end.exit_code,
            exit_signal=end.exit_signal,
            usage=usage if usage.max_rss_kib else None,
            detail=journal.one_line(end.detail),
            step=attempt.step,
        )
        attempt.epilog_due = not attempt.step and bool(
            self._hooks.hooks.epilog or not self._briefed.is_set()
        )
        if attempt.epilog_due:
            self._tasks.create_task(self._run_epilog(attempt, attempt.report))
        else:
            attempt.ended.set()
        for step in (
            () if attempt.step else list(self._steps.get((attempt.job, attempt.number), ()))
        ):
            step.stray = True
            self._pursue(step)
        self.news.set()

    async def _run_epilog(self, attempt: Attempt, report: EndReport) -> None:
        await self._briefed.wait()
        if self._hooks.hooks.epilog:
            outcome = {
                b"SLURM_JOB_ID": b"%d" % attempt.job,  # A stray may have no Run.
                b"SLURM_JOB_EXIT_CODE": b"%d" % (report.exit_code << 8 | report.exit_signal),
                b"SLURM_JOB_EXIT_CODE2": b"%d:%d" % (report.exit_code, report.exit_signal),
            }
            await self._hooks.epilog(attempt.job, self._hook_variables(attempt.run) | outcome)
        attempt.epilog_due = False
        attempt.ended.set()
        self.news.set()

    async def _check_health(self) -> None:
        await self._briefed.wait()
        checked_at = -math.inf
        while True:
            hooks = self._hooks.hooks
            if (
                hooks.health_check
                and 0 < hooks.health_check_interval <= time.monotonic() - checked_at
            ):
                checked_at = time.monotonic()
                await self._hooks.check_health(self._hook_variables(None))
            await asyncio.sleep(1)

    def _hook_variables(self, run: Run | None) -> dict[bytes, bytes]:
        return variables.for_hook(run, self._name, self._host, int(time.time()))

    def _on_roll_call(self, keeper: int, keys: tuple[str, ...]) -> None:
        """The keeper has exactly these. The journals tell what became of the others."""
        present = set(keys)
        abandoned = {}
        for attempt in self._attempts.values():
            if attempt.keeper != keeper or attempt.report or attempt.abandoned:
                continue
            if attempt.key not in present:
                written = self._read_journal(attempt.key)
                if written and written.end:
                    self._on_end(written.end)
                elif written and not written.top:
                    attempt.keeper = None  # The launch never arrived.
                else:
                    abandoned[attempt.key] = written or Journal()
            if attempt.key not in abandoned:
                self._pursue(attempt)
        for key in abandoned:
            self._attempts[key].abandoned = True
        if abandoned:
            self._tasks.create_task(self._leftovers.end_abandoned(abandoned, self._on_end))

    def _read_journal(self, key: str) -> Journal | None:
        try:
            return journal.read(self._spool.journal_path(key))
        except OSError as error:
            if error.errno in SHORTAGES:
                raise  # The link tries again.
            return None

    def _open_spool(self) -> None:
        try:
            spool_id = self._spool.claim()
            if not self._links:
                self._adopt(self._spool.journals())
                self._spool_id = spool_id
            self._spool.probe()
        except OSError as error:
            self._on_spool_error(error)
        else:
            if self._spool_fault:
                log.info("the spool is usable again")
            self._spool_fault = ""

    def _on_spool_error(self, cause: OSError | str) -> None:
        text = cause.strerror if isinstance(cause, OSError) else cause
        fault = f"the spool {self._spool.path} is unusable: {text}"
        if text and text.startswith(cgroups.FAULT):  # The keeper's other reason to refuse a job.
            fault = text
        if fault != self._spool_fault:
            log.error("%s", fault)
            self.news.set()
        self._spool_fault = fault

    def _adopt(self, journals: dict[str, Journal]) -> None:
        """Take over from the last agent. The keepers' roll calls complete this."""
        versions = {protocol.VERSION}
        for key, written in journals.items():
            # Never sent, or lost with a boot. The new incarnation has the tracker requeue those.
            if not written.keeper or (written.boot_id != self._spool.boot_id and not written.end):
                self._spool.forget(key)
                continue
            job, number, *step = key.split(".")
            attempt = self._add(Attempt(int(job), int(number), "".join(step)))
            if written.end:
                self._on_end(written.end)
            else:
                attempt.keeper = written.keeper
                versions.add(written.keeper)
        self._forgetting = self._tasks.create_task(self._leftovers.end_forgotten(self._attempts))
        for version in versions:
            link = KeeperLink(self._spool, version, self._on_roll_call, self._on_end)
            self._links[version] = link
            self._tasks.create_task(link.run())

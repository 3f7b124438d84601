"""All of a keeper's jobs: forking them, reaping them, and knowing when nothing of one is left.

The keeper and each job's top process are subreapers. So while a top process lives, all of its job
is below it; and a child that the keeper did not start belongs to a job whose top has exited.
"""

import math
import os
import signal
from collections import deque
from collections.abc import Callable

from rota_agent.keeper import journal, processes
from rota_agent.keeper.confinement import Confinement
from rota_agent.keeper.forks import ForkTrial
from rota_agent.keeper.job import Job, Phase
from rota_agent.keeper.memory import MemoryWatch
from rota_agent.keeper.processes import SHORTAGES
from rota_agent.keeper.protocol import End, Launch, Message, Stop, Update, now_ms
from rota_agent.keeper.spares import Spares

_SHORTAGE_WAIT_S = 0.1
_FORKS_PER_TURN = 16
_VACATE_S = 0.05


class Jobs:
    def __init__(self, spares: Spares, report: Callable[[End], None]) -> None:
        self.by_key: dict[str, Job] = {}
        self._spares = spares
        self._report = report
        self._queue = deque[Job]()
        self._forks: dict[int, Job] = {}  # Top processes and heralds, until they are reaped.
        self._orphans: dict[int, list[Job]] = {}  # With every job that each may belong to.
        self._ending: list[Job] = []  # Their top process has exited.
        self._confinement = Confinement()
        self._memory = MemoryWatch(self._overflow)
        self._fork_at = 0.0
        self._trial = ForkTrial()
        self._timers_at = math.inf  # No job is due before this.
        self._children_file = f"/proc/self/task/{os.getpid()}/children"

    def obey(self, message: Message, now: float) -> None:
        match message:
            case Launch(key) if key not in self.by_key:
                self._admit(Job(message))
            case Update(key) if job := self.by_key.get(key):
                job.update(message, now)
                self._watch(job, now)
            case Stop(key, notice, immediate) if job := self.by_key.get(key):
                self._stop(job, notice, immediate, now)

    def fail(self, doomed: list[Job], detail: str, immediate: bool, now: float) -> None:
        """End these as the jobs of a failed node."""
        for job in doomed:
            job.blame_node(detail)
        for job in doomed:
            if not job.parent and job.launch.key in self.by_key:  # Its steps go with it.
                self._stop(job, " DUE TO NODE FAILURE", immediate, now)

    def _admit(self, job: Job) -> None:
        key = job.launch.key
        self.by_key[key] = job
        if key.count(".") > 1:
            job.parent = self.by_key.get(key.rpartition(".")[0])
            if not (job.parent and job.parent.phase in (Phase.QUEUED, Phase.RUNNING)):
                self._finish(job, End(key, "exited", now_ms(), exit_signal=signal.SIGKILL))
                return
            job.parent.steps.add(job)
        self._queue.append(job)

    def _stop(self, job: Job, notice: str | None, immediate: bool, now: float) -> None:
        if job.phase is Phase.QUEUED:
            self._queue.remove(job)
            self._drop(
                job, job.end()._replace(exit_signal=signal.SIGKILL if job.parent else 0), now
            )
        else:
            job.stop(notice, immediate, now)
            self._watch(job, now)

    def _drop(self, job: Job, end: End, now: float) -> None:
        """One that was never forked."""
        for step in list(job.steps):
            self._stop(step, None, True, now)
        self._confinement.vacate(job)
        self._finish(job, end)

    def _overflow(self, job: Job, detail: str, now: float) -> None:
        job.overflow(detail, now)
        self._watch(job, now)

    def is_starting(self, now: float) -> bool:
        """It has launches in hand, and no shortage holds them up."""
        return bool(self._queue) and now >= self._fork_at

    def due(self) -> float:
        return min(self._timers_at, self._memory.due(), self._start_at())

    def _start_at(self) -> float:
        return max(self._fork_at, self._spares.ready_at()) if self._queue else math.inf

    def fault(self, now: float) -> str:
        stuck = [job.id for job in self.by_key.values() if job.unkillable(now)]
        barren = self._trial.fault(now, idle=not self._forks)
        return f"a process of job {stuck[0]} cannot be killed" if stuck else barren

    def on_time(self, now: float) -> None:
        self._memory.on_time(now)
        if now >= self._timers_at:
            self._timers_at = math.inf
            for job in list(self.by_key.values()):
                if job.due() <= now:
                    job.on_time(now)
                self._watch(job, now)
            self.on_child_exit(now)  # A job may have been waiting only for its herald.
        for _ in range(_FORKS_PER_TURN):
            if now < self._start_at():
                break
            self._start(self._queue.popleft(), now)

    def on_child_exit(self, now: float) -> None:
        self._reap(now)
        if not self._ending:
            return
        # The list is exact, since only reaping shortens it.
        children = set(map(int, processes.read(self._children_file).split()))
        for pid in children.difference(self._forks, self._orphans, self._memory.gauges):
            if not self._spares.owns(pid):
                self._place(pid)
        for job in sorted(self._ending, key=lambda job: job.parent is None):
            if job.orphans or job.steps or job.phase is Phase.ANNOUNCING:
                continue
            if self._confinement.vacate(job):
                self._ending.remove(job)
                self._finish(job, job.end())
            else:  # What is left is no child of ours, so its end will not be signalled.
                self._timers_at = min(self._timers_at, now + _VACATE_S)

    def _start(self, job: Job, now: float) -> None:
        try:
            self._confinement.enter(job)
            job.start(self._spares, now)
        except OSError as error:
            if error.errno in SHORTAGES:
                self._queue.appendleft(job)
                self._fork_at = now + _SHORTAGE_WAIT_S
            else:
                self._drop(job, End(job.launch.key, "refused", now_ms(), detail=_cause(error)), now)
            return
        if job.top:
            self._forks[job.top] = job
        self._memory.add(job, now)
        self._watch(job, now)

    def _watch(self, job: Job, now: float) -> None:
        """Call after anything that may have set a job's timer, forked its herald or stopped it."""
        self._timers_at = min(self._timers_at, job.due())
        if job.herald:
            self._forks[job.herald] = job
        if job.phase in (Phase.QUEUED, Phase.RUNNING):
            return
        if not job.top and job not in self._ending:  # A seat has no process whose exit would tell.
            self._ending.append(job)
            self._timers_at = now
        for step in list(job.steps):
            self._stop(step, None, not job.spares_steps, now)

    def _reap(self, now: float) -> None:
        while True:
            try:
                exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if not exited:
                return
            pid = exited.si_pid
            if not any(pid in known for known in (self._forks, self._orphans, self._memory.gauges)):
                if self._spares.owns(pid):
                    self._spares.on_exit(pid)
                else:
                    self._place(pid)  # Once it is reaped, nothing says whose CPU time it used.
            _, status, usage = os.wait4(pid, 0)
            if pid in self._memory.gauges:
                self._memory.on_gauge_exit(pid, usage, now)
            owners = [self._forks.pop(pid)] if pid in self._forks else self._orphans.pop(pid, [])
            for job in owners:
                if pid == job.top and job.status is None:
                    self._ending.append(job)
                job.on_exit(pid, status, usage, now)
                if pid == job.top:
                    self._memory.ask_kernel(job.parent or job, now)
                self._watch(job, now)

    def _place(self, pid: int) -> None:
        """Find a new orphan's job. If it could be of several, it dies and they all wait for it."""
        # A top process may have exited since the last reaping.
        jobs = [job for job in self.by_key.values() if job.top]
        session = processes.session(pid)
        owners = [job for job in jobs if session == job.top or pid in job.graced]
        owners = owners or [job for job in jobs if job.status is not None or _exited(job.top)]
        self._orphans[pid] = owners
        for job in owners:
            job.adopt(pid)
        if len(owners) != 1:
            for member in processes.family([pid]):
                processes.send(member, signal.SIGKILL)

    def _finish(self, job: Job, end: End) -> None:
        del self.by_key[end.key]
        self._confinement.leave(job)
        if job.parent:
            job.parent.steps.discard(job)
            self._timers_at = 0 if job.parent in self._ending else self._timers_at
        try:
            journal.append_end(job.launch.journal, end)
        except OSError as error:
            _complain(f"cannot record the end of {end.key}: {error}")
        self._report(end)


def _complain(text: str) -> None:
    """The log may be on the disk that is full."""
    try:  # noqa: SIM105 - contextlib would grow every fork.
        os.write(2, os.fsencode(f"keeper: {text}\n"))
    except OSError:
        pass


def _cause(error: OSError) -> str:
    return str(error if error.filename else error.strerror)


def _exited(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

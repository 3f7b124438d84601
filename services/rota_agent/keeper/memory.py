"""Noticing that an attempt, with its steps, is over its memory.

Where no cgroup does the counting, it takes two measures. The sum of resident sizes is cheap, and
never too low. Only when that is over the limit does a fork, the gauge, add up what the processes
really hold: that walks their page tables, and can wait for a lock as long as a mount hangs.
"""

import heapq
import itertools
import math
import os
import resource
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from rota_agent.keeper import cgroups, child, processes
from rota_agent.keeper.job import Job, Phase

_SOONEST_S, _LATEST_S = 0.5, 5
_GROWTH_PER_S = 2 << 30  # Bytes. A job is next looked at when it could have used up its room.
_REST = 100  # Times as long as a look took, so that all of them cost 1% of a core.
_GAUGE_REST = 20  # The same, for one job's gauge.
_TURN_S = 0.002  # Launches wait meanwhile.
_CONFIRM_S = 0.1
_RESULT_FD = 3
_PAGE = resource.getpagesize()


def resident(pids: Iterable[int]) -> int:
    sizes = (processes.read(f"/proc/{pid}/statm").split()[1:2] for pid in pids)
    return _PAGE * sum(int(size[0]) for size in sizes if size)


def parse_rollup(text: bytes) -> int:
    """A process's share of the bytes that no file backs, as the kernel could drop the others."""
    rows = (line.split() for line in text.splitlines())
    kib = {row[0]: int(row[1]) for row in rows if row[-1:] == [b"kB"]}
    if b"Pss_Anon:" in kib:
        return (kib[b"Pss_Anon:"] + kib.get(b"Pss_Shmem:", 0)) << 10
    return min(kib.get(b"Pss:", 0), kib.get(b"Anonymous:", 0)) << 10  # Before Linux 5.3.


def held(pids: Iterable[int]) -> int:
    own = (pid for pid in pids if not processes.borrows_memory(pid))
    return sum(parse_rollup(processes.read(f"/proc/{pid}/smaps_rollup")) for pid in own)


def _gauge(job: Job, result: int) -> NoReturn:
    try:
        os.dup2(result, _RESULT_FD)
        child.leave_keeper(_RESULT_FD + 1)
        # A process that exits during a pass hands its share to others, so it may count twice.
        if (used := held(job.payload())) > job.launch.memory_limit:
            time.sleep(_CONFIRM_S)
            used = min(used, held(job.payload()))
        os.eventfd_write(_RESULT_FD, used)
    finally:
        os._exit(0)


class MemoryWatch:
    """`on_excess` hears of a job that is over, and what to tell its user."""

    def __init__(self, on_excess: Callable[[Job, str, float], None]) -> None:
        self.gauges: dict[int, tuple[Job, int]] = {}  # By pid, with where its result will be.
        self._on_excess = on_excess
        self._agenda: list[tuple[float, int, Job]] = []  # A heap. Ended jobs drop out when due.
        self._serials = itertools.count()
        self._rested_at = 0.0

    def add(self, job: Job, now: float) -> None:
        if job.launch.memory_limit:
            self._plan(job, now + _SOONEST_S)

    def due(self) -> float:
        return max(self._agenda[0][0], self._rested_at) if self._agenda else math.inf

    def on_time(self, now: float) -> None:
        if self.due() > now:
            return
        began = time.thread_time()
        while self.due() <= now and time.thread_time() - began < _TURN_S:
            job = heapq.heappop(self._agenda)[2]
            if job.phase is Phase.RUNNING:
                try:
                    self._look(job, now)
                except OSError:  # Short of descriptors or processes.
                    self._plan(job, now + _SOONEST_S)
        self._rested_at = now + _REST * (time.thread_time() - began)

    def ask_kernel(self, job: Job, now: float) -> None:
        """Also called when a top process exits, since the kernel may have had a hand in it."""
        if job.kernel_limits_memory and (kills := cgroups.oom_kills(job.launch.cgroup)):
            self._on_excess(job, f"Detected {kills} oom-kill event(s) in job {job.id}", now)

    def on_gauge_exit(self, pid: int, usage: resource.struct_rusage, now: float) -> None:
        job, result = self.gauges.pop(pid)
        try:
            used = os.eventfd_read(result)
        except BlockingIOError:
            used = 0
        os.close(result)
        if used <= (limit := job.launch.memory_limit):
            rest_s = _GAUGE_REST * (usage.ru_utime + usage.ru_stime)
            self._plan(job, now + max(_pause_s(limit - used), rest_s))
        elif job.phase is Phase.RUNNING:
            text = f"Job {job.id} exceeded memory limit ({used} > {limit}), being killed"
            self._on_excess(job, text, now)

    def _look(self, job: Job, now: float) -> None:
        if job.kernel_limits_memory:
            self.ask_kernel(job, now)
            self._plan(job, now + 2 * _SOONEST_S)
        elif (room := job.launch.memory_limit - resident(job.payload())) >= 0:
            self._plan(job, now + _pause_s(room))
        else:
            result = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            try:
                self.gauges[os.fork() or _gauge(job, result)] = job, result
            except OSError:
                os.close(result)
                raise

    def _plan(self, job: Job, at: float) -> None:
        heapq.heappush(self._agenda, (at, next(self._serials), job))


def _pause_s(room: int) -> float:
    return min(max(room / _GROWTH_PER_S, _SOONEST_S), _LATEST_S)

"""Reading /proc. Any process may vanish at any moment."""

import os
import re
import time

from rota_agent.keeper.processes import GONE, Process, children
from rota_agent.usage.arithmetic import Counters, Family, Identity, Machine, Stalls

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_KIB = os.sysconf("SC_PAGE_SIZE") // 1024
_CHUNK = 4096  # Holds a whole stat or pressure file.
_CPU_LINE = re.compile(rb"^cpu\d", re.MULTILINE)
_MEMORY = re.compile(rb"^Mem(?:Total|Available): +(\d+)", re.MULTILINE)
_STALL = re.compile(rb"some .* total=(\d+)")


def _read(path: str, whole: bool = False) -> bytes:
    """Empty if the process is gone, or hidden. File objects would double a sample's cost."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            data = os.read(fd, _CHUNK)
            while whole and data and (more := os.read(fd, 16 * _CHUNK)):
                data += more
            return data
        finally:
            os.close(fd)
    except (*GONE, PermissionError):
        return b""


def machine(root: str = "/proc") -> Machine:
    """Raises ValueError if the files are not as Linux writes them."""
    stat = _read(f"{root}/stat", whole=True)
    user, nice, system, idle, iowait, irq, softirq, steal = map(int, stat.split(None, 9)[1:9])
    memory, available = map(int, _MEMORY.findall(_read(f"{root}/meminfo")))
    return Machine(
        cpus=len(_CPU_LINE.findall(stat)),
        busy=user + nice + system + irq + softirq,  # Guests' time is part of the first two.
        idle=idle + iowait + steal,
        memory_kib=memory,
        available_kib=available,
        stalls=stalls(root),
    )


def stalls(root: str = "/proc") -> Stalls:
    """Never blocks, unlike what reads a process."""
    cpu_us, memory_us = (_stall(f"{root}/pressure/{name}") for name in ("cpu", "memory"))
    return Stalls(time.monotonic(), cpu_us, memory_us)


def _stall(path: str) -> int | None:
    try:
        found = _STALL.match(_read(path))
    except OSError:  # PSI is built in, but switched off.
        return None
    return int(found[1]) if found else None


def family(top: Process, known: Family) -> Family:
    """Parents are read before their children, so that none is seen both alive and as reaped.

    Those in `known` are asked for by pid, since a list of children can skip one while others exit.
    """
    # Each with the latest tick at which it can have begun, if its pid could have been reused.
    queue: list[tuple[int, int | None, int]] = [
        (pid, began, one.task) for (pid, began), one in known.items()
    ] or [(top.pid, top.tick, 0)]
    queued = {pid for pid, _, _ in queue}
    found: dict[Identity, Counters] = {}
    for pid, latest, task in queue:
        # The command's name, which comes first, may hold anything.
        stat = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 22)
        if not stat or stat[0] == b"X":  # Being reaped: its time may already have moved.
            continue
        began = int(stat[19])
        if latest is not None and began > latest:
            continue
        user, system, reaped_user, reaped_system = map(int, stat[11:15])
        rss_kib = int(stat[21]) * _PAGE_KIB
        found[pid, began] = Counters(user, system, reaped_user, reaped_system, rss_kib, task)
        for child in _children(pid, threads=int(stat[17])):
            if child not in queued:
                queued.add(child)
                queue.append((child, None, task or child))
    return found


def _children(pid: int, threads: int) -> list[int]:
    if threads > 1:
        return children(pid)
    return list(map(int, _read(f"/proc/{pid}/task/{pid}/children", whole=True).split()))

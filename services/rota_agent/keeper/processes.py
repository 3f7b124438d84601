"""Finding and signalling processes through /proc. Any of them may vanish at any moment."""

import errno
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x40
GONE = (FileNotFoundError, ProcessLookupError)
SHORTAGES = frozenset({errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE})


class Process(NamedTuple):
    """Pids are reused: this is the one that had `pid` at `tick`, in clock ticks since boot."""

    pid: int
    tick: int

    @classmethod
    def now(cls, pid: int) -> "Process":
        return cls(pid, int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_S))

    def alive(self) -> bool:
        if not (stat := _stat(self.pid)):
            return False
        state, threads, started = stat[0], int(stat[17]), int(stat[19])
        # The main thread may be a zombie while others run.
        return started <= self.tick and (state not in b"ZX" or threads > 1)


def _stat(pid: int) -> list[bytes]:
    """The fields after the command's name, which may hold anything."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def read(path: str) -> bytes:
    """Empty if the process is gone, or hidden from us."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (*GONE, PermissionError):
        return b""


def has_yet_to_exec(pid: int) -> bool:
    stat = _stat(pid)
    return bool(stat and int(stat[6]) & _PF_FORKNOEXEC)


def borrows_memory(pid: int) -> bool:
    """Between vfork and exec, when /proc shows all of its parent's pages as its own too."""
    stat = _stat(pid)
    if not (stat and int(stat[6]) & _PF_FORKNOEXEC):
        return False
    # After a true fork the two differ, as the child has yet to map the pages of files.
    return read(f"/proc/{pid}/statm") == read(f"/proc/{int(stat[1])}/statm")


def children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except (*GONE, PermissionError):
        return []
    lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for text in lists for child in text.split()]


def family(roots: Iterable[int]) -> list[int]:
    """The roots and all their descendants, parents first."""
    found = list(roots)
    seen = set(found)
    for pid in found:
        new = [child for child in children(pid) if child not in seen]
        seen.update(new)
        found += new
    return found


def session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


def send(pid: int, number: int) -> None:
    try:  # noqa: SIM105 - contextlib would grow every fork.
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def send_all(pids: list[int], number: int, group: int) -> None:
    """Signal each of `pids` once. Those in `group` get it in one step, which no fork escapes."""
    grouped = set()
    for pid in pids:
        try:
            if os.getpgid(pid) == group:
                grouped.add(pid)
        except ProcessLookupError:
            continue
    if grouped:  # Otherwise the group's number may be someone else's by now.
        send(-group, number)
    for pid in pids:
        if pid not in grouped:
            send(pid, number)

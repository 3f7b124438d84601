"""Processes that wait to become a job's first, so that a launch costs no fork.

A *lender* is a fork of the keeper that does nothing but make *spares*, one after another. A spare
is the keeper's child, and runs in the lender's memory (see `vfork`). It tells the keeper its pid,
waits for a launch, and then does just what a fork would. Its exec frees the lender for the next.

They exist only during a burst of launches, since each lender adds one to the load average. Nothing
depends on them: a lender whose spare hangs or fails is replaced, and with none the keeper forks.
"""

import fcntl
import math
import os
import select
import signal
import socket
import sys
from collections import deque
from collections.abc import Container
from typing import NoReturn

from rota_agent.keeper import accounts, child, libc, processes, protocol, vfork
from rota_agent.keeper.protocol import Launch

_LENDERS = 2 if vfork.SUPPORTED else 0
_PATIENCE_S = 0.05  # For the next spare. Beyond it, files are slow, and forks wait side by side.
_REPLACE_S = 1
BURST = 16  # So many launches within _LULL_S call for spares, and none within it ends them.
_LULL_S = 3
_LAUNCH_BYTES = 128 << 10
_CHANNEL_FD, _LOCK_FD = 3, 4
_INT_BYTES = 4
_CLOSED = (b"0", b"2")  # Values of fs.suid_dumpable.


class _Lender:
    def __init__(self, lock_fd: int, now: float) -> None:
        self.spare = 0
        self.busy_since = now
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                self.pid = os.fork() or _lend(theirs.fileno(), lock_fd)
            except OSError:
                self.channel.close()
                raise
        self.channel.setblocking(False)

    def hear(self) -> bool:
        """False once it is gone."""
        try:
            self.spare = int.from_bytes(self.channel.recv(_INT_BYTES))
        except BlockingIOError:
            return True
        except OSError:
            return False
        return bool(self.spare)


class Spares:
    def __init__(self, lock_fd: int, poll: select.epoll) -> None:
        self._lock_fd = lock_fd
        self._poll = poll
        self._lenders: list[_Lender] = []
        self._session = os.getsid(0)
        self._launched_at = deque([-math.inf] * BURST, BURST)
        self._replace_at = 0.0

    def ready_at(self) -> float:
        """Until then, a spare is worth waiting for."""
        if any(lender.spare for lender in self._lenders):
            return 0
        return max((lender.busy_since + _PATIENCE_S for lender in self._lenders), default=0)

    def start(self, launch: Launch, journal_fd: int, now: float) -> int:
        """The pid of the job's first process."""
        self._launched_at.append(now)
        if now >= self._replace_at and now - self._launched_at[0] < _LULL_S:
            self._replace(now)
        lender = next((lender for lender in self._lenders if lender.spare), None)
        if lender and not _is_open_to(launch.uid) and _send(lender.channel, launch, journal_fd):
            pid, lender.spare, lender.busy_since = lender.spare, 0, now
            return pid
        return os.fork() or child.execute(child.prepare(launch, journal_fd))

    def end_burst(self, now: float) -> None:
        while self._lenders and now - self._launched_at[-1] > _LULL_S:
            self._retire(self._lenders[0])

    def hear(self, readable: Container[int]) -> None:
        for lender in list(self._lenders):
            if lender.channel.fileno() in readable and not lender.hear():
                self._retire(lender)

    def owns(self, pid: int) -> bool:
        """Of a child that is no job's first process. All that a job starts is in other sessions."""
        return processes.session(pid) == self._session

    def on_exit(self, pid: int) -> None:
        """Call before reaping it."""
        for lender in list(self._lenders):
            if not lender.hear() or pid in (lender.pid, lender.spare):
                self._retire(lender)

    def _replace(self, now: float) -> None:
        self._replace_at = now + _REPLACE_S
        for lender in list(self._lenders):
            if not lender.spare and now - lender.busy_since > _REPLACE_S:
                self._retire(lender)
        while len(self._lenders) < _LENDERS:
            try:
                lender = _Lender(self._lock_fd, now)
            except OSError:
                return
            self._lenders.append(lender)
            self._poll.register(lender.channel, select.EPOLLIN)

    def _retire(self, lender: _Lender) -> None:
        """A spare that has its launch keeps the memory and goes on. One that has none exits."""
        self._lenders.remove(lender)
        self._poll.unregister(lender.channel)
        lender.channel.close()
        processes.send(lender.pid, signal.SIGKILL)


def _is_open_to(uid: int) -> bool:
    """Whether the kernel would let a job's user debug the spare, and so write to root's memory."""
    return uid != os.geteuid() and processes.read("/proc/sys/fs/suid_dumpable")[:1] not in _CLOSED


def _send(channel: socket.socket, launch: Launch, journal_fd: int) -> bool:
    message = protocol.encode(launch)
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, journal_fd.to_bytes(_INT_BYTES, sys.byteorder)
    try:
        return len(message) <= _LAUNCH_BYTES and bool(channel.sendmsg([message], [rights]))
    except OSError:
        return False


def _lend(channel_fd: int, lock_fd: int) -> NoReturn:
    try:
        child.die_with_parent()  # Or, asleep behind a hung spare, it would keep the keeper's lock.
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        lock_fd = fcntl.fcntl(lock_fd, fcntl.F_DUPFD, _LOCK_FD + 1)
        os.dup2(channel_fd, _CHANNEL_FD)
        os.dup2(lock_fd, _LOCK_FD)
        libc.close_from(_LOCK_FD + 1)
        channel, recent = socket.socket(fileno=_CHANNEL_FD), accounts.Recent()
        buffer = bytearray(_LAUNCH_BYTES)

        def be_spare() -> child.Program:
            try:
                channel.send(os.getpid().to_bytes(_INT_BYTES))
                size, (rights,), *_ = channel.recvmsg_into([buffer], socket.CMSG_SPACE(_INT_BYTES))
                (launch,) = protocol.take_messages(buffer[:size])
                assert isinstance(launch, Launch)
            except BaseException:  # The keeper has hung up, or else takes this for a job's end.
                child.give_up()
            return child.prepare(launch, int.from_bytes(rights[2], sys.byteorder), recent.look_up)

        spares = vfork.Vfork(be_spare, child.execute)
        while True:
            spares.run()
    finally:
        os._exit(1)

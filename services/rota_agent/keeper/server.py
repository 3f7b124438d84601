"""The keeper's loop. It serves one agent at a time, never waits for it, and exits once it has
neither an agent nor a job. TERM means that the host is going down: it ends its jobs, and exits."""

import math
import os
import select
import signal
import socket
import time

from rota_agent.keeper import child, libc, protocol
from rota_agent.keeper.jobs import Jobs
from rota_agent.keeper.processes import Process
from rota_agent.keeper.spares import Spares

_READ_BYTES = 1 << 16
_EVENTS = 16
_MOST_READS = 64  # In search of a later Fence.


class Server:
    def __init__(self, listener: socket.socket, exits: int, lock_fd: int) -> None:
        self._listener = listener
        self._exits = exits  # Readable after SIGCHLD.
        self._poll = select.epoll()
        self._poll.register(exits, select.EPOLLIN)
        self._poll.register(listener, select.EPOLLIN)
        self._term = libc.signal_fd(signal.SIGTERM)  # A handler would be the forks' too.
        self._poll.register(self._term, select.EPOLLIN)
        self._halting = False
        self._fence_at = math.inf
        self._waker = libc.Waker()
        self._spares = Spares(lock_fd, self._poll)
        self._jobs = Jobs(self._spares, self._say)
        self._agent: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._health_at = self._turned_at = 0.0

    def run(self) -> None:
        self._accept()  # The agent connects before it starts a keeper.
        while (self._agent and not self._halting) or self._jobs.by_key:
            readable = self._wait(time.monotonic())
            now = self._turned_at = time.monotonic()
            self._spares.hear(readable)
            # These come before the reaping, since a job may have exited for the same reason.
            if self._term in readable:
                self._halt(now)
            if now >= self._fence_at:
                self._fence(now)
            if self._exits in readable:
                os.read(self._exits, _READ_BYTES)
                self._jobs.on_child_exit(now)
            if self._listener.fileno() in readable:
                self._accept()
            elif self._agent and self._agent.fileno() in readable:
                self._receive(now)
                if now >= self._fence_at:  # Before what has just come is started.
                    self._fence(now)
            if now >= self._health_at:
                self._health_at = now + protocol.HEALTH_S
                self._spares.end_burst(now)
                if not self._outbox:
                    self._say(protocol.Health(self._jobs.fault(now)))
            self._jobs.on_time(now)
            self._flush()

    def _halt(self, now: float) -> None:
        self._halting = True
        self._poll.unregister(self._term)
        self._jobs.fail([*self._jobs.by_key.values()], protocol.SHUT_DOWN, False, now)

    def _fence(self, now: float) -> None:
        for _ in range(_MOST_READS):  # It may be we who were held up, and not the agent.
            if not self._receive(now):
                break
        if now >= self._fence_at:
            doomed = [job for job in self._jobs.by_key.values() if job.launch.requeueable]
            self._jobs.fail(doomed, protocol.CUT_OFF, True, now)
            self._waker.set(self._fence_at if doomed else None)

    def _wait(self, now: float) -> set[int]:
        if self._agent:
            # Launches wait in the socket and not on the heap, which every fork copies.
            reading = 0 if self._jobs.is_starting(now) else select.EPOLLIN
            self._poll.modify(self._agent, reading | (select.EPOLLOUT if self._outbox else 0))
        fence_at = self._fence_at if self._fence_at > self._turned_at else math.inf
        wait_s = max(min(self._jobs.due(), self._health_at, fence_at) - now, 0)
        return {fd for fd, events in self._poll.poll(wait_s, _EVENTS) if events & ~select.EPOLLOUT}

    def _accept(self) -> None:
        """Whatever the previous agent sent and we have not read is dropped, as Hello promises."""
        try:
            agent, _ = self._listener.accept()
        except OSError:
            return
        self._hang_up()
        agent.setblocking(False)
        self._poll.register(agent, select.EPOLLIN)
        self._agent = agent
        self._say(protocol.Hello(tuple(self._jobs.by_key)))
        self._health_at = 0

    def _receive(self, now: float) -> bool:
        """Whether there was anything to read."""
        try:
            data = self._agent.recv(_READ_BYTES) if self._agent else b""
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._hang_up()
        self._inbox += data
        for message in protocol.take_messages(self._inbox):
            match message:
                case protocol.Fence(at):
                    self._fence_at = at
                    self._waker.set(at if at < math.inf else None)
                case protocol.Launch() if self._halting:
                    pass  # Its journal shows the agent that it never arrived.
                case _:
                    self._jobs.obey(message, now)
        return bool(data)

    def _say(self, message: protocol.Message) -> None:
        if self._agent:
            self._outbox += protocol.encode(message)

    def _flush(self) -> None:
        if self._agent and self._outbox:
            try:
                del self._outbox[: self._agent.send(self._outbox)]
            except BlockingIOError:
                pass
            except OSError:
                self._hang_up()

    def _hang_up(self) -> None:
        if self._agent:
            self._poll.unregister(self._agent)
            self._agent.close()
        self._agent = None
        self._inbox.clear()
        self._outbox.clear()


def _reset_signals() -> int:
    """Once here and not in every fork: exec resets a caught signal, but not an ignored one."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return readable


def main(lock_fd: int, listener_fd: int) -> None:
    """The lock is held for life, and its file says who holds it."""
    os.pwrite(lock_fd, b"%10d %20d\n" % Process.now(os.getpid()), 0)
    child.adopt_orphans()
    listener = socket.socket(fileno=listener_fd)
    listener.setblocking(False)
    Server(listener, _reset_signals(), lock_fd).run()

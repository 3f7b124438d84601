"""The client for programs without an event loop. AsyncClient describes each method."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from rota.api import v1
from rota.sdk.asynchronous import AsyncClient
from rota.sdk.requests import JobId, Option, Script, Variables, job_request, listed
from rota.sdk.session import accepted
from rota.sdk.transports import Address, StrPath

T = TypeVar("T")


class _Runner:
    """An AsyncClient on a thread of its own, where it answers NATS's pings between calls."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._pid = os.getpid()
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._serve, name="rota.Client", daemon=True)
        self.thread.start()

    @property
    def usable(self) -> bool:
        """A forked child has the objects, but not the thread."""
        return self._pid == os.getpid()

    def __call__(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def stop(self) -> None:
        if self.usable:
            self._loop.call_soon_threadsafe(self._stop.set)

    def _serve(self) -> None:
        async def until_stopped() -> None:
            async with self.client:
                await self._stop.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_stopped())


class Client:
    """With no arguments, it acts for this process's user through the local socket.

    A publisher passes `config`, or `nats_urls`, `publisher` and `password`. A request that meets an
    outage or a rate limit is repeated for `patience` seconds: by default for a minute, but for ever
    inside a job and in `wait`. Any refusal is a RotaError.
    Threads may share a client, and a forked child may go on using it.
    """

    def __init__(self, *, patience: float | None = None, **address: Unpack[Address]) -> None:
        self._new = partial(AsyncClient, patience=patience, **address)
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()
        self._runner.thread.join()

    def submit(
        self,
        script: Script = "",
        *,
        idempotency_key: str | None = None,
        user: str | None = None,
        arguments: Iterable[StrPath] = (),
        environment: Variables | None = None,
        **options: Option,
    ) -> int:
        """Submit a script's text, or a Path, with sbatch's long options. Returns the job's id."""
        job = job_request(
            script, options, arguments, environment, user=user, idempotency_key=idempotency_key
        )
        return accepted(self._run(self._run.client._send(job)))

    def job(self, job_id: JobId) -> v1.Job:
        """A job, a task such as "7_3", or an array as a whole, however long ago it ended."""
        return self._run(self._run.client.job(job_id))

    def wait(self, job_id: JobId, timeout: float | None = None) -> v1.Job:
        """The job once it has ended, in whatever state. Raises TimeoutError, and leaves it be."""
        return self._run(self._run.client.wait(job_id, timeout))

    def cancel(self, job_id: JobId | Iterable[JobId], *more: JobId) -> None:
        """Cancels all that it can, and raises for the first that is unknown or another's."""
        self._run(self._run.client.cancel(listed(job_id), *more))

    def jobs(
        self,
        job_ids: Iterable[JobId] | None = None,
        *,
        states: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
        user: str | None = None,
    ) -> list[v1.Job]:
        """Your jobs that wait, run, or have ended within MinJobAge."""
        job_ids, states, names = _read(job_ids), _read(states), _read(names)
        return self._run(self._run.client.jobs(job_ids, states=states, names=names, user=user))

    def cursor(self) -> str:
        """That of the present: `events` after it has all that happens from now on."""
        return self._run(self._run.client.cursor())

    def events(
        self,
        after: str | None = None,
        *,
        job_ids: Iterable[int] | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> Iterator[v1.Event]:
        """What happens to your jobs after a cursor, or "now", or else from the oldest event kept.

        It ends only if `timeout` seconds have passed and it has reached the present.
        """
        after = self.cursor() if after == v1.NOW else after
        events = self._run.client.events(after, job_ids=_read(job_ids), user=user, timeout=timeout)
        return self._each(events)

    def _each(self, events: AsyncIterator[v1.Event]) -> Iterator[v1.Event]:
        while event := self._run(_next(events)):
            yield event

    @property
    def _run(self) -> _Runner:
        if not self._stop.alive:
            raise RuntimeError("the client is closed")
        if not self._runner.usable:
            self._start()
        return self._runner

    def _start(self) -> None:
        self._runner = _Runner(self._new())
        self._stop = weakref.finalize(self, self._runner.stop)
        self._stop.atexit = False


def _read(items: Iterable[Any] | None) -> list[Any] | None:
    """In the caller's thread: a generator may block, or call this client and so wait for itself."""
    return None if items is None else listed(items)


async def _next(events: AsyncIterator[v1.Event]) -> v1.Event | None:
    return await anext(events, None)

"""The client. `blocking` only waits for it."""

import asyncio
import math
import time
import warnings
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Self, Unpack

from rota.api import v1
from rota.api.events import OLDEST
from rota.sdk import requests
from rota.sdk.requests import JobId, Option, Script, checked
from rota.sdk.session import Session, raised
from rota.sdk.transports import Address, StrPath, transport_to

PATIENCE_S = 60
_SHORTEST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 2
_LAST_LOOK_S = 2  # What `wait` allows one query, however little of its time is left.
_LONG_POLL_S = 2  # Less than any agent waits for an answer.


class AsyncClient:
    """With no arguments, it acts for this process's user through the local socket.

    A publisher passes `config`, or `nats_urls`, `publisher` and `password`. A request that meets an
    outage or a rate limit is repeated for `patience` seconds. Any refusal is a RotaError.
    """

    def __init__(self, *, patience: float = PATIENCE_S, **address: Unpack[Address]) -> None:
        self._session = Session(transport_to(**address), patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def submit(
        self,
        script: Script = "",
        *,
        idempotency_key: str | None = None,
        user: str | None = None,
        arguments: Iterable[StrPath] = (),
        environment: Mapping[str, str] | None = None,
        **options: Option,
    ) -> int:
        """Submit a script's text, or a Path, with sbatch's long options. Returns the job's id."""
        fields = {"idempotency_key": idempotency_key, "environment": dict(environment or {})}
        job = requests.job_request(script, options, arguments, user=user, **fields)
        outcome = await self._session.submit(job)
        if outcome.error:
            raise raised(outcome.error)
        for text in outcome.warnings:
            warnings.warn(text, stacklevel=2)
        assert outcome.job_id
        return outcome.job_id

    async def job(self, job_id: JobId) -> v1.Job:
        """A job, a task such as "7_3", or an array as a whole, however long ago it ended."""
        return await self._session.ask("job", checked(v1.GetJob, job_id=job_id), v1.Job)

    async def wait(self, job_id: JobId, timeout: float | None = None) -> v1.Job:
        """The job once it has ended, in whatever state. Raises TimeoutError, and leaves it be."""
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        state = "not to be reached"
        try:
            while True:
                left = max(deadline - time.monotonic(), _LAST_LOOK_S)
                job = await asyncio.wait_for(self.job(job_id), None if left == math.inf else left)
                if job.ended:
                    return job
                state = f"{job.state} ({job.reason})" if job.reason else job.state
                if (now := time.monotonic()) >= deadline:
                    raise TimeoutError
                # The news is then late by a tenth of the wait at most.
                pause = max((now - began) / 10, _SHORTEST_PAUSE_S)
                await asyncio.sleep(min(pause, _LONGEST_PAUSE_S, deadline - now))
        except TimeoutError:
            raise TimeoutError(f"job {job_id} is still {state} after {timeout} s") from None

    async def cancel(self, job_id: JobId, *more: JobId) -> None:
        """Cancels all that it can, and raises for the first that is unknown or another's."""
        body = checked(v1.Cancel, job_ids=[job_id, *more])
        if failures := (await self._session.ask("cancel", body, v1.Cancelled)).failures:
            error = raised(failures[0].error)
            error.add_note(f"not cancelled: {', '.join(one.job_id for one in failures)}")
            raise error

    async def jobs(
        self,
        job_ids: Iterable[JobId] | None = None,
        *,
        states: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
        user: str | None = None,
    ) -> list[v1.Job]:
        """Your jobs that wait, run, or have ended within MinJobAge."""
        wanted = {"job_ids": _listed(job_ids), "states": _listed(states), "names": _listed(names)}
        if [] in wanted.values():
            return []
        found: list[v1.Job] = []
        after = None
        while True:
            body = checked(v1.ListJobs, user=user, after=after, **wanted)
            page = await self._session.ask("jobs", body, v1.Jobs)
            found += page.jobs
            if (after := page.next) is None:
                return found

    async def events(
        self,
        after: str | None = None,
        *,
        job_ids: Iterable[int] | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[v1.Event]:
        """What happens to your jobs after a cursor, or "now", or else from the oldest event kept.

        It ends only if `timeout` seconds have passed and it has reached the present.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        cursor, wanted = after or OLDEST, _listed(job_ids)
        while True:
            wait_s = min(max(deadline - time.monotonic(), 0), _LONG_POLL_S)
            body = checked(v1.ListEvents, after=cursor, job_ids=wanted, user=user, wait_s=wait_s)
            page = await self._session.ask("events", body, v1.Events)
            for event in page.events:
                yield event
            if not page.more and time.monotonic() >= deadline:
                return
            cursor = page.cursor


def _listed(items: Iterable[object] | None) -> list[object] | None:
    """One string is one item, and not its letters."""
    if isinstance(items, str | int):
        return [items]
    return None if items is None else list(items)

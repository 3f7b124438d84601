"""sbatch --wait."""

from __future__ import annotations

import time

from rota.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.api.jobs import JobView
    from rota.client.local import LocalClient

_UNFINISHED = ("PENDING", "RUNNING", "COMPLETING")
_FIELDS = ["id", "state", "exit_code"]
_SHORTEST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 5


def wait(client: LocalClient, job_id: int) -> int:
    """The job's exit status once it has ended; of an array, the highest."""
    query = {"filter": {"jobs": [{"id": job_id}]}, "fields": _FIELDS}
    statuses: dict[int, int] = {}  # Kept across polls, as early tasks may age out before the last.
    began = time.monotonic()
    while True:
        jobs: list[JobView] = list(client.rows("jobs", query))
        if not jobs:
            raise RotaError("not_found", "Invalid job id specified")
        statuses |= {job["id"]: exit_status(job) for job in jobs}
        if not any(job["state"] in _UNFINISHED for job in jobs):
            return max(statuses.values())
        # The news is then late by a tenth of the wait at most.
        pause = (time.monotonic() - began) / 10
        time.sleep(min(max(pause, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))


def exit_status(job: JobView) -> int:
    """A job that was cancelled, killed or out of time has failed, whatever its script returned."""
    if job["state"] in (*_UNFINISHED, "COMPLETED"):
        return 0
    return job["exit_code"] or 1

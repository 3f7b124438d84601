"""As in Slurm, a dependency that is met or has failed stays so when the parent is requeued.

Dependencies are otherwise derived from their parents' records, which a requeue resets. So just
before one, the answers that it would change are written into the jobs that wait.
"""

import secrets
from collections.abc import Iterable

from rota.errors import RotaError
from rota.model import dependencies, tasks
from rota.model.cluster import Cluster
from rota.model.job import Job
from rota.service.process import now_ms
from rota.store import jobs
from rota_submit.context import Context

_PASSES = 50


async def before_requeue(context: Context, requeued: Iterable[Job]) -> None:
    """A pass takes from each record one set of tasks whose answers are alike."""
    parents = {parent for job in requeued for parent in (job.id, job.status.array_id) if parent}
    for _ in range(_PASSES):
        cluster = context.cluster
        waiting = (cluster.jobs[job_id] for job_id in cluster.dependents.of(parents))
        changes = [one for job in waiting if (one := _settlement(job, parents, cluster))]
        if not changes:
            return
        await jobs.change(context.store, secrets.token_hex(8), changes)
        await context.catch_up()
    raise RotaError("unavailable", "the jobs that depend on it keep changing")


def _settlement(job: Job, parents: set[int], cluster: Cluster) -> jobs.Change | None:
    if job.status.hold:  # Slurm does not look at its dependency, so it sees the next run.
        return None
    chosen, dependency = dependencies.settled(job, parents, cluster, now_ms())
    if dependency is None:
        return None
    split = tasks.split(job.status.tasks, chosen)
    return jobs.Change("update", job.id, split, version=job.status.version, dependency=dependency)

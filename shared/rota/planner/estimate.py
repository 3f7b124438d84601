"""When a job that is not yet submitted would start."""

from rota.limits import UNLIMITED
from rota.model.cluster import Cluster
from rota.model.job import Job, Spec
from rota.model.resources import Allocation
from rota.planner.fleet import Fleet
from rota.planner.state import placers_for

_YEAR_MINUTES = 365 * 24 * 60  # What Slurm assumes of a job without a limit.


def latest_end(job: Job) -> int:
    """When a started job reaches its time limit."""
    allocation = job.status.allocation
    limit = job.spec.time_limit or (allocation.time_limit if allocation else UNLIMITED)
    return job.status.started_at + 60_000 * (_YEAR_MINUTES if limit == UNLIMITED else limit)


def estimate(spec: Spec, cluster: Cluster, fleet: Fleet, now: int) -> tuple[int, Allocation] | None:
    """Running jobs are taken to use all their time. Waiting jobs are not counted."""
    placers = placers_for(spec, cluster, fleet)
    available = fleet.mask(name for name, node in cluster.nodes.items() if node.available)
    active = [cluster.jobs[id_] for id_ in set().union(*cluster.on_node.values())]
    ends = [(latest_end(job), job.status.allocation) for job in active if job.status.allocation]
    ends.sort(key=lambda end: -end[0])
    free = fleet.idle.copy()
    for _, allocation in ends:
        free.book(allocation)

    start = max(now, spec.begin)
    while True:
        while ends and ends[-1][0] <= start:
            free.book(ends.pop()[1], -1)
        if all(free.licenses.get(name, 0) >= count for name, count in spec.request.licenses):
            for placer in placers:
                if found := placer.place(free, available):
                    return start, found
        if not ends:
            return None
        start = ends[-1][0]

"""Giving each attempt CPUs of its own and a cgroup, and taking them back. Steps get their job's."""

from itertools import islice

from rota_agent.keeper import cgroups
from rota_agent.keeper.job import Job

_STEPD_BYTES = 32 << 20  # stepd shares the job's cgroup, and is not the job's to pay for.

Unit = tuple[int, ...]  # One CPU as the site counts them: a thread, or all threads of a core.


class Confinement:
    def __init__(self) -> None:
        self._units: dict[Job, tuple[Unit, ...]] = {}
        self._taken: set[Unit] = set()
        self._most_steps: dict[Job, int] = {}

    def enter(self, job: Job) -> None:
        """Before its fork. May be repeated after an OSError."""
        if job.parent:
            own = job.parent.launch
            job.launch = job.launch._replace(cpu_pool=own.cpu_pool, cgroup=own.cgroup)
            self._make_room(job.parent)
            return
        if job.launch.cpu_pool and job not in self._units:
            self._bind(job)
        if job.launch.cgroup:
            cgroups.create(job.launch)

    def vacate(self, job: Job) -> bool:
        """False while something is left in its cgroup."""
        return bool(job.parent or not job.launch.cgroup or cgroups.remove(job.launch.cgroup))

    def leave(self, job: Job) -> None:
        self._taken.difference_update(self._units.pop(job, ()))
        self._most_steps.pop(job, None)

    def _bind(self, job: Job) -> None:
        """Too few are free only while a stray is dying, or after the site changed. A job that may
        use them all for once is better than one squeezed into too few for life."""
        launch = job.launch
        free = (unit for unit in launch.cpu_pool if unit not in self._taken)
        if len(units := tuple(islice(free, launch.cpus))) == launch.cpus:
            self._units[job] = units
            self._taken.update(units)
            job.launch = launch._replace(cpu_pool=units)

    def _make_room(self, job: Job) -> None:
        """The limit is never lowered again, which could kill the job."""
        launch, steps = job.launch, len(job.steps)
        if job.kernel_limits_memory and steps > self._most_steps.get(job, 0):
            limit = launch.memory_limit + steps * _STEPD_BYTES
            cgroups.write(launch.cgroup, "memory.max", str(limit))
            self._most_steps[job] = steps

"""An array as a whole, summed up from the records that stand for its tasks."""

from dataclasses import dataclass, field

from rota.model.job import Job
from rota.model.states import ACTIVE, State
from rota.model.tasks import to_mask


@dataclass(slots=True)
class ArrayState:
    """Sets of tasks as bit masks. A task in none of them has succeeded, or never existed."""

    records: set[int] = field(default_factory=set)
    waiting: set[int] = field(default_factory=set)  # The records that are pending.
    by_task: dict[int, int] = field(default_factory=dict)  # Index -> record, for single tasks.
    pending: int = 0
    active: int = 0
    failed_on_record: int = 0
    failed_and_purged: int = 0

    @property
    def failed(self) -> int:
        return self.failed_on_record | self.failed_and_purged

    def add(self, job: Job) -> None:
        self._toggle(job)
        self.records.add(job.id)
        if job.status.state is State.PENDING:
            self.waiting.add(job.id)
        if job.task is not None:
            self.by_task[job.task] = job.id

    def remove(self, job: Job) -> None:
        self._toggle(job)
        self.records.discard(job.id)
        self.waiting.discard(job.id)
        if job.task is not None:
            self.by_task.pop(job.task, None)

    def _toggle(self, job: Job) -> None:
        # Midway through a split two records claim the same task. XOR comes out right in any order.
        state, mask = job.status.state, to_mask(job.status.tasks)
        if state is State.PENDING:
            self.pending ^= mask
        elif state in ACTIVE:
            self.active ^= mask
        elif state is not State.COMPLETED:
            self.failed_on_record ^= mask

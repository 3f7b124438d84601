"""What the planner asks of the store. Each names the version of the job that it was made for."""

from rota.model.record import Record
from rota.model.resources import Allocation
from rota.model.tasks import Split


class Start(Record, frozen=True):
    id: int
    version: int
    allocation: Allocation
    task: int | None = None


class Cancel(Record, frozen=True):
    """For a dependency that can never be met."""

    id: int
    version: int
    split: Split | None = None

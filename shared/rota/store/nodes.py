"""Writing what agents and administrators say about nodes."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from rota.model.job import Job, Spec, Usage
from rota.model.node import NodeStatus
from rota.model.record import Record
from rota.model.states import State
from rota.store import keys
from rota.store.connection import Store


class Ending(Record, frozen=True):
    job: int
    attempt: int
    state: State  # PENDING: it never ran. A stop that was ordered overrides this.
    ended_at: int
    exit_code: int = 0
    exit_signal: int = 0
    reason: str = ""
    detail: str = ""
    usage: Usage | None = None
    step: str = ""


class Seat(Record, frozen=True):
    job: int
    attempt: int


class Beat(Record, frozen=True):
    node: str
    incarnation: str
    booted_at: int
    held: dict[int, int]  # Job -> version.
    endings: list[Ending]
    fault: str = ""
    containment: str = ""
    hold: str = ""
    sample: str = ""  # As JSON, which Lua stores unread.
    sample_age_ms: int = 0
    seated: tuple[Seat, ...] = ()


class Posted(Record, frozen=True):
    job: int
    done: dict[str, bool]  # Running steps that this node has finished with.


class Difference(Record, frozen=True):
    """Between what a node holds and what it should."""

    runs: list[Posted]
    strays: list[int]
    more: bool


class Synced(Record, frozen=True):
    site_version: int
    nodes: list[Difference | None]  # None: the site has no such node.
    jobs: list[Job]  # Those that the differences name.
    woken: list[str]  # Nodes for which these beats have made news.


class Update(Record, frozen=True):
    request: str
    nodes: list[str]
    user: str
    action: Literal["DRAIN", "UNDRAIN", "DOWN", "RESUME"] | None = None
    reason: str = ""


async def sync(store: Store, beats: Sequence[Beat]) -> Synced:
    return await store.write("sync", beats, Synced)


async def sweep(store: Store, silence_s: float, alive: Iterable[str] = ()) -> list[NodeStatus]:
    """Close nodes that are silent, and fail those that stay so. Call it every second.

    Those in `alive` sent heartbeats for which there was no time.
    """
    arguments = {"silence_ms": int(1000 * silence_s), "alive": list(alive)}
    return await store.write("sweep", arguments, list[NodeStatus])


async def update(store: Store, change: Update) -> None:
    await store.write("update_nodes", change, bool)


async def spec_on_node(store: Store, node: str, job_id: int) -> Spec | None:
    """None unless the job is booked on that node."""
    here, spec = await store.execute(
        ("HEXISTS", keys.ON_NODE + node, job_id), ("HGET", keys.SPEC, job_id)
    )
    return msgspec.json.decode(spec, type=Spec) if here and spec else None

"""Writing what agents and administrators say about nodes."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from rota.bus.messages import Withheld
from rota.model.fencing import Offer, Pledge
from rota.model.job import Job, Spec, Usage
from rota.model.node import NodeStatus
from rota.model.record import Record
from rota.model.states import State
from rota.store import keys
from rota.store.connection import Store
from rota.store.past import Position
from rota.store.slices import in_slices, slices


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
    node_failed: bool = False  # Its node stopped it, on being cut off or shut down.
    steady: int = 0  # When it ended, by the steady clock. If given, `ended_at` does not count.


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
    position: Position | None = None  # How far the node has seen the store come.
    unsigned: bool = False  # That is only the node's word.
    pledge: Pledge | None = None


class Posted(Record, frozen=True):
    job: int
    done: dict[str, bool]  # Running steps that this node has finished with.


class Difference(Record, frozen=True):
    """Between what a node holds and what it should."""

    runs: list[Posted] = []
    strays: list[int] = []
    more: bool = False
    withheld: Withheld = ""  # Nothing of the beat was recorded.
    offer: Offer | None = None  # With each peer's own key.


class Synced(Record, frozen=True):
    site_version: int
    nodes: list[Difference | None]  # None: the site has no such node.
    jobs: list[Job]  # Those that the differences name.
    woken: list[str]  # Nodes for which these beats have made news.
    reports: int = 0  # How many endings and seats one call has taken in, answered or not.
    position: Position = Position()
    accounted: int = 0  # The last entry of the log that history has.


class Update(Record, frozen=True):
    request: str
    nodes: list[str]
    user: str
    action: Literal["DRAIN", "UNDRAIN", "CLOSE", "DOWN", "FENCED", "RESUME"] | None = None
    reason: str = ""


async def sync(store: Store, beats: Sequence[Beat]) -> Synced:
    synced = Synced(0, [], [], [])
    for rest in [*slices(beats)] or [[]]:
        while True:
            some = await store.write("sync", rest, Synced)
            synced = _joined(synced, some) if synced.nodes or synced.woken else some
            if len(some.nodes) == len(rest):
                break
            rest[:] = _unreported(rest, some.reports)[len(some.nodes) :]
    return synced


def _unreported(beats: list[Beat], reports: int) -> list[Beat]:
    """The heartbeats without their first endings and seats."""
    rest = []
    for beat in beats:
        seats = max(reports - len(beat.endings), 0)
        rest.append(replace(beat, endings=beat.endings[reports:], seated=beat.seated[seats:]))
        reports = max(seats - len(beat.seated), 0)
    return rest


def _joined(earlier: Synced, later: Synced) -> Synced:
    """A job has one record. A node whose answer rests on an older one must ask again."""
    jobs = {job.id: job for job in earlier.jobs}
    changed = {job.id for job in later.jobs if jobs.get(job.id, job) != job}
    jobs |= {job.id: job for job in later.jobs}

    def current(one: Difference | None) -> Difference | None:
        if one is None or changed.isdisjoint(run.job for run in one.runs):
            return one
        return Difference([run for run in one.runs if run.job not in changed], one.strays, True)

    nodes = [*map(current, earlier.nodes), *later.nodes]
    return replace(later, nodes=nodes, jobs=[*jobs.values()], woken=earlier.woken + later.woken)


async def sweep(store: Store, silence_s: float, alive: Iterable[str] = ()) -> list[NodeStatus]:
    """Close nodes that are silent, and fail those that stay so. Call it every second.

    Those in `alive` sent heartbeats for which there was no time.
    """
    changed: dict[str, NodeStatus] = {}
    for some in slices(list(alive)):
        await store.write("keep_alive", some, bool)
    skip: int | None = 0
    while skip is not None:
        arguments = {"silence_ms": int(1000 * silence_s), "skip": skip}
        found, skip = await store.write("sweep", arguments, tuple[list[NodeStatus], int | None])
        changed |= {node.name: node for node in found}
    return list(changed.values())


async def update(store: Store, change: Update) -> None:
    async def send(names: list[str]) -> list[str]:
        return names[: await store.write("update_nodes", replace(change, nodes=names), int)]

    if change.action in ("DOWN", "FENCED") and len(change.nodes) > 1:
        # Or the jobs of the first nodes could start again on the last.
        await update(store, replace(change, action="CLOSE"))
    await in_slices(change.nodes, send)


async def spec_on_node(store: Store, node: str, job_id: int) -> Spec | None:
    """None unless the job is booked on that node."""
    here, spec = await store.execute(
        ("HEXISTS", keys.ON_NODE + node, job_id), ("HGET", keys.SPEC, job_id)
    )
    return msgspec.json.decode(spec, type=Spec) if here and spec else None

"""The few numbers from which a watchdog tells how the cluster is."""

from msgspec.structs import replace

from rota.model.record import Record
from rota.store.connection import Store
from rota.store.past import Past


class Vitals(Record, frozen=True):
    """Instants are by the store's steady clock."""

    now: int
    host: str = ""  # The leader's; empty while nobody leads.
    pid: int = 0
    epoch: int = 0
    cycles: int = 0
    refusing_since: int = 0  # Since when no commit has had its starts accepted.
    last_start_at: int = 0
    synced_at: int = 0  # The last heartbeat of any node.
    swept_at: int = 0  # The last sign of any tracker.
    seq: int = 0
    accounted: int = 0  # The last log entry that is in the history database.
    jobs: int = 0
    unfinished: int = 0  # Those of them that wait or run, as of the last cycle.
    max_job_count: int = 0
    paused: int = 0
    held_at: int = 0  # Since when the longest-held node has started no jobs.
    quarantined: tuple[tuple[int, str], ...] = ()  # The first few jobs, and why.
    past: Past = Past()
    memory_used: float = 0  # Of maxmemory, if there is one.


async def read(store: Store) -> Vitals:
    vitals = await store.write("vitals", None, Vitals)
    info = await store.info("memory")
    limit = int(info["maxmemory"])
    return replace(vitals, memory_used=int(info["used_memory"]) / limit if limit else 0)

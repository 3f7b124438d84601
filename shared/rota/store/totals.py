"""The store's running counts."""

from typing import NamedTuple

from rota.store import keys
from rota.store.connection import Store
from rota.store.link import as_dict

_PREFIX = "total:"


class Totals(NamedTuple):
    since: int
    last_job_id: int
    jobs: dict[str, int]  # Submitted, started, and by final state.


async def read(store: Store) -> Totals:
    meta = as_dict((await store.execute(("HGETALL", keys.META)))[0])
    jobs = {key.removeprefix(_PREFIX): int(n) for key, n in meta.items() if key.startswith(_PREFIX)}
    return Totals(int(meta.get("created_at", 0)), int(meta.get("last_job_id", 0)), jobs)

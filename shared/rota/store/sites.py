"""The stored site."""

import msgspec

from rota.errors import RotaError
from rota.model.node import Node, NodeStatus
from rota.model.record import Record
from rota.model.site import Site
from rota.store import keys
from rota.store.connection import Store


class _Outcome(Record, frozen=True):
    stale: bool = False
    busy: str = ""


async def version(store: Store) -> int:
    return int((await store.execute(("HGET", keys.META, "site_version")))[0] or 0)


async def load(store: Store) -> tuple[int, Site]:
    """Version 0 is the empty site of a new store."""
    return await store.query("read_site", None, tuple[int, Site])


async def replace(store: Store, site: Site, version: int) -> bool:
    """False if the stored site is no longer at `version`."""
    argument = {
        "version": version,
        "offers": site.offers(),
        "nodes": [_first_status(node) for node in site.nodes.values()],
        "first_job_id": site.first_job_id,
        "settings": {
            "max_job_count": site.max_job_count,
            "min_job_age_ms": 1000 * site.min_job_age,
            "node_timeout_ms": 1000 * site.slurmd_timeout,
            "return_to_service": site.return_to_service,
            "half_life_s": site.decay_half_life,
            "paused": int(bool(site.paused)),
        },
    }
    outcome = await store.write("configure", argument, _Outcome, msgspec.json.encode(site))
    if outcome.busy:
        raise RotaError("conflict", f"node {outcome.busy} cannot be removed while it runs jobs")
    return not outcome.stale


def _first_status(node: Node) -> NodeStatus:
    state = node.initial_state
    reason = (node.initial_reason or "Set in slurm.conf") if state else ""
    return NodeStatus(node.name, drain=state == "DRAIN", down=state == "DOWN", reason=reason)

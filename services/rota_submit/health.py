"""The verbs that say how the cluster is: diag, alerts and audit."""

import asyncio
from collections import Counter

from rota.api.cluster import AlertView, Audit, Diagnosis
from rota.errors import RotaError
from rota.model.states import State
from rota.service.process import now_ms
from rota.store import audit as store_audit
from rota.store import keys, lease, totals
from rota_submit.context import Context
from rota_submit.identity import Caller
from rota_submit.inventory import node_state

_PATIENCE_S = 1  # For Redis; then the answer is what was last known.
_NODE_COUNTS = ("total", "idle", "mixed", "allocated", "down", "unknown", "drain", "not_responding")


async def refresh(context: Context) -> None:
    await context.mirror.catch_up()
    context.last_lease = await lease.read(context.store)
    context.last_totals = await totals.read(context.store)


async def diag(context: Context, caller: Caller, _: object) -> Diagnosis:
    store_error, unaccounted = None, 0
    try:
        async with asyncio.timeout(_PATIENCE_S):
            await refresh(context)
            (accounted,) = await context.store.execute(("HGET", keys.META, "accounted"))
            unaccounted = max(context.mirror.position.seq - int(accounted or 0), 0)
    except (RotaError, TimeoutError) as error:
        store_error = str(error) or "Redis does not answer"
    current, cluster = context.last_lease, context.cluster
    now = now_ms() if store_error else current.now
    nodes = Counter(dict.fromkeys(_NODE_COUNTS, 0))
    for node in cluster.site.nodes.values():
        status = cluster.node(node.name)
        nodes.update(("total", node_state(node, cluster).lower()))
        nodes.update(drain=status.drain, not_responding=not status.responding)
    return {
        "server_time": now // 1000,
        "stalled": now > current.expires_at,
        "store_error": store_error,
        "paused": cluster.site.paused or None,
        "leader": {"host": current.host, "pid": current.pid, "epoch": current.epoch}
        if current.token
        else None,
        "standbys": current.standbys,
        "standby_hosts": list(current.standby_hosts),
        "cycles": current.cycles,
        "last_cycle_age_s": max(now - current.cycle_at, 0) / 1000 if current.cycles else None,
        "last_cycle_s": current.cycle_us / 1e6,
        "jobs_started_last": current.started,
        "commits_refused": current.refused,
        "slots": sum(len(verdict.slots) for verdict in cluster.verdicts.values()),
        "open_requests": context.bus.open_requests,
        "unaccounted": unaccounted,
        "jobs": {s.lower(): cluster.census[s] for s in State if s is not State.REQUEUED},
        "nodes": {key: int(count) for key, count in nodes.items()},
        "totals": context.last_totals.jobs,
        "since": context.last_totals.since // 1000,
    }


async def overview(context: Context, caller: Caller, _: object) -> Diagnosis:
    return await diag(context, caller, _)


async def alerts(context: Context, caller: Caller, _: object) -> list[AlertView]:
    return context.alerts.views()


async def audit(context: Context, caller: Caller, _: object) -> Audit:
    cluster, breaches = await store_audit.audit(context.store)
    return {
        "jobs": len(cluster.jobs),
        "nodes": len(cluster.site.nodes),
        "breaches": breaches[:1000],
    }

"""Checking the store against itself, while it is in use."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from rota.errors import RotaError
from rota.model.cluster import Cluster
from rota.model.states import ACTIVE, State
from rota.store import keys
from rota.store.connection import Store
from rota.store.mirror import Mirror

Amounts = Counter[tuple[str, str]]  # By pool and resource.


class Ledger(NamedTuple):
    """What the store keeps beside the job records, at one entry of the log."""

    seq: int
    jobs: int
    offered: Amounts
    booked: Amounts
    excused: Amounts
    pins: Counter[int]
    posted: dict[tuple[str, int], int]  # (node, job) -> version


class _Hashes(msgspec.Struct):
    seq: int
    jobs: int
    hashes: list[dict[str, str]]


async def audit(store: Store) -> tuple[Cluster, list[str]]:
    """The state as the records give it, and every breach found."""
    mirror = Mirror(store, Cluster)
    await mirror.catch_up()
    nodes = list(mirror.state.site.nodes)
    ledger = await _read_ledger(store, nodes)
    if not await mirror.advance_to(ledger.seq) or nodes != list(mirror.state.site.nodes):
        raise RotaError("unavailable", "the store changed under the audit")
    return mirror.state, list(breaches(mirror.state, ledger))


async def _read_ledger(store: Store, nodes: list[str]) -> Ledger:
    hashes = [keys.OFFERED, keys.BOOKED, keys.EXCUSED, keys.PINS]
    hashes += [keys.ON_NODE + node for node in nodes]
    read = await store.query("hashes", hashes, _Hashes)
    offered, booked, excused, pins, *on_nodes = read.hashes
    return Ledger(
        read.seq,
        read.jobs,
        _amounts(offered),
        _amounts(booked),
        _amounts(excused),
        Counter({int(job): int(count) for job, count in pins.items()}),
        {
            (node, int(job)): int(version)
            for node, here in zip(nodes, on_nodes, strict=True)
            for job, version in here.items()
        },
    )


def _amounts(table: dict[str, str]) -> Amounts:
    pools = {pool: msgspec.json.decode(text, type=dict[str, int]) for pool, text in table.items()}
    return Counter({(pool, key): n for pool, row in pools.items() for key, n in row.items()})


def breaches(cluster: Cluster, ledger: Ledger) -> Iterator[str]:
    claimed, pins = Amounts(), Counter[int]()
    posted: dict[tuple[str, int], int] = {}
    for listed in cluster.dependents.lists.values():
        pins.update(term.job for page in listed.pages.values() for term in page if term.job)
    for job in cluster.jobs.values():
        status = job.status
        if status.array_id not in (0, job.id):
            pins[status.array_id] += 1
        if status.dependency and not status.dependency.key:
            pins.update(term.job for term in status.dependency.terms if term.job)
        if status.state in ACTIVE and status.allocation:
            for pool, resource, amount in status.allocation.claims():
                claimed[pool, resource] += amount
            orders = [(node, job.id) for node in status.allocation.nodes]
            if status.stop:  # Some of its nodes may have finished with it.
                orders = [key for key in orders if key in ledger.posted] or orders
            posted |= dict.fromkeys(orders, status.version)
        elif status.state in ACTIVE or status.state is State.REQUEUED:
            yield f"job {job.id} is {status.state} with no allocation booked"

    for key in sorted(claimed | ledger.booked):
        where, held, booked = " ".join(key), claimed[key], ledger.booked[key]
        if held != booked:
            yield f"{where}: jobs hold {held}, but {booked} is booked"
        if held > max(ledger.offered[key], ledger.excused[key]):
            yield f"{where}: jobs hold {held} of {ledger.offered[key]} offered"
    for node, job_id in sorted({key for key, _ in posted.items() ^ ledger.posted.items()}):
        yield f"job {job_id}: its record and the orders for {node} differ"
    for job_id in sorted(pins | ledger.pins):
        if pins[job_id] != ledger.pins[job_id] or job_id not in cluster.jobs:
            yield f"job {job_id}: {pins[job_id]} records need it, {ledger.pins[job_id]} pin it"
    if (total := cluster.census.total()) != ledger.jobs:
        yield f"{total} jobs are on record, but {ledger.jobs} are counted"

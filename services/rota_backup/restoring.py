"""A restore, step by step. Up to the swap, the cluster has lost nothing."""

import asyncio
import contextlib
import time
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from rota import limits
from rota.errors import RotaError
from rota.model.cluster import Cluster
from rota.model.job import Status
from rota.model.states import ENDED
from rota.service.process import now_ms
from rota.store import keys, lease, sites
from rota.store.connection import Store
from rota.store.mirror import Mirror
from rota.store.transfer.swap import Staged, clear_staging
from rota_backup import amend, fates, history
from rota_backup.archive import Backup
from rota_backup.fates import Evidence, Fate
from rota_backup.target import Target, patiently

ID_MARGIN = 100_000
EPOCH_MARGIN = 1000
_LOG_MARGIN = 10_000_000  # The old store goes on writing until the swap.
_PAUSED = "paused for a restore"
_LEADER_S = 10


class Outcome(NamedTuple):
    fates: dict[Fate, list[int]]
    next_job_id: int
    dropped: list[int]  # Unfinished jobs of the state that was replaced.
    other_site: bool
    paused: str


async def restore(target: Target, backup: Backup, force: bool, id_margin: int | None) -> Outcome:
    store = target.store
    mirror = Mirror(store, Cluster)
    submitted = int((await target.hash(keys.META)).get("total:submitted", 0))
    await patiently(mirror.catch_up)
    census = mirror.state.census
    if not force and (count := sum(census[state] for state in census if state not in ENDED)):
        raise RotaError(
            "conflict",
            f"the cluster has {count} unfinished job{'s' * (count > 1)}: "
            "give --force to replace them with those of the backup",
        )
    scheduling = not (await patiently(lease.read, store)).expired
    try:
        # So that what is known of the jobs stays true until the swap.
        await patiently(_repause, store, "", _PAUSED)
        outcome = await _replace(target, backup, mirror, None if force else submitted, id_margin)
    except BaseException:
        with contextlib.suppress(RotaError):
            await _repause(store, _PAUSED, "")
            await clear_staging(store)
        raise
    deadline = time.monotonic() + _LEADER_S * scheduling
    with contextlib.suppress(RotaError):
        while time.monotonic() < deadline and not (await lease.read(store)).token:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return outcome


async def _repause(store: Store, old: str, new: str) -> None:
    version, site = await sites.load(store)
    if (
        version
        and site.paused == old
        and not await sites.replace(store, replace(site, paused=new), version)
    ):
        raise RotaError("unavailable", "the site keeps changing")


async def _replace(
    target: Target,
    backup: Backup,
    mirror: Mirror[Cluster],
    submitted: int | None,
    id_margin: int | None,
) -> Outcome:
    store, database, image = target.store, target.database, backup.image
    meta = await target.hash(keys.META)
    same_store = meta["id"] == image.store_id
    await patiently(mirror.catch_up)
    cluster = mirror.state
    await target.record_history()

    highest_id, highest_seq = await patiently(database.read, history.highest)
    margin = ID_MARGIN * (not same_store) if id_margin is None else id_margin
    known_ids = (highest_id, int(meta.get("last_job_id", 0)))
    last_id = max(image.tables.meta("last_job_id"), *known_ids) + margin
    if last_id >= limits.JOB_ID:
        raise RotaError("limit", f"job ids would pass {limits.JOB_ID}: give a smaller --id-margin")
    image.tables.hash(keys.META)["last_job_id"] = str(last_id)

    unfinished = [job.status for job in image.jobs.values() if job.status.state not in ENDED]
    families = {status.array_id or status.id for status in unfinished}
    # A backup's history is newer than its image, so it has its say too.
    await patiently(lambda: database.write(history.merge, backup.rows(), image.store_id))
    evidence = Evidence(
        runs=await patiently(database.read, history.runs, image.store_id, families),
        statuses={job.id: job.status for job in cluster.jobs.values() if same_store},
        heard=frozenset(name for name, node in cluster.nodes.items() if node.incarnation),
        now=now_ms(),
    )
    decided = list(fates.decide(image.jobs, evidence))
    amend.settle_jobs(
        image, decided, max(image.tables.meta("restores"), int(meta.get("restores", 0))) + 1
    )
    amend.settle_nodes(image, cluster.nodes, set(_first_nodes(decided, Fate.IN_DOUBT).values()))
    if cluster.site.paused not in ("", _PAUSED):
        amend.pause(image, cluster.site.paused)
    first_seq = max(image.tables.meta("seq"), int(meta.get("seq", 0)), highest_seq) + _LOG_MARGIN
    log = amend.begin_log(image, first_seq, evidence.now)
    epoch = int(image.tables.hash(keys.LEASE).get("epoch", 0)) + EPOCH_MARGIN

    async def stage() -> Staged:
        await clear_staging(store)
        await (staged := Staged(store)).write(image, log)
        return staged

    staged = await patiently(stage)
    await target.record_history()  # The old log goes with the swap.
    await patiently(staged.swap, first_seq, epoch, _first_nodes(decided, Fate.RUNNING), submitted)

    by_fate = defaultdict(list)
    for fate, status in decided:
        by_fate[fate].append(status.id)
    site = amend.site_of(image)
    dropped = [
        job.id
        for job in cluster.jobs.values()
        if job.status.state not in ENDED and not (same_store and job.id in image.jobs)
    ]
    other_site = cluster.site.source not in ("", site.source)
    return Outcome(by_fate, last_id + 1, dropped, other_site, site.paused)


def _first_nodes(decided: list[tuple[Fate, Status]], wanted: Fate) -> dict[int, str]:
    return {
        status.id: status.allocation.nodes[0]
        for fate, status in decided
        if fate is wanted and status.allocation
    }

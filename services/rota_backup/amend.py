"""Turning a backup's image into the store that is to be. Pure, and in place."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from rota.model import tasks
from rota.model.events import Entry, Event, JobChanged, NodeChanged, SiteChanged
from rota.model.job import Status
from rota.model.node import NodeStatus
from rota.model.site import Site
from rota.model.states import ACTIVE, ENDED
from rota.store import keys
from rota.store.transfer.image import Image
from rota.store.transfer.swap import chunks
from rota_accounting.fold import RESTORED
from rota_backup.fates import Fate

_ATTEMPTS_PER_RESTORE = 10_000
_EVENTS_PER_ENTRY = 100


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def site_of(image: Image) -> Site:
    return msgspec.json.decode(image.tables.strings.get(keys.SITE, "{}"), type=Site)


def pause(image: Image, reason: str) -> None:
    image.tables.strings[keys.SITE] = _text(replace(site_of(image), paused=reason))
    image.tables.hash(keys.META)["paused"] = "1"


def settle_jobs(image: Image, fates: Iterable[tuple[Fate, Status]], restores: int) -> None:
    meta = image.tables.hash(keys.META)
    for _, status in fates:
        image.jobs[status.id] = replace(image.jobs[status.id], status=status)
        if status.state in ENDED:
            image.tables.sorted_sets.setdefault(keys.ENDED, {})[str(status.id)] = str(
                status.ended_at
            )
            total = f"total:{status.state.lower()}"
            meta[total] = str(int(meta.get(total, 0)) + max(tasks.count(status.tasks), 1))
    # A node may still have an attempt from after the backup, and would take a new one for it.
    meta["restores"] = str(restores)
    for job in image.jobs.values():
        if job.status.state not in ACTIVE:
            attempt = max(job.status.attempt, restores * _ATTEMPTS_PER_RESTORE)
            image.jobs[job.id] = replace(job, status=replace(job.status, attempt=attempt))
    _book_again(image)


def _book_again(image: Image) -> None:
    hashes = image.tables.hashes
    for key in [key for key in hashes if key.startswith((keys.ON_NODE, keys.DONE))]:
        del hashes[key]
    booked: dict[str, Counter[str]] = defaultdict(Counter)
    for job in image.jobs.values():
        if job.status.state in ACTIVE and (allocation := job.status.allocation):
            for pool, resource, amount in allocation.claims():
                booked[pool][resource] += amount
            for node in allocation.nodes:
                image.tables.hash(keys.ON_NODE + node)[str(job.id)] = str(job.status.version)
    hashes[keys.BOOKED] = {pool: _text(dict(+row)) for pool, row in booked.items() if +row}


def settle_nodes(image: Image, present: Mapping[str, NodeStatus], doubted: set[str]) -> None:
    """Drains and reasons are the backup's. Whether a node answers is a fact of today."""
    stored = image.tables.hash(keys.NODES)
    for name, text in stored.items():
        node = replace(msgspec.json.decode(text, type=NodeStatus), responding=False)
        if name in doubted:
            # Its next heartbeat then fails the jobs that it lacks, instead of starting them.
            node = replace(node, incarnation="")
        elif (now := present.get(name)) and now.incarnation:
            node = replace(
                node,
                responding=now.responding,
                incarnation=now.incarnation,
                booted_at=now.booted_at,
            )
        stored[name] = _text(node)


def begin_log(image: Image, first_seq: int, now: int) -> list[Entry]:
    """It follows no entry, so mirrors reload. It names all that history should keep open."""
    events: list[Event] = [SiteChanged(image.tables.meta("site_version"), site_of(image))]
    nodes = image.tables.hash(keys.NODES).values()
    events += [NodeChanged(msgspec.json.decode(text, type=NodeStatus)) for text in nodes]
    events += [
        JobChanged(j.status, j.spec) for j in image.jobs.values() if j.status.state not in ENDED
    ]
    entries: list[Entry] = []
    previous = f"{RESTORED}{now}"
    for seq, chunk in enumerate([*chunks(events, _EVENTS_PER_ENTRY), []], first_seq):
        stamp = "{}.{}".format(*divmod(now * 1000 + len(entries), 1_000_000))  # As Redis's TIME.
        entries.append(Entry(seq, stamp, previous, chunk))
        previous = entries[-1].stamp
    head = {"seq": str(entries[-1].seq), "stamp": previous, "accounted": str(first_seq - 1)}
    image.tables.hash(keys.META).update(head)
    return entries

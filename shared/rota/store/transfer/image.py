"""The whole store at one entry of its log."""

from dataclasses import dataclass
from importlib.resources import files

import msgspec

from rota.errors import RotaError
from rota.model.events import Event, JobChanged, JobPurged
from rota.model.job import Job
from rota.model.record import Record
from rota.store import keys
from rota.store.connection import Store
from rota.store.mirror import Mirror

_PARTS_AT_ONCE = 50
_PAGED = {keys.STATUS, keys.SPEC, keys.PART}  # Too large to read in one step.
_PASSING = {keys.LOG, keys.REQUEST, keys.REQUESTS, keys.IDEMPOTENCY, keys.STANDBYS, keys.SAMPLES}
_PASSING |= {
    keys.SETBACK,
    keys.INVENTORIES,
    keys.INVENTORY,
    keys.AWAITING,
    keys.PLEDGES,
    keys.PEERS,
    keys.CLOCKS,
    keys.EXPIRING,
}


class Tables(Record, frozen=True):
    """Keys by their type. Whatever `keys` names is here, unless it is paged or passing."""

    hashes: dict[str, dict[str, str]] = {}
    sorted_sets: dict[str, dict[str, str]] = {}  # Member -> score.
    strings: dict[str, str] = {}

    def hash(self, key: str) -> dict[str, str]:
        return self.hashes.setdefault(key, {})

    def sorted_set(self, key: str) -> dict[str, str]:
        return self.sorted_sets.setdefault(key, {})

    def meta(self, field: str) -> int:
        return int(self.hash(keys.META).get(field, 0))

    def shift(self) -> int:
        """The sum of the corrections that the cluster's date has had."""
        return int(msgspec.json.decode(self.hash(keys.META).get("clock", "{}")).get("shift", 0))


@dataclass
class Image:
    tables: Tables
    jobs: dict[int, Job]
    parts: dict[str, bytes]

    @property
    def store_id(self) -> str:
        return self.tables.hash(keys.META)["id"]


class _Jobs(dict[int, Job]):
    def apply(self, event: Event) -> None:
        if isinstance(event, JobPurged):
            self.pop(event.id, None)
        elif isinstance(event, JobChanged):
            old = self.get(event.status.id)
            if spec := event.spec or (old.spec if old else None):
                self[event.status.id] = Job(spec, event.status)


def script(name: str) -> str:
    return (files(__package__) / f"{name}.lua").read_text("utf-8")


async def take(store: Store) -> Image:
    """Jobs are read in pages, and then brought to the instant at which the rest was read."""
    mirror = Mirror(store, _Jobs)
    await mirror.catch_up()
    tables = await _read_tables(store)
    await store.barrier()
    reached = await mirror.advance_to(tables.meta("seq"))
    if not reached or mirror.position.stamp != tables.hash(keys.META).get("stamp", ""):
        raise RotaError("unavailable", "the store changed under the backup")
    return Image(tables, mirror.state, await _read_parts(store, list(tables.hash(keys.PART_USES))))


async def _read_tables(store: Store) -> Tables:
    named = {key for name, key in vars(keys).items() if name.isupper() and isinstance(key, str)}
    (found,) = await store.execute(("EVAL", script("instant"), 0, *named - _PAGED - _PASSING))
    tables: dict[str, dict[str, object]] = {}
    for kind, key, value in found:
        if isinstance(value, list):
            value = {k.decode(): v.decode() for k, v in zip(value[::2], value[1::2], strict=True)}
        else:
            value = value.decode()
        tables.setdefault(kind.decode(), {})[key.decode()] = value
    return msgspec.convert(tables, Tables)


async def _read_parts(store: Store, names: list[str]) -> dict[str, bytes]:
    """A part never changes, and stays for some minutes after its last job has gone."""
    parts: dict[str, bytes] = {}
    for start in range(0, len(names), _PARTS_AT_ONCE):
        some = names[start : start + _PARTS_AT_ONCE]
        (found,) = await store.execute(("MGET", *(keys.PART + name for name in some)))
        if None in found:
            raise RotaError("unavailable", "a job's script expired before it could be copied")
        parts.update(zip(some, found, strict=True))
    return parts

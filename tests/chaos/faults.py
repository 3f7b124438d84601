"""The faults. Each is a context: it strikes on entry, names its victim, and relents on exit."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil

from chaos.rig import SERVICE, Rig
from chaos.workload import CAPACITY, NODE_TIMEOUT_S
from harness import until
from rota.store import keys

BRIEF = (0.3, 1.5)  # Shorter than a lease, or than would put a Sentinel in TILT mode.
LONG = (2.5, 8)
PAST_TIMEOUT = (NODE_TIMEOUT_S + 2, NODE_TIMEOUT_S + 6)

# Only one fault at a time is in a tier. It stays there until the tier is whole again.
TIERS: dict[str, Callable[[Rig], bool]] = {
    "redis": Rig.redis_is_whole,
    "sentinel": Rig.sentinels_are_whole,
    "scheduler": Rig.schedulers_are_whole,
    "node": Rig.nodes_are_whole,
    **{
        role: partial(Rig.all_run, role=role)
        for role in ("nats", "submit", "tracker", "accounting")
    },
}


class Kind(NamedTuple):
    name: str
    tiers: frozenset[str]
    strike: Callable[[Rig, random.Random], AbstractContextManager[str]]
    seconds: tuple[float, float] = (0, 0)
    fails_jobs: bool = False  # Its victim is a node, whose jobs may rightly end as NODE_FAIL.


class Fault(NamedTuple):
    kind: Kind
    seconds: float
    seed: int  # For the choice of victim.


def plan(kinds: list[Kind], count: int, seed: int) -> list[Fault]:
    """Dealt like cards, so that every kind comes once before any comes twice."""
    rng = random.Random(f"{seed} faults")
    dealt: list[Kind] = []
    while len(dealt) < count:
        dealt += rng.sample(kinds, len(kinds))
    return [Fault(kind, rng.uniform(*kind.seconds), rng.getrandbits(32)) for kind in dealt[:count]]


def _redis(rig: Rig, role: str) -> dict[str, psutil.Process]:
    roles = rig.roles()
    return {n: p for n, p in rig.processes("redis").items() if roles.get(n, [""])[0] == role}


def _leader(rig: Rig) -> dict[str, psutil.Process]:
    """By Redis, since `rota diag` may be out of service."""
    pids = {rig.ask(name, "HGET", keys.LEASE, "pid") for name in _redis(rig, "master")}
    return {n: p for n, p in rig.processes("scheduler").items() if str(p.pid) in pids}


def _node_agents(rig: Rig) -> dict[str, psutil.Process]:
    return {n: p for n, p in rig.processes("agent").items() if n in CAPACITY.cpus}


_SPECIAL = {
    "primary": partial(_redis, role="master"),
    "replica": partial(_redis, role="slave"),
    "leader": _leader,
    "node's agent": _node_agents,
}


def _victim(rig: Rig, rng: random.Random, who: str) -> tuple[str, psutil.Process]:
    find = _SPECIAL.get(who, lambda rig: rig.processes(who))
    return rng.choice(list(until(lambda: find(rig), timeout=90, interval=0.2).items()))


@contextmanager
def _kill(who: str, rig: Rig, rng: random.Random) -> Iterator[str]:
    name, process = _victim(rig, rng, who)
    with suppress(psutil.NoSuchProcess):
        process.kill()
    yield name


@contextmanager
def _freeze(who: str, rig: Rig, rng: random.Random) -> Iterator[str]:
    name, process = _victim(rig, rng, who)
    with suppress(psutil.NoSuchProcess):
        process.suspend()
    try:
        yield name
    finally:
        with suppress(psutil.NoSuchProcess):  # A watchdog kills a frozen scheduler.
            process.resume()


@contextmanager
def _fail_over(rig: Rig, rng: random.Random) -> Iterator[str]:
    name, _ = _victim(rig, rng, "sentinel")
    until(lambda: rig.ask(name, "SENTINEL", "FAILOVER", SERVICE), timeout=90, interval=0.5)
    yield name


def kill(who: str, *tiers: str, fails_jobs: bool = False) -> Kind:
    return Kind(f"kill {who}", frozenset(tiers or [who]), partial(_kill, who), (0, 0), fails_jobs)


def freeze(who: str, *tiers: str, seconds=(BRIEF[0], LONG[1]), fails_jobs: bool = False) -> Kind:
    return Kind(
        f"freeze {who}", frozenset(tiers or [who]), partial(_freeze, who), seconds, fails_jobs
    )


_VICTIMS = {
    "leader": "scheduler",
    "scheduler": "scheduler",
    "watchdog": "scheduler",
    "submit": "submit",
    "tracker": "tracker",
    "accounting": "accounting",
    "nats": "nats",
    "agent": "node",
    "primary": "redis",
    "replica": "redis",
}
# Those from which a cluster recovers in seconds.
QUICK = [
    *(fault(who, tier) for who, tier in _VICTIMS.items() for fault in (kill, freeze)),
    kill("keeper", "node", fails_jobs=True),
    freeze("keeper", "node"),
    kill("sentinel"),
    freeze("sentinel", seconds=BRIEF),
]
PROCESS_FAULTS = [
    *QUICK,
    Kind("SENTINEL FAILOVER", frozenset({"redis", "sentinel"}), _fail_over),
    freeze("sentinel", seconds=LONG)._replace(name="tilt sentinel"),
    freeze("node's agent", "node", seconds=PAST_TIMEOUT, fails_jobs=True),
]

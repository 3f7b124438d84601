"""What a campaign needs of a cluster: its processes, its commands, and whether it has recovered."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from chaos.workload import SITE
from harness import Cluster, clean_environment
from rota.client.local import LocalClient
from rota_agent.spool import Spool
from rota_launcher.home import Home

SERVICE = "rota"  # The name under which the Sentinels know the primary.


class Rig:
    """Laid out like the directory of `rota up`. Set `keep` to leave the files behind."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.home = Home(str(root / "cluster"))
        self.client = LocalClient(str(self.home.socket), patience=0)
        self.keep = False

    def address(self, server: str) -> dict:
        """The arguments with which redis-py reaches a Redis or a Sentinel."""
        raise NotImplementedError

    def run(self, *command: str) -> subprocess.CompletedProcess:
        env = clean_environment() | {
            "ROTA_SOCKET": str(self.home.socket),
            "SLURM_TIME_FORMAT": "%s",
        }
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)

    def processes(self, role: str) -> dict[str, psutil.Process]:
        """The living ones, by name. A scheduler has its watchdog's, and a keeper its node's."""
        found = {}
        if role == "scheduler":
            for name, watchdog in self.processes("watchdog").items():
                with suppress(psutil.Error, IndexError):
                    found[name] = watchdog.children()[0]
        elif role == "keeper":
            for spool in filter(Path.is_dir, self.home.spools.iterdir()):
                with suppress(psutil.Error, IndexError):
                    found[spool.name] = psutil.Process(Spool(spool).keepers()[0].pid)
        else:
            found = {one.name: one.process() for one in self.home.processes() if one.role == role}
        return {name: found[name] for name in sorted(found) if found[name]}

    def ask(self, server: str, *command: str):
        """The raw reply of a Redis or a Sentinel; None if it has none."""
        options = {"socket_timeout": 0.5, "retry": Retry(NoBackoff(), 0), "protocol": 2}
        options["password"] = self.home.blueprint().password("redis")
        with (
            suppress(redis.RedisError),
            redis.Redis(**self.address(server), **options, decode_responses=True) as client,
        ):
            client.response_callbacks.clear()
            return client.execute_command(*command)
        return None

    def roles(self) -> dict[str, list]:
        replies = {name: self.ask(name, "ROLE") for name in self.processes("redis")}
        return {name: reply for name, reply in replies.items() if reply}

    # Whether each tier could take another fault.

    def redis_is_whole(self) -> bool:
        primaries = [role for role in self.roles().values() if role[0] == "master"]
        if [len(role[2]) for role in primaries] != [2]:
            return False
        replicas = {(host, port) for host, port, _ in primaries[0][2]}
        views = [self._sound_replicas(name) for name in self.processes("sentinel")]
        return views.count(replicas) >= 2 and all(view in (replicas, None) for view in views)

    def _sound_replicas(self, sentinel: str) -> set[tuple[str, str]] | None:
        primary = self.ask(sentinel, "SENTINEL", "MASTER", SERVICE)
        replicas = self.ask(sentinel, "SENTINEL", "REPLICAS", SERVICE)
        if primary is None or replicas is None:
            return None
        return {
            (replica["ip"], replica["port"])
            for replica in map(_fields, replicas)
            if (_fields(primary)["flags"], replica["flags"]) == ("master", "slave")
            and replica["master-link-status"] == "ok"
        }

    def sentinels_are_whole(self) -> bool:
        """One that was frozen for over 2 s spends 30 s in TILT mode, in which it does nothing."""

        def sound(name: str) -> bool:
            peers = self.ask(name, "SENTINEL", "SENTINELS", SERVICE) or []
            acts = "sentinel_tilt:0" in (self.ask(name, "INFO", "sentinel") or "")
            return acts and [_fields(peer)["flags"] for peer in peers] == ["sentinel"] * 2

        return sum(map(sound, self.processes("sentinel"))) == 3

    def schedulers_are_whole(self) -> bool:
        state = self.client.call("diag")
        warm = state["standbys"] >= self.home.blueprint().schedulers - 1
        return warm and not state["stalled"] and self.all_run("watchdog")

    def nodes_are_whole(self) -> bool:
        nodes = self.client.call("diag")["nodes"]
        amiss = any(nodes.get(state) for state in ("down", "unknown", "drain", "not_responding"))
        return not amiss and len(self.processes("keeper")) == nodes["total"]

    def all_run(self, role: str) -> bool:
        return all(one.process() for one in self.home.processes() if one.role == role)

    def _remove(self) -> None:
        if not self.keep:
            shutil.rmtree(self.root)


class OneMachine(Rig):
    """`rota up --ha`."""

    def __init__(self) -> None:
        self._cluster = Cluster(SITE, "--ha")
        super().__init__(self._cluster.root)

    def __enter__(self) -> "OneMachine":
        self._cluster.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.run("rota down")
        self._remove()

    def address(self, server: str) -> dict:
        return {"host": "127.0.0.1", "port": self.home.blueprint().ports[server]}


def _fields(flat: list[str]) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True))

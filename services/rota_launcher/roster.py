"""Which processes a local cluster has, and the settings of each."""

import os
import socket
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from rota.bus import subjects
from rota.service.settings import Settings
from rota_launcher import servers
from rota_launcher.home import Blueprint, Home

LOGIN = "rota-login"  # Serves the socket, so that no node's trouble cuts commands off.
MOST_NODES = 512  # Each costs two processes here.
CONTROL = ("submit", "tracker", "accounting", "watchdog")


class Member(NamedTuple):
    role: str
    name: str
    command: tuple[str, ...]
    directory: Path
    variables: dict[str, str] = {}


def own_node() -> str:
    return socket.gethostname().partition(".")[0]


def shared_settings(home: Home, blueprint: Blueprint) -> Settings:
    """Enough to reach Redis and the history database."""
    base, ports, uid = blueprint.settings, blueprint.ports, os.getuid()
    database = base.database_url
    if database == Settings().database_url:
        database = f"sqlite:///{quote(str(home.data))}/accounting.db"
    return replace(
        base,
        nats_urls=tuple(f"nats://{servers.LOOPBACK}:{ports[n]}" for n in blueprint.names("nats")),
        redis_url=f"redis://{servers.LOOPBACK}:{ports[blueprint.primary]}",
        redis_password=blueprint.password("redis"),
        redis_sentinels=tuple(
            f"{servers.LOOPBACK}:{ports[n]}" for n in blueprint.names("sentinel")
        ),
        sentinel_password="",
        database_url=database,
        socket=str(home.socket),
        token_key=blueprint.password("token"),
        admin_hosts=("*",),
        admin_uids=(*base.admin_uids, uid),
        only_uid=uid or None,
    )


def write_server_files(home: Home, blueprint: Blueprint) -> None:
    """Once a start: from then on, Redis and Sentinel keep their roles in these."""
    for role, conf in (("redis", servers.redis_conf), ("sentinel", servers.sentinel_conf)):
        for name in blueprint.names(role):
            (home.data / name).mkdir(exist_ok=True)
            home.write(f"{name}.conf", conf(name, blueprint).encode())


def members(home: Home, blueprint: Blueprint, nodes: Iterable[str]) -> Iterator[Member]:
    """Writes each one's configuration on the way."""
    hosts = [LOGIN, *nodes]
    for role, flags in (("redis", ()), ("sentinel", ("--sentinel",))):
        for name in blueprint.names(role):
            command = (servers.program("redis-server"), str(home.etc / f"{name}.conf"), *flags)
            yield Member(role, name, command, home.data / name)
    for name in blueprint.names("nats"):
        conf = home.write(f"{name}.conf", servers.nats_conf(name, blueprint, hosts).encode())
        yield Member("nats", name, (servers.program("nats-server"), "-c", str(conf)), home.data)

    shared = shared_settings(home, blueprint)
    for role in CONTROL:
        for name in blueprint.names(role):
            settings = replace(
                _signed(shared, subjects.service(role), blueprint), watchdog_name=name
            )
            yield _service(home, role, name, settings)
    for name in blueprint.names("web"):
        settings = Settings(
            nats_urls=shared.nats_urls,
            log_level=shared.log_level,
            log_format=shared.log_format,
            web_listen=f"{servers.LOOPBACK}:{blueprint.ports[name]}",
        )
        yield _service(home, "web", name, _signed(settings, subjects.WEB, blueprint))
    real = own_node() if shared.site_file == str(home.own_site) else None
    for host in hosts:
        settings = Settings(
            nats_urls=shared.nats_urls,
            log_level=shared.log_level,
            log_format=shared.log_format,
            heartbeat_s=shared.heartbeat_s,
            sample_s=shared.sample_s,
            hold_cpu_pressure=shared.hold_cpu_pressure,
            hold_memory_pressure=shared.hold_memory_pressure,
            max_starts_per_s=shared.max_starts_per_s,
            node=host,
            runs_jobs=host != LOGIN,
            spool=str(home.spools / host),
            socket=str(home.socket if host == LOGIN else home.spools / f"{host}.sock"),
            stand_in=shared.stand_in or host != real,
            gres_file=shared.gres_file,
            # Several nodes would each take this machine's CPUs for their own.
            bind_cpus=shared.bind_cpus and len(hosts) == 2,
            enforce_memory=shared.enforce_memory,
            cgroup=shared.cgroup,
        )
        yield _service(home, "agent", host, _signed(settings, subjects.host(host), blueprint))


def _signed(settings: Settings, sender: str, blueprint: Blueprint) -> Settings:
    return replace(settings, nats_user=sender, nats_password=blueprint.password(sender))


def _service(home: Home, role: str, name: str, settings: Settings) -> Member:
    file = f"agent-{name}.toml" if role == "agent" else f"{name}.toml"
    conf = home.write(file, msgspec.toml.encode(settings))
    command = (sys.executable, "-P", "-m", "rota_cli.rota", role)
    return Member(role, name, command, home.path, {"ROTA_CONFIG": str(conf)})

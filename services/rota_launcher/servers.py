"""Configuration for the private Redis, Sentinel and NATS servers."""

import json
import os
import random
import re
import shutil
import socket
from collections.abc import Iterable

from rota.bus import permissions, subjects
from rota.errors import RotaError
from rota_launcher.home import Blueprint, Home

LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 32_768)  # Below the ephemeral ones, which a restart could find taken.
_DOWN_AFTER_MS = 1000


def program(name: str) -> str:
    """Debian puts nats-server in /usr/sbin, off an ordinary user's PATH."""
    found = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/usr/bin")
    if not found:
        raise RotaError("not_found", f"{name} is not installed: try `apt install {name}`")
    return found


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise RotaError("unavailable", f"there are not {count} free ports on {LOOPBACK}")


def redis_conf(name: str, blueprint: Blueprint) -> str:
    """Its directory is the one that it is started in."""
    password = blueprint.password("redis")
    lines = [
        *_listening(name, blueprint),
        f"masterauth {password}",
        "appendonly yes",
        "appendfsync always",
        'save ""',
        "maxmemory-policy noeviction",
    ]
    if blueprint.ha:
        lines += ["min-replicas-to-write 1", "repl-diskless-sync-delay 0"]
        # Writes wait for a replica that is cut off from the primary until it says so itself.
        lines += ["repl-ping-replica-period 1", "repl-timeout 4"]
    if name != blueprint.primary:
        lines.append(f"replicaof {LOOPBACK} {blueprint.ports[blueprint.primary]}")
    return "\n".join([*lines, ""])


def sentinel_conf(name: str, blueprint: Blueprint) -> str:
    service = blueprint.settings.redis_service
    lines = [
        *_listening(name, blueprint),
        f"sentinel monitor {service} {LOOPBACK} {blueprint.ports[blueprint.primary]} 2",
        f"sentinel auth-pass {service} {blueprint.password('redis')}",
        f"sentinel down-after-milliseconds {service} {_DOWN_AFTER_MS}",
        f"sentinel failover-timeout {service} {3 * _DOWN_AFTER_MS}",
        # Left to itself, a Sentinel would look for replicas only every ten seconds.
        *(
            f"sentinel known-replica {service} {LOOPBACK} {blueprint.ports[replica]}"
            for replica in blueprint.names("redis")
            if replica != blueprint.primary
        ),
    ]
    return "\n".join([*lines, ""])


def _listening(name: str, blueprint: Blueprint) -> list[str]:
    password = blueprint.password("redis")
    return [f"bind {LOOPBACK}", f"port {blueprint.ports[name]}", f"requirepass {password}"]


def current_primary(home: Home, blueprint: Blueprint) -> str:
    """Sentinels write each failover to their files. Any other Redis may lack acknowledged jobs."""
    by_port = {str(blueprint.ports[name]): name for name in blueprint.names("redis")}
    views = [(-1, blueprint.primary)]
    for name in blueprint.names("sentinel"):
        path = home.etc / f"{name}.conf"
        text = path.read_text(errors="replace") if path.exists() else ""
        port = re.search(r"^sentinel monitor \S+ \S+ (\d+)", text, re.MULTILINE)
        epoch = re.search(r"^sentinel config-epoch \S+ (\d+)", text, re.MULTILINE)
        if port and epoch and port[1] in by_port:
            views.append((int(epoch[1]), by_port[port[1]]))
    return max(views)[1]


def nats_conf(name: str, blueprint: Blueprint, hosts: Iterable[str]) -> str:
    senders = [*map(subjects.service, permissions.SERVICES), *map(subjects.host, hosts)]
    users = [
        {
            "user": sender,
            "password": blueprint.password(sender),
            "permissions": permissions.of(sender)._asdict(),
        }
        for sender in senders
    ]
    conf: dict[str, object] = {
        "server_name": name,
        "listen": f"{LOOPBACK}:{blueprint.ports[name]}",
        # A frozen client keeps its share of its queue group's requests until it is dropped.
        "ping_interval": "1s",
        "ping_max": 2,
        "authorization": {"users": users, "timeout": 5},
    }
    if blueprint.ha:
        password, ports = blueprint.password("route"), blueprint.ports
        conf["cluster"] = {
            "name": "rota",
            "listen": f"{LOOPBACK}:{ports[f'{name}-route']}",
            "authorization": {"user": "route", "password": password, "timeout": 5},
            "routes": [
                f"nats://route:{password}@{LOOPBACK}:{ports[f'{other}-route']}"
                for other in blueprint.names("nats")
                if other != name
            ],
        }
    return json.dumps(conf, indent=1)

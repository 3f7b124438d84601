"""Rota's own settings: rota.toml, overridden by ROTA_* variables."""

import os
import re
import socket
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from rota.errors import RotaError

DEFAULT_FILE = Path("/etc/rota/rota.toml")
_ITEM = re.compile(r"(?:\[[^]]*]|[^\s,])+")  # A host list keeps the commas in its brackets.

Seconds = Annotated[float, msgspec.Meta(gt=0, le=3600)]
HttpUrl = Annotated[str, msgspec.Meta(pattern=r"\Ahttps?://[^\s/]+(/\S*)?\Z")]
Label = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*=.+\Z")]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """docs/configuration.md explains each."""

    nats_urls: tuple[str, ...] = ("nats://127.0.0.1:4222",)
    nats_user: str = ""
    nats_password: str = ""
    redis_url: str = "redis://127.0.0.1:6379"
    redis_password: str = ""
    redis_sentinels: tuple[str, ...] = ()
    redis_service: str = "rota"
    sentinel_password: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    # submit
    site_file: str = "/etc/rota/slurm.conf"
    waive: tuple[str, ...] = ()
    admin_uids: tuple[int, ...] = ()
    only_uid: int | None = None
    admin_hosts: tuple[str, ...] = ()
    login_hosts: tuple[str, ...] = ()

    # scheduler and watchdog
    lease_s: Seconds = 2
    stall_s: Seconds = 4
    watchdog_name: str = msgspec.field(default_factory=socket.gethostname)
    starts_stall_s: Seconds = 10
    accounting_lag_s: Seconds = 30
    probe_interval_s: Seconds | None = None
    alertmanager_urls: tuple[HttpUrl, ...] = ()
    alert_labels: tuple[Label, ...] = ()

    # agent
    node: str = msgspec.field(default_factory=lambda: socket.gethostname().partition(".")[0])
    runs_jobs: bool = True
    socket: str = "/run/rota/rota.sock"
    spool: str = "/var/spool/rota"
    heartbeat_s: Seconds = 2

    # tracker
    silence_s: Seconds = 10

    # accounting
    database_url: str = "sqlite:////var/lib/rota/accounting.db"


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Read the file named by ROTA_CONFIG, or the default one if it exists."""
    path = Path(environ.get("ROTA_CONFIG", DEFAULT_FILE))
    values: dict[str, object] = {}
    try:
        if "ROTA_CONFIG" in environ or path.exists():
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            msgspec.convert(values, Settings)
    except (OSError, ValueError) as error:
        raise RotaError("invalid", f"{path}: {error}") from None
    for field in msgspec.structs.fields(Settings):
        name = f"ROTA_{field.name.upper()}"
        if (text := environ.get(name)) is None:
            continue
        listed = isinstance(field.default, tuple)
        value = _ITEM.findall(text) if listed else text
        try:
            values[field.name] = msgspec.convert(value, field.type, strict=False)
        except ValueError as error:
            raise RotaError("invalid", f"{name}: {error}") from None
    return msgspec.convert(values, Settings)

"""rota init"""

import contextlib
import fcntl
import functools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from rota.bus import subjects
from rota.errors import RotaError
from rota.model.site import Site
from rota.service.settings import Settings, load_settings
from rota.syntax import hostlist
from rota.syntax.slurm_conf import load_site
from rota.syntax.slurm_conf.reader import read_statements
from rota_cli.command import complain
from rota_cli.options import Option, Parser, comma_list
from rota_cli.rota.arguments import parse
from rota_deploy import certificates, files, hosts
from rota_deploy.files import File
from rota_deploy.inventory import (
    PUBLISHER_OPTIONS,
    Inventory,
    amend,
    check_host,
    parse_control,
    parse_hosts,
    revoked_hosts,
    revoked_publishers,
)
from rota_deploy.plan import Plan

T = TypeVar("T")
Tree = dict[str, dict[str, dict[str, File]]]  # Files by name, in DIR/KIND/NAME.

_INVENTORY, _SECRETS = "inventory.json", "secrets.json"
_CHOSEN = {  # Settings that --settings may not have, and what to do instead.
    "site_file": "use --config",
    "login_hosts": "use --login",
    "admin_hosts": "use --admin",
    "publishers": "use --publisher",
    "tls_ca": "use --certificates",
    **dict.fromkeys(
        (
            *("nats_urls", "nats_user", "nats_password", "token_key"),
            *("redis_url", "redis_password", "redis_sentinels", "sentinel_password"),
            *("node", "runs_jobs", "watchdog_name"),
        ),
        "remove it",
    ),
}


def _path(text: str) -> str:
    return text and os.path.abspath(text)


_repeated = functools.partial(Option, repeats=True)
PARSER = Parser(
    "rota init",
    "--dir DIR [--config FILE --control HOSTS] [OPTIONS]",
    [
        Option("--dir", "DIR", "where to write; it keeps the secrets and these options", _path),
        Option("--config", "FILE", "the site's slurm.conf, which names the nodes", _path),
        _repeated("--control", "HOSTS", "1, 3 or 5 of them, or NAME=ADDRESS,...", parse_control),
        _repeated("--login", "HOSTS", "add hosts on which users submit", parse_hosts),
        _repeated("--admin", "HOSTS", "add hosts on which administrators act", parse_hosts),
        _repeated("--revoke", "HOSTS", "void their passwords; a node gets a new one", parse_hosts),
        *PUBLISHER_OPTIONS,
        Option("--settings", "FILE", "a rota.toml with the site's own settings", _path),
        Option("--certificates", "DIR", "your own ca.pem, HOST.crt and HOST.key", _path),
        _repeated("--waive", "KEY", "run without this restriction", comma_list),
    ],
    "Writes DIR/hosts/HOST, which is that host's /etc/rota, and DIR/publishers/NAME. Run it again\n"
    "after any change: it keeps the secrets of all that remain. See docs/deploying.md.",
)


def main(words: list[str]) -> int:
    given = parse(PARSER, words)
    if not given.get("dir"):
        raise RotaError("invalid", "--dir must say where to write")
    root = Path(given["dir"])
    with _claim(root):
        earlier = _load(root / _INVENTORY, Inventory)
        inventory = amend(earlier, given)
        settings = _settings(inventory)
        site, text = _site(inventory, settings)

        known = _load(root / _SECRETS, dict[str, str])
        void = revoked_hosts(earlier, given, known) | revoked_publishers(earlier.publishers, given)

        def secret(name: str) -> str:
            if name not in used:
                used[name] = (name not in void and known.get(name)) or secrets.token_hex(32)
            return used[name]

        used: dict[str, str] = {}  # What is left out of it is forgotten.
        plan = hosts.plan_site(inventory, settings, site.nodes, secret)
        tree = _tree(plan, site, text, _credentials(root, inventory, settings, site))
        _save(root / _SECRETS, used)
        _save(root / _INVENTORY, inventory)
        changed = [f"{kind}/{names}" for kind in tree if (names := _write(root / kind, tree[kind]))]

    print(f"Changed in {root}: {' '.join(changed)}" if changed else f"Nothing changed in {root}.")
    if gone := sorted(name for name in known if used.get(name) != known[name]):
        print(f"Void once NATS has reloaded: {' '.join(gone)}")
    if not known:
        print("Copy each hosts/HOST to that host's /etc/rota, and start rota.target there.")
        if plan.sentinels and hosts.keeps_history_alone(plan):
            print(f"History is kept on {plan.primary} alone, unless database_url is PostgreSQL's.")
    elif changed:
        print("Copy them again, and reload rota-nats on the control hosts.")
    return 0


@contextlib.contextmanager
def _claim(root: Path) -> Iterator[None]:
    """Files get deleted in it, so it must be ours or empty."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    lock = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / _INVENTORY).exists():
            if any(root.iterdir()):
                raise RotaError("conflict", f"{root} has files of its own: name a new directory")
            _save(root / _SECRETS, {})
            _save(root / _INVENTORY, Inventory())
        root.chmod(0o700)
        yield
    finally:
        os.close(lock)


def _settings(inventory: Inventory) -> Settings:
    """Only the file counts: this shell's variables may be another cluster's."""
    usual = Settings()
    settings = load_settings({"ROTA_CONFIG": inventory.settings}) if inventory.settings else usual
    for name, advice in _CHOSEN.items():
        if getattr(settings, name) != getattr(usual, name):
            raise RotaError("invalid", f"{inventory.settings}: `rota init` sets {name}: {advice}")
    return replace(settings, waive=tuple(sorted({*settings.waive, *inventory.waive})))


def _site(inventory: Inventory, settings: Settings) -> tuple[Site, str]:
    path = Path(inventory.config)
    try:
        site, warnings = load_site(path, settings.waive)
        for node in site.nodes:
            check_host(node)
    except ValueError as error:
        raise RotaError("invalid", str(error)) from None
    for warning in warnings:
        complain(f"rota: warning: {warning}")
    return site, hosts.flatten(read_statements(path))


def _credentials(
    root: Path, inventory: Inventory, settings: Settings, site: Site
) -> hosts.Credentials:
    directory = Path(inventory.certificates or root / "tls")
    if not inventory.certificates:
        certificates.issue_missing(directory, site.cluster, inventory.control)
    web = None
    if settings.web_cert or settings.web_key:
        beside = Path(inventory.settings).parent
        web = certificates.load_web(beside / settings.web_cert, beside / settings.web_key)
    return hosts.Credentials(*certificates.load(directory, inventory.control), web)


def _tree(plan: Plan, site: Site, text: str, credentials: hosts.Credentials) -> Tree:
    ca = credentials.ca
    each = {host: hosts.of_any_host(plan, host, site.nodes, ca) for host in plan.hosts}
    for host in plan.nats:
        each[host] |= hosts.of_control_host(plan, host, text, credentials)
    return {
        "hosts": each,
        "publishers": {
            name: hosts.of_client(plan, subjects.publisher(name), ca)
            for name in plan.settings.publishers
        },
        "observers": {"alerts": hosts.of_client(plan, subjects.service("observer"), ca)},
    }


def _write(directory: Path, wanted: Mapping[str, Mapping[str, File]]) -> str:
    """Returns those that are new or have changed, as a host list."""
    for present in directory.glob("*"):
        if present.name not in wanted:
            shutil.rmtree(present)
    return hostlist.compress(
        name for name in wanted if files.mirror(directory / name, wanted[name])
    )


def _load(path: Path, into: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=into)
    except ValueError as error:
        raise RotaError("invalid", f"{path}: {error}") from None


def _save(path: Path, value: object) -> None:
    files.write(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")

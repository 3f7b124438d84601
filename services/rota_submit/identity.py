"""Who is asking, and whether the host that says so is believed."""

import asyncio
import grp
import os
import pwd
import time
from enum import IntEnum
from typing import NamedTuple

from rota.bus import subjects
from rota.bus.messages import Call
from rota.errors import RotaError
from rota.model.cluster import Cluster
from rota.model.job import Job, Owner
from rota.service.settings import Settings
from rota.syntax import hostlist

DENIED = "Access/permission denied"
_LOOKUP_S = 2
_FRESH_S = 60
_MOST_CACHED = 100_000


class Standing(IntEnum):
    GUEST = 0  # Named by a host that may not speak for them: they see what everyone sees.
    USER = 1
    ADMIN = 2


class Caller(NamedTuple):
    uid: int
    gid: int
    host: str
    standing: Standing
    request: str  # Names this request among all users'.

    @property
    def admin(self) -> bool:
        return self.standing is Standing.ADMIN

    def owns(self, job: Job) -> bool:
        return self.admin or (self.standing is Standing.USER and job.spec.owner.uid == self.uid)


class Authority:
    """Whom each host may speak for."""

    def __init__(self, settings: Settings) -> None:
        self._admins = {0, *settings.admin_uids}
        self._only_uid = settings.only_uid
        self._admin_hosts = _hosts("admin_hosts", settings.admin_hosts)
        self._login_hosts = _hosts("login_hosts", settings.login_hosts)

    def identify(self, sender: str, call: Call, cluster: Cluster) -> Caller:
        host = subjects.host_name(sender)
        if host is None:
            raise RotaError("denied", f"{DENIED}: only a host's agent may speak for a user")
        standing = self._standing(host, call.uid, cluster)
        return Caller(call.uid, call.gid, host, standing, f"{call.uid}:{call.id}")

    def require(self, caller: Caller, least: Standing) -> None:
        if caller.standing >= least:
            return
        if self._only_uid not in (None, caller.uid):
            cause = f"this cluster runs the jobs of uid {self._only_uid} only"
        elif caller.uid in self._admins:
            cause = f"{caller.host} is not in admin_hosts"
        elif least is Standing.ADMIN:
            cause = "only an administrator may do this"
        else:
            cause = f"{caller.host} is not in login_hosts, and runs no job of yours"
        raise RotaError("denied", f"{DENIED}: {cause}")

    def _standing(self, host: str, uid: int, cluster: Cluster) -> Standing:
        if self._only_uid not in (None, uid):
            return Standing.GUEST
        if {host, "*"} & self._admin_hosts:
            return Standing.ADMIN if uid in self._admins else Standing.USER
        if {host, "*"} & self._login_hosts and uid not in self._admins:
            return Standing.USER
        here = cluster.on_node.get(host, ())
        present = any(cluster.jobs[job].spec.owner.uid == uid for job in here)
        return Standing.USER if present else Standing.GUEST


def _hosts(setting: str, lists: tuple[str, ...]) -> set[str]:
    try:
        return {
            name for text in lists for name in ([text] if text == "*" else hostlist.expand(text))
        }
    except ValueError as error:
        raise RotaError("invalid", f"{setting}: {error}") from None


class User(NamedTuple):
    owner: Owner
    groups: frozenset[str]


class Users:
    """Names from the system's databases, which may be a slow directory server."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[float, User]] = {}

    async def find(self, uid: int, gid: int) -> User:
        expires, user = self._known.get((uid, gid), (0, None))
        if user and time.monotonic() < expires:
            return user
        try:
            user = await asyncio.wait_for(asyncio.to_thread(_look_up, uid, gid), _LOOKUP_S)
        except TimeoutError:
            raise RotaError("unavailable", "the user database does not answer") from None
        if len(self._known) >= _MOST_CACHED:
            self._known.clear()
        self._known[uid, gid] = time.monotonic() + _FRESH_S, user
        return user


def _look_up(uid: int, gid: int) -> User:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        raise RotaError("denied", f"Invalid user id: the control host has no uid {uid}") from None
    member_of = os.getgrouplist(entry.pw_name, entry.pw_gid)
    if uid and gid not in member_of:  # The job would run with this gid.
        raise RotaError("denied", f"Invalid group id: {entry.pw_name} is not in group {gid}")
    owner = Owner(uid, gid, entry.pw_name, _group_name(gid))
    return User(owner, frozenset(map(_group_name, member_of)))


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)

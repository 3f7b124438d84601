"""Users and their groups, from the system's databases, which may be a slow directory server."""

import asyncio
import grp
import os
import pwd
import time
from collections.abc import Callable
from typing import NamedTuple

from rota.errors import RotaError
from rota.model.job import Owner

_LOOKUP_S = 2
_FRESH_S = 60
_MOST_CACHED = 100_000


class User(NamedTuple):
    owner: Owner
    groups: frozenset[str]
    home: str = "/"


class Users:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[float, User]] = {}

    async def find(self, uid: int, gid: int) -> User:
        return await self._cached(_look_up, uid, gid)

    async def named(self, name: str) -> User:
        """With their primary group."""
        return await self._cached(_look_up_name, name)

    async def _cached(self, look_up: Callable[..., User], *key: object) -> User:
        expires, user = self._known.get(key, (0, None))
        if user and time.monotonic() < expires:
            return user
        try:
            user = await asyncio.wait_for(asyncio.to_thread(look_up, *key), _LOOKUP_S)
        except TimeoutError:
            raise RotaError("unavailable", "the user database does not answer") from None
        if len(self._known) >= _MOST_CACHED:
            self._known.clear()
        self._known[key] = time.monotonic() + _FRESH_S, user
        return user


def _look_up_name(name: str) -> User:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise RotaError("invalid", f"Invalid user: the control host has no {name!r}") from None
    return _look_up(entry.pw_uid, entry.pw_gid)


def _look_up(uid: int, gid: int) -> User:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        raise RotaError("denied", f"Invalid user id: the control host has no uid {uid}") from None
    member_of = os.getgrouplist(entry.pw_name, entry.pw_gid)
    if uid and gid not in member_of:  # The job would run with this gid.
        raise RotaError("denied", f"Invalid group id: {entry.pw_name} is not in group {gid}")
    owner = Owner(uid, gid, entry.pw_name, _group_name(gid))
    return User(owner, frozenset(map(_group_name, member_of)), entry.pw_dir)


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)

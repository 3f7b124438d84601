"""What a launch needs from the name service, which may hang."""

import grp
import marshal
import os
import pwd
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from rota_agent.keeper.processes import SHORTAGES
from rota_agent.keeper.protocol import Launch

FRESH_S = 2
_SHORTAGE_WAIT_S = 0.1
_DIRECTORY_WAIT_S, _DIRECTORY_TRIES = 1, 50  # Within the time that a launch may take.


class Account(NamedTuple):
    groups: list[int]
    home: bytes = b""
    shell: bytes = b""


def look_up(launch: Launch) -> Account:
    groups = _groups(launch) if os.geteuid() == 0 else []
    try:
        entry = pwd.getpwuid(launch.uid) if launch.login else None
    except KeyError:
        entry = None
    if not entry:
        return Account(groups)
    return Account(groups, os.fsencode(entry.pw_dir), os.fsencode(entry.pw_shell))


def _groups(launch: Launch) -> list[int]:
    """While the directory service is away, getgrouplist leaves its groups out, and says nothing.

    So the job also gets those that its user had on submitting it, unless this node knows better.
    """
    submitted = [gid for (gid,) in struct.iter_unpack("!I", launch.groups)]
    for _ in range(_DIRECTORY_TRIES):
        if _knows(pwd.getpwnam, launch.user):
            found = os.getgrouplist(launch.user, launch.gid)
            missing = set(submitted).difference(found)
            return found + [gid for gid in missing if not _knows(grp.getgrgid, gid)]
        if submitted:
            return submitted
        time.sleep(_DIRECTORY_WAIT_S)  # As for a job that an earlier release accepted.
    raise OSError(f"cannot find the groups of user {launch.user}, whom this node does not know")


def _knows(find: Callable[[Any], object], key: object) -> bool:
    try:
        find(key)
    except KeyError:
        return False
    return True


class Recent:
    """Looks up in a fork, since a name service's library keeps descriptors and threads."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int, int, bool, bytes], Account] = {}
        self._stale_at = 0.0

    def look_up(self, launch: Launch) -> Account:
        if os.geteuid() != 0 and not launch.login:
            return Account([])
        if (now := time.monotonic()) >= self._stale_at:
            self._known, self._stale_at = {}, now + FRESH_S
        key = launch.user, launch.uid, launch.gid, launch.login, launch.groups
        while key not in self._known:
            try:
                self._known[key] = _ask_fork(launch)
            except OSError as error:
                if error.errno not in SHORTAGES:
                    raise
                time.sleep(_SHORTAGE_WAIT_S)
        return self._known[key]


def _ask_fork(launch: Launch) -> Account:
    ours, theirs = os.pipe()
    with open(ours, "rb") as pipe:
        try:
            pid = os.fork() or _answer(launch, theirs)
        finally:
            os.close(theirs)
        answer = pipe.read()
    if os.waitpid(pid, 0)[1]:
        raise OSError(f"cannot look up user {launch.user}")
    return Account(*marshal.loads(answer))


def _answer(launch: Launch, fd: int) -> NoReturn:
    try:
        with open(fd, "wb") as pipe:
            pipe.write(marshal.dumps(tuple(look_up(launch))))
        os._exit(0)
    finally:
        os._exit(1)

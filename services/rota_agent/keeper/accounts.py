"""What a launch needs from the name service, which may hang."""

import marshal
import os
import pwd
import time
from typing import NamedTuple, NoReturn

from rota_agent.keeper.processes import SHORTAGES
from rota_agent.keeper.protocol import Launch

FRESH_S = 2
_SHORTAGE_WAIT_S = 0.1


class Account(NamedTuple):
    groups: list[int]
    home: bytes = b""
    shell: bytes = b""


def look_up(launch: Launch) -> Account:
    groups = os.getgrouplist(launch.user, launch.gid) if os.geteuid() == 0 else []
    try:
        entry = pwd.getpwuid(launch.uid) if launch.login else None
    except KeyError:
        entry = None
    if not entry:
        return Account(groups)
    return Account(groups, os.fsencode(entry.pw_dir), os.fsencode(entry.pw_shell))


class Recent:
    """Looks up in a fork, since a name service's library keeps descriptors and threads."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int, int, bool], Account] = {}
        self._stale_at = 0.0

    def look_up(self, launch: Launch) -> Account:
        if os.geteuid() != 0 and not launch.login:
            return Account([])
        if (now := time.monotonic()) >= self._stale_at:
            self._known, self._stale_at = {}, now + FRESH_S
        key = launch.user, launch.uid, launch.gid, launch.login
        while key not in self._known:
            try:
                self._known[key] = _ask_fork(launch)
            except OSError as error:
                if error.errno not in SHORTAGES:
                    raise
                time.sleep(_SHORTAGE_WAIT_S)
        return self._known[key]


def _ask_fork(launch: Launch) -> Account:
    with open(os.memfd_create("account"), "rb", buffering=0) as answer:
        if os.waitpid(os.fork() or _answer(launch, answer.fileno()), 0)[1]:
            raise OSError(f"cannot look up user {launch.user}")
        return Account(*marshal.loads(answer.read()))


def _answer(launch: Launch, fd: int) -> NoReturn:
    try:
        os.pwrite(fd, marshal.dumps(tuple(look_up(launch))), 0)
        os._exit(0)
    finally:
        os._exit(1)

"""What the keeper's children do. They alone look up names and touch users' files, so may hang.

`prepare` usually runs in memory that the next job's will use too (see `spares`), so it must leave
nothing there: no open file object, no thread, and no state of a name service.
"""

import ctypes
import errno
import fcntl
import os
import resource
import signal
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from rota_agent.keeper import accounts, cgroups, journal, libc
from rota_agent.keeper.accounts import Account
from rota_agent.keeper.processes import Process
from rota_agent.keeper.protocol import Launch

LAUNCH_FAILED = 53  # The signal by which Slurm's users know a job that could not be launched.
NULL = b"/dev/null"
_FALLBACK = b"/tmp"
_JOURNAL_FD = 3
_SCRIPT_FD = 19  # Above those that scripts redirect, and below any usable limit.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


class Program(NamedTuple):
    path: bytes
    arguments: list[bytes]
    variables: dict[bytes, bytes]
    script_fd: int


class LaunchError(Exception):
    def __init__(self, detail: str, exit_code: int = 0) -> None:
        super().__init__(detail)
        self.exit_code = exit_code


def adopt_orphans() -> None:
    """From now on, across exec too, orphaned descendants become this process's children."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def prepare(
    launch: Launch, journal_fd: int, look_up: Callable[[Launch], Account] = accounts.look_up
) -> Program:
    """Make this process the job's first, in all but the exec. Exits if it cannot."""
    try:
        if launch.cgroup:
            cgroups.join(launch.cgroup)
        # This process holds the keeper's lock until the line is written, so an agent that gets
        # the lock can trust a journal without it: nothing ran, and nothing will.
        os.write(journal_fd, journal.started(Process.now(os.getpid())))
        os.dup2(journal_fd, _JOURNAL_FD, inheritable=False)
        leave_keeper(_JOURNAL_FD + 1)
    except BaseException:
        give_up()
    try:
        return _prepare(launch, look_up(launch))
    except BaseException as error:
        _fail(error)


def execute(program: Program) -> NoReturn:
    try:
        try:
            os.execve(program.path, program.arguments, program.variables)
        except OSError as error:
            raise LaunchError(_explain_exec(error, program.script_fd), error.errno or 1) from None
    except BaseException as error:
        _fail(error)


def _fail(error: BaseException) -> NoReturn:
    try:
        detail = str(error) or type(error).__name__
        os.write(_JOURNAL_FD, journal.failed(detail))
        _complain(detail)
    finally:
        give_up(error.exit_code if isinstance(error, LaunchError) else 0)


def give_up(exit_code: int = 0) -> NoReturn:
    """Never looks like success. With nothing in the journal, the job waits again."""
    if not exit_code:
        os.kill(os.getpid(), LAUNCH_FAILED)
    os._exit(exit_code or 1)


def announce_stop(launch: Launch, notice: str, causes: tuple[str, ...]) -> NoReturn:
    try:
        leave_keeper(_JOURNAL_FD)
        _become_user(launch, accounts.look_up(launch))
        os.dup2(os.open(launch.stderr, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY), 2)
        now = time.strftime("%Y-%m-%dT%H:%M:%S")
        for cause in causes:
            _complain(cause)
        _complain(f"*** {launch.label} CANCELLED AT {now}{notice} ***")
    finally:
        os._exit(0)


def leave_keeper(first_fd: int) -> None:
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    libc.close_from(first_fd)
    os.dup2(1, 2)  # Or `-o /dev/stderr` would be the agent's log.
    os.setsid()


def _prepare(launch: Launch, account: Account) -> Program:
    adopt_orphans()
    variables = launch.variables
    script_fd = os.open(launch.script, os.O_RDONLY)
    _become_user(launch, account)
    os.umask(launch.umask)
    _open_streams(launch)
    variables[b"PWD"] = _enter(launch.workdir)
    variables[b"SLURM_TASK_PID"] = b"%d" % os.getpid()
    if variables[b"TMPDIR"] != _FALLBACK:
        variables[b"TMPDIR"] = _temporary_directory(variables[b"TMPDIR"])
    if launch.login:
        variables.setdefault(b"HOME", account.home or b"/")
        variables.setdefault(b"SHELL", account.shell or b"/bin/sh")
    script = os.fsencode(launch.script)
    if not os.access(script, os.X_OK):  # A directory above the spool is closed to the user.
        script = b"/proc/%d/fd/%d" % (
            os.getpid(),
            fcntl.fcntl(script_fd, fcntl.F_DUPFD, _SCRIPT_FD),
        )
    if launch.cpu_pool:
        _bind(launch.cpu_pool)
    _set_limits(launch.rlimits)
    return Program(script, [script, *launch.arguments], variables, script_fd)


def _become_user(launch: Launch, account: Account) -> None:
    try:
        if os.geteuid() == 0:
            os.setgroups(account.groups)
            os.setgid(launch.gid)
        os.setuid(launch.uid)
    except OSError as error:
        raise LaunchError(f"cannot become user {launch.user}: {error.strerror}") from None


def _open_streams(launch: Launch) -> None:
    # Always appending, so that nothing overwrites the notice of a stop.
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if launch.append else os.O_TRUNC)
    _redirect(0, launch.stdin, os.O_RDONLY, "input")
    _redirect(1, launch.stdout, writing, "output")
    if launch.stderr == launch.stdout:
        os.dup2(1, 2)
    else:
        _redirect(2, launch.stderr, writing, "error")


def _redirect(fd: int, path: bytes, flags: int, stream: str) -> None:
    if path == NULL:  # As the keeper's own are.
        return
    try:
        os.dup2(os.open(path, flags | os.O_NOCTTY, 0o666), fd)
    except OSError as error:
        detail = f"cannot open the {stream} file {os.fsdecode(path)}: {error.strerror}"
        raise LaunchError(detail) from None


def _enter(workdir: bytes) -> bytes:
    try:
        os.chdir(workdir)
    except OSError as error:
        name = os.fsdecode(workdir)
        _complain(f"couldn't chdir to `{name}': {error.strerror}: going to /tmp instead")
        os.chdir(_FALLBACK)
        return _FALLBACK
    return workdir


def _temporary_directory(path: bytes) -> bytes:
    """The submitter's TMPDIR need not exist on this node."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        cause = "" if os.access(path, os.W_OK | os.X_OK) else os.strerror(errno.EACCES)
    except OSError as error:
        cause = str(error.strerror)
    if cause:
        _complain(f"cannot use TMPDIR {os.fsdecode(path)}: {cause}: setting it to /tmp")
    return _FALLBACK if cause else path


def _bind(units: tuple[tuple[int, ...], ...]) -> None:
    try:
        os.sched_setaffinity(0, [thread for unit in units for thread in unit])
    except OSError as error:  # They have gone offline, which is no reason to fail every job.
        _complain(f"cannot bind the job to its CPUs: {error.strerror}")


def _set_limits(limits: tuple[tuple[int, int], ...]) -> None:
    for which, soft in limits:
        hard = resource.getrlimit(which)[1]
        capped = soft < 0 or 0 <= hard < soft
        resource.setrlimit(which, (hard if capped else soft, hard))


def _explain_exec(error: OSError, script_fd: int) -> str:
    if error.errno == errno.E2BIG:
        return f"execve(): the arguments or the environment are too large: {error.strerror}"
    words = os.pread(script_fd, 256, 0).partition(b"\n")[0].removeprefix(b"#!").split()
    interpreter = os.fsdecode(words[0]) if words else ""
    return f"execve(): bad interpreter({interpreter}): {error.strerror}"


def _complain(text: str) -> None:
    """Under the name that people and their tools search job output for."""
    try:  # noqa: SIM105 - contextlib would grow every fork.
        os.write(2, os.fsencode(f"slurmstepd: error: {text}\n"))
    except OSError:
        pass

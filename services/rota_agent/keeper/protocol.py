"""What agent and keeper say to each other: tuples, marshalled, each behind its length.

A keeper outlives upgrades. What an old one must not ignore needs a new VERSION, which starts a
second keeper. Messages and the journal only ever gain fields, at the end, since the new agent still
uses them with the old keeper while that drains, and launches its jobs' steps there.
"""

import marshal
import time
from typing import NamedTuple

VERSION = 3
FENCING_SINCE = 3  # An earlier keeper does not know Fence.
HEADER_BYTES = 4
HEALTH_S = 5
CUT_OFF, SHUT_DOWN = "was out of touch for too long", "was shut down"  # Said of a node.
UNKILLABLE_S = 60  # After KILL. A process that lasts longer drains its node.
_MARSHAL_FORMAT = 4


class Launch(NamedTuple):
    """`key` is "job.attempt" or, for a step, "job.attempt.step", here and below."""

    key: str
    journal: str
    script: str  # Empty for a seat: an attempt with no process but those of its steps.
    label: str  # "JOB 7 ON cpu1"
    uid: int
    gid: int
    user: str
    login: bool  # Look up HOME and SHELL, unless `variables` has them.
    umask: int
    rlimits: tuple[tuple[int, int], ...]  # (resource, soft limit); negative is unlimited.
    workdir: bytes
    stdin: bytes
    stdout: bytes
    stderr: bytes
    append: bool
    arguments: tuple[bytes, ...]
    variables: dict[bytes, bytes]
    time_limit_s: float
    kill_wait_s: float
    warning: tuple[int, int, str] | None  # (signal, seconds before the limit, target)
    # A step has none of these but shares its attempt's.
    cpus: int = 0
    cpu_pool: tuple[tuple[int, ...], ...] = ()  # The threads of each CPU. Empty: no binding.
    memory_limit: int = 0  # Bytes, or 0 for none.
    cgroup: str = ""  # The directory to create.
    controllers: tuple[str, ...] = ()
    denied_devices: tuple[tuple[int, int], ...] = ()  # (major, minor)
    # A step has these too.
    groups: bytes = b""  # As Spec.groups has them.
    requeueable: bool = False  # So it must not outlast a Fence.


class Update(NamedTuple):
    """Safe to repeat: the keeper remembers the last serial that it delivered."""

    key: str
    time_limit_s: float
    signals: tuple[tuple[int, int, str], ...]  # (serial, signal, target)


class Stop(NamedTuple):
    """Safe to repeat."""

    key: str
    notice: str | None  # Follows "CANCELLED AT <time>" on the job's stderr. None: say nothing.
    immediate: bool


class Fence(NamedTuple):
    """From `at` on, no requeueable job may run. Each replaces the last."""

    at: float  # On the monotonic clock, which is the same for all of a host's processes.


class Hello(NamedTuple):
    """The keeper's first words. It will never start an attempt that was sent before but is not
    among `keys`; what became of such a one is in its journal."""

    keys: tuple[str, ...]


class Health(NamedTuple):
    fault: str


class End(NamedTuple):
    """Every process of the attempt is gone."""

    key: str
    cause: str
    ended_at: int  # As `now_ms` gives it.
    exit_code: int = 0
    exit_signal: int = 0
    user_ms: int = 0
    system_ms: int = 0
    max_rss_kib: int = 0
    detail: str = ""
    monotonic_ms: int = 0  # `ended_at` by the monotonic clock, if that is known and of this boot.


Message = Launch | Update | Stop | Fence | Hello | Health | End
_KINDS = {kind.__name__: kind for kind in (Launch, Update, Stop, Fence, Hello, Health, End)}


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def encode(message: Message) -> bytes:
    body = marshal.dumps((type(message).__name__, *message), _MARSHAL_FORMAT)
    return len(body).to_bytes(HEADER_BYTES) + body


def take_messages(buffer: bytearray) -> list[Message]:
    """Remove the complete messages from the front of `buffer`."""
    messages: list[Message] = []
    while len(buffer) >= (end := HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES])):
        name, *fields = marshal.loads(buffer[HEADER_BYTES:end])
        kind = _KINDS[name]
        messages.append(kind(*fields[: len(kind._fields)]))
        del buffer[:end]
    return messages

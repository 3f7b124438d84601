"""From a caller's arguments, and its process, to what goes on the wire."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeVar

import msgspec

from rota.api import v1
from rota.errors import RotaError
from rota.sdk.transports import StrPath
from rota_cli.job_environment import rlimits

T = TypeVar("T")

Script = str | bytes | os.PathLike[str]
Option = StrPath | int | timedelta | datetime | Iterable[str | int] | None
JobId = int | str

_UMASK = re.compile(rb"^Umask:\s*(\d+)", re.MULTILINE)


def checked(kind: type[T], **fields: object) -> T:
    """Here, and not only by submit, so that one bad job cannot spoil the batch that it joins."""
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except (ValueError, TypeError, OverflowError) as error:
        raise RotaError("invalid", f"malformed request: {error}") from None


def job_request(
    script: Script,
    options: Mapping[str, Option],
    arguments: Iterable[StrPath],
    **fields: object,
) -> v1.JobRequest:
    if isinstance(arguments, str):
        raise TypeError("`arguments` is a list of words, and not one string")
    if isinstance(script, os.PathLike):
        script = Path(script).read_bytes()
    try:
        text = script.decode() if isinstance(script, bytes) else script
    except UnicodeDecodeError as error:
        raise RotaError("invalid", f"the script is not UTF-8: {error}") from None
    spelled = {name: _option(name, value) for name, value in options.items()}
    words = [str(word) for word in arguments]
    return checked(v1.JobRequest, script=text, options=spelled, arguments=words, **fields)


def _option(name: str, value: Option) -> object:
    match value:
        case None | str() | int():
            return value
        case os.PathLike():
            return os.fspath(value)
        case datetime():
            return f"uts{int(value.timestamp())}"
        case timedelta() if name == "begin":
            return f"now+{math.ceil(value.total_seconds())}"
        case timedelta():
            return math.ceil(value.total_seconds() / 60)
        case set() | frozenset():  # Or a repeat in another process would look like another job.
            return sorted(value, key=str)
        case Iterable():
            return list(value)
    raise RotaError("invalid", f"{name}: expected text or a whole number, and not {value!r}")


def origin() -> v1.Origin:
    """What `sbatch` would pass on from this process."""
    try:
        directory = os.getcwdb()
    except FileNotFoundError:
        directory = b""
    variables = b"\0".join(map(b"=".join, os.environb.copy().items()))
    # os.umask can only be read by changing it, under the feet of other threads.
    (umask,) = _UMASK.findall(Path("/proc/self/status").read_bytes())
    return v1.Origin(os.uname().nodename, directory, variables, int(umask, 8), rlimits({}))

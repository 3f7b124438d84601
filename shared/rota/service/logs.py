"""Log records, as text or JSON. What a message quotes stays on its line, and secrets stay out.

One record names its job with `extra={"job": id}`, and may bring a `stack` in the same way.
"""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

_LONGEST_MESSAGE = 8000
_LONGEST_TAG = 200
_SHORTEST_SECRET = 8  # Hiding a password like "rota" wherever it occurs would only give it away.
_CREDENTIALS = (r"\beyJ[\w.-]{16,}", r"(?<=://)[^\s/]+(?=@)")  # A token, and a URL's user.
_BARE = re.compile(r"[\w.:@/-]+", re.ASCII)
_tags = ContextVar[Mapping[str, object]]("tags", default=MappingProxyType({}))

written = Counter[str]()  # Records, by level.


@contextlib.contextmanager
def about(**tags: object) -> Iterator[None]:
    """Tags what is logged within, by tasks started within, and about an error that escapes."""
    token = _tags.set({**_tags.get(), **tags})
    try:
        yield
    except Exception as error:
        vars(error)["log_tags"] = vars(error).get("log_tags", {}) | tags
        raise
    finally:
        _tags.reset(token)


def configure(
    service: str, form: str = "text", level: str = "info", secrets: Iterable[str] = ()
) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(service, form, secrets))
    handler.addFilter(_matters)
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)


def _matters(record: logging.LogRecord) -> bool:
    """Below a warning, libraries tell of their traffic, which holds scripts and environments."""
    return record.levelno >= logging.WARNING or record.name.startswith(("rota", "__main__"))


class _Entry(NamedTuple):
    time: str
    tags: Mapping[str, object]
    message: str
    stack: str


class Formatter(logging.Formatter):
    def __init__(self, service: str, form: str, secrets: Iterable[str] = ()) -> None:
        super().__init__()
        self._service = service
        self._write = self._json if form == "json" else self._text
        # No message of Rota's quotes a secret, but a library's error may.
        known = sorted((one for one in secrets if len(one) >= _SHORTEST_SECRET), key=len)[::-1]
        self._hide = partial(
            re.compile("|".join([*map(re.escape, known), *_CREDENTIALS])).sub, "***"
        )

    def format(self, record: logging.LogRecord) -> str:
        written[record.levelname.lower()] += 1
        extra, error = vars(record), record.exc_info and record.exc_info[1]
        tags = {**_tags.get(), **getattr(error, "log_tags", {})}
        tags |= {name: extra[name] for name in ("request", "job") if name in extra}
        stack = self.formatException(record.exc_info) if record.exc_info else extra.get("stack", "")
        entry = _Entry(
            datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            {
                name: tag if isinstance(tag, int) else _clip(str(tag), _LONGEST_TAG)
                for name, tag in tags.items()
                if tag
            },
            _clip(self._hide(record.getMessage()), _LONGEST_MESSAGE),
            stack and self._hide(stack.rstrip()),
        )
        return self._write(record, entry)

    def _json(self, record: logging.LogRecord, entry: _Entry) -> str:
        fields = {
            "time": entry.time,
            "level": record.levelname.lower(),
            "service": self._service or None,
            "pid": record.process,
            "logger": record.name,
            **entry.tags,
            "message": entry.message,
        }
        return json.dumps(fields | {"stack": entry.stack} if entry.stack else fields)

    def _text(self, record: logging.LogRecord, entry: _Entry) -> str:
        """Tags come before the message, where it cannot imitate them."""
        tags = "".join(f" {name}={_word(tag)}" for name, tag in entry.tags.items())
        source = f"{record.name}[{record.process}]{tags}"
        line = f"{entry.time} {record.levelname} {source}: {_visible(entry.message)}"
        return "\n    | ".join([line, *map(_visible, entry.stack.splitlines())])


def _clip(text: str, most: int) -> str:
    excess = len(text) - most
    return f"{text[:most]}... and {excess} more characters" if excess > 0 else text


def _visible(text: str) -> str:
    """Line breaks, terminal controls and changes of direction are spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _word(tag: object) -> str:
    return text if _BARE.fullmatch(text := str(tag)) else json.dumps(text)

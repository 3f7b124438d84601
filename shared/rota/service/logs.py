"""Log records, as text or JSON. Whatever a message quotes, it stays on its own line."""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

_LONGEST_MESSAGE = 8000
_BARE = re.compile(r"[\w.:@/-]+")
_tags = ContextVar[Mapping[str, object]]("tags", default=MappingProxyType({}))

written = Counter[str]()  # Records, by level.


@contextlib.contextmanager
def about(**tags: object) -> Iterator[None]:
    """Tags what is logged within, and by tasks that are started within: `job`, `request`."""
    token = _tags.set({**_tags.get(), **{name: tag for name, tag in tags.items() if tag}})
    try:
        yield
    finally:
        _tags.reset(token)


def configure(service: str, form: str = "text", level: str = "info") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, as_json=form == "json"))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)


def _visible(text: str) -> str:
    """Line breaks, terminal controls and changes of direction are spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _word(tag: object) -> str:
    return text if _BARE.fullmatch(text := str(tag)) else json.dumps(text)


class _Formatter(logging.Formatter):
    """A stack is an exception's, or is given as `extra={"stack": text}`."""

    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service, self._as_json = service, as_json

    def format(self, record: logging.LogRecord) -> str:
        written[record.levelname.lower()] += 1
        message = record.getMessage()
        if (excess := len(message) - _LONGEST_MESSAGE) > 0:
            message = f"{message[:_LONGEST_MESSAGE]}... and {excess} more characters"
        stack = self.formatException(record.exc_info) if record.exc_info else ""
        stack = stack or getattr(record, "stack", "").rstrip()
        return (self._json if self._as_json else self._text)(record, message, stack)

    def _json(self, record: logging.LogRecord, message: str, stack: str) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service or None,
            "pid": record.process,
            "logger": record.name,
            "message": message,
        }
        return json.dumps(
            fields | {**_tags.get()} | ({"stack": stack} if stack else {}), default=str
        )

    def _text(self, record: logging.LogRecord, message: str, stack: str) -> str:
        """Tags come before the message, where it cannot imitate them."""
        tags = "".join(f" {name}={_word(tag)}" for name, tag in _tags.get().items())
        source = f"{record.name}[{record.process}]{tags}"
        line = f"{self.formatTime(record)} {record.levelname} {source}: {_visible(message)}"
        return "\n    | ".join([line, *map(_visible, stack.splitlines())])

"""nats-py imports aiohttp for `ws://` alone, which is a third of a service's start-up."""

import sys
from collections.abc import Iterable
from importlib import import_module

_TRANSPORT = "nats.aio.transport"


def leave_out() -> None:
    """Import nats-py as if aiohttp were missing. Only for a process that is all Rota's."""
    sys.modules["aiohttp"] = None  # type: ignore[assignment]
    import_module(_TRANSPORT)
    del sys.modules["aiohttp"]


def load_for(urls: Iterable[str]) -> None:
    if any(url.startswith(("ws://", "wss://")) for url in urls):
        for name in ("aiohttp", "multidict"):
            setattr(import_module(_TRANSPORT), name, import_module(name))

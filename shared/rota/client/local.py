"""Requests over the local socket: one line of JSON each way, on a connection of their own.

    -> {"verb": "submit", "id": "<request id>", "body": {...}}
    <- {"result": ...}  or  {"error": {"code": ..., "message": ...}}

Every command imports this, so it imports almost nothing; that is also why it retries by hand.
"""

from __future__ import annotations

import _socket  # socket.py would bring enum and selectors, for nothing that is used here.
import binascii
import os
import time

from rota import limits
from rota.client import wire
from rota.client.paths import SocketAddress, find_socket
from rota.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from typing import Any

    from rota.api.jobs import Part

PATIENCE_S = 60
ATTEMPT_S = 35  # The agent answers sooner, if only to say that the cluster did not.


def encode(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def decode(text: str) -> bytes:
    return binascii.a2b_base64(text)


def unreachable(path: str, error: OSError) -> RotaError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return RotaError(
            "not_found",
            f"no cluster at {path}: start one with `rota up --detach`, "
            "or set ROTA_SOCKET to the socket of a running one",
        )
    if isinstance(error, PermissionError):
        return RotaError("denied", f"no permission to use the cluster at {path}")
    return RotaError("unavailable", f"no answer at {path}: {error.strerror or 'timed out'}")


class LocalClient:
    """`on_retry` hears the cause once per request that has to be repeated."""

    def __init__(
        self,
        path: str | None = None,
        on_retry: Callable[[str], object] | None = None,
        patience: float = PATIENCE_S,
    ) -> None:
        self._path = path or find_socket()
        self._on_retry = on_retry
        self._patience = patience

    def call(self, verb: str, body: Mapping[str, object] | None = None) -> Any:
        """Repeats go out under one request id, so a request takes effect once."""
        request = {"verb": verb, "id": os.urandom(12).hex(), "body": body or {}}
        line = wire.dumps(request) + b"\n"
        if len(line) > limits.MESSAGE_BYTES:
            raise RotaError("limit", f"the request exceeds {limits.MESSAGE_BYTES} bytes")
        deadline = time.monotonic() + self._patience
        failures = 0
        while True:
            try:
                return self._attempt(line, min(ATTEMPT_S, max(deadline - time.monotonic(), 2)))
            except RotaError as error:
                if not error.retryable or time.monotonic() >= deadline:
                    raise
                if self._on_retry and not failures:
                    self._on_retry(error.message)
            failures += 1
            time.sleep(min(0.05 * 2**failures, 1))

    def rows(self, verb: str, query: Mapping[str, object]) -> Iterator[Any]:
        """Every row of a paged listing."""
        page = self.call(verb, query)
        yield from page["rows"]
        while page["next"] is not None:
            page = self.call(verb, {**query, "after": page["next"]})
            yield from page["rows"]

    def parts(self, data: bytes) -> list[Part]:
        """`data` as a submission carries it: inline if short, else uploaded piece by piece."""
        size = limits.PART_BYTES
        if len(data) <= size:
            return [{"data": encode(data)}] if data else []
        pieces = (data[start : start + size] for start in range(0, len(data), size))
        return [self.call("upload", {"data": encode(piece)}) for piece in pieces]

    def _attempt(self, line: bytes, timeout: float) -> Any:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            connection.settimeout(timeout)
            with SocketAddress(self._path) as address:
                connection.connect(address)
            connection.sendall(line, _socket.MSG_NOSIGNAL)
            answer = b"".join(iter(lambda: connection.recv(1 << 20), b""))
        except OSError as error:
            raise unreachable(self._path, error) from None
        finally:
            connection.close()
        if not answer.endswith(b"\n"):
            raise RotaError("unavailable", f"the agent at {self._path} hung up")
        reply = wire.loads(answer)
        if "error" in reply:
            raise RotaError(reply["error"]["code"], reply["error"]["message"])
        return reply["result"]

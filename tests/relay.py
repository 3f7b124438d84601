"""A stand-in path to a cluster's local socket, where a test acts as a request goes by."""

import json
import socket
import threading
from contextlib import contextmanager, suppress


class Relay:
    """Give `env` to a command. Each request for `verb` is answered by `meddle(forward)`.

    `forward()` passes it on, then or later, and returns the answer. Answer b"" to lose that.
    """

    def __init__(self, cluster, verb, meddle):
        self.path = str(cluster.cwd / "relay.sock")
        self.env = {"ROTA_SOCKET": self.path}
        self._target, self._verb, self._meddle = cluster.env["ROTA_SOCKET"], verb, meddle
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near:
            line = near.makefile("rb").readline()  # No client sends more before its answer.

            def forward():
                with self._send(line) as far:
                    return far.makefile("rb").read()

            if line and json.loads(line)["verb"] == self._verb:
                near.sendall(self._meddle(forward))
                return
            with self._send(line) as far:
                threading.Thread(target=_carry, args=(near, far), daemon=True).start()
                _carry(far, near)

    @contextmanager
    def _send(self, line):
        with socket.socket(socket.AF_UNIX) as far:
            far.connect(self._target)
            far.sendall(line)
            yield far


def _carry(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)

"""Faults that come from outside the product: code injected at start-up, and a cable to cut."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Python imports `sitecustomize` before anything else. While a file named <pid> or "all" exists
# beside it, a scheduler's planner does what the file says.
_SITECUSTOMIZE = """
import os, sys
if sys.orig_argv[-1] == "scheduler":
    import asyncio, pathlib, time
    from rota.planner import plan as planning, state as states
    from rota.store import lease

    def fault():
        for name in (str(os.getpid()), "all"):
            if (path := pathlib.Path(__file__).with_name(name)).exists():
                return path.read_text()

    while fault() == "dawdle":
        time.sleep(0.1)

    real_commit, real_plan, real_start = lease.commit, planning.plan, planning._Cycle._start

    async def commit(store, cycle):
        if fault() == "await":
            await asyncio.Event().wait()
        return await real_commit(store, cycle)

    def plan(state, now):
        while fault() == "spin":
            pass
        return planning.Plan() if fault() == "blind" else real_plan(state, now)

    def start(self, job, *rest):
        if job.spec.name == "starved" and fault() == "starve":
            time.sleep(600)
        if job.spec.name == "raises":
            raise KeyError("bad record")
        while job.spec.name == "hangs":
            pass
        return real_start(self, job, *rest)

    lease.commit, planning.plan, planning._Cycle._start = commit, plan, start
"""


class Saboteur:
    """Pass `env` to a cluster."""

    def __init__(self, directory):
        self._directory = directory
        (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.env = {"PYTHONPATH": str(directory)}

    def inject(self, fault, pid="all"):
        (self._directory / str(pid)).write_text(fault)


class Cable:
    """A TCP relay on loopback that can be made to swallow what it carries."""

    def __init__(self, to_port):
        self.cut = False
        self.swallow_next = None  # Drops one chunk from the server that holds these bytes.
        self._to_port = to_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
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
                far = socket.create_connection(("127.0.0.1", self._to_port))
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, from_server):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if from_server and self.swallow_next and self.swallow_next in data:
                    self.swallow_next = None
                    break
                if not self.cut:
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Webhook(ThreadingHTTPServer):
    """Takes alerts as Alertmanager would."""

    def __init__(self):
        self.alerts, self.authorization = [], None
        super().__init__(("127.0.0.1", 0), _Receiver)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def named(self, name):
        return [alert for alert in self.alerts if alert["labels"]["alertname"] == name]


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/v2/alerts":
            self.server.authorization = self.headers["Authorization"]
            self.server.alerts += body
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass

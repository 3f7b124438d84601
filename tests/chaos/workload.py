"""The site, and a stream of jobs that keeps it full and that writes down what it does."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from chaos.checker import Capacity, Submission
from rota.client.local import LocalClient, encode
from rota.errors import RotaError

CAPACITY = Capacity(cpus={"cpu1": 6, "cpu2": 6, "gpu1": 8}, gpus={"gpu1": 4}, licences=3)
NODE_TIMEOUT_S = 20
SITE = f"""\
ClusterName=chaos
Licenses=solver:3
DefMemPerCPU=100
KillWait=2
MinJobAge=10
SlurmdTimeout={NODE_TIMEOUT_S}
NodeName=cpu[1-2] CPUs=6 RealMemory=16000
NodeName=gpu1 CPUs=8 RealMemory=16000 Gres=gpu:4
PartitionName=batch Nodes=ALL Default=YES
"""

_CLIENTS = 3
_BACKLOG = 30  # With this many tasks waiting, a client rests for a second between jobs.
# A line each half second bounds the life of an attempt that is killed.
_SCRIPT = """\
#!/bin/sh
me="$$ $SLURM_JOB_NAME $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_JOB_ID $SLURM_JOB_ID"
me="$me ${{SLURM_RESTART_COUNT:-0}} $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"
note() {{ echo "$1 $me {licences}" >> ledger; }}
note start
for _ in {ticks}; do sleep 0.5; note alive; done
note end
exit {exit_code}
"""


def draw(rng: random.Random, token: str, workdir: Path) -> tuple[Submission, dict]:
    """A job, and the request that submits it."""
    size, gpus, licences = rng.choices([(0, 0, 0), (4, 0, 0), (0, 2, 0), (0, 0, 2)], [4, 1, 2, 2])[
        0
    ]
    gpus, licences = (most and rng.randint(1, most) for most in (gpus, licences))
    exit_code = rng.choice([0, 0, 0, 3, 7])
    ticks = ". " * rng.choice([0, 1, 2, 2, 4] if licences else [0, 1, 2, 4, 8, 16])
    script = _SCRIPT.format(licences=licences, ticks=ticks, exit_code=exit_code)
    options = {
        "name": token,
        "workdir": encode(os.fsencode(workdir)),
        "stdout": encode(b"/dev/null"),
        "min_nodes": None if gpus else rng.choice([1, 1, 1, 2, 3]),
        "cpus_per_task": rng.choice([1, 1, 2, 4]),
        "gres": f"gpu:{gpus}" if gpus else None,
        "licenses": f"solver:{licences}" if licences else None,
    }
    request = {
        "options": {name: value for name, value in options.items() if value},
        "script": [{"data": encode(script.encode())}],
    }
    if size:
        request["array"] = f"0-{size - 1}{rng.choice(['', '%2'])}"
    return Submission(token, tuple(range(size)) or (None,), exit_code, None), request


class Stream:
    """Submits from `with` until its end. Any refusal but an outage is raised there."""

    def __init__(self, socket: str, workdir: Path, seed: int) -> None:
        self.submissions: list[Submission] = []
        self.slowest_submit_s = 0.0
        self.ledger = workdir / "ledger"
        self._client = LocalClient(socket)
        self._workdir = workdir
        self._seed = seed
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._waiting = self._read_to = 0

    def __enter__(self) -> "Stream":
        self.ledger.touch()
        self._pool = ThreadPoolExecutor(_CLIENTS)
        self._clients = [self._pool.submit(self._submit, number) for number in range(_CLIENTS)]
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def _submit(self, client: int) -> None:
        rng = random.Random(f"{self._seed} jobs {client}")
        for number in count():
            submission, request = draw(rng, f"c{client}-{number}", self._workdir)
            began = time.monotonic()
            try:
                job = self._client.call("submit", request)["job_id"]
            except RotaError as error:
                if not error.retryable:
                    raise
                job = None
            with self._lock:
                self.slowest_submit_s = max(self.slowest_submit_s, time.monotonic() - began)
                self.submissions.append(submission._replace(job=job))
                self._waiting += len(submission.tasks) - self._new_starts()
                rest_s = 0.05 + max(self._waiting, 0) / _BACKLOG
            if self._stop.wait(rest_s):
                return

    def _new_starts(self) -> int:
        """By the ledger, which answers when the cluster does not."""
        with self.ledger.open("rb") as file:
            file.seek(self._read_to)
            news = file.read()
        self._read_to += len(news)
        return news.count(b"start ")

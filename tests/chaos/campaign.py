"""One campaign: jobs stream in, faults strike, the queue drains, and the checker has its say."""

import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from chaos import checker
from chaos.checker import Breach, Evidence, Upset
from chaos.faults import TIERS, Fault
from chaos.rig import Rig
from chaos.workload import CAPACITY, Stream
from harness import until
from rota.errors import RotaError

RECOVERY_S = 120
DRAIN_S = 180
_SETTLE_S = 2  # For a fault to show, and for a restarted service to connect.
_UNFINISHED = {"filter": {"states": ["PENDING", "RUNNING", "COMPLETING"]}, "fields": ["id"]}


class Outcome(NamedTuple):
    faults: int
    evidence: Evidence
    breaches: list[Breach]
    slowest_submit_s: float

    def summary(self) -> str:
        submissions, history = self.evidence.submissions, self.evidence.history
        figures = {
            "faults": self.faults,
            "submissions": len(submissions),
            "unacknowledged": sum(not one.job for one in submissions),
            "jobs and tasks": sum(len(one.tasks) for one in submissions),
            "attempts run": len(self.evidence.attempts),
            "attempts failed with their node": sum(row.state == "NODE_FAIL" for row in history),
            "slowest submission": f"{self.slowest_submit_s:.1f} s",
            "breaches": len(self.breaches),
        }
        return "\n".join(f"{name}: {figure}" for name, figure in figures.items())


class Campaign:
    def __init__(self, rig: Rig, seed: int, say: Callable[[str], None] = print) -> None:
        self._rig = rig
        self._seed = seed
        self._say = lambda text: say(f"{time.strftime('%H:%M:%S')} {text}")
        self._struck: list[Fault] = []
        self._upsets: list[Upset] = []
        self._stuck: list[Breach] = []
        self._over = threading.Event()

    def run(self, faults: list[Fault], pace_s: float) -> Outcome:
        """Faults come `pace_s` apart, or later if their tiers have yet to recover."""
        self._await_whole(TIERS, "the start")
        with Stream(str(self._rig.home.socket), self._rig.root, self._seed) as stream:
            self._inflict_all(faults, pace_s)
        self._say("draining the queue")
        self._await(self._drained, DRAIN_S, "the queue did not drain")
        self._say("checking")
        evidence = Evidence(
            CAPACITY,
            stream.submissions,
            checker.read_ledger(stream.ledger.read_text().splitlines()),
            self._history(),
            self._upsets,
            self._audit(),
        )
        breaches = [*self._stuck, *checker.check(evidence), *self._crashes()]
        return Outcome(len(self._struck), evidence, breaches, stream.slowest_submit_s)

    def _inflict_all(self, faults: list[Fault], pace_s: float) -> None:
        began = time.monotonic()
        waiting = list(enumerate(faults, 1))
        active: dict[Future, Fault] = {}
        with ThreadPoolExecutor(len(TIERS)) as pool:
            try:
                while (waiting or active) and not self._over.wait(0.05):
                    taken = {tier for fault in active.values() for tier in fault.kind.tiers}
                    for number, fault in list(waiting):
                        due = time.monotonic() - began >= number * pace_s
                        if due and taken.isdisjoint(fault.kind.tiers):
                            waiting.remove((number, fault))
                            active[pool.submit(self._inflict, number, fault)] = fault
                        taken |= fault.kind.tiers  # Within a tier, faults keep their order.
                    for future in wait(active, 0, FIRST_COMPLETED).done:
                        del active[future]
                        future.result()
            finally:
                self._over.set()

    def _inflict(self, number: int, fault: Fault) -> None:
        kind, since = fault.kind, time.time()
        with kind.strike(self._rig, random.Random(fault.seed)) as victim:
            self._struck.append(fault)
            lasting = f" for {fault.seconds:.1f} s" if fault.seconds else ""
            self._say(f"#{number} {kind.name}: {victim}{lasting}")
            self._over.wait(fault.seconds)
        ended = time.monotonic()
        self._over.wait(_SETTLE_S)
        self._await_whole(kind.tiers, f"#{number}")
        self._say(f"#{number} is over; recovered within {time.monotonic() - ended:.0f} s")
        if kind.fails_jobs:  # History has whole seconds, and a keeper's death is noticed later.
            self._upsets.append(Upset(victim, since - 1, time.time() + 10))

    def _await_whole(self, tiers: Iterable[str], after: str) -> None:
        for tier in sorted(tiers):
            complaint = f"the {tier} tier did not recover from {after}"
            self._await(lambda tier=tier: TIERS[tier](self._rig), RECOVERY_S, complaint)

    def _await(self, probe: Callable[[], bool], seconds: float, complaint: str) -> None:
        def done() -> bool:
            try:
                return probe()
            except RotaError:
                return False

        try:
            until(done, timeout=seconds, interval=0.5)
        except AssertionError:
            self._stuck.append(Breach("stuck", f"{complaint} in {seconds} s"))
            self._over.set()

    def _drained(self) -> bool:
        return not any(self._rig.client.rows("jobs", _UNFINISHED))

    def _history(self) -> list[checker.Row]:
        listing = self._rig.run("sacct", "-aDXPn", "-S", "now-7days", "-o", checker.HISTORY_FIELDS)
        (self._rig.root / "history").write_text(listing.stdout)
        if listing.returncode:
            self._stuck.append(Breach("stuck", listing.stderr.strip()))
        return checker.read_history(listing.stdout.splitlines())

    def _audit(self) -> list[str]:
        audit = self._rig.run("rota", "audit")
        return [(audit.stdout + audit.stderr).strip()] if audit.returncode else []

    def _crashes(self) -> list[Breach]:
        """A restart would hide these from the checker."""
        logs = sorted(self._rig.home.logs.glob("rota-*.log"))
        return [
            Breach("traceback", f"in {log}") for log in logs if b"Traceback" in log.read_bytes()
        ]

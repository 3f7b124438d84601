"""Whether pressure holds a node's starts. Pure."""

from dataclasses import dataclass

from rota.model.sample import is_stale
from rota_agent.usage.arithmetic import Stalls, pressures

REOPEN_BELOW = 0.75  # Of the limit, so that a node near it does not flap.


@dataclass(slots=True)
class Valve:
    what: str
    limit: float | None
    shut: bool = False

    def feel(self, percent: float | None) -> None:
        if self.limit is None or percent is None:
            self.shut = False
        elif self.shut:
            self.shut = percent >= REOPEN_BELOW * self.limit
        else:
            self.shut = percent > self.limit


class PressureHold:
    """Expects a reading every `period_s`. Without fresh ones it holds nothing."""

    def __init__(
        self, cpu_limit: float | None, memory_limit: float | None, period_s: float
    ) -> None:
        self._valves = Valve("CPU", cpu_limit), Valve("Memory", memory_limit)
        self._period_s = period_s
        self._last: Stalls | None = None

    def take(self, reading: Stalls) -> None:
        before, self._last = self._fresh(reading.at), reading
        percents = pressures(before, reading) if before else (None, None)
        for valve, percent in zip(self._valves, percents, strict=True):
            valve.feel(percent)

    def reason(self, now: float) -> str:
        """Empty while open. It quotes no measurement, since each change of it is an event."""
        shut = (valve for valve in self._valves if valve.shut and self._fresh(now))
        return ", ".join(f"{valve.what} pressure >{valve.limit:g}%" for valve in shut)

    def _fresh(self, now: float) -> Stalls | None:
        last = self._last
        return None if not last or is_stale(now - last.at, self._period_s) else last

"""Whether an idle keeper could fork. A launch that cannot would wait for ever, in silence."""

import os

_EVERY_S = 5
_FAILURES = 3  # In a row, with no job here that could be the cause.


class ForkTrial:
    def __init__(self) -> None:
        self._due_at = 0.0
        self._failures = 0
        self._cause = ""

    def fault(self, now: float, idle: bool) -> str:
        if not idle:
            self._due_at, self._failures = now + _EVERY_S, 0
        elif now >= self._due_at:
            self._due_at = now + _EVERY_S
            try:
                os.waitpid(os.fork() or os._exit(0), 0)
                self._failures = 0
            except OSError as error:
                self._failures += 1
                self._cause = f"the keeper cannot fork: {error.strerror}"
        return self._cause if self._failures >= _FAILURES else ""

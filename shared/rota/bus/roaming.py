"""When an agent should try another NATS server. Pure.

A server can be healthy while its host is cut off from the other servers, or from Redis. It then
hands every request to the services beside it, which can do nothing.
"""

FIRST_S = 3  # Longer than an ordinary failover, and well short of a node's `silence_s`.
MOST_S = 24  # The outage may be everybody's, and then thousands of agents are moving in vain.


class Roaming:
    def __init__(self) -> None:
        self._failing_since: float | None = None
        self._patience_s = FIRST_S

    def served(self) -> None:
        self._failing_since, self._patience_s = None, FIRST_S

    def reconnected(self) -> None:
        self._failing_since = None

    def failed(self, now: float) -> bool:
        """A request met an outage. True if it is time to move."""
        if self._failing_since is None:
            self._failing_since = now
        if now - self._failing_since < self._patience_s:
            return False
        self._failing_since, self._patience_s = None, min(2 * self._patience_s, MOST_S)
        return True

"""Putting off the signals that end a command, until it knows what became of its request."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # signal.py would bring enum.

_ENDING = (_signal.SIGHUP, _signal.SIGINT, _signal.SIGTERM)


class HeldSignals:
    """One that comes inside the `with` is delivered at its end. They may be nested."""

    def __enter__(self) -> None:
        self._mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ENDING)

    def __exit__(self, *_: object) -> None:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask)


def interrupted() -> bool:
    """Whether one is being held. Linux also holds those that are ignored, as under nohup."""
    held = _signal.sigpending()
    return any(n in held and _signal.getsignal(n) != _signal.SIG_IGN for n in _ENDING)

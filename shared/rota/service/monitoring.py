"""What a service says of itself."""

from collections.abc import Callable

_needs: dict[str, Callable[[], object]] = {}


def needs(name: str, probe: Callable[[], object]) -> None:
    """The service is ready only while `probe()`, which must not block, is true."""
    _needs[name] = probe


def lacking() -> list[str]:
    return [name for name, probe in _needs.items() if not probe()]

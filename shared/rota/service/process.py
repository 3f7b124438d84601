"""A service's life: start, log, stop on a signal, and die loudly with any of its tasks."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from rota.errors import RotaError
from rota.service.settings import Settings, load_settings

log = logging.getLogger(__name__)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def run_service(
    serve: Callable[[Settings], Coroutine[Any, Any, None]], given: Settings | None = None
) -> int:
    """Run `serve` until TERM or INT cancels it, and return the exit status."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s")
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # Commands die of it; a service must not.

    async def main() -> None:
        settings = given or load_settings()
        logging.getLogger().setLevel(settings.log_level.upper())
        service = asyncio.create_task(serve(settings))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, service.cancel)
        await asyncio.wait([service])
        if not service.cancelled():
            service.result()

    try:
        uvloop.run(main())
    except RotaError as error:
        log.critical("%s", error.message)
        return 1
    except Exception:
        log.critical("the service failed", exc_info=True)
        return 1
    return 0


async def together(*loops: Coroutine[Any, Any, None]) -> None:
    """Run a service's endless loops. The first to end, for any reason, ends them all."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
    done.pop().result()


class Outage:
    """Absorbs a peer's absence in a loop, and logs only its beginning and its end."""

    def __init__(self, work: str) -> None:
        self._work = work
        self.ongoing = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        away = isinstance(error, RotaError) and error.retryable
        if away and not self.ongoing:
            log.warning("%s is interrupted: %s", self._work, error)
        elif error is None and self.ongoing:
            log.info("%s has resumed", self._work)
        self.ongoing = away
        return away

"""Listens for HTTP, with or without TLS."""

import ssl

from aiohttp import web

from rota.bus import subjects
from rota.bus.connection import Bus
from rota.errors import RotaError
from rota.service.settings import Settings
from rota_web import dashboard, metrics, rest
from rota_web.backend import BACKEND, Backend


async def serve(settings: Settings) -> None:
    bus = Bus(settings, subjects.WEB)
    app = web.Application()
    app[BACKEND] = Backend(bus)
    for part in (metrics, rest, dashboard):
        app.add_routes(part.routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        await _listen(runner, settings)  # First, so that it can say that NATS is away.
        async with bus:
            await bus.run()
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, settings: Settings) -> None:
    host, _, port = settings.web_listen.rpartition(":")
    try:
        await web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=_tls(settings)).start()
    except (OSError, OverflowError) as error:
        raise RotaError("invalid", f"cannot listen on {settings.web_listen}: {error}") from None


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.web_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.web_cert, settings.web_key or None)
    except OSError as error:
        raise RotaError("invalid", f"web_cert or web_key: {error.strerror}") from None
    return context

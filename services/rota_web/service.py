"""Listens for HTTP, with or without TLS."""

import ipaddress
import logging
import ssl
from typing import NoReturn

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rota import limits
from rota.bus import subjects
from rota.bus.connection import Bus
from rota.errors import RotaError
from rota.service.process import together
from rota.service.settings import Settings, endpoint
from rota_web import dashboard, metrics, rest
from rota_web.backend import BACKEND, Backend

log = logging.getLogger(__name__)

_LINE_BYTES = 8 * limits.KIB  # The request line, and each header.
_IDLE_S = 75  # For a request's head to arrive. Longer than the minute that proxies wait.


async def serve(settings: Settings) -> None:
    bus = Bus(settings, subjects.WEB)
    app = web.Application()
    app[BACKEND] = backend = Backend(bus)
    app[dashboard.VIEWS] = views = dashboard.Views(backend)
    for part in (metrics, rest, dashboard):
        app.add_routes(part.routes)
    log.addFilter(_not_malformed)
    runner = web.AppRunner(
        app,
        logger=log,
        access_log=None,
        max_line_size=_LINE_BYTES,
        max_field_size=_LINE_BYTES,
        keepalive_timeout=_IDLE_S,
        shutdown_timeout=2,
        handler_cancellation=True,  # A client that has hung up has given its request up.
    )
    await runner.setup()
    try:
        await _listen(runner, settings)  # First, so that it can say that NATS is away.
        async with bus:
            await together(bus.run(), views.watch.run())
    finally:
        await runner.cleanup()


def _not_malformed(record: logging.LogRecord) -> bool:
    """aiohttp's complaint about a malformed request quotes it, token and all."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


async def _listen(runner: web.AppRunner, settings: Settings) -> None:
    host, port = endpoint(settings.web_listen)
    tls = _tls(settings) if settings.web_cert or settings.web_key else None
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
    except (OSError, OverflowError, UnicodeError) as error:
        raise RotaError("invalid", f"cannot listen on {settings.web_listen}: {error}") from None
    scheme = "https" if tls else "http"
    log.info("listening on %s://%s:%d", scheme, host or "*", runner.addresses[0][1])
    if not (tls or all(ipaddress.ip_address(bound[0]).is_loopback for bound in runner.addresses)):
        log.warning("tokens cross the network unencrypted: set web_cert, or put a proxy in front")


def _tls(settings: Settings) -> ssl.SSLContext:
    if not settings.web_cert:
        raise RotaError("invalid", "web_key is set without web_cert")
    files = f"web_cert {settings.web_cert} with web_key {settings.web_key or '(the same file)'}"

    def passphrase() -> NoReturn:  # OpenSSL would ask the terminal for it.
        raise RotaError("invalid", f"cannot use {files}: the key has a passphrase")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.web_cert, settings.web_key or None, passphrase)
    except ssl.SSLError:
        cause = "they are not a certificate and its own key, in PEM"
        raise RotaError("invalid", f"cannot use {files}: {cause}") from None
    except OSError as error:
        raise RotaError("invalid", f"cannot use {files}: {error.strerror}") from None
    return context

"""Alerts to Alertmanager's v2 API, which drops a firing alert unless it is repeated."""

import asyncio
import base64
import http.client
import logging
import re
import time
import urllib.request
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import msgspec

from rota.api.cluster import ALERTS
from rota.model.alerts import Alert, Finding, Key
from rota.service.process import now_ms

log = logging.getLogger(__name__)

ALWAYS = Finding("Watchdog", "always firing: if this stops, no watchdog is alive")
REPEAT_S = 30
_VALID_MS = 4000 * REPEAT_S
_RETRY_S = 1
_TIMEOUT_S = 5
UNDELIVERED_S = 10
_REDIRECTS = (301, 302, 307, 308)
_MOST_REDIRECTS = 5
_LONGEST_CAUSE = 200
_PORTS = {"http": 80, "https": 443}
_HEADERS = {"Content-Type": "application/json"}
_PATH = "/api/v2/alerts"
_SEVERITY = ALERTS | {ALWAYS.name: "none"}
_USER = re.compile(r"(?<=://)([^/]*)@")
_UNFIT = re.compile(r"\A(?=\d)|\W", re.ASCII)  # For an annotation's name, which may be a node's.


def encode(alerts: Iterable[Alert], labels: dict[str, str], now: int) -> bytes:
    def document(alert: Alert) -> object:
        finding = alert.finding
        own = {"alertname": finding.name, "severity": _SEVERITY.get(finding.name, "critical")}
        details = {_UNFIT.sub("_", name): text for name, text in finding.details.items()}
        # Another host's clock may have given `since`, and an end before the start is refused.
        ends_at = max(alert.resolved_at or now + _VALID_MS, alert.since)
        return {
            "labels": labels | own | ({"subject": finding.subject} if finding.subject else {}),
            "annotations": details | {"summary": finding.summary},
            "startsAt": datetime.fromtimestamp(alert.since / 1000, UTC),
            "endsAt": datetime.fromtimestamp(ends_at / 1000, UTC),
        }

    return msgspec.json.encode([document(alert) for alert in alerts])


def may_have_password(given: str, target: str) -> bool:
    """Whether a redirect's target is the server that the password was given for."""
    ours, theirs = urlsplit(given), urlsplit(target)
    ports = tuple(url.port or _PORTS[url.scheme] for url in (ours, theirs))
    same = ours.scheme == theirs.scheme and ports[0] == ports[1]
    upgraded = (ours.scheme, theirs.scheme, *ports) == ("http", "https", *_PORTS.values())
    return ours.hostname == theirs.hostname and (same or upgraded)


class _AsItIs(urllib.request.HTTPErrorProcessor):
    """urllib would follow a redirect with a GET, which drops the alerts and succeeds."""

    def http_response(self, request: object, response: Any) -> Any:
        return response

    https_response = http_response


class Alertmanager:
    """One receiver. What it has not taken is sent again, in its latest form."""

    def __init__(self, url: str, labels: dict[str, str]) -> None:
        self._login = {}
        if user := _USER.search(url):  # urllib would take it for part of the host's name.
            encoded = base64.b64encode(unquote_to_bytes(user[1])).decode()
            self._login["Authorization"] = f"Basic {encoded}"
        self._url = _USER.sub("", url, count=1).rstrip("/").removesuffix(_PATH) + _PATH
        self._name = self._url.split("/")[2]  # A path may be a secret.
        self._labels = labels
        self._opener = urllib.request.build_opener(_AsItIs)
        self._unsent: dict[tuple[Key, int], Alert] = {}
        self._news = asyncio.Event()
        self._owed_since: float | None = None
        self._failure = ""

    @property
    def finding(self) -> Finding | None:
        if self._owed_since is None or time.monotonic() - self._owed_since < UNDELIVERED_S:
            return None
        summary = f"Alertmanager at {self._name} takes no alerts: {self._failure or 'it hangs'}"
        return Finding("AlertsUndelivered", summary, self._name)

    def send(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._unsent[alert.finding.key, alert.since] = alert
            self._news.set()
        while len(self._unsent) > 1000:
            del self._unsent[next(iter(self._unsent))]

    async def run(self) -> None:
        while await self._news.wait():
            self._news.clear()
            batch, self._unsent = self._unsent, {}
            self._owed_since = self._owed_since or time.monotonic()
            try:
                await asyncio.to_thread(self._post, encode(batch.values(), self._labels, now_ms()))
            except (OSError, ValueError, http.client.HTTPException) as error:
                cause = str(getattr(error, "reason", None) or error)[:_LONGEST_CAUSE]
                if not self._failure:
                    log.warning("Alertmanager at %s does not take alerts: %s", self._name, cause)
                self._failure = cause or type(error).__name__
                self._unsent = batch | self._unsent
                self._news.set()
                await asyncio.sleep(_RETRY_S)
            else:
                if self._failure:
                    away_s = time.monotonic() - self._owed_since
                    log.info("Alertmanager at %s is back after %.0f s", self._name, away_s)
                self._owed_since, self._failure = None, ""

    def _post(self, body: bytes) -> None:
        url = self._url
        for _ in range(1 + _MOST_REDIRECTS):
            login = self._login if may_have_password(self._url, url) else {}
            request = urllib.request.Request(url, body, _HEADERS | login)
            with self._opener.open(request, timeout=_TIMEOUT_S) as answer:
                status, headers = answer.status, answer.headers
            if status in _REDIRECTS and headers["Location"]:
                url = _redirected(url, headers["Location"])
                continue
            who = "it" if url == self._url else f"it redirects to {urlsplit(url).netloc}, which"
            if status // 100 != 2:
                unsent = " to a request without the password" if self._login != login else ""
                raise ValueError(f"{who} answers {status}{unsent}")
            if headers.get_content_type() == "text/html":  # Such as a proxy's form to sign in.
                raise ValueError(f"{who} answers with a web page")
            return
        raise ValueError(f"it redirects more than {_MOST_REDIRECTS} times")


def _redirected(url: str, location: str) -> str:
    target = urlsplit(urljoin(url, location))
    if target.scheme not in ("https", urlsplit(url).scheme):
        raise ValueError(f"it redirects from {urlsplit(url).scheme} to {target.scheme}")
    return target._replace(netloc=target.netloc.rpartition("@")[2]).geturl()

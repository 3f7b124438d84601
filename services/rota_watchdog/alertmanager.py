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
from urllib.parse import unquote_to_bytes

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


class Alertmanager:
    """One receiver. What it has not taken is sent again, in its latest form."""

    def __init__(self, url: str, labels: dict[str, str]) -> None:
        self._headers = {"Content-Type": "application/json"}
        if user := _USER.search(url):  # urllib would take it for part of the host's name.
            encoded = base64.b64encode(unquote_to_bytes(user[1])).decode()
            self._headers["Authorization"] = f"Basic {encoded}"
        self._url = _USER.sub("", url, count=1).rstrip("/").removesuffix(_PATH) + _PATH
        self._labels = labels
        self._unsent: dict[tuple[Key, int], Alert] = {}
        self._news = asyncio.Event()

    def send(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._unsent[alert.finding.key, alert.since] = alert
            self._news.set()
        while len(self._unsent) > 1000:
            del self._unsent[next(iter(self._unsent))]

    async def run(self) -> None:
        failing_since = None
        while await self._news.wait():
            self._news.clear()
            batch, self._unsent = self._unsent, {}
            try:
                await asyncio.to_thread(self._post, encode(batch.values(), self._labels, now_ms()))
            except (OSError, ValueError, http.client.HTTPException) as error:
                if failing_since is None:
                    log.warning("Alertmanager does not take alerts: %s", error)
                failing_since = failing_since or time.monotonic()
                self._unsent = batch | self._unsent
                self._news.set()
                await asyncio.sleep(_RETRY_S)
            else:
                if failing_since:
                    log.info("Alertmanager is back after %.0f s", time.monotonic() - failing_since)
                failing_since = None

    def _post(self, body: bytes) -> None:
        request = urllib.request.Request(self._url, body, self._headers)
        urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()

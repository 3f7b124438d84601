"""A process's own metrics, in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rota.service import logs, monitoring

_PROCESS = ProcessCollector(registry=None)
_LEVELS = ("warning", "error", "critical")


class _Collected(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def family(name: str, about: str, value: float | None) -> Metric:
    """A counter if its name says so, or else a gauge. What is not known has no sample."""
    return _kind(name)(name, about, value)


def labelled(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    found = _kind(name)(name, about, labels=[label])
    for key, value in sorted(values.items()):
        found.add_metric([key], value)
    return found


def _kind(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily


def render(service: str, others: Iterable[Metric] = ()) -> bytes:
    return generate_latest(_Collected([*others, *_own(service), *_PROCESS.collect()]))


def _own(service: str) -> Iterator[Metric]:
    yield _info(service)
    yield labelled(
        "rota_service_ready",
        "Whether the process has what it needs.",
        "need",
        monitoring.readiness(),
    )
    yield labelled(
        "rota_service_log_records_total",
        "Records that the process has logged.",
        "level",
        {level: logs.written[level] for level in _LEVELS},
    )
    for name, gauge in monitoring.gauges.items():
        yield labelled(name, gauge.about, gauge.label, gauge.read())
    if monitoring.answers:
        yield from _requests()


def _requests() -> Iterator[Metric]:
    answers = CounterMetricFamily(
        "rota_service_requests_total", "Requests answered over NATS.", labels=["verb", "outcome"]
    )
    for labels, count in sorted(monitoring.answers.items()):
        answers.add_metric(labels, count)
    yield answers
    yield labelled(
        "rota_service_request_seconds_total",
        "Time from taking requests up until answering them.",
        "verb",
        monitoring.answering_s,
    )


@cache
def _info(service: str) -> Metric:
    info = GaugeMetricFamily("rota_service_info", "What runs here.", labels=["role", "version"])
    info.add_metric([service, version("rota")], 1)
    return info

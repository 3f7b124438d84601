"""Subjects. Each names its sender, and NATS permissions let a user publish under one name only.

rota.i1.<service>.<sender>.<verb>    a request to any one member of a service
  ... .<verb>.<member>               to that one; to "all", each only answers with its name
rota.i1.wake.<sender>.<host>         news for an agent: ask for your orders now
rota.i1.port.<sender>.<host>         a datagram from a port on one host to a port on another
rota.i1.reports.service:watchdog     each watchdog's findings, twice a second
rota.inbox.<sender>.>                replies
rota.v1.alerts                       public: an AlertView whenever an alert fires or resolves
"""

import re

INTERNAL = "rota.i1"
_HOST = "host:"
_SERVICE = "service:"

REPORTS = f"{INTERNAL}.reports.{_SERVICE}watchdog"
ALERTS = "rota.v1.alerts"
ALL = "all"


def host(name: str) -> str:
    """The sender that is a host's agent. A token cannot hold the dots of a domain name."""
    return _HOST + name.replace(".", "~")


def service(name: str) -> str:
    return _SERVICE + name


def host_name(sender: str) -> str | None:
    return sender.removeprefix(_HOST).replace("~", ".") if sender.startswith(_HOST) else None


def is_host_name(name: str) -> bool:
    """Whether a subject can safely be made of it."""
    return bool(re.fullmatch(r"[\w.-]{1,255}", name, re.ASCII))


def request(to: str, sender: str, verb: str) -> str:
    return f"{INTERNAL}.{to}.{sender}.{verb}"


def member(request: str, name: str) -> str:
    return f"{request}.{name}"


def parse_request(subject: str) -> tuple[str, str, str]:
    """The sender, the verb and any member."""
    _, sender, verb, *rest = subject.removeprefix(f"{INTERNAL}.").split(".")
    return sender, verb, "".join(rest)


def wake(sender: str, node: str) -> str:
    return f"{INTERNAL}.wake.{sender}.{host(node)}"


def port(sender: str, to: str) -> str:
    return f"{INTERNAL}.port.{sender}.{host(to)}"


def port_sender(subject: str) -> str:
    return subject.split(".")[-2]


def inbox(sender: str) -> str:
    return f"rota.inbox.{sender}"

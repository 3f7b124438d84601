"""Bare Redis and NATS servers on free ports, from local binaries or from containers."""

import socket
import subprocess
from contextlib import contextmanager

from harness import until
from rota_launcher.servers import LOOPBACK, free_ports, program


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def _process(command, port, directory):
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: _listens(port))
            yield f"{LOOPBACK}:{port}"
        finally:
            process.kill()


@contextmanager
def _container(container, port):
    with container:
        yield f"{container.get_container_host_ip()}:{container.get_exposed_port(port)}"


def redis_server(directory, containers=False):
    """Yields host:port."""
    if containers:
        from testcontainers.community.redis import RedisContainer

        return _container(RedisContainer("redis:7.0"), 6379)
    (port,) = free_ports(1)
    command = [program("redis-server"), "--bind", LOOPBACK, "--port", str(port), "--save", ""]
    return _process(command, port, directory)


def nats_server(directory, containers=False):
    if containers:
        from testcontainers.community.nats import NatsContainer

        return _container(NatsContainer("nats:2.10"), 4222)
    (port,) = free_ports(1)
    command = [program("nats-server"), "-a", LOOPBACK, "-p", str(port), "-l", "nats.log"]
    return _process(command, port, directory)

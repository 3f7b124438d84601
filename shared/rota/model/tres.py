"""Trackable resources: a job's size by Slurm's names, as limits and fair-share count it."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from rota.model.resources import BURST_BUFFER, GPU, Gres, Request, Share
from rota.model.site import Partition, Site
from rota.model.sizing import ceil_div, demand, requested

Tres = Mapping[str, int]  # Never holds a 0.

JOB = "job"  # Every job has one, which makes counts of jobs and wall time limits like the others.


def asked(request: Request, partition: Partition, site: Site) -> Tres:
    """The least that the request can be given."""
    return _billed(_asked(request), partition, site)


@lru_cache(maxsize=4096)
def _asked(request: Request) -> Tres:
    size = requested(request)
    gres = [Gres(GPU, size.gpus, demand(request).gpu.type)]
    gres += (Gres(g.name, g.count * size.nodes, g.type) for g in request.gres if g.name != GPU)
    return _counted(size.nodes, size.cpus, size.memory, gres, request)


def given(shares: tuple[Share, ...], request: Request, partition: Partition, site: Site) -> Tres:
    cpus = memory = 0
    gres: list[Gres] = []
    for share in shares:
        cpus, memory = cpus + share.cpus, memory + share.memory
        gres += _gres_of(share, site) if share.gpus else share.gres
    return _billed(_counted(len(shares), cpus, memory, gres, request), partition, site)


def per_node(tres: Tres, name: str, shares: tuple[Share, ...], site: Site) -> int:
    """The most on any one node. Without shares, what an even spread comes to."""
    if not shares or name.partition("/")[0] not in ("cpu", "mem", "gres"):
        return ceil_div(tres.get(name, 0), tres["node"])
    each = (_counted(1, one.cpus, one.memory, _gres_of(one, site), Request()) for one in shares)
    return max(counts.get(name, 0) for counts in each)


def _gres_of(share: Share, site: Site) -> list[Gres]:
    types = site.nodes[share.node].gpu_types if share.gpus else []
    return [*share.gres, *(Gres(GPU, 1, types[index]) for index in share.gpus)]


def _counted(nodes: int, cpus: int, memory: int, gres: Iterable[Gres], request: Request) -> Tres:
    counts = {JOB: 1, "node": nodes, "cpu": cpus, "mem": memory}
    for one in gres:
        for name in {f"gres/{one.name}", f"gres/{one.key}"}:
            counts[name] = counts.get(name, 0) + one.count
    for name, count in request.pools:
        counts["bb" if name == BURST_BUFFER else f"license/{name}"] = count
    return counts if all(counts.values()) else {name: n for name, n in counts.items() if n}


def _billed(tres: Tres, partition: Partition, site: Site) -> Tres:
    """By TRESBillingWeights, or else by CPUs."""
    if not partition.billing:
        return {**tres, "billing": tres["cpu"]}
    parts = {name: weight * tres.get(name, 0) for name, weight in partition.billing.items()}
    billing = sum(parts.values())
    if site.bill_largest:
        pools = sum(part for name, part in parts.items() if name.startswith(("license", "bb")))
        on_nodes = (part for name, part in parts.items() if not name.startswith(("license", "bb")))
        billing = pools + max(on_nodes, default=0)
    return {**tres, "billing": int(billing)} if billing >= 1 else tres

"""Slurm's REST API, and Rota's own views: one table, for the router and the OpenAPI document."""

from collections import defaultdict
from functools import cache, partial

import msgspec
from aiohttp import web

from rota_web.rest import bookable, controller, jobs, nodes, openapi, partitions, submitting, views
from rota_web.rest.dispatch import dispatch, nowhere
from rota_web.rest.envelope import API_VERSION
from rota_web.rest.route import Route

_SLURM = f"/slurm/{API_VERSION}"

ROUTES = (
    Route("GET", f"{_SLURM}/ping/", controller.get_ping),
    Route("GET", f"{_SLURM}/diag/", controller.get_diag),
    Route("GET", f"{_SLURM}/jobs/", jobs.get_jobs),
    Route("POST", f"{_SLURM}/job/submit", submitting.post_job_submit),
    Route("GET", f"{_SLURM}/job/{{job_id}}", jobs.get_job),
    Route("POST", f"{_SLURM}/job/{{job_id}}", jobs.post_job),
    Route("DELETE", f"{_SLURM}/job/{{job_id}}", jobs.delete_job),
    Route("GET", f"{_SLURM}/nodes/", nodes.get_nodes),
    Route("GET", f"{_SLURM}/node/{{node_name}}", nodes.get_node),
    Route("GET", f"{_SLURM}/partitions/", partitions.get_partitions),
    Route("GET", f"{_SLURM}/partition/{{partition_name}}", partitions.get_partition),
    Route("GET", f"{_SLURM}/licenses/", bookable.get_licenses),
    Route("GET", f"{_SLURM}/reservations/", bookable.get_reservations),
    Route("GET", f"{_SLURM}/reservation/{{reservation_name}}", bookable.get_reservation),
    Route("GET", "/v1/why", views.why_summary),
    Route("GET", "/v1/why/{job_id}", views.why),
    Route("GET", "/v1/usage", views.usage),
    Route("GET", "/v1/alerts", views.alerts),
    Route("GET", "/v1/diag", views.diag),
)


@cache
def _document() -> bytes:
    return msgspec.json.encode(openapi.document(ROUTES))


async def _describe(_: web.Request) -> web.Response:
    return web.Response(body=_document(), content_type="application/json")


def _definitions() -> list[web.RouteDef]:
    by_path: dict[str, dict[str, Route]] = defaultdict(dict)
    for route in ROUTES:
        by_path[route.path.rstrip("/")][route.method] = route
    found = [web.route("*", f"{prefix}/{{rest:.*}}", nowhere) for prefix in ("/slurm", "/v1")]
    for slash in ("", "/"):
        found += [web.get(path + slash, _describe) for path in openapi.PATHS]
        found += [web.route("*", p + slash, partial(dispatch, by_path[p])) for p in by_path]
    return found


routes = _definitions()

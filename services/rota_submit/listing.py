"""The verbs that read jobs: jobs, script and history."""

import base64
import re
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from rota.api import Page
from rota.api.events import EventQuery
from rota.api.history import HistoryQuery, UsageQuery
from rota.api.jobs import JobQuery, ScriptPart, ScriptQuery
from rota.errors import RotaError
from rota.model.cluster import Cluster
from rota.model.job import Job
from rota.model.reasons import waiting_reason
from rota.model.resources import Request
from rota.model.states import ENDED, State
from rota.service.process import now_ms
from rota.store import jobs as stored_jobs
from rota.store import lease
from rota.syntax.numbers import parse_number
from rota_submit.context import Context
from rota_submit.identity import DENIED, Caller, Standing
from rota_submit.options import invalid
from rota_submit.paging import page
from rota_submit.selection import NO_SUCH_JOB, Match, matcher, merge, resolve
from rota_submit.views import FIELDS, Viewed

_HISTORY_S = 25


async def jobs(context: Context, caller: Caller, query: JobQuery) -> Page[msgspec.Raw]:
    wanted, names = query.get("filter", {}), query.get("fields", FIELDS)
    if unknown := set(names) - FIELDS.keys():
        raise RotaError("invalid", f"a job has no field {min(unknown)!r}")
    with invalid("malformed cursor"):
        after = parse_number(query.get("after", "0"), 1 << 32)
    stalled = ("reason" in names or "reason" in query) and (await lease.read(context.store)).expired
    cluster, now = context.cluster, now_ms()
    visible, matches = visibility(caller, cluster, now), matcher(wanted)

    found: Iterable[Match]
    if refs := wanted.get("jobs"):
        named = merge(match for ref in refs for match in resolve(ref, cluster))
        if len(refs) == 1 and not after and not any(visible(match.job) for match in named):
            raise RotaError("not_found", NO_SUCH_JOB)
        found = (match for match in named if match.job.id > after)
    else:
        ids = cluster.ids_after(after) if refs is None else ()
        found = (Match(cluster.jobs[job_id]) for job_id in ids)
    fields = [(name, FIELDS[name]) for name in names]

    def view(match: Match) -> dict[str, object]:
        viewed = Viewed(match, cluster, now, stalled)
        return {name: field(viewed) for name, field in fields}

    def waits_for(job: Job, reason: str) -> bool:
        if job.status.state is not State.PENDING:
            return False
        return re.split("[,:]", waiting_reason(job, cluster, now, stalled).reason)[0] == reason

    def row(match: Match) -> dict[str, object] | None:
        if not (matches(match.job) and visible(match.job)):
            return None
        if "reason" in query and not waits_for(match.job, query["reason"]):
            return None
        try:
            return view(match)
        except ValueError:  # One damaged request must not hide the whole queue.
            spec = replace(match.job.spec, request=Request())
            return view(match._replace(job=replace(match.job, spec=spec)))

    return page(((match.job.id, row(match)) for match in found), query.get("limit"))


def visibility(caller: Caller, cluster: Cluster, now: int) -> Callable[[Job], bool]:
    """The store keeps an old job while others refer to it, but nobody should see that."""
    site = cluster.site
    horizon = now - 1000 * site.min_job_age if site.min_job_age else 0

    def visible(job: Job) -> bool:
        forgotten = job.status.state in ENDED and job.status.ended_at < horizon
        return not forgotten and (not site.private_jobs or caller.owns(job))

    return visible


async def script(context: Context, caller: Caller, query: ScriptQuery) -> ScriptPart:
    matches = resolve(query["job"], context.cluster)
    if not matches:
        raise RotaError("not_found", NO_SUCH_JOB)
    job = matches[0].job
    if not caller.owns(job):
        raise RotaError("denied", DENIED)
    digests = job.spec.script
    if query["part"] >= len(digests):
        raise RotaError("invalid", f"the script has {len(digests)} parts")
    name = stored_jobs.part_name(job.spec.owner.uid, digests[query["part"]])
    if (data := await stored_jobs.read_part(context.store, name)) is None:
        raise RotaError("not_found", NO_SUCH_JOB)
    return {"data": base64.b64encode(data).decode(), "parts": len(digests)}


def keep_private(
    query: HistoryQuery | UsageQuery | EventQuery, caller: Caller, cluster: Cluster
) -> None:
    """Under PrivateData=jobs, narrow a query for accounting to the caller's own jobs."""
    if cluster.site.private_jobs and not caller.admin:
        own = [caller.uid] if caller.standing is Standing.USER else []
        query["uids"] = [uid for uid in own if uid in query.get("uids", own)]


async def history(context: Context, caller: Caller, query: HistoryQuery) -> msgspec.Raw:
    keep_private(query, caller, context.cluster)
    return await context.bus.ask("accounting", "history", query, msgspec.Raw, _HISTORY_S)

"""The verb usage: accounting's sums, with the account tree that only the store knows."""

from rota.api.history import UsageQuery, UsageReport
from rota.model.policy import ROOT
from rota_submit.context import Context
from rota_submit.identity import Caller, Standing

_USAGE_S = 25


async def usage(context: Context, caller: Caller, query: UsageQuery) -> UsageReport:
    site = context.cluster.site
    if site.private_jobs and not caller.admin:
        own = [caller.uid] if caller.standing is Standing.USER else []
        query["uids"] = [uid for uid in own if uid in query.get("uids", own)]
    query.setdefault("cluster", site.cluster)
    report = await context.bus.ask("accounting", "usage", query, UsageReport, _USAGE_S)
    for row in report["rows"]:
        upwards = list(context.cluster.policy.ancestry(row["account"]))
        row["parents"] = upwards[:0:-1] if upwards else [ROOT]  # It may have been deleted since.
    return report

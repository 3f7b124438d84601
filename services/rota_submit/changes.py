"""The verb `change`: one action on many jobs, while the scheduler goes on splitting and starting.

It works in passes. Each takes the records that have not yet had their answer, which includes
tasks that left their array during the pass before, and those whose version had moved on.
"""

import contextlib
import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from rota.api.jobs import Changed, Failure, JobChange
from rota.errors import RotaError
from rota.model import tasks
from rota.model.job import Job
from rota.model.states import ENDED
from rota.store import jobs
from rota_submit import settling
from rota_submit.admission import BAD_DEPENDENCY
from rota_submit.context import Catalog, Context
from rota_submit.edits import EDITS, NOT_PENDING, Edit, needs_admission, proposed
from rota_submit.filtering import review
from rota_submit.filtering.workers import Workers
from rota_submit.identity import DENIED, Caller
from rota_submit.selection import (
    NO_SUCH_JOB,
    Match,
    label,
    matcher,
    merge,
    nodes_of,
    resolve,
    spell,
)
from rota_submit.users import User

log = logging.getLogger(__name__)

_BATCH = 500
_PASSES = 20
_MOST_FAILURES = 1000
_MESSAGES = {
    "not_found": NO_SUCH_JOB,
    "denied": DENIED,
    "finished": "Job has already finished",
    "pending": "Job is pending execution",
    "not_pending": NOT_PENDING,
    "no_parent": BAD_DEPENDENCY,
}
_WRONG_STATE = ("finished", "pending", "not_pending")
_REVISIONS = ("hold", "uhold", "release", "update")  # Slurm has another phrase for denying these.


@dataclass(slots=True)
class _Tally:
    """By family: a plain job, or an array with all its records."""

    answered: set[int] = field(default_factory=set)  # Records.
    changed: dict[int, int] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)

    def note(self, match: Match, outcome: str, message: str = "") -> None:
        family = _family(match.job)
        self.answered.add(match.job.id)
        if outcome == "done":
            self.changed[family] = self.changed.get(family, 0) + 1
        elif family not in self.failures or self.failures[family]["code"] in _WRONG_STATE:
            code = "invalid" if outcome == "no_parent" else outcome
            text = message or _MESSAGES[outcome]
            self.failures[family] = {"job": label(match), "code": code, "message": text}

    def result(self, missing: list[Failure]) -> Changed:
        """An array's finished tasks are no failure as long as others could be changed."""
        failures = missing + [
            failure
            for family, failure in self.failures.items()
            if not (family in self.changed and failure["code"] in _WRONG_STATE)
        ]
        return {"changed": sum(self.changed.values()), "failures": failures[:_MOST_FAILURES]}


async def change(context: Context, caller: Caller, request: JobChange) -> Changed:
    missing: list[Failure] = [
        {"job": spell(ref), "code": "not_found", "message": NO_SUCH_JOB}
        for ref in request["filter"].get("jobs", ())
        if not resolve(ref, context.cluster)
    ]
    tally, due = _Tally(), _select(request, caller, context.cluster)
    families = {_family(match.job) for match in due}
    if others := {match.job.spec.owner.user for match in due if _is_anothers(match.job, caller)}:
        log.info("uid %d on %s: %s jobs of %s", caller.uid, caller.host, request["action"], others)
    for _ in range(_PASSES):
        stale = False
        for start in range(0, len(due), _BATCH):
            stale |= await _apply(context, caller, request, due[start : start + _BATCH], tally)
        if not (stale or any(match.job.status.array_id for match in due)):
            return tally.result(missing)
        await context.mirror.catch_up()
        due = [
            match
            for match in _select(request, caller, context.cluster)
            if _family(match.job) in families
            and match.job.id not in tally.answered
            and match.job.status.request_id != caller.request
        ]
    raise RotaError("unavailable", "the jobs keep changing")


def _select(request: JobChange, caller: Caller, cluster: Catalog) -> list[Match]:
    wanted = request["filter"]
    matches = matcher(wanted)
    if "jobs" in wanted:
        named = merge(match for ref in wanted["jobs"] for match in resolve(ref, cluster))
        return [match for match in named if matches(match.job)]
    return [
        Match(job)
        for job in cluster.jobs.values()
        if job.status.state not in ENDED and matches(job) and caller.owns(job)
    ]


async def _apply(
    context: Context, caller: Caller, request: JobChange, batch: list[Match], tally: _Tally
) -> bool:
    """True if a job had changed meanwhile, and must be looked at again."""
    owners: dict[int, User] = {}
    filtered = context.filter if request["action"] == "update" else None
    if filtered or needs_admission(request):
        for owner in {match.job.spec.owner for match in batch if caller.owns(match.job)}:
            owners[owner.uid] = await context.users.find(owner.uid, owner.gid)
    edit = Edit(request, caller, context.cluster, owners)
    if filtered:
        edit = await _reviewed(filtered, edit, [match.job for match in batch])
    sent, changes = [], []
    for match in batch:
        if found := _decide(match, edit, tally):
            sent.append(match)
            changes.append(found)
    if request["action"].startswith("requeue"):
        await settling.before_requeue(context, (match.job for match in sent))
    outcomes = await jobs.change(context.store, caller.request, changes)
    level = logging.INFO if "jobs" in request["filter"] else logging.DEBUG  # It may match millions.
    for match, outcome in zip(sent, outcomes, strict=True):
        if outcome == "done":
            what = request["action"], caller.uid, caller.host
            log.log(level, "%s by uid %d on %s", *what, extra={"job": match.job.id})
        if outcome == "pending" and request["action"] == "signal":
            tally.note(match, outcome, "Job can not be altered now, try again later")
        elif outcome != "stale":
            tally.note(match, outcome)
    await context.bus.wake({node for match in sent for node in nodes_of(match.job)})
    return "stale" in outcomes


async def _reviewed(workers: Workers, edit: Edit, batch: list[Job]) -> Edit:
    """Or a user could submit what the site's filter likes, and then change it."""
    cases = []
    for job in batch:
        if edit.caller.owns(job) and job.status.state not in ENDED:
            with contextlib.suppress(RotaError):  # `_decide` will meet it again.
                cases.append(review.Case(edit.caller, proposed(job, edit), job.id))
    verdicts = await review.review(workers, cases)
    ids = (case.job_id or 0 for case in cases)
    return edit._replace(amendments=dict(zip(ids, verdicts, strict=True)))


def _decide(match: Match, edit: Edit, tally: _Tally) -> jobs.Change | None:
    job, action = match.job, edit.request["action"]
    if not edit.caller.owns(job):
        tally.note(match, "denied", f"Invalid user id: {DENIED}" if action in _REVISIONS else "")
    elif job.status.request_id == edit.caller.request:
        tally.note(match, "done")
    elif job.status.state in ENDED and not action.startswith("requeue"):
        tally.note(match, "finished")
    else:
        try:
            decided = EDITS[action](job, edit)
        except RotaError as error:
            code = "not_pending" if error.message == NOT_PENDING else error.code
            tally.note(match, code, error.message)
        else:
            return replace(decided, split=tasks.split(job.status.tasks, match.chosen))
    return None


def _family(job: Job) -> int:
    return job.status.array_id or job.id


def _is_anothers(job: Job, caller: Caller) -> bool:
    return caller.admin and job.spec.owner.uid != caller.uid

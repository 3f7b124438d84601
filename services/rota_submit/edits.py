"""What each action makes of one job, and who may ask for it. A refusal is a RotaError."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from rota.api.jobs import Action, JobChange, JobOptions
from rota.errors import RotaError
from rota.limits import UNLIMITED
from rota.model import tasks
from rota.model.job import Hold, Job, Spec
from rota.model.states import State
from rota.service.process import now_ms
from rota.store.jobs import Change, encode_spec
from rota_submit import admission, charges, options
from rota_submit.context import Catalog
from rota_submit.filtering import review
from rota_submit.identity import DENIED, Caller
from rota_submit.users import User

NOT_PENDING = "Job is no longer pending execution"
_KILL = 9
# What may change once a job has started, and what needs no new admission while it waits.
_WHILE_RUNNING = {
    "name", "comment", "wckey", "time_limit", "requeue", "mail_user", "mail_type", "array_throttle",
    "nice", "priority",
}  # fmt: skip
_HARMLESS = _WHILE_RUNNING - {"time_limit"} | {"begin", "dependency", "stdin", "stdout", "stderr"}


class Edit(NamedTuple):
    request: JobChange
    caller: Caller
    cluster: Catalog
    owners: dict[int, User]  # By uid; only for an update that may need admission.
    amendments: Mapping[int, review.Amendment | RotaError] = {}  # The site's filter's, by job.


def needs_admission(request: JobChange) -> bool:
    return not request.get("options", {}).keys() <= _HARMLESS


def _cancel(job: Job, edit: Edit) -> Change:
    return Change("cancel", job.id, uid=edit.caller.uid)


def _signal(job: Job, edit: Edit) -> Change:
    number, target = edit.request.get("signal", _KILL), edit.request.get("target", "steps")
    if number == _KILL and (target != "batch" or job.status.state is State.PENDING):
        return Change("cancel", job.id, uid=edit.caller.uid, immediate=True)
    return Change("signal", job.id, signal=number, target=target)


def _requeue(job: Job, edit: Edit) -> Change:
    if job.status.client:
        raise RotaError("invalid", "Only batch jobs are accepted or processed")
    if not job.spec.requeue:
        raise RotaError("invalid", "Requested operation is presently disabled")
    held = edit.request["action"] == "requeuehold"
    return Change("requeue", job.id, hold="JobHeldUser" if held else None)


def _revision(job: Job, hold: Hold | None) -> Change:
    status = job.status
    return Change("update", job.id, version=status.version, hold=hold, dependency=status.dependency)


def _hold(job: Job, edit: Edit) -> Change:
    if not edit.caller.admin:
        return _revision(job, job.status.hold or "JobHeldUser")
    return _revision(job, "JobHeldUser" if edit.request["action"] == "uhold" else "JobHeldAdmin")


def _release(job: Job, edit: Edit) -> Change:
    if job.status.hold == "JobHeldAdmin" and not edit.caller.admin:
        raise RotaError("denied", DENIED)
    return _revision(job, None)


def proposed(job: Job, edit: Edit) -> Spec:
    """The job as an update asks for it to be."""
    given, site = edit.request.get("options", {}).copy(), edit.cluster.site
    pending = job.status.state is State.PENDING
    if not pending and not given.keys() <= _WHILE_RUNNING:
        raise RotaError("conflict", NOT_PENDING)
    if "time_limit_change" in edit.request:
        given["time_limit"] = _changed_limit(job, edit.request["time_limit_change"], edit.cluster)
    if not edit.caller.admin and _is_a_gain(job, given, edit.cluster):
        raise RotaError("denied", DENIED)
    if job.status.client:
        given.pop("requeue", None)
    spec = options.apply(job.spec, given, site)
    if "nice" in given and "priority" not in given and edit.caller.admin:
        spec = replace(spec, priority=None)
    return spec


def _update(job: Job, edit: Edit) -> Change:
    given, spec = edit.request.get("options", {}), proposed(job, edit)
    pending = job.status.state is State.PENDING
    amendment = edit.amendments.get(job.id, {})
    if isinstance(amendment, dict) and not pending:  # What it was given cannot be taken back.
        amendment = {key: new for key, new in amendment.items() if key in _WHILE_RUNNING}
    if amendment:
        spec = review.amend(spec, amendment, edit.cluster.site)
    if pending and (amendment or needs_admission(edit.request)):
        spec = _readmit(spec, job, edit)

    change = _revision(job, job.status.hold)
    if "priority" in given:
        change = (_release if given["priority"] else _hold)(job, edit)
    if "dependency" in given:
        dependency = admission.resolve_dependency(given["dependency"], edit.cluster, job)
        change = replace(change, dependency=dependency)
    return replace(change, spec=encode_spec(spec))


def _readmit(spec: Spec, job: Job, edit: Edit) -> Spec:
    cluster = edit.cluster
    if spec.partitions[0] in cluster.site.partitions:
        spec = options.with_defaults(spec, cluster.site)
    spec = admission.admit(spec, edit.owners[spec.owner.uid], edit.caller.admin, cluster)
    for rule in charges.submission_rules(spec, cluster):
        if rule.meter not in cluster.ledger.meters(job.charge):
            charges.room_under(rule, tasks.count(job.status.tasks) or 1, cluster)
    return spec


def _changed_limit(job: Job, minutes: int, cluster: Catalog) -> int:
    limit = cluster.time_limit(job)
    if limit == UNLIMITED or not 0 < limit + minutes < UNLIMITED:
        raise RotaError("invalid", admission.PHRASES["PartitionTimeLimit"])
    return limit + minutes


def _is_a_gain(job: Job, given: JobOptions, cluster: Catalog) -> bool:
    running = job.status.state is not State.PENDING
    longer = running and given.get("time_limit", 0) > cluster.time_limit(job)
    higher = given.get("priority", 0) > max(cluster.priorities(now_ms()).of(job), 0)
    return longer or higher or given.get("nice", 0) < 0


EDITS: dict[Action, Callable[[Job, Edit], Change]] = {
    "cancel": _cancel,
    "signal": _signal,
    "hold": _hold,
    "uhold": _hold,
    "release": _release,
    "requeue": _requeue,
    "requeuehold": _requeue,
    "update": _update,
}

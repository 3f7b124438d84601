"""The verbs that bring a job in: upload, submit and estimate."""

from typing import NamedTuple

from msgspec.structs import replace

from rota import limits
from rota.api.jobs import Estimate, Part, Submission, Submitted, Upload
from rota.errors import RotaError
from rota.model import tasks
from rota.model.access import route
from rota.model.job import Array, Dependency, Hold, Job, Owner, Spec, Status
from rota.model.resources import Request
from rota.model.site import Site
from rota.model.states import State
from rota.planner.estimate import Forecast
from rota.service.process import now_ms
from rota.store import jobs, totals
from rota.syntax import hostlist
from rota.syntax.array import parse_array
from rota_submit import admission, charges, options
from rota_submit.context import Catalog, Context
from rota_submit.identity import DENIED, Caller, User

_ATTEMPTS = 10
_REJECTIONS = {
    "over_limit": ("unavailable", "other submissions keep taking the room under a limit"),
    "full": ("limit", "Resource temporarily unavailable: the queue holds MaxJobCount jobs"),
    "no_parent": ("unavailable", "a job that this one depends on has just been forgotten"),
    "no_part": ("invalid", "a part of the script or environment was not uploaded, or has expired"),
}
_STRINGS = {
    "script": limits.SCRIPT_BYTES,
    "environment": 2 * limits.ENVIRONMENT_BYTES,  # It is base64 within JSON.
    "arguments": limits.ARGUMENT_BYTES,
}


class Draft(NamedTuple):
    spec: Spec
    tasks: tasks.Ranges
    hold: Hold | None
    dependency: Dependency | None
    parts: dict[str, bytes]

    @property
    def size(self) -> int:
        return tasks.count(self.tasks) or 1


async def upload(context: Context, caller: Caller, body: Upload) -> Part:
    parts: dict[str, bytes] = {}
    digest = _keep({"data": body["data"]}, caller.uid, parts)
    await context.submissions(jobs.Submission(None, parts))
    return {"digest": digest}


async def submit(context: Context, caller: Caller, body: Submission) -> Submitted:
    user = await context.users.find(caller.uid, caller.gid)
    try:
        answer = await _offer(context, caller, draft(body, user, caller.admin, context.cluster))
    except RotaError as error:
        # An earlier copy of this request may have been accepted, and now count against it.
        if error.retryable or (earlier := await jobs.recall(context.store, caller.request)) is None:
            raise
        answer = int(bytes(earlier))
    if isinstance(answer, str):
        raise RotaError(*_REJECTIONS[answer])  # type: ignore[arg-type]
    return {"job_id": answer, "cluster": context.cluster.site.cluster}


async def _offer(context: Context, caller: Caller, new: Draft) -> int | jobs.Rejection:
    spec, client = jobs.encode_spec(new.spec), "" if new.spec.script else caller.host
    for _ in range(_ATTEMPTS):
        ceilings = await _ceilings(context, new)
        job = jobs.NewJob(
            caller.request, spec, new.tasks, new.hold, new.dependency, client, ceilings
        )
        if (answer := await context.submissions(jobs.Submission(job, new.parts))) != "over_limit":
            break
    return answer


async def _ceilings(context: Context, new: Draft) -> dict[str, int]:
    """Lets the store hold limits on submissions against a wave, whichever service takes it."""
    ceilings: dict[str, int] = {}
    if rules := charges.submission_rules(new.spec, context.cluster):
        intake = await jobs.intake(context.store, [rule.meter for rule in rules])
        await context.mirror.catch_up()
        for rule, so_far in zip(rules, intake, strict=True):
            ceiling = so_far + charges.room_under(rule, new.size, context.cluster)
            ceilings[rule.meter] = min(ceiling, ceilings.get(rule.meter, ceiling))
    return ceilings


async def estimate(context: Context, caller: Caller, body: Submission) -> Estimate:
    user = await context.users.find(caller.uid, caller.gid)
    next_id = (await totals.read(context.store)).last_job_id + 1
    cluster, now = context.cluster, now_ms()
    new = draft(body, user, caller.admin, cluster)
    for rule in charges.submission_rules(new.spec, cluster):
        charges.room_under(rule, new.size, cluster)
    if blocker := route(new.spec, cluster).blocker:
        phrase = admission.PHRASES.get(blocker.reason, "Required partition not available")
        raise RotaError("conflict", f"{phrase}: {blocker.detail}")
    charges.refuse_if_hopeless(new.spec, cluster, now)
    job = Job(new.spec, Status(next_id, State.PENDING, now, 0))
    slot = Forecast(job, cluster, cluster.fleet, cluster.priorities(now), now).earliest()
    if slot is None:
        raise RotaError("conflict", "Required node not available (down, drained or reserved)")
    return {
        "job_id": next_id,
        "start": slot.start // 1000,
        "cpus": slot.allocation.cpus,
        "nodelist": hostlist.compress(slot.allocation.nodes),
        "partition": slot.allocation.partition,
    }


def draft(body: Submission, user: User, admin: bool, cluster: Catalog) -> Draft:
    site, given = cluster.site, body["options"]
    if body.get("cluster", site.cluster) != site.cluster:
        raise RotaError("invalid", f"Invalid cluster name: this is {site.cluster}")
    if not admin and (given.get("nice", 0) < 0 or given.get("priority")):
        raise RotaError("denied", f"{DENIED}: only an administrator may raise a job's priority")
    if body.get("interactive"):
        if body["script"] or "array" in body:
            raise RotaError("invalid", "an interactive job has no script and is no array")
        given = given | {"requeue": False}
    elif not body["script"]:
        raise RotaError("invalid", "Batch script is empty!")
    parts: dict[str, bytes] = {}
    strings = {name: _digests(name, body, user.owner.uid, parts) for name in _STRINGS}
    array, ranges = _array(body["array"], site.max_array_size) if "array" in body else (None, ())
    blank = replace(
        blank_spec(user.owner, site),
        array=array,
        command=options.path(body.get("command", "")),
        submit_dir=options.path(body.get("submit_dir", "")),
        submit_host=options.plain(body.get("submit_host", "")),
        **strings,
    )
    if reservation := cluster.policy.reservations.get(given.get("reservation", "")):
        given = {"partition": reservation.partition, **given}
    spec = options.with_defaults(options.apply(blank, given, site), site)
    held = body.get("hold") or given.get("priority") == 0
    return Draft(
        admission.admit(spec, user, admin, cluster),
        ranges,
        "JobHeldUser" if held else None,
        admission.resolve_dependency(given.get("dependency", ""), cluster),
        parts,
    )


def blank_spec(owner: Owner, site: Site) -> Spec:
    """What a job is before its options."""
    return Spec(
        name="sbatch",
        owner=owner,
        partitions=(),
        request=Request(),
        workdir=b"",
        script=(),
        account="",
        qos="",
        requeue=site.job_requeue,
        kill_on_invalid_dep=site.kill_invalid_depend,
        append=site.job_file_append or None,
    )


def _array(text: str, size: int) -> tuple[Array, tasks.Ranges]:
    with options.invalid("Invalid job array specification"):
        mask, throttle = parse_array(text, size)
    ranges = tasks.from_mask(mask)
    step = ranges[0][2] if len(ranges) == 1 else 1
    return Array(ranges[0][0], ranges[-1][1], step, mask.bit_count(), throttle), ranges


def _digests(name: str, body: Submission, uid: int, parts: dict[str, bytes]) -> tuple[str, ...]:
    pieces: list[Part] = body.get(name, [])  # type: ignore[assignment]
    if (len(pieces) - 1) * limits.PART_BYTES >= _STRINGS[name]:
        raise RotaError("limit", f"the {name} exceeds {_STRINGS[name] // limits.MIB} MiB")
    return tuple(_keep(piece, uid, parts) for piece in pieces)


def _keep(piece: Part, uid: int, parts: dict[str, bytes]) -> str:
    """The piece's digest. If it came with its bytes, they are added to `parts`."""
    if "digest" in piece:
        return piece["digest"]
    data = options.decode_bytes(piece.get("data", ""))
    if len(data) > limits.PART_BYTES:
        raise RotaError("limit", f"a part exceeds {limits.PART_BYTES} bytes")
    digest = jobs.digest(data)
    parts[jobs.part_name(uid, digest)] = data
    return digest

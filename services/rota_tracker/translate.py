"""Between what agents say and what the store records."""

import msgspec

from rota.bus.messages import Cause, EndReport, Heartbeat, Orders, Run, StepRun
from rota.limits import UNLIMITED
from rota.model.job import Job
from rota.model.site import RLIMITS, Site
from rota.model.states import State
from rota.store.nodes import Beat, Difference, Ending, Posted, Seat
from rota.syntax import hostlist
from rota_tracker.fitness import is_default_memory

_OUTCOMES: dict[Cause, tuple[State, str]] = {
    "exited": (State.FAILED, "NonZeroExitCode"),
    "timeout": (State.TIMEOUT, "TimeLimit"),
    "out_of_memory": (State.OUT_OF_MEMORY, "OutOfMemory"),
    "launch_failed": (State.FAILED, "JobLaunchFailure"),
    "lost": (State.NODE_FAIL, "NodeDown"),
    "refused": (State.PENDING, ""),
}


def to_beat(node: str, heartbeat: Heartbeat, shortfall: str) -> Beat:
    # Of two attempts of one job, the later has the higher version.
    held = {one.job: one.version for one in sorted(heartbeat.held, key=lambda one: one.version)}
    endings = [_ending(report) for report in heartbeat.ended]
    return Beat(
        node,
        heartbeat.incarnation,
        heartbeat.booted_at,
        held,
        endings,
        heartbeat.fault or shortfall,
        heartbeat.containment,
        heartbeat.hold,
        msgspec.json.encode(heartbeat.sample).decode() if heartbeat.sample else "",
        heartbeat.sample_age_ms,
        tuple(Seat(one.job, one.attempt) for one in heartbeat.seated),
    )


def _ending(report: EndReport) -> Ending:
    succeeded = report.cause == "exited" and not (report.exit_code or report.exit_signal)
    state, reason = (State.COMPLETED, "") if succeeded else _OUTCOMES[report.cause]
    return Ending(
        report.job,
        report.attempt,
        state,
        report.ended_at,
        report.exit_code,
        report.exit_signal,
        reason,
        report.detail,
        report.usage,
        report.step,
    )


def to_orders(node: str, heartbeat: Heartbeat, difference: Difference, site: Site) -> Orders:
    strays = set(difference.strays)
    return Orders(
        cluster=site.cluster,
        kill_wait=site.kill_wait,
        propagate_rlimits=RLIMITS if site.propagate_rlimits is None else site.propagate_rlimits,
        runs=tuple(_run(node, posted, site) for posted in difference.runs),
        strays=tuple(one for one in heartbeat.held if one.job in strays),
        more=difference.more,
        node=site.nodes.get(node),
        hooks=site.hooks,
    )


def _run(node: str, posted: Posted, site: Site) -> Run:
    spec, status = posted.spec, posted.status
    job = Job(spec, status)
    allocation, request = status.allocation, spec.request
    assert allocation, "only active jobs are posted to nodes"
    # Told no number of tasks, Slurm advertises as many as the CPUs hold; mpirun relies on it.
    counted = request.tasks or request.tasks_per_node or request.tasks_per_gpu or request.overcommit
    per_task = request.cpus_per_task or 1
    return Run(
        job=job.id,
        attempt=status.attempt,
        version=status.version,
        spec=spec,
        partition=allocation.partition,
        time_limit=spec.time_limit or allocation.time_limit,
        nodelist=hostlist.compress(allocation.nodes),
        tasks_per_node=tuple(
            share.tasks if counted else max(share.cpus // per_task, 1)
            for share in allocation.shares
        ),
        cpus_per_node=tuple(share.cpus for share in allocation.shares),
        share=next(share for share in allocation.shares if share.node == node),
        restarts=status.restarts,
        array_id=status.array_id,
        task=job.task,
        signals=status.signals,
        stop=status.stop,
        has_script=not status.client and allocation.shares[0].node == node,
        seating=status.seating,
        interactive=bool(status.client),
        default_memory=is_default_memory(request, spec.partitions[0], site),
        steps=tuple(
            StepRun(
                step.id,
                share,
                index,
                step.client,
                step.time_limit or UNLIMITED,
                step.signals,
                step.stop,
            )
            for step in status.steps
            if step.state is State.RUNNING and step.id not in posted.done
            for index, share in enumerate(step.shares)
            if share.node == node
        ),
    )

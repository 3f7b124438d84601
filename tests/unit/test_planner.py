"""Backfill, limits, priority and preemption, case by case."""

import pytest

from planning import MINUTE, Bench, account, granting
from rota.model.events import UsageChanged
from rota.model.policy import Association, Charge, Qos, Reservation
from rota.model.rules import LIMITS, reason_for
from rota.model.states import State
from rota.model.usage import Spent
from rota.planner.plan import Budget

SITE = """
Licenses=matlab:2,ansys:10
BurstBufferCapacity=100G
DefMemPerCPU=100
NodeName=n[1-2] CPUs=8 RealMemory=16000 Gres=gpu:a:2,gpu:b:2
PartitionName=p Nodes=ALL Default=YES DefaultTime=60
"""
WHOLE = {"min_nodes": 2, "exclusive": True}


def reasons(bench, *jobs):
    bench.settle()
    return [bench.why(job) for job in jobs]


def test_a_busy_gpu_site_in_one_cycle():
    bench = Bench(
        """
        NodeName=g[001-182] CPUs=236 RealMemory=2000000 Gres=gpu:mi355x:8
        PartitionName=gpu Nodes=ALL Default=YES DefaultTime=240
        """,
        *granting(Qos("high", limits={"GrpTRES/node": 64})),
    )
    full = {"gres": "gpu:8", "exclusive": True}
    bench.start(qos="high", min_nodes=27, **full)
    bench.start(min_nodes=84, **full)
    mixed = bench.start(min_nodes=4, gres="gpu:3", cpus_per_task=64)
    for number in range(167, 183):
        bench.node(f"g{number}", down=number < 174, drain=number >= 174)
    bench.now += 60 * MINUTE
    waiting = {
        "QOSGrpNodeLimit": [bench.submit(qos="high", min_nodes=40, **full) for _ in range(20)],
        "JobHeldUser": [bench.submit(hold="JobHeldUser") for _ in range(30)],
        "BeginTime": [bench.submit(begin=bench.now // 1000 + 600) for _ in range(30)],
        "Resources": [bench.submit(min_nodes=120, **full)],
        "Priority": [bench.submit(min_nodes=60, **full) for _ in range(25)],
    }
    short = {"time_limit": 120, "qos": "high"}
    large = bench.submit(cpus_per_task=32, gres="gpu:mi355x:8", **short)
    wave = [bench.submit(user="bob", **short, **full) for _ in range(40)]
    probe = bench.submit(time_limit=1)
    assert len(bench.jobs(State.PENDING)) == 148

    started = [start.id for start in bench.cycle().starts]
    assert started == [large, *wave[:36], probe]
    waiting["QOSGrpNodeLimit"] += wave[36:]
    assert {job.id: bench.why(job.id) for job in bench.jobs(State.PENDING)} == {
        job: reason for reason, jobs in waiting.items() for job in jobs
    }
    assert set(bench.nodes(probe)) < {*bench.nodes(mixed), *bench.nodes(large)}
    assert bench.blockers(wave[-1]) == [
        ("QOSGrpNodeLimit", "QOS high: 64 of 64 nodes in use, needs 1 (GrpTRES)")
    ]
    assert bench.blockers(waiting["Resources"][0]) == [
        (
            "Resources",
            "of 182 nodes, 16 are down or drained, 152 have too few free GPUs, "
            "14 have room, but it needs 120",
        )
    ]


def test_a_wide_job_outlasts_a_stream_of_small_ones():
    bench = Bench(SITE)
    bench.start(time_limit=30)
    wide = bench.submit(**WHOLE)
    bench.settle()
    promised = bench.slot(wide).start
    for _ in range(30):
        bench.submit(time_limit=7)
        bench.wait(1)
    assert bench.cluster.jobs[wide].status.started_at == promised
    assert len(bench.jobs(State.COMPLETED)) > 20


@pytest.mark.parametrize(
    ("scarce", "more"),
    [
        ({"licenses": "matlab"}, {"licenses": "matlab:2"}),
        ({"burst_buffer": "capacity=10G"}, {"burst_buffer": "capacity=95G"}),
        ({"gres": "gpu:a:1", "nodelist": "n1"}, {"gres": "gpu:a:2", "nodelist": "n1"}),
        ({"mem_per_node": 1000, "nodelist": "n1"}, {"mem_per_node": 15500, "nodelist": "n1"}),
    ],
)
def test_backfill_holds_every_kind_of_resource(scarce, more):
    bench = Bench(SITE)
    bench.start(time_limit=30, **scarce)
    bench.submit(**more)
    assert reasons(bench, bench.submit(time_limit=31, **scarce)) == ["Priority"]
    assert reasons(bench, bench.submit(time_limit=29, **scarce), bench.submit()) == ["RUNNING"] * 2


def test_one_type_of_gpu_is_held_and_the_other_given():
    bench = Bench(SITE)
    bench.start(time_limit=30, gres="gpu:a:1", nodelist="n1")
    bench.submit(gres="gpu:a:2", nodelist="n1")
    job = bench.start(gres="gpu:2", nodelist="n1")
    assert bench.cluster.jobs[job].status.allocation.shares[0].gpus == (2, 3)


def test_depth_is_counted_per_node():
    bench = Bench(SITE + "SchedulerParameters=bf_depth=2")
    bench.start(**WHOLE)
    jobs = [bench.submit(exclusive=True, nodelist=node) for node in ("n1", "n1", "n1", "n2")]
    bench.settle()
    assert [bool(bench.slot(job)) for job in jobs] == [True, True, False, True]


def test_backfill_leaves_a_leader_its_room_under_a_limit():
    bench = Bench(SITE, *granting(Qos("q", limits={"GrpTRES/cpu": 16})))
    bench.start(time_limit=30)
    wide, small = bench.submit(qos="q", **WHOLE), bench.submit(qos="q", time_limit=5)
    assert reasons(bench, wide, small) == ["Resources", "Priority"]
    assert "needs the room under GrpTRES of QOS q" in bench.blockers(small)[0][1]


def test_only_what_is_short_is_named():
    bench = Bench(SITE)
    holder = bench.start(licenses="matlab:2,ansys", burst_buffer="capacity=60G")
    asked = {"licenses": "ansys:4,matlab,matlab", "burst_buffer": "capacity=50G"}
    both, deferred = bench.submit(**asked), bench.submit(begin=bench.now // 1000 + 60, **asked)
    buffer = bench.submit(licenses="ansys", burst_buffer="capacity=50G")
    bench.settle()
    found = [(reason, detail.partition(" until ")[0]) for reason, detail in bench.blockers(both)]
    assert found == [
        ("Licenses", f"matlab: needs 2, 0 of 2 free, held by job {holder}"),
        (
            "BurstBufferResources",
            f"burst buffer: needs 50G, 40G of 100G free, held by job {holder}",
        ),
    ]
    assert [reason for reason, _ in bench.blockers(buffer)] == ["BurstBufferResources"]
    assert [reason for reason, _ in bench.blockers(deferred)] == ["BeginTime"]


@pytest.mark.parametrize(
    ("limits", "job", "started", "reason"),
    [
        ({"GrpTRES/node": 1}, {"gres": "gpu:1"}, 4, "QOSGrpNodeLimit"),
        ({"GrpTRES/node": 1}, {"tasks": 9}, 0, "QOSGrpNodeLimit"),
        ({"MaxTRES/node": 1}, {"min_nodes": 1, "max_nodes": 2}, 6, None),
        ({"GrpTRES/cpu": 9}, {"exclusive": True}, 1, "QOSGrpCpuLimit"),
        ({"MaxTRES/cpu": 4}, {"exclusive": True}, 0, "QOSMaxCpuPerJobLimit"),
        ({"GrpTRES/gres/gpu:b": 0}, {"gres": "gpu:b:1"}, 0, "QOSGrpGRES"),
        ({"GrpTRES/gres/gpu": 0}, {}, 6, None),
        ({"MaxTRESPerNode/cpu": 4}, {"min_nodes": 2, "tasks": 6}, 0, "QOSMaxCpuPerNode"),
        ({"MinTRES/gres/gpu": 1}, {}, 0, "QOSMinGRES"),
        ({"GrpTRESRunMins/cpu": 130}, {}, 2, "QOSGrpCPURunMinutesLimit"),
        ({"GrpWall": 180}, {}, 3, "QOSGrpWallLimit"),
        ({"MaxTRESMins/mem": 100}, {}, 0, "QOSMaxMemoryMinutesPerJob"),
        ({"GrpTRES/bb": 2048}, {"burst_buffer": "capacity=1G"}, 2, "QOSGrpBB"),
    ],
)
def test_a_wave_stops_at_the_limit(limits, job, started, reason):
    bench = Bench(SITE, *granting(Qos("q", limits=limits)))
    jobs = [bench.submit(qos="q", **job) for _ in range(6)]
    assert reasons(bench, *jobs) == ["RUNNING"] * started + [reason] * (6 - started)
    assert not any(map(bench.slot, jobs[started:]))


def test_limits_ease_with_time():
    bench = Bench(
        SITE + "PriorityDecayHalfLife=10",
        *granting(Qos("run", limits={"GrpTRESRunMins/cpu": 100})),
        *account("lab", limits={"GrpTRESMins/cpu": 100}),
        Association("root", "ada"),
    )
    bench.emit(UsageChanged(Charge("lab", "bob", "normal", "p"), Spent(bench.now, {"cpu": 4800})))
    bench.start(qos="run")
    jobs = bench.submit(qos="run"), bench.submit(account="lab")
    bench.wait(9)
    assert reasons(bench, *jobs) == ["QOSGrpCPURunMinutesLimit", "AssocGrpCPUMinutesLimit"]
    bench.wait(12)
    assert reasons(bench, *jobs) == ["RUNNING", "RUNNING"]


def test_the_first_to_set_a_limit_decides_it():
    bench = Bench(
        SITE + "PartitionName=one Nodes=ALL QOS=strict",
        *granting(
            Qos("strict", limits={"MaxJobsPerUser": 1}),
            Qos("roomy", limits={"MaxJobsPerUser": 3}),
            Qos("boss", flags=("OverPartQOS",), limits={"MaxJobsPerUser": 4}),
        ),
        *account("lab", limits={"MaxJobs": 2}),
    )
    cases = [{}, {"qos": "roomy"}, {"qos": "roomy", "partition": "one"}]
    for given, most in zip(
        [*cases, {"qos": "boss", "partition": "one"}], (2, 3, 1, 4), strict=True
    ):
        jobs = [bench.submit(account="lab", **given) for _ in range(5)]
        assert reasons(bench, *jobs).count("RUNNING") == most
        bench.end(*jobs)


def test_a_limit_in_one_partition_leaves_the_other():
    bench = Bench(SITE + "PartitionName=one Nodes=ALL QOS=q", Qos("q", limits={"GrpJobs": 1}))
    jobs = [bench.start(partition="one,p") for _ in range(2)]
    assert [bench.cluster.jobs[job].status.allocation.partition for job in jobs] == ["one", "p"]


def test_a_limit_in_one_partition_costs_a_job_neither_its_slot_nor_its_reason():
    bench = Bench(
        SITE + "PartitionName=one Nodes=ALL QOS=q\nSchedulerParameters=bf_depth=1",
        Qos("q", limits={"GrpJobs": 0}),
    )
    bench.start(**WHOLE), bench.submit(licenses="matlab")
    bench.settle()
    jobs = [bench.submit(partition="one,p") for _ in range(2)]
    bench.end(2)
    assert reasons(bench, *jobs) == ["Resources", "Priority"]
    assert bench.slot(jobs[0])


def test_jobs_follow_a_policy_that_changes_under_them():
    bench = Bench(SITE, *granting(Qos("q", limits={"GrpJobs": 0})), *account("lab"))
    jobs = [bench.submit(user, account="lab", qos="q") for user in ("bob", "ada")]
    assert reasons(bench, *jobs) == ["QOSGrpJobsLimit"] * 2
    bench.put(Association("root", qos=("normal",)), drop=["qos|q", "association|lab|ada|"])
    assert reasons(bench, *jobs) == ["InvalidQOS", "InvalidAccount"]
    bench.put(*granting(Qos("q")), *account("lab"))
    assert reasons(bench, *jobs) == ["RUNNING"] * 2


def test_a_partition_that_opens_takes_the_jobs_that_named_it():
    bench = Bench(SITE + "PartitionName=a Nodes=n1\nPartitionName=b Nodes=n2 QOS=later")
    bench.start(partition="a", exclusive=True)
    jobs = bench.submit(partition="a"), bench.submit(partition="a,b")
    assert reasons(bench, *jobs) == ["Resources", "Priority"]
    bench.put(Qos("later"))
    assert reasons(bench, *jobs) == ["Resources", "RUNNING"]


@pytest.mark.parametrize("spreading", [{"tasks": 4}, {"min_nodes": 1, "max_nodes": 2}])
def test_a_job_that_spreads_beyond_its_nodelist_keeps_off_a_slot(spreading):
    bench = Bench(SITE)
    bench.start(nodelist="n1", cpus_per_task=6), bench.start(nodelist="n2", time_limit=10)
    leader = bench.submit(nodelist="n2", exclusive=True)
    bench.submit(nodelist="n1", **spreading)
    bench.settle()
    bench.wait(10)
    assert bench.why(leader) == "RUNNING"


def test_an_idle_cluster_with_blocked_jobs_decides_nothing():
    bench = Bench(SITE + "PriorityWeightAge=100", *granting(Qos("q", limits={"GrpJobs": 0})))
    bench.put(Reservation("r", bench.now, bench.now + 90 * MINUTE, ("n1",), (4,)))
    bench.start(reservation="r"), bench.start(nodelist="n1", licenses="matlab:2")
    bench.submit(**WHOLE), bench.submit(qos="q"), bench.submit(licenses="matlab")
    bench.settle()
    for _ in range(600):
        bench.now += 1000
        assert not bench.cycle().acts


def test_a_small_budget_reaches_the_end_of_the_queue():
    bench = Bench(SITE, *granting(Qos("q", limits={"MaxTRESPerUser/cpu": 1})))
    for minutes in range(1, 40):
        bench.submit(qos="q", exclusive=True, time_limit=minutes)
    last = bench.submit()
    bench.settle(Budget(judgements=3))
    assert bench.why(last) == "RUNNING"


@pytest.mark.parametrize(
    ("name", "tres", "of_qos", "of_association"),
    [
        ("GrpTRES", "mem", "QOSGrpMemLimit", "AssocGrpMemLimit"),
        ("GrpTRESMins", "mem", "QOSGrpMemoryMinutes", "AssocGrpMemMinutes"),
        ("GrpTRES", "billing", "QOSGrpBilling", "AssocGrpBilling"),
        ("MaxTRES", "node", "QOSMaxNodePerJobLimit", "AssocMaxNodePerJobLimit"),
        ("MaxTRESMins", "cpu", "QOSMaxCpuMinutesPerJobLimit", "AssocMaxCpuMinutesPerJobLimit"),
        ("MaxTRESPerAccount", "mem", "MaxMemoryPerAccount", None),
        ("MaxSubmitJobsPerAccount", "job", "MaxSubmitJobsPerAccount", None),
        ("MinTRES", "cpu", "QOSMinCpuNotSatisfied", None),
    ],
)
def test_slurms_spellings(name, tres, of_qos, of_association):
    assert reason_for(name, tres, True) == of_qos
    assert LIMITS[name].of == "qos" or reason_for(name, tres, False) == of_association


# Priority.


def order_of_starts(bench, blocker, *jobs):
    bench.end(blocker)
    bench.settle()
    bench.wait(600)
    return sorted(jobs, key=lambda job: bench.cluster.jobs[job].status.started_at)


def test_weights_add_up():
    bench = Bench(
        SITE.replace("DefaultTime=60", "PriorityJobFactor=1")
        + """
        PartitionName=fast Nodes=ALL PriorityJobFactor=4
        PriorityWeightAge=1000 PriorityMaxAge=100 PriorityWeightJobSize=160
        PriorityWeightPartition=400 PriorityWeightQOS=5000 PriorityWeightFairshare=70
        """,
        *granting(Qos("half", priority=5), Qos("top", priority=10)),
    )
    job = bench.cluster.jobs[bench.submit(qos="half", cpus_per_task=4, nice=9, hold="JobHeldUser")]
    young = 60 + 100 + 2500 + 70 - 9
    ages = [bench.cluster.priorities(bench.now + m * MINUTE).of(job) for m in (0, 25, 500)]
    assert ages == [young, young + 250, young + 1000]


def test_age_overtakes_and_a_tier_outranks_both():
    bench = Bench(
        SITE + "PartitionName=vip Nodes=ALL PriorityTier=2 DefaultTime=60\n"
        "PriorityWeightAge=1000 PriorityMaxAge=100 PriorityWeightQOS=200",
        *granting(Qos("top", priority=1)),
    )
    blocker, old = bench.start(**WHOLE), bench.submit(**WHOLE)
    bench.wait(30)
    plain, top = bench.submit(**WHOLE), bench.submit(qos="top", **WHOLE)
    vip = bench.submit(partition="vip", nice=900, **WHOLE)
    assert order_of_starts(bench, blocker, old, plain, top, vip) == [vip, old, top, plain]


def test_fair_share_goes_by_the_account_tree():
    bench = Bench(
        SITE + "PriorityWeightFairshare=1000",
        *account("big", users=["ada", "bob"], shares=3),
        *account("small", users=["cy"]),
    )
    for name, user, used in (("big", "ada", 2e6), ("small", "cy", 1e6)):
        bench.emit(
            UsageChanged(Charge(name, user, "normal", "p"), Spent(bench.now, {"billing": used}))
        )
    blocker = bench.start(account="big", **WHOLE)
    cy, ada, bob = (
        bench.submit(user, account=name, **WHOLE)
        for user, name in (("cy", "small"), ("ada", "big"), ("bob", "big"))
    )
    assert order_of_starts(bench, blocker, cy, ada, bob) == [bob, ada, cy]


def test_a_running_job_counts_against_its_user():
    bench = Bench(SITE + "PriorityWeightFairshare=1000")
    bench.start(**WHOLE)
    first, second = bench.submit(**WHOLE), bench.submit("bob", **WHOLE)
    bench.wait(1)
    assert reasons(bench, first, second) == ["Priority", "Resources"]


# Preemption.


def preempting(grace_time=0, site=SITE, **high):
    low, high = Qos("low", grace_time=grace_time), Qos("high", preempts=("low",), **high)
    return Bench(site + "PreemptType=preempt/qos PreemptMode=REQUEUE", *granting(low, high))


def victims(bench):
    bench.settle()
    running = bench.jobs(State.RUNNING, State.COMPLETING)
    return [job.id for job in running if job.status.preemption]


@pytest.mark.parametrize(
    ("running", "wanted", "expected"),
    [
        ([("n1", 1)] * 8 + [("n2", 8)], {"cpus_per_task": 8}, [9]),
        ([("n1", 4), ("n1", 2), ("n1", 2), ("n2", 8)], {"cpus_per_task": 2}, [3]),
        ([("n1", 4), ("n1", 1), ("n1", 3)] + [("n2", 1)] * 8, {"cpus_per_task": 7}, [1, 3]),
        ([("n1", 1), ("n1", 1)], WHOLE, [1, 2]),
        ([("n1", 4), ("n2", 4), ("n[1-2]", 4)], {"min_nodes": 2, "cpus_per_task": 4}, [3]),
        ([("n1", 8)], {"cpus_per_task": 8}, []),
    ],
)
def test_as_few_victims_as_will_do(running, wanted, expected):
    bench = preempting()
    for nodes, cpus in running:
        bench.start(qos="low", nodelist=nodes, cpus_per_task=cpus)
        bench.now += 1
    job = bench.submit(qos="high", **wanted)
    assert victims(bench) == expected
    bench.end(*expected)
    assert reasons(bench, job) == ["RUNNING"]
    assert victims(bench) == []


def test_a_wave_preempts_over_several_cycles():
    bench = preempting(grace_time=60)
    for _ in range(16):
        bench.start(qos="low")
    for _ in range(10):
        bench.submit(qos="high")
    assert (len(bench.cycle().evictions), len(victims(bench))) == (Budget().searches, 10)


def test_nobody_is_preempted_in_vain():
    bench = preempting()
    bench.start(qos="low", nodelist="n1"), bench.start(nodelist="n2")
    job = bench.submit(qos="high", **WHOLE)
    assert (victims(bench), bench.why(job)) == ([], "Resources")


def test_preemption_for_a_licence():
    bench = preempting()
    bench.start(qos="low", licenses="ansys:2"), bench.start(qos="low")
    holder = bench.start(qos="low", licenses="ansys:7")
    bench.submit(qos="high", licenses="ansys:5")
    assert victims(bench) == [holder]


def test_grace_time_and_one_victim_each():
    bench = preempting(grace_time=120)
    low = [bench.start(qos="low", cpus_per_task=4) for _ in range(4)]
    high = [bench.submit(qos="high", cpus_per_task=4) for _ in range(2)]
    chosen = victims(bench)
    bench.wait(1)
    assert (len(chosen), victims(bench), reasons(bench, *low)) == (2, chosen, ["RUNNING"] * 4)
    bench.now += MINUTE
    assert reasons(bench, *chosen) == ["COMPLETING"] * 2
    bench.end(chosen[0])
    bench.settle()
    bench.end(chosen[1])
    assert reasons(bench, *high, *chosen) == ["RUNNING", "RUNNING", "Resources", "Priority"]


def test_preemption_by_tier_follows_the_victims_partition():
    bench = Bench(
        SITE
        + """
        PreemptType=preempt/partition_prio PreemptMode=REQUEUE
        PartitionName=safe Nodes=ALL PreemptMode=OFF
        PartitionName=cheap Nodes=ALL PreemptMode=CANCEL
        PartitionName=vip Nodes=ALL PriorityTier=2
        """
    )
    _, cheap, plain = (
        bench.start(partition=name, cpus_per_task=cpus)
        for name, cpus in (("safe", 8), ("cheap", 4), ("p", 4))
    )
    bench.submit(partition="vip", cpus_per_task=8), bench.submit(partition="vip")
    assert victims(bench) == [cheap, plain]
    modes = [bench.cluster.jobs[job].status.preemption.requeue for job in (cheap, plain)]
    assert modes == [False, True]


def test_jobs_that_wait_for_maintenance_to_pass_starve_nobody():
    bench = Bench(SITE + "SchedulerParameters=bf_depth=1")
    start = bench.now + 50 * MINUTE
    bench.put(Reservation("m", start, start + 60 * MINUTE, ("n1", "n2"), maintenance=True))
    bench.start(time_limit=10)
    long, wide = bench.submit(), bench.submit(time_limit=20, **WHOLE)
    found = reasons(bench, long, wide, bench.submit(time_limit=15))
    assert found == ["ReqNodeNotAvail, Reserved for maintenance", "Resources", "Priority"]
    assert bench.slot(long).start == start + 60 * MINUTE


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"GrpJobs": 1}, 1), ({"GrpJobs": 2}, 2), ({"GrpTRES/node": 1}, 1), ({"GrpTRES/cpu": 13}, 3)],
)
def test_a_wave_preempts_no_more_than_its_limits_let_start(limits, expected):
    bench = preempting(limits=limits)
    for _ in range(4):
        bench.start(qos="low", cpus_per_task=4)
    high = [bench.submit(qos="high", cpus_per_task=4) for _ in range(4)]
    bench.end(*(chosen := victims(bench)))
    assert len(chosen) == reasons(bench, *high).count("RUNNING") == expected


def test_nobody_gives_way_to_a_job_that_must_leave_room_under_a_limit():
    bench = preempting(limits={"GrpJobs": 1})
    bench.start(nodelist="n1"), bench.start(qos="low", nodelist="n2", exclusive=True)
    bench.submit(qos="high", **WHOLE), bench.submit(qos="high", exclusive=True, time_limit=5)
    assert victims(bench) == []


def test_nobody_gives_up_a_node_that_is_too_large_for_a_limit():
    bench = preempting(
        site=SITE + "NodeName=big CPUs=64 RealMemory=16000 Weight=9\n", limits={"MaxTRES/cpu": 8}
    )
    bench.start(nodelist="n[1-2]"), bench.start(qos="low", nodelist="big")
    bench.submit(qos="high", exclusive=True)
    assert victims(bench) == []


OWNERS = (
    SITE
    + """
    PreemptType=preempt/partition_prio PreemptMode=REQUEUE
    PartitionName=mine Nodes=n1 PriorityTier=2 DefaultTime=60
    PartitionName=yours Nodes=n2 PriorityTier=2 DefaultTime=60
    """
)


def test_a_victim_does_not_come_back_by_its_other_partitions_tier():
    bench = Bench(OWNERS)
    guests = [bench.submit(partition="mine,p", exclusive=True) for _ in range(4)]
    assert reasons(bench, *guests) == ["RUNNING", "RUNNING", "Resources", "Priority"]
    owner = bench.submit(partition="yours")
    assert victims(bench) == [guests[1]]
    bench.end(guests[1])
    assert reasons(bench, owner, guests[1]) == ["RUNNING", "Resources"]


def test_a_job_does_not_jump_one_partitions_queue_by_anothers_tier():
    bench = Bench(OWNERS)
    _, leaving = (bench.start(partition=name, exclusive=True) for name in ("mine", "yours"))
    jobs = [bench.submit(partition=names, exclusive=True) for names in ("p", "mine,p")]
    bench.end(leaving)
    assert reasons(bench, *jobs) == ["RUNNING", "Resources"]


def test_a_slot_in_one_tier_leaves_room_to_start_in_the_next():
    bench = Bench(OWNERS, *granting(Qos("q", limits={"GrpJobs": 1})))
    bench.start(partition="mine", exclusive=True)
    jobs = [bench.submit(partition="mine,p", qos="q") for _ in range(2)]
    assert reasons(bench, *jobs) == ["RUNNING", "QOSGrpJobsLimit"]


def test_a_job_in_a_reservation_gives_way_to_none_outside():
    bench = Bench(OWNERS)
    bench.put(Reservation("r", bench.now, bench.now + 90 * MINUTE, ("n1",), (4,)))
    bench.start(reservation="r", gres="gpu:4")
    bench.submit(partition="mine", gres="gpu:1")
    assert victims(bench) == []

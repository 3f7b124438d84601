"""Job events on a real cluster: published as they happen, and replayed from a cursor."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rota.errors import RotaError


def follow(cluster, after, count, **query):
    events = []
    for _ in range(count + 3):
        page = cluster.client.call("events", {"after": after, "wait_s": 10} | query)
        events, after = events + page["events"], page["cursor"]
        if len(events) >= count:
            break
    return events


def test_a_life_is_replayed_from_a_cursor(cluster):
    before = cluster.client.call("events")["cursor"]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(follow, cluster, before, 5)
        job = cluster.start("--requeue -J fit", 'test "$SLURM_RESTART_COUNT" && exit 3; sleep 600')
        cluster.out(f"scontrol requeue {job}")
    events = waiting.result()
    assert [(e["job_id"], e["kind"], e["state"], e["exit_code"]) for e in events] == [
        (job, "submitted", "PENDING", None),
        (job, "started", "RUNNING", None),
        (job, "requeued", "PENDING", None),
        (job, "started", "RUNNING", None),
        (job, "ended", "FAILED", 3),
    ]
    assert follow(cluster, events[1]["cursor"], 3) == events[2:]
    assert follow(cluster, "oldest", 5, jobs=[job]) == events


@pytest.mark.parametrize(("after", "code"), [("soon", "invalid"), ("e" + "1" * 16, "not_found")])
def test_a_cursor_that_names_no_place_is_refused(cluster, after, code):
    with pytest.raises(RotaError) as refusal:
        cluster.client.call("events", {"after": after})
    assert refusal.value.code == code

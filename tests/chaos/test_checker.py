"""The checker accepts a sound campaign, and names each way in which one can go wrong."""

import pytest

from chaos.checker import (
    Capacity,
    Evidence,
    Submission,
    Upset,
    check,
    read_history,
    read_ledger,
)

# event, pid, token, task, array, job, restarts, node, CPUs, GPUs, licences
LEDGER = """\
start 11 plain   1 0 cpu1 4  2
start 12 array 0 2 3 0 gpu1 1 0 0
start 13 array 1 2 2 0 gpu1 1 1 0
alive 13 array 1 2 2 0 gpu1 1 1 0
end 12 array 0 2 3 0 gpu1 1 0 0
end 11 plain   1 0 cpu1 4  2
start 14 next   4 0 cpu1 1  1
start 15 array 1 2 2 1 gpu1 1 1 0
end 14 next   4 0 cpu1 1  1
end 15 array 1 2 2 1 gpu1 1 1 0
"""
HISTORY = """\
plain|1|1|0|cpu1|COMPLETED|0:0|100
array|2_0|3|0|gpu1|FAILED|7:0|100
array|2_1|2|0|gpu1|NODE_FAIL|0:0|105
array|2_1|2|1|gpu1|FAILED|7:0|110
next|4|4|0|cpu1|COMPLETED|0:0|110
"""
SUBMISSIONS = [
    Submission("plain", (None,), 0, 1),
    Submission("array", (0, 1), 7, 2),
    Submission("next", (None,), 0, 4),
]
CAPACITY = Capacity({"cpu1": 4, "gpu1": 4}, {"gpu1": 2}, 2)


def breaches(ledger=LEDGER, history=HISTORY, **changes):
    attempts, rows = read_ledger(ledger.splitlines()), read_history(history.splitlines())
    evidence = Evidence(CAPACITY, SUBMISSIONS, attempts, rows, [Upset("gpu1", 104, 106)])
    return [f"{rule}: {detail}" for rule, detail in check(evidence._replace(**changes))]


def without(text, word):
    return "".join(line for line in text.splitlines(keepends=True) if word not in line)


def ran(identity):
    return f"start 99 {identity}\nend 99 {identity}\n"


def test_a_sound_campaign_passes():
    assert breaches() == []


def test_an_acknowledged_job_vanishes():
    assert breaches(without(LEDGER, "next"), without(HISTORY, "next")) == [
        "lost: next, acknowledged as job 4, is unknown"
    ]


def test_one_task_vanishes():
    assert breaches(without(LEDGER, "array 0"), without(HISTORY, "2_0")) == [
        "lost: array[0], acknowledged as job 2, is unknown"
    ]


def test_a_requeued_task_never_runs_again():
    history = HISTORY.replace("1|gpu1|FAILED|7:0|110", "1|None assigned|PENDING|0:0|Unknown")
    found = breaches(without(LEDGER, " 15 "), history)
    assert "lost: array[1], acknowledged as job 2, is PENDING" in found


def test_a_submission_without_an_answer_may_have_run_or_not():
    unanswered = [*SUBMISSIONS[:2], Submission("next", (None,), 0, None)]
    assert breaches(submissions=unanswered) == []
    gone = without(LEDGER, "next"), without(HISTORY, "next")
    assert breaches(*gone, submissions=unanswered) == []


def test_a_submission_becomes_two_jobs():
    second = ran("next   5 0 cpu1 1  1"), "next|5|5|0|cpu1|COMPLETED|0:0|120\n"
    assert breaches(LEDGER + second[0], HISTORY + second[1]) == ["doubled: next became jobs [4, 5]"]


def test_a_task_becomes_two_jobs():
    second = ran("array 0 2 5 0 gpu1 1 0 0"), "array|2_0|5|0|gpu1|FAILED|7:0|120\n"
    found = breaches(LEDGER + second[0], HISTORY + second[1])
    assert found == ["doubled: array[0] became jobs [3, 5]"]


def test_an_id_is_given_twice():
    found = breaches(submissions=[*SUBMISSIONS, Submission("other", (None,), 0, 4)])
    assert "doubled: id 4 was given to ['next', 'other']" in found


def test_an_attempt_runs_twice_even_with_the_same_pid():
    again = ran("next   4 0 cpu1 1  1").replace("99", "14")
    assert breaches(LEDGER + again) == [
        "ran twice: job 4, restart 0, ran on cpu1 at line 7 and on cpu1 at line 11"
    ]


def test_a_job_starts_one_line_too_early():
    lines = LEDGER.splitlines(keepends=True)
    lines[5], lines[6] = lines[6], lines[5]
    assert breaches("".join(lines)) == [
        "over-booked: CPUs of cpu1: 5 of 4 in use at line 6",
        "over-booked: licences: 3 of 2 in use at line 6",
    ]


@pytest.mark.parametrize(
    ("index", "breach"),
    [
        ("1", "GPU 1 of gpu1: 2 of 1 in use at line 3"),
        ("2", "GPU 2 of gpu1: 1 of 0 in use at line 2"),
    ],
)
def test_a_gpu_is_shared_or_invented(index, breach):
    assert breaches(LEDGER.replace("gpu1 1 0 0", f"gpu1 1 {index} 0")) == [f"over-booked: {breach}"]


def test_a_written_off_attempt_holds_its_gpu_but_no_licence_until_its_last_line():
    ledger = LEDGER.replace("end 14", "alive 13 array 1 2 2 0 gpu1 1 1 0\nend 14")
    assert breaches(ledger.replace("2 2 0 gpu1 1 1 0", "2 2 0 gpu1 1 1 2")) == [
        "over-booked: GPU 1 of gpu1: 2 of 1 in use at line 8"
    ]


@pytest.mark.parametrize(
    ("old", "new", "breach"),
    [
        ("next|4|4|0|cpu1|COMPLETED|0:0|110\n", "", "job 4, restart 0, has 0 rows"),
        ("next|", "next|4|4|0|cpu1|COMPLETED|0:0|110\nnext|", "job 4, restart 0, has 2 rows"),
        ("4|0|cpu1", "4|0|gpu1", "job 4, restart 0, is not next on gpu1"),
        ("FAILED|7:0|100", "FAILED|1:0|100", "job 3, restart 0, is FAILED 1:0, and exited with 7"),
        (
            "COMPLETED|0:0|110",
            "RUNNING|0:0|Unknown",
            "job 4, restart 0, is RUNNING 0:0, and exited",
        ),
        ("NODE_FAIL|0:0", "FAILED|7:0", "job 2, restart 0, is FAILED, and never ran to its end"),
        ("NODE_FAIL|0:0", "FAILED|7:0", "job 2, restart 1, follows no failure of a node"),
    ],
)
def test_history_is_wrong(old, new, breach):
    found = breaches(history=HISTORY.replace(old, new))
    assert any(one.startswith(f"misrecorded: {breach}") for one in found), found


@pytest.mark.parametrize("upset", [Upset("cpu1", 104, 106), Upset("gpu1", 90, 104)])
def test_a_job_fails_with_a_sound_node(upset):
    assert breaches(upsets=[upset]) == [
        "failed needlessly: job 2 failed with gpu1, which was sound at 105"
    ]


def test_the_audit_objects():
    assert breaches(audit=["cpu1 has 3 CPUs booked"]) == ["audit: cpu1 has 3 CPUs booked"]

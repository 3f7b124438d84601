"""From scancel's command line to its request."""

import shlex

import pytest

from rota_cli import scancel


def request(line):
    values, _ = scancel.PARSER.parse(shlex.split(line))
    return scancel.request(values, scancel.job_filter(values))


def test_targets():
    assert scancel.parse_targets(["7,8_3", "9_[1-4,6%2]", "7.batch", "8_3.0"]) == {
        "": [{"id": 7}, {"id": 8, "tasks": "3"}, {"id": 9, "tasks": "1-4,6"}],
        "batch": [{"id": 7}],
        "0": [{"id": 8, "tasks": "3"}],
    }


@pytest.mark.parametrize("operand", ["", " ", ",", "0", "abc", "7.", "7.x", "7,8.0", "7_", "7_[1"])
def test_bad_targets(operand):
    with pytest.raises(ValueError, match="Invalid job id"):
        scancel.parse_targets([operand])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-u root -t pd -t R", {"uids": [0], "states": ["PENDING", "RUNNING"]}),
        ("-n a,b -p a,b", {"names": ["a,b"], "partitions": ["a", "b"]}),
        ("-A Physics -w n[1-2]", {"accounts": ["physics"], "nodes": "n[1-2]"}),
        # An unset shell variable must match no job, and not every job.
        ("-u '' -p '' -t '' -w ''", {"uids": [], "partitions": [], "states": [], "nodes": ""}),
    ],
)
def test_filters(line, expected):
    assert request(line) == {"action": "cancel", "filter": expected}


@pytest.mark.parametrize(
    ("line", "signal", "target"),
    [
        ("-f", None, None),
        ("-b", 9, "batch"),
        ("-s KILL", 9, "steps"),
        ("--signal=sigusr2", 12, "steps"),
        ("-bs 10", 10, "batch"),
        ("--full -s TERM", 15, "full"),
    ],
)
def test_signals(line, signal, target):
    found = request(line)
    assert (found.get("signal"), found.get("target")) == (signal, target)
    assert found["action"] == ("signal" if signal else "cancel")

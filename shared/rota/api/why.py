"""Why one job waits."""

from typing import TypedDict

from rota.api.jobs import JobRef


class WhyQuery(TypedDict):
    job: JobRef  # Of an array, the first tasks that wait.


class BlockerView(TypedDict):
    reason: str
    detail: str
    advice: str


class MomentView(TypedDict):
    time: int
    event: str


class Explanation(TypedDict):
    job: str  # As squeue shows it.
    state: str
    reason: str
    blockers: list[BlockerView]  # In the order of precedence. The first gives the reason.
    expected_start: int | None
    history: list[MomentView]

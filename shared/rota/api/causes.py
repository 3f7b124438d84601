"""Why the queue waits."""

from typing import TypedDict


class Cause(TypedDict):
    reason: str
    jobs: int
    example: int  # The first such job.
    detail: str  # The example's.


class Summary(TypedDict):
    pending: int
    causes: list[Cause]  # The commonest first.

"""What has happened to jobs, in order.

A cursor names a place in that order. Cursors are opaque, except that a later one sorts higher as
text. A subscriber that keeps the last one it has dealt with can always go on from there.
"""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from rota.api.history import Ids
from rota.api.jobs import Text

OLDEST = "oldest"  # As `after`: begin with the oldest event that is kept.
MOST_EVENTS = 1000
MOST_WAIT_S = 10

Kind = Literal["submitted", "started", "requeued", "ended"]


class JobEvent(TypedDict):
    cursor: str
    previous: str  # The cursor of this owner's event before: if yours is lower, you missed one.
    kind: Kind
    time: int
    job_id: int
    array_id: int | None
    array_tasks: str | None  # One index or, for tasks that never started, a set such as "3-9".
    name: str
    uid: int
    user: str
    state: str  # From this event on. A job that is requeued is PENDING, and has not `ended`.
    reason: str  # Why it ended badly or, if it is requeued, the state in which its run ended.
    exit_code: int | None  # These two are None unless it has `ended`.
    exit_signal: int | None
    restarts: int


class EventQuery(TypedDict, total=False):
    """An event must match every key given, and one value of each."""

    after: Text  # A cursor, or OLDEST. Without it, events begin now.
    uids: Ids
    jobs: Ids  # An array's id stands for all of its tasks.
    limit: Annotated[int, Meta(ge=1, le=MOST_EVENTS)]
    wait_s: Annotated[float, Meta(ge=0, le=MOST_WAIT_S)]  # For an event, if there is none yet.


class EventPage(TypedDict):
    """A malformed cursor is `invalid`. One that is no longer kept, or never was, is `not_found`."""

    events: list[JobEvent]
    cursor: str  # Send it back as `after`. It moves on even when no event matched.
    more: bool  # False: `cursor` is the present.

"""What submit asks accounting for, to answer the public verb events. The reply is v1.Events."""

from typing import TypedDict

from rota.api.history import Ids
from rota.api.v1 import EventLimit, Name, Wait


class EventQuery(TypedDict, total=False):
    """An event must match every key given, and one value of each."""

    after: Name  # A cursor, or OLDEST. Without it, events begin now.
    uids: Ids
    jobs: Ids  # An array's id stands for all of its tasks.
    limit: EventLimit
    wait_s: Wait

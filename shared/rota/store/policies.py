"""Changing the stored policy."""

from collections.abc import Sequence

import msgspec

from rota.model.policy import Charge, Clause
from rota.model.record import Record
from rota.store.connection import Store


class Revision(Record, frozen=True):
    put: Sequence[Clause] = ()
    drop: Sequence[str] = ()  # Keys.
    forget: Sequence[Charge] = ()  # Their usage returns to 0.


async def revise(
    store: Store, version: int, revision: Revision, request: str, answer: object
) -> bool:
    """All or nothing: False if the policy is no longer at `version`.

    The request's answer is remembered in the same step, so a retry cannot apply it twice.
    """
    argument = {
        "version": version,
        "put": [(clause.key, msgspec.json.encode(clause).decode()) for clause in revision.put],
        "drop": revision.drop,
        "forget": revision.forget,
        "request": request,
        "answer": msgspec.json.encode(answer).decode(),
    }
    return await store.write("revise", argument, bool)

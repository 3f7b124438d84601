"""Reading each node's latest sample. Heartbeats write them."""

from collections.abc import Sequence
from typing import NamedTuple

from rota.model.record import Record
from rota.model.sample import Sample
from rota.store.connection import Store


class _Stored(Record, frozen=True):
    at: int
    sample: Sample


class Latest(NamedTuple):
    sample: Sample
    age_ms: int  # By the agent's steady clock and the store's, so no two hosts need agree.


async def read(store: Store, nodes: Sequence[str]) -> dict[str, Latest]:
    """Without the nodes that have sent none."""
    now, found = await store.query("read_samples", nodes, tuple[int, list[_Stored | None]])
    pairs = zip(nodes, found, strict=True)
    return {node: Latest(one.sample, max(now - one.at, 0)) for node, one in pairs if one}

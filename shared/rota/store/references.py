"""What a job's record keeps alive in the store: the twin of `pin` and `use_parts` in Lua."""

from collections.abc import Iterable, Iterator

from rota.model.job import PART_FIELDS, Spec, Status, Term
from rota.store.jobs import part_name


def parents(terms: Iterable[Term]) -> Iterator[int]:
    return (term.job for term in terms if term.job)


def pinned_by(status: Status) -> Iterator[int]:
    """The parents of a long dependency are pinned by its pages instead."""
    if status.array_id not in (0, status.id):
        yield status.array_id
    if status.dependency and not status.dependency.key:
        yield from parents(status.dependency.terms)


def parts(spec: Spec) -> Iterator[str]:
    digests = (digest for field in PART_FIELDS for digest in getattr(spec, field))
    return (part_name(spec.owner.uid, digest) for digest in digests)

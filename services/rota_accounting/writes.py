"""Everything that changes history. Each function is one transaction."""

from collections.abc import Callable
from functools import cache

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from rota.errors import RotaError
from rota.model.states import State
from rota_accounting import capacity, schema
from rota_accounting.fold import Batch, Columns, Cursor
from rota_accounting.schema import RUN, generations, jobs, spells, steps, versions

Row = sa.ColumnCollection[str, sa.ColumnElement[object]]

_INSERTS: dict[str, Callable[[sa.Table], sqlite.Insert | postgresql.Insert]] = {
    "sqlite": sqlite.insert,
    "postgresql": postgresql.insert,
}
# The details of runs whose true end is unknown.
LOST = "the cluster's state was lost"
REPLACED = "the cluster was restored from a backup"


def prepare(connection: sa.Connection) -> None:
    """Create the tables, unless they are a newer release's."""
    if connection.dialect.name == "postgresql":
        # Another would refuse some job's name one day, and with it all history after that.
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise RotaError("invalid", f"the history database has encoding {encoding}, not UTF8")
    versions.create(connection, checkfirst=True)
    found = connection.scalar(sa.select(sa.func.max(versions.c.version)))
    if found is None:
        schema.metadata.create_all(connection)
        connection.execute(versions.insert().values(version=schema.VERSION))
    elif found > schema.VERSION:
        raise RotaError(
            "invalid",
            f"the history database has schema version {found}, and this release of Rota knows "
            f"only up to {schema.VERSION}: upgrade Rota, or name another database_url",
        )


def open_cursor(connection: sa.Connection, store_id: str, now: int) -> Cursor:
    """Where to go on in this store's log. A store never seen before begins a generation."""
    known = connection.execute(generations.select()).all()
    if store_id not in {row.store_id for row in known}:
        number = max((row.generation for row in known), default=0) + 1
        first = {"generation": number, "store_id": store_id, "cluster": "", "seq": 0, "stamp": ""}
        insert = _INSERTS[connection.dialect.name](generations).on_conflict_do_nothing()
        connection.execute(insert, first)
        _abandon(connection, number - 1, now, LOST)
    row = connection.execute(generations.select().where(generations.c.store_id == store_id)).one()
    return Cursor(row.generation, store_id, row.seq, row.stamp)


def record(connection: sa.Connection, batch: Batch) -> bool:
    """Store the rows and move the cursor. False, with nothing done, if another process moved it."""
    moved: Columns = {"seq": batch.after.seq, "stamp": batch.after.stamp}
    if batch.cluster is not None:
        moved["cluster"] = batch.cluster
    claim = generations.update().where(
        generations.c.generation == batch.before.generation,
        generations.c.store_id == batch.before.store_id,
        generations.c.seq == batch.before.seq,
    )
    if not connection.execute(claim, moved).rowcount:
        return False
    if batch.restored_at:
        _abandon(connection, batch.before.generation, batch.restored_at, REPLACED)
    dialect = connection.dialect.name
    for statement, rows in (
        (upsert(dialect, jobs), batch.jobs),
        (jobs.update().where(_is_run(jobs)), [_addressed(row) for row in batch.statuses]),
        (steps.delete().where(_is_run(steps)), [_addressed(row) for row in batch.withdrawn]),
        (upsert(dialect, steps), batch.steps),
        (upsert(dialect, spells), _spells(connection, batch)),
        (_date_requeue(), [_run_of(row) for row in batch.jobs + batch.statuses if row["restarts"]]),
    ):
        if rows:
            connection.execute(statement, rows)
    return True


def _spells(connection: sa.Connection, batch: Batch) -> list[Columns]:
    if not batch.node_news:
        return []
    generation, c = batch.before.generation, spells.c
    select = sa.select(c.node, c.started_at, *(c[name] for name in capacity.Condition._fields))
    found = connection.execute(select.where(c.generation == generation, c.ended_at.is_(None)))
    ongoing = [
        capacity.Spell(node, at, None, capacity.Condition(*rest)) for node, at, *rest in found
    ]
    return [
        {"generation": generation, "node": node, "started_at": start, "ended_at": end}
        | condition._asdict()
        for node, start, end, condition in capacity.advance(ongoing, batch.node_news)
    ]


def _abandon(connection: sa.Connection, generation: int, now: int, cause: str) -> None:
    """End the jobs up to a generation. No event will, and they would seem to run for ever."""
    for table, values in ((jobs, {"detail": cause}), (steps, {})):
        state = sa.case(
            (table.c.started_at.is_(None), State.CANCELLED.value), else_=State.NODE_FAIL.value
        )
        unfinished = table.update().where(
            table.c.generation <= generation, table.c.ended_at.is_(None)
        )
        connection.execute(unfinished.values(state=state, ended_at=now, **values))
    ongoing = spells.update().where(spells.c.generation <= generation, spells.c.ended_at.is_(None))
    connection.execute(ongoing.values(ended_at=now))


@cache
def upsert(
    dialect: str, table: sa.Table, rank: Callable[[Row], sa.ColumnElement[int]] | None = None
) -> sa.Insert:
    """With `rank`, a stored row yields only to one that ranks higher."""
    insert = _INSERTS[dialect](table)
    rest = {column.name: insert.excluded[column.name] for column in table.c}
    for column in table.primary_key:
        del rest[column.name]
    where = rank(insert.excluded) > rank(table.c) if rank else None
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key), set_=rest, where=where
    )


@cache
def _date_requeue() -> sa.Update:
    """As in Slurm, a later run counts as submitted when the one before it ended."""
    c, earlier = jobs.c, jobs.alias("earlier").c
    before = (earlier.id == c.id) & (earlier.generation == c.generation)
    before &= earlier.restarts < c.restarts
    end = sa.select(sa.func.max(earlier.ended_at)).where(before).scalar_subquery()
    dates = {
        name: sa.case((end > c[name], end), else_=c[name])
        for name in ("submitted_at", "eligible_at")
    }
    return jobs.update().where(_is_run(jobs)).values(dates)


def _run_of(row: Columns) -> Columns:
    return {f"run_{name}": row[name] for name in RUN}


def _is_run(table: sa.Table) -> sa.ColumnElement[bool]:
    return sa.and_(*(table.c[name] == sa.bindparam(f"run_{name}") for name in RUN))


def _addressed(row: Columns) -> Columns:
    """Parameters for `_is_run`: any that is named after a column would be SET."""
    return {name: value for name, value in row.items() if name not in RUN} | _run_of(row)

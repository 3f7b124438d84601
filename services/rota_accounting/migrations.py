"""Creating the tables, and bringing an earlier release's up to date. One transaction."""

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn

from rota.errors import RotaError
from rota_accounting import journal, schema
from rota_accounting.schema import jobs, versions


def _add_events_and_mail(connection: sa.Connection) -> None:
    """Neither database rewrites a table for a column with a constant default."""
    for column in (jobs.c.mail_user, jobs.c.mail_type):
        definition = CreateColumn(column).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {jobs} ADD COLUMN {definition}")
    schema.events.create(connection)
    schema.mails.create(connection)
    journal.begin(connection)


_TO_VERSION = {2: _add_events_and_mail}


def prepare(connection: sa.Connection) -> None:
    if connection.dialect.name == "postgresql":
        # Another would refuse some job's name one day, and with it all history after that.
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise RotaError("invalid", f"the history database has encoding {encoding}, not UTF8")
    versions.create(connection, checkfirst=True)
    found = connection.scalar(sa.select(sa.func.max(versions.c.version)))
    if found is None:
        schema.metadata.create_all(connection)
        journal.begin(connection)
    elif found > schema.VERSION:
        raise RotaError(
            "invalid",
            f"the history database has schema version {found}, and this release of Rota knows "
            f"only up to {schema.VERSION}: upgrade Rota, or name another database_url",
        )
    else:
        for version in range(found + 1, schema.VERSION + 1):
            _TO_VERSION[version](connection)
    if found != schema.VERSION:
        connection.execute(versions.insert().values(version=schema.VERSION))

"""Upgrades the tables that an earlier release wrote. No other module knows an older format."""

import sqlalchemy as sql
from sqlalchemy.schema import CreateColumn

from hptune.core.errors import InputError
from hptune.storage import presence, tables
from hptune.storage.database import Database, Transaction


def upgrade(database: Database) -> None:
    """The rows and the version change in one transaction, so an interrupted upgrade leaves the old format whole."""
    if workers := database.read(lambda tx: presence.living(tx, study=None)):
        processes = ", ".join(f"process {worker.pid} on {worker.host}" for worker in workers.values())
        cause = f"an earlier hptune is using it ({processes}), so its tables cannot be upgraded."
        raise InputError(cause, "Stop those workers first. Their trials will resume.", place=str(database))
    # MySQL commits at each ALTER TABLE, so the columns come first. An earlier release ignores them.
    database.write(_add_missing_columns)
    database.write(_upgrade_rows)


def _add_missing_columns(tx: Transaction) -> None:
    for table in tables.metadata.sorted_tables:
        present = {column["name"] for column in sql.inspect(tx.connection).get_columns(table.name)}
        for column in table.columns:
            if column.name not in present:
                definition = CreateColumn(column).compile(tx.connection)
                tx.connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")


def _upgrade_rows(tx: Transaction) -> None:
    if tx.execute(tables.formats.select().with_for_update()).scalar_one() == tables.FORMAT:
        return
    studies = tables.studies
    for study_id, code in tx.execute(sql.select(studies.c.id, studies.c.code)).all():
        # Format 1 has only the digests of the files' bytes, as they last ran. All its trials count as of that code.
        version = {"files": {name: [digest] for name, digest in code.items()}, "group": 0}
        tx.execute(studies.update().where(studies.c.id == study_id).values(code=[version]))
    tx.execute(tables.formats.update().values(version=tables.FORMAT))

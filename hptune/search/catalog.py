"""Finds, creates, edits, sets aside and deletes the studies of a storage."""

import itertools
import json
import uuid
from collections.abc import Callable
from typing import Any

import sqlalchemy as sql

from hptune.config.errors import InputError, suggestion
from hptune.config.goals import Goals
from hptune.config.space import canonical
from hptune.search import presence, tables
from hptune.search.database import Database, Transaction
from hptune.search.methods import quiet_optuna
from hptune.search.records import State, StudyRecord
from hptune.search.view import directions

MARK = "hptune:id"
"""The system attribute that ties an Optuna study to its rows here. Unlike Optuna's id, it is never reused."""

MARKS = sql.table("study_system_attributes", sql.column("study_id"), sql.column("key"), sql.column("value_json"))

_studies, _trials = tables.studies, tables.trials
_METRIC_NAMES = "study:metric_names"
_optuna_studies = sql.table("studies", sql.column("study_id"), sql.column("study_name"))


def _find(tx: Transaction, name: str, database: Database) -> StudyRecord | None:
    # Optuna's own look-up rolls the transaction back when it finds nothing.
    named = sql.select(_optuna_studies.c.study_id).where(_optuna_studies.c.study_name == name)
    if (optuna_id := tx.execute(named).scalar()) is None:
        return None
    if record := _record(tx, name, optuna_id):
        return record
    raise InputError(
        f"{database} holds a study named {name} that hptune did not create. It is left alone: use another `name`."
    )


def _record(tx: Transaction, name: str, optuna_id: int) -> StudyRecord | None:
    mark = tx.optuna.get_study_system_attrs(optuna_id).get(MARK)
    row = tx.execute(_studies.select().where(_studies.c.id == mark)).first()
    return StudyRecord(name, optuna_id, **row._mapping) if row else None


def find(database: Database, name: str) -> StudyRecord | None:
    return database.read(lambda tx: _find(tx, name, database)) if database.exists() else None


def get(database: Database, name: str) -> StudyRecord:
    if (record := find(database, name)) and not record.parent:
        return record
    others = [record.name for record in listing(database)]
    hint = f" {suggestion(name, others)}" if others else ""
    raise InputError(f"{database} holds no study named {name}.{hint} `hptune run FILE` starts one.")


def listing(database: Database, served_only: bool = False, parent: str | None = None) -> list[StudyRecord]:
    """The searches, or with `parent` what belongs to that search."""

    def read(tx: Transaction) -> list[StudyRecord]:
        query = _optuna_studies.select().order_by(_optuna_studies.c.study_id)
        if served_only:
            served = sql.select(_studies.c.id).where(_studies.c.queued, sql.not_(_studies.c.stopped))
            marks = [json.dumps(mark) for mark in tx.execute(served).scalars()]
            marked = sql.select(MARKS.c.study_id).where(MARKS.c.key == MARK, MARKS.c.value_json.in_(marks))
            query = query.where(_optuna_studies.c.study_id.in_(marked))
        rows = tx.execute(query).all()
        return [record for optuna_id, name in rows if (record := _record(tx, name, optuna_id))]

    records = database.read(read) if database.exists() else []
    return [record for record in records if record.parent == parent]


def _lock(tx: Transaction) -> None:
    tx.execute(tables.formats.select().with_for_update())


def enter(
    database: Database, name: str, goals: Goals, fresh: bool, columns: Callable[[StudyRecord | None], dict[str, Any]]
) -> tuple[StudyRecord, str | None]:
    """Creates the study or updates it, and says under which name `fresh` set an older one aside.

    `columns` is given the stored study, if there is one. It returns what to store, or raises to refuse.
    """

    def write(tx: Transaction) -> tuple[StudyRecord, str | None]:
        _lock(tx)
        stored, aside = _find(tx, name, database), None
        if stored and fresh:
            aside = _set_aside(tx, stored)
            stored = None
        if stored:
            tx.execute(_studies.update().where(_studies.c.id == stored.id).values(columns(stored)))
        else:
            mark = uuid.uuid4().hex[:12]
            tx.execute(_studies.insert().values(id=mark, **columns(None)))
            optuna_id = tx.optuna.create_new_study(directions(goals), name)
            tx.optuna.set_study_system_attr(optuna_id, MARK, mark)
            tx.optuna.set_study_system_attr(optuna_id, _METRIC_NAMES, [metric.name for metric in goals.metrics])
        record = _find(tx, name, database)
        assert record
        return record, aside

    database.create()
    with quiet_optuna():
        return database.write(write)


def _refuse_if_busy(tx: Transaction, study: StudyRecord) -> None:
    if workers := presence.living(tx, study.id):
        where = ", ".join(f"process {worker.pid} on {worker.host}" for worker in workers.values())
        raise InputError(f"The study {study.name} is being run by {where}. Stop that first.")


def _set_aside(tx: Transaction, study: StudyRecord) -> str:
    _refuse_if_busy(tx, study)
    tx.execute(_studies.update().where(_studies.c.id == study.id).values(queued=False))
    taken = set(tx.execute(sql.select(_optuna_studies.c.study_name)).scalars())
    name = next(name for number in itertools.count(1) if (name := f"{study.name}-old-{number}") not in taken)
    tx.execute(_optuna_studies.update().where(_optuna_studies.c.study_id == study.optuna_id).values(study_name=name))
    return name


def delete(database: Database, study: StudyRecord) -> None:
    def write(tx: Transaction) -> None:
        _lock(tx)
        _refuse_if_busy(tx, study)
        tx.execute(_studies.delete().where(_studies.c.id == study.id))
        for table in (tables.trials, tables.evaluations, tables.scores, tables.workers):
            tx.execute(table.delete().where(table.c.study == study.id))
        tx.optuna.delete_study(study.optuna_id)

    database.write(write)


def update(database: Database, study: StudyRecord, **columns: Any) -> None:
    database.write(lambda tx: tx.execute(_studies.update().where(_studies.c.id == study.id).values(columns)))


def dequeue(database: Database, study: StudyRecord) -> None:
    """Takes a study off the queue, unless it has been submitted again since `study` was read."""

    def write(tx: Transaction) -> None:
        this = _studies.c.id == study.id
        if tx.execute(sql.select(_studies.c.bundle).where(this).with_for_update()).scalar() == study.bundle:
            tx.execute(_studies.update().where(this).values(queued=False))

    database.write(write)


def retry_failed(database: Database, study: StudyRecord) -> int:
    """Asks for one more run of every setting whose latest trial failed, and says how many those are."""

    def write(tx: Transaction) -> int:
        this = _studies.c.id == study.id
        tx.execute(sql.select(_studies.c.id).where(this).with_for_update())
        columns = sql.select(_trials.c.number, _trials.c.state, _trials.c.params).where(_trials.c.study == study.id)
        latest = {canonical(row.params): row for row in tx.execute(columns.order_by(_trials.c.number))}
        numbers = sorted(row.number for row in latest.values() if row.state == State.FAILED)
        tx.execute(_studies.update().where(this).values(retries=numbers))
        return len(numbers)

    return database.write(write)

"""Runs a trained model on new rows."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from hptune.config.schema import text_encoding
from hptune.core.errors import HptuneError, InputError
from hptune.core.user_code import load_object
from hptune.data import writers
from hptune.data.model_inputs import PROBABILITY_PREFIX, SavedModel
from hptune.data.new_rows import NewRows, new_rows, read_new_table, table_in_memory
from hptune.data.table import Table
from hptune.scaffold.draft import shown_columns
from hptune.storage.staging import staged
from hptune.tasks.registry import TASKS
from hptune.tracking.row_progress import row_progress

_BATCH_CHARACTERS = 200_000


@dataclass(frozen=True)
class Request:
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The column of each role that the user has named."""
    probabilities: bool = False
    progress: bool = True


def load_predictor(saved: SavedModel) -> Any:
    """This imports torch."""
    return load_object(_task(saved).predictor, None)(saved)


def _task(saved: SavedModel) -> Any:
    if not (task := TASKS.get(saved.inputs.task)) or not task.predictor:
        raise InputError(f"predict covers the built-in tasks on text, and not {saved.inputs.task}.")
    return task


def rows_for(saved: SavedModel, table: Table, request: Request, vectors: bool = False) -> NewRows:
    if request.probabilities and (saved.inputs.target != "label" or _task(saved).predicts_vectors):
        raise InputError("this model predicts no classes.", "Leave it out.", place="--probabilities")
    task = _task(saved)
    choices = task.prediction_roles(saved.inputs)
    if not saved.inputs.shape:
        # Its study found the roles by the columns' names, so the new rows' names decide in the same way.
        possible = (replace(saved.inputs, texts=list(shape.texts)) for shape in task.shapes)
        choices = sorted(
            dict.fromkeys(roles for inputs in possible for roles in task.prediction_roles(inputs)),
            key=len,
            reverse=True,
        )
    return new_rows(
        table, saved.inputs, [roles for roles in choices if len(roles) == 1 or not vectors], request.columns
    )


def predictions(predictor: Any, rows: NewRows, request: Request) -> Iterator[tuple[int, pa.Table]]:
    """The predictions in batches, each with the number of its first row. There is at least one."""
    if rows.is_only_column and predictor.has_prompt_for(rows.texts.column_names[0]):
        fix = "Say which, with --columns anchor=0 or --columns positive=0. In Python, add columns={'anchor': 0}."
        raise InputError("The texts could be queries or documents, which this model gives different prompts.", fix)
    lengths = rows.sizes.cumsum()
    start, total = 0, len(rows.blank)
    with row_progress(total, request.progress) as advance:
        while start < total or start == 0:
            fitting = lengths.searchsorted(lengths[start] + _BATCH_CHARACTERS, "right") - start if total else 1
            count = min(predictor.batch_rows, int(fitting))
            is_filled = ~rows.blank[start : start + count]
            predicted = predictor.predict(rows.texts.slice(start, count).filter(is_filled).to_pydict())
            kept = [
                name
                for name in predicted.column_names
                if request.probabilities or not name.startswith(PROBABILITY_PREFIX)
            ]
            yield start, predicted.select(kept).take(pa.array(is_filled.cumsum() - 1, pa.int64(), mask=~is_filled))
            advance(len(is_filled))
            start += count


def new_names(taken: list[str], names: list[str]) -> list[str]:
    """An earlier prediction in the data stays, so the new columns then get a number."""
    number = 1
    while set(taken).intersection(renamed := [name if number == 1 else f"{name}_{number}" for name in names]):
        number += 1
    return renamed


def predict(
    saved: SavedModel, location: str, to: Path | None, request: Request, reading: Mapping[str, Any]
) -> list[str]:
    """Writes CSV to standard output, or else a whole file or none. Returns notes for the user."""
    try:
        text_encoding(reading.get("encoding") or "utf-8")
    except ValueError as error:
        raise InputError(f"--encoding {error}.") from None
    suffix = writers.check_suffix(to, "--to", (".npy",)) if to else ".csv"
    if to and (to.exists() or to.is_symlink()):
        raise InputError(f"{to} exists, and hptune overwrites nothing.", "Choose another --to.")
    if suffix == ".npy" and not _task(saved).predicts_vectors:
        raise InputError("only embeddings are written as .npy.", "Choose another suffix.", place=f"--to {to}")
    try:
        table = read_new_table(location, saved.inputs, request.columns, reading)
        rows = rows_for(saved, table, request, suffix == ".npy")
    except InputError as error:
        raise InputError.of(problem.with_flags() for problem in error.problems) from None
    if suffix == ".xlsx":
        writers.check_workbook(rows.original, table.place)
    original = writers.with_arrow_types(rows.original) if suffix == ".parquet" else rows.original
    predictor, notes = load_predictor(saved), list(rows.notices)
    # The bar would be drawn among the rows.
    batches = predictions(predictor, rows, replace(request, progress=bool(to) or not sys.stdout.isatty()))

    def with_originals() -> Iterator[pa.Table]:
        for start, predicted in batches:
            names = new_names(original.column_names, predicted.column_names)
            if start == 0 and names != predicted.column_names:
                notes.append(f"The data has a column of that name already, so the prediction is in {names[0]}.")
            columns = [*original.slice(start, len(predicted)).columns, *predicted.columns]
            yield pa.Table.from_arrays(columns, [*original.column_names, *names])

    try:
        if to is None:
            notes += writers.write_csv(with_originals(), sys.stdout)
            sys.stdout.flush()
        else:
            with staged(to) as file:
                if suffix == ".npy":
                    width = int(predictor.schema(rows.texts.column_names).field(0).metadata[b"width"])
                    writers.write_vectors((batch.column(0) for _, batch in batches), len(original), width, file)
                else:
                    notes += writers.write_rows(with_originals(), file, suffix)
    except BrokenPipeError:
        raise
    except (OSError, pa.ArrowException) as error:
        cause = f"cannot write the predictions: {str(getattr(error, 'strerror', None) or error).rstrip('.')}."
        raise HptuneError(cause, "Choose another --to.", place=str(to or "")) from None
    return [*notes, _count(rows, to)]


def predict_in_memory(saved: SavedModel, predictor: Any, given: Any, request: Request) -> list[dict[str, Any]]:
    if isinstance(given, os.PathLike):
        table = read_new_table(os.fspath(given), saved.inputs, request.columns, {})
    else:
        table = table_in_memory(given, saved.inputs)
    if not (len(table.lines) or table.bad_rows):
        return []
    rows = rows_for(saved, table, request)
    originals = writers.python_rows(rows.original)
    for start, predicted in predictions(predictor, rows, request):
        predicted = predicted.rename_columns(new_names(rows.original.column_names, predicted.column_names))
        for number, row in enumerate(predicted.to_pylist(), start):
            originals[number] |= row
    return originals


def _count(rows: NewRows, to: Path | None) -> str:
    blank, place = int(rows.blank.sum()), f" into {to}" if to else ""
    read = ", ".join(f"{role} = {shown_columns(names)}" for role, names in rows.columns.items())
    filled = len(rows.blank) - blank
    done = f"Predicted {filled:,} {'row' if filled == 1 else 'rows'}{place}, from {read}."
    if not blank:
        return done
    return f"{done} {blank:,} more {'has' if blank == 1 else 'have'} a blank text, and so a blank prediction."

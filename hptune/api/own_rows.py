"""Finds the rows that a stored study ran on, in files that may have changed since."""

from dataclasses import replace
from typing import Any

from hptune.config.study import Study, StudyData
from hptune.core.errors import InputError
from hptune.storage.catalog import StudyRecord
from hptune.study.identity import refuse_changes
from hptune.study.open import Target, as_stored
from hptune.study.stored_data import stored_summary

_SPLITS = ("train", "validation", "test")


def without_added_rows(
    record: StudyRecord, study: Study, data: StudyData, except_split: str | None = None
) -> tuple[Study, StudyData]:
    """Leaves out the rows that were appended to the study's files. Other changes stay."""
    if not (data and study.spec.data):
        return study, data
    wanted = {name: summary for name, summary in stored_summary(record).items() if name != except_split}
    earlier = data.before_growth(wanted, study.spec.data)
    return (study, data) if earlier is data else (replace(study, data=earlier.traits), earlier)


def open_as_it_ran(target: Target, record: StudyRecord) -> tuple[Study, StudyData]:
    """Refuses any change to the study but added rows, which it leaves out."""
    study, data = without_added_rows(record, *target.open())
    refuse_changes(record, study := as_stored(study, record), data)
    return study, data


def rows_to_score(
    target: Target, record: StudyRecord | None, study: Study, data: StudyData, split: str
) -> tuple[Study, StudyData, str | None, str | None]:
    """Also returns the source of the rows if the user has named others than the study's own, and a notice.

    Any other change of the split is refused: rows that are held out anew may be ones that the model was trained on.
    """
    if not (record and data and split in data.splits):
        return study, data, None, None
    is_named, current = _names_other_rows(target, record, split), data
    study, data = without_added_rows(record, study, data, split if is_named else None)
    assert data
    stored = stored_summary(record)
    changed = {name for name in data.summary if data.summary[name] != stored.get(name)}
    if split in changed or ("corpus" in changed and data.searches_corpus(split)):
        origin = data.origins[split]
        if not is_named:
            cause = f"the data has changed since the study {record.name} ran, so these are not its {split} rows."
            fix = f"Undo the change, run the study again with --fresh, or name other rows with --set data.{split}=FILE."
            raise InputError(cause, fix, place=origin)
        return study, data, origin, f"{origin} holds other rows than the study's own {split} split."
    if "train" in changed or data is not current:
        return study, data, None, f"The data has changed since the study ran. These are its own {split} rows."
    return study, data, None, None


def _names_other_rows(target: Target, record: StudyRecord, split: str) -> bool:
    """Whether the split has a source of its own, which the study file or `--set` now describes differently."""
    now, then = (_section(values, split) for values in (target.document.values, record.definition.values))
    return bool(now.keys() & {split, "beir"}) and (now != then or f"data.{split}" in dict(target.changes))


def _section(values: dict[str, Any], split: str) -> dict[str, Any]:
    section = values.get("data") if isinstance(values.get("data"), dict) else {"train": values.get("data")}
    return {key: value for key, value in (section or {}).items() if key == split or key not in _SPLITS}

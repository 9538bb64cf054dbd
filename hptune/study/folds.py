"""Checks that `search.folds` suits a study, and gives its rows their folds."""

from dataclasses import replace
from typing import NoReturn

from hptune.config.study import Study, StudyData
from hptune.core.errors import InputError


def assign_folds(study: Study, data: StudyData, stored: str | None) -> None:
    """Sets `data.folds`. A study keeps the `stored` ones for as long as they fit its rows."""
    if not (count := study.spec.search.folds):
        return
    if data is None:
        cause = "needs hptune to choose the rows, and your own code reads its data itself."
        _refuse(study, cause, "Remove it, and report the mean over your own folds.")
    # A study of the user's own code must not pay for pyarrow.
    import numpy as np

    from hptune.data.copies import COPY, FIRST_TEXT, with_copy_keys
    from hptune.data.folds import Folds
    from hptune.data.views import POOLED_SPLITS, all_rows, viewed

    _refuse_settings(study)
    if data.order("train") is not None:
        cause = "would train on later rows than it scores, which data.order_by is there to prevent."
        _refuse(study, cause, "Remove one of them.")
    try:
        rows, shape = viewed(data, all_rows(data)).splits["train"], data.shapes["train"]
    except InputError:
        cause = f"pools the training and the validation rows, but {data.origins['validation']} holds another kind."
        _refuse(study, cause, "Remove data.validation, or the folds.")
    if not data.is_held_out:
        pooled = f"search.folds pools the training and the validation split into {len(rows):,} rows."
        data.notices.append(f"{pooled} To keep rows out of training, make them the test split.")
    keyed = with_copy_keys({"train": rows}, data.shapes)["train"]
    copy_keys = keyed[FIRST_TEXT if "source" in shape.texts else COPY].to_numpy()
    if stored and len(folds := Folds.from_text(stored)) == count and len(folds.of_rows) == len(rows):
        data.folds = replace(folds, copy_keys=copy_keys)
        return
    groups = np.concatenate([data.groups(split) for split in POOLED_SPLITS])
    # One query alone has nothing to be ranked against, and one score has no correlation.
    needed = 2 if shape.compared or shape.target == "score" else 1
    if count > (most := (distinct := len(np.unique(groups))) // needed):
        units = "rows" if distinct == len(rows) else "groups of rows that must stay together"
        cause = f"is {count}, but there are only {distinct:,} {units}, and each fold needs {needed}."
        _refuse(study, cause, f"Use at most {most} folds." if most > 1 else "Add rows, or remove the folds.")
    labels = rows["label"] if shape.target == "label" and shape.labels != "set" else None
    data.folds = replace(Folds.deal(groups, labels, count, data.stored_rows.seed), copy_keys=copy_keys)
    left = [(data.folds.of_rows != n) & np.isin(copy_keys, copy_keys[data.folds.rows(n)]) for n in range(count)]
    if most_left := max(int(rows_left.sum()) for rows_left in left):
        data.notices.append(
            f"Up to {most_left:,} rows have a copy in another fold, and leave the training of that fold."
        )
    if shape.classed and shape.compared:
        for fold in range(count):
            in_fold = rows["label"].take(data.folds.rows(fold))
            if not 1 < len(in_fold.unique()) < len(in_fold):
                cause = f"is {count}, which leaves a fold without two texts of one class and one of another."
                _refuse(study, cause, "Use fewer folds.")


def _refuse_settings(study: Study) -> None:
    """What steers a run by its validation score would flatter each fold, and could not steer the run on all rows."""
    cases = list(study.space.cases("patience", "scheduler", ends=True))
    cause = "scores a fold only after its last epoch, so {} has no score to go by."
    if any(case.get("patience") for case in cases):
        _refuse(study, cause.format("params.patience"), "Remove `patience`, and search `epochs` instead.")
    if any(case.get("scheduler") == "plateau" for case in cases):
        _refuse(study, cause.format("the plateau scheduler"), "Use another scheduler.")
    if study.spec.tracking.wandb and study.spec.tracking.wandb.log_model:
        cause = "keeps no model of a trial, so tracking.wandb.log_model has none to upload."
        _refuse(study, cause, "Remove log_model, and upload the export.")
    epochs, limit = study.planned_epochs(study.space.defaults()), study.spec.search.total_epochs
    if limit and epochs > limit and not study.awaits_screening:
        cause = f"makes a trial {epochs} epochs long, which is more than search.total_epochs ({limit})."
        _refuse(study, cause, "Raise the budget.")


def _refuse(study: Study, cause: str, fix: str) -> NoReturn:
    raise InputError(f"search.folds {cause}", fix, place=study.document.place("search", "folds"))

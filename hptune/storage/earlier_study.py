"""What an objective sees as `trial.study` when it runs outside the search, under `train` or `confirm`."""

from typing import Any

import optuna
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial

from hptune.config.study import Study
from hptune.search.methods import quiet_optuna
from hptune.search.view import directions
from hptune.storage import optuna_compat
from hptune.storage.catalog import ID_ATTRIBUTE
from hptune.storage.database import Database, Transaction


def study_before(database: Database, study: Study, search_id: str | None, number: int | None) -> optuna.Study:
    """A copy in memory of the trials before this one of the stored search. Without a number, it is empty.

    An objective that looks up its settings in the study must not find its own result there, and skip the training.
    """

    def read(tx: Transaction) -> tuple[list[FrozenTrial], dict[str, Any]]:
        for optuna_id, _, study_id in optuna_compat.studies_with_attribute(tx.connection, ID_ATTRIBUTE):
            if study_id == search_id:
                return tx.optuna.get_all_trials(optuna_id)[:number], tx.optuna.get_study_user_attrs(optuna_id)
        return [], {}

    trials, attributes = database.read(read) if number is not None and database.exists() else ([], {})
    storage = InMemoryStorage()
    with quiet_optuna():
        copy_id = storage.create_new_study(directions(study.goals), study.spec.name)
    for trial in trials:
        storage.create_new_trial(copy_id, trial)
    for key, value in attributes.items():
        storage.set_study_user_attr(copy_id, key, value)
    return optuna.Study(study.spec.name, storage)

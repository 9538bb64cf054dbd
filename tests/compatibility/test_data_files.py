"""A stored study is tied to its data's digest, so a file that release 1 read must give the same rows."""

import pytest

from hptune.data.stored_rows import StoredRows, StoredSplit
from hptune.storage import migrations
from hptune.storage.definition import Definition
from hptune.tasks.base import TaskSpec
from tests import tiny
from tests.compatibility import recorded

DATA = recorded.load(1, "data")

pytestmark = pytest.mark.usefixtures("release_1")


def check(case):
    return tiny.cli_json("check", tiny.save(DATA["cases"][case]["study"]))


@pytest.mark.parametrize("case", DATA["cases"])
def test_rows_splits_and_digests_are_those_of_release_1(case, monkeypatch):
    """The files are read for the record that an upgrade makes: each split's count and digest."""
    then, read_data = DATA["cases"][case]["check"]["splits"], TaskSpec.read_data
    splits = {name: StoredSplit(split["rows"], split["digest"]) for name, split in then.items()}

    def read_for_the_record(task, spec, document, _):
        rows = StoredRows(splits, seed=spec.seed, max_rows=spec.max_rows)
        return read_data(task, spec, document, migrations.stored_rows(Definition({}, {}, "", [], None, rows=rows)))

    monkeypatch.setattr(TaskSpec, "read_data", read_for_the_record)
    assert list(recorded.differences(DATA["cases"][case]["check"], check(case))) == []


@pytest.mark.parametrize("task", DATA["default spaces"])
def test_parameters_that_a_file_leaves_out_keep_their_values(task):
    old = DATA["default spaces"][task]
    spaces = [
        {(parameter["name"], parameter["when"]): parameter for parameter in space}
        for space in (old["space"], check(old["case"])["space"])
    ]
    assert list(recorded.differences(*spaces)) == []

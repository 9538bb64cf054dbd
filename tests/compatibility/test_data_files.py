"""A stored study is tied to its data's digest, so a file that release 1 read must give the same rows."""

import pytest

from tests import tiny
from tests.compatibility import recorded

DATA = recorded.load(1, "data")

pytestmark = pytest.mark.usefixtures("release_1")


def check(case):
    return tiny.cli_json("check", tiny.save(DATA["cases"][case]["study"]))


@pytest.mark.parametrize("case", DATA["cases"])
def test_rows_splits_and_digests_are_those_of_release_1(case):
    assert list(recorded.differences(DATA["cases"][case]["check"], check(case))) == []


@pytest.mark.parametrize("task", DATA["default spaces"])
def test_parameters_that_a_file_leaves_out_keep_their_values(task):
    old = DATA["default spaces"][task]
    spaces = [
        {(parameter["name"], parameter["when"]): parameter for parameter in space}
        for space in (old["space"], check(old["case"])["space"])
    ]
    assert list(recorded.differences(*spaces)) == []

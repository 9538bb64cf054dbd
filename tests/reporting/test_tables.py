import pytest

from hptune.reporting import tables


@pytest.mark.parametrize(
    ("used", "limit", "expected"),
    [
        (1, None, "1 trial, 1 epoch, 5s"),
        (1, 1, "1 of 1 trial, 1 of 1 epoch, 5s"),
        (1, 21, "1 of 21 trials, 1 of 21 epochs, 5s"),
        (11, None, "11 trials, 11 epochs, 5s"),
    ],
)
def test_the_budget_line_uses_the_singular_for_one(used, limit, expected):
    status = {
        "spent": {"trials": used, "epochs": used, "seconds": 5},
        "budget": {"trials": limit, "total_epochs": limit, "timeout": None},
    }
    assert tables.progress({**status, "counts": {"complete": 1}}) == f"1 complete ({expected})"

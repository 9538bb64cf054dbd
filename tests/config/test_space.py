import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hptune import InputError
from hptune.config.space_parser import assemble_space, parse_branches
from hptune.training.parameters import LOOP_PARAMETERS


def space(params, **recommended):
    return assemble_space(parse_branches(params, LOOP_PARAMETERS, str), recommended, str)


def test_a_range_takes_its_parameters_own_type():
    warmup, epochs, own = space(
        {name: {"low": 0 + (name == "epochs"), "high": 1} for name in ("warmup_ratio", "epochs", "own")}
    ).branches
    assert (warmup.domain.integer, epochs.domain.integer, own.domain.integer) == (False, True, True)


def test_defaults_are_the_default_else_the_recommended_else_the_middle_or_first():
    params = {
        "lr": {"low": 1e-4, "high": 1e-2, "log": True},
        "batch_size": {"choices": [8, 32]},
        "epochs": {"low": 1, "high": 9, "default": 2},
        "optimizer": {"choices": ["SGD", "Lamb"]},
    }
    defaults = space(params, lr=2e-5, batch_size=32, epochs=3, optimizer="AdamW").defaults()
    assert defaults == {"lr": pytest.approx(1e-3), "batch_size": 32, "epochs": 2, "optimizer": "SGD"}


def test_there_is_no_defaults_trial_when_nothing_has_a_default():
    assert not space({"lr": {"low": 1e-4, "high": 1e-2}}, lr=2e-5).has_defaults


def test_conditions_give_each_optimizer_its_own_values():
    params = {
        "lr": [{"choices": [0.1, 0.2], "when": {"optimizer": "sgd"}}, {"value": 0.001}],
        "optimizer.momentum": {"choices": [0.5], "when": {"optimizer": "SGD"}},
        "optimizer": {"choices": ["AdamW", "SGD"]},
    }
    assert list(space(params).grid(lambda: 0.5)) == [
        {"optimizer": "AdamW", "lr": 0.001},
        {"optimizer": "SGD", "lr": 0.1, "optimizer.momentum": 0.5},
        {"optimizer": "SGD", "lr": 0.2, "optimizer.momentum": 0.5},
    ]


def test_conditions_that_overlap_are_refused():
    entries = [{"value": 1, "when": {"a": [1, 2]}}, {"value": 2, "when": {"a": 2}}]
    with pytest.raises(InputError, match="both apply"):
        space({"a": {"choices": [1, 2]}, "b": entries})


@given(st.integers(-50, 50), st.integers(30, 200), st.integers(1, 30))
def test_a_stepped_range_lists_exactly_its_points(low, length, step):
    domain = space({"x": {"low": low / 10, "high": (low + length) / 10, "step": step / 10}}).branches[0].domain
    assert list(domain) == [point / 10 for point in range(low, low + length + 1, step)]
    assert domain.fallback in list(domain)


NUMBERS = st.sampled_from([-1, 0, 1e-5, 0.1, 0.5, 1, 2, 7, 64, 1e30, "1e-3", "x", None, True])
NAMES = st.sampled_from(["lr", "epochs", "own", "other"])
EXTRAS = {"default": NUMBERS, "when": st.dictionaries(NAMES, NUMBERS, max_size=1)}
ENTRIES = st.fixed_dictionaries(
    {"low": NUMBERS, "high": NUMBERS}, optional={"log": st.booleans(), "step": NUMBERS, **EXTRAS}
) | st.fixed_dictionaries({"choices": st.lists(NUMBERS, max_size=3)}, optional=EXTRAS)


@settings(max_examples=400)
@given(
    st.dictionaries(NAMES, NUMBERS | ENTRIES | st.lists(ENTRIES, min_size=1, max_size=2), max_size=3), st.floats(0, 1)
)
def test_any_space_is_refused_by_name_or_gives_only_values_that_it_holds(params, share):
    try:
        own = space(params)
    except InputError as error:
        assert any(name in str(error) for name in params)
        return
    drawn = own.assign(lambda b: b.domain.along(share) if hasattr(b.domain, "along") else b.domain.fallback)
    for chosen in (own.defaults(), drawn):
        assert all(chosen[branch.name] in branch.domain for branch in own.active(chosen))
        assert own.settings(own.params(chosen)) == chosen


def test_the_text_nan_is_a_value_at_any_depth_and_the_number_is_not():
    params = {"na_values": ["", "NaN"], "fill": {"value": {"NaNs": "drop"}}}
    assert space(params).defaults() == {"na_values": ["", "NaN"], "fill": {"NaNs": "drop"}}
    for value in (float("nan"), [1, float("nan")], float("inf")):
        with pytest.raises(InputError, match="should be a finite number"):
            space({"own": value})

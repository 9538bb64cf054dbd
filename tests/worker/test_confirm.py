from pathlib import Path

import pytest

import hptune
from hptune.api.confirm import confirm
from hptune.api.delete import delete
from hptune.api.list import studies as studies_of
from hptune.study.open import Target
from tests import processes
from tests.tiny import invoke

# On the search's own seed, x=0.5 is lucky. On any other, the highest x is the best.
LUCKY = (
    processes.OBJECTIVE.replace(
        "yield weight",
        "yield params['x'] + (params['x'] == 0.5) * (trial.seed == 0) + trial.seed * params['x'] ** 2 / 100",
    )
    .replace("{trial.number} {epoch}", "{trial.number + 10 * trial.seed} {epoch}")
    .replace("hold-{trial.number}", "hold-{trial.number + 10 * trial.seed}")
)


def test_confirm_survives_a_kill_and_names_other_settings_than_the_lucky_winner(storage, start):
    params = {"epochs": 2, "x": {"choices": [0.1, 0.5, 0.9, 0.2], "default": 0.1}}
    file = processes.quick_study(storage, params, LUCKY)
    before = hptune.run(file, progress=False)
    numbers = {trial["params"]["x"]: trial["number"] for trial in processes.trials(file)}
    held, command = processes.hold(20, 1), ("confirm", file, "--finalists", 2, "--seeds", 3)
    worker = start(*command)
    processes.until_begun(20, 1)
    worker.kill()
    worker.wait()
    held.unlink()
    assert (hptune.load(file).confirmation, hptune.load(file).reruns_to_go) == (None, 4)
    assert f"--trial {numbers[0.9]} --to" in invoke(*command, "--workers", 2).stdout

    after = hptune.load(file)
    assert (after.confirmation.winner, after.confirmation.against_defaults) == (numbers[0.9], "better")
    for entry, x in zip((*after.confirmation.finalists, after.confirmation.defaults), (0.5, 0.9, 0.1), strict=True):
        assert (entry.number, entry.scores) == (
            numbers[x],
            pytest.approx([x + seed * x**2 / 100 for seed in (1, 2, 3)]),
        )
    assert (after.best, after.counts, len(after.study.trials)) == (before.best, before.counts, 4)
    assert [each["name"] for each in studies_of(Target.of(file).storage)] == ["study"]
    # The search's 8 epochs, 18 for the reruns, and again the one that was killed.
    assert len(processes.epochs_begun()) == 27
    assert len(confirm(Target.of(file), 2, 4, 1).confirmation.seeds) == 4
    assert len(processes.epochs_begun()) == 33

    delete(Target.of(file))
    assert not Path("runs/study").exists()


def test_a_study_without_a_winner_has_nothing_to_confirm(join):
    join(file := processes.quick_study())
    with pytest.raises(hptune.InputError, match="no winner yet"):
        confirm(Target.of(file), 3, 5, 1)


@pytest.mark.slow
def test_code_that_ignores_the_seed_confirms_nothing_and_is_told_why():
    params = {"epochs": 1, "x": {"choices": [0.1, 0.9], "default": 0.1}}
    file = processes.quick_study(params=params, code="def objective(params): return params['x']")
    hptune.run(file, progress=False)
    printed = invoke("confirm", file, "--seeds", 3).stdout
    assert "Nothing is confirmed" in printed and "`trial.seed`" in printed
    assert not [claim for claim in ("Better", "winner", "Settings to reuse") if claim in printed]
    confirmation = hptune.load(file).confirmation
    assert (confirmation.winner, confirmation.params, confirmation.against_defaults) == (None, None, None)

import itertools

import numpy as np
import pytest
import torch

from hptune.core.errors import Damaged
from hptune.core.protocols import RunConfig
from hptune.training.plan import Plan
from tests import tiny


def sampler(counts, asked):
    def sample(epoch):
        asked.append(epoch)
        return [np.array([100 * epoch + batch]) for batch in range(counts[epoch])]

    return sample


def test_an_epoch_is_sampled_once_and_only_when_training_reaches_it():
    asked = []
    plan = Plan(sampler([4] * 25, asked), 25, 1, 1)
    assert (len(plan), asked) == (100, [0])
    for step in range(78, 84):
        plan.batches(step)
    assert asked == [0, 19, 20]


@pytest.mark.parametrize("batches_per_step", [1, 2, 3])
def test_every_batch_trains_in_its_epoch_when_epochs_differ_in_length(batches_per_step):
    counts = [7, 9, 5, 7, 2, 20]
    plan = Plan(sampler(counts, []), len(counts), batches_per_step, 1)
    steps = -(-7 // batches_per_step)
    assert plan.evaluate_after == [steps * epoch for epoch in range(1, 7)]
    for epoch, count in enumerate(counts):
        rows = np.concatenate([np.concatenate(plan.batches(epoch * steps + step)) for step in range(steps)])
        assert set(rows) == set(range(100 * epoch, 100 * epoch + count))
        assert len(rows) == max(count, steps)


def edit_checkpoint(folder, *removed, **replaced):
    state = torch.load(folder / "training.pt")
    torch.save({key: value for key, value in (state | replaced).items() if key not in removed}, folder / "training.pt")


@pytest.mark.parametrize("removed", [(), ("epoch_steps", "view")], ids=["with epoch lengths", "without"])
@pytest.mark.parametrize("pause", [2, 9], ids=["before an evaluation", "after one"])
def test_a_checkpoint_resumes_only_under_the_plan_that_it_was_made_with(tiny_model, tmp_path, removed, pause):
    task = tiny.task(tiny.study(tiny_model, "classes", task="classification"))
    settings = task.study.space.defaults()
    events = (paused := task.start(RunConfig(settings, 0))).events()
    list(itertools.islice(events, pause))
    paused.save_checkpoint(tmp_path)
    rest = list(events)
    edit_checkpoint(tmp_path, *removed)
    with pytest.raises(Damaged, match="another number of steps"):
        task.start(RunConfig(settings | {"batch_size": 6}, 0, paused.facts)).restore(tmp_path)
    resumed = task.start(RunConfig(settings, 0, paused.facts))
    resumed.restore(tmp_path)
    assert list(resumed.events()) == rest


def test_a_checkpoint_whose_epochs_differ_in_length_is_not_resumed(tiny_model, tmp_path):
    run = tiny.training(tiny.study(tiny_model, "classes", {"epochs": 3}, task="classification"))
    run.save_checkpoint(tmp_path)
    edit_checkpoint(tmp_path, epoch_steps=[6, 5, 7])
    with pytest.raises(Damaged, match="another number of steps"):
        run.restore(tmp_path)
    edit_checkpoint(tmp_path, "epoch_steps", progress={"steps": 11, "evaluations": 2})
    with pytest.raises(Damaged, match="another number of steps"):
        run.restore(tmp_path)

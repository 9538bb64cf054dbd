"""A run with a view of the study's rows equals a run of a study whose files hold those rows."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from hptune.core.errors import Damaged, InputError
from hptune.core.events import Evaluated, Step
from hptune.core.protocols import DataView, RunConfig
from hptune.storage.artifacts import ArtifactStore, TrialArtifacts
from hptune.worker.messages import Train
from hptune.worker.trainer import Trainer
from tests import tiny


def view_of(trained, scored):
    return DataView(np.packbits(trained).tobytes(), np.packbits(scored).tobytes())


POOLED, BOUNDARY = np.arange(30), 18
FOLD = view_of(POOLED % 5 > 1, POOLED % 5 <= 1)
REFIT = view_of(POOLED >= 0, POOLED < 0)
CODE = """
import json, torch
def points(split):
    return [(torch.tensor([row["score"], len(row["text"])]), torch.tensor([row["score"]])) for row in read(split)]
def read(split):
    return [json.loads(line) for line in open(f"{split}.jsonl")]
def model():
    return torch.nn.Linear(2, 1)
"""
PROBE = {"head": "probe", "freeze": 1}
CASES = {
    "classification": ("bert", "classes", PROBE),
    "token_classification": ("bert", "tags", PROBE),
    "multitask": ("gpt2", "classes", {}),
    "embedding": ("bert", "pairs", {"freeze": 1, "hard_negatives": 1}),
    "causal_lm": ("gpt2", "generated", {"freeze": 1}),
    "seq2seq": ("t5", "generated", {}),
    "torch": (None, "scored", {"model": "own.py:model", "loss": "MSELoss"}),
}


def pooled(shape):
    if shape != "tags":
        return tiny.rows(shape, len(POOLED))
    sentences = [row["text"].split() for row in tiny.rows("texts", len(POOLED))]
    return [{"tokens": words, "tags": ["B-X" if word < "c" else "O" for word in words]} for words in sentences]


def task_on(models, name, train, validation):
    kind, _, params = CASES[name]
    for split, rows in (("train", train), ("validation", validation)):
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("own.py").write_text(CODE)
    data = {split: f"{split}.jsonl" if kind else "own.py:points" for split in ("train", "validation")}
    params = {"model": kind and models(kind), "epochs": 2, "lr": 0.01, "batch_size": 8, **params}
    return tiny.task({"task": name, "data": data, "params": params, "precision": "fp32", "device": "cpu"})


def config(task, view=None):
    return pickle.loads(pickle.dumps(RunConfig(task.study.space.defaults(), 0, view=view)))


def events(task, view=None):
    return list(task.start(config(task, view)).events())


@pytest.mark.parametrize("name", CASES)
def test_a_fold_and_a_refit_equal_studies_of_their_rows_whatever_ran_before(models, name):
    rows = pooled(CASES[name][1])
    task = task_on(models, name, rows[:BOUNDARY], rows[BOUNDARY:])
    own, fold, refit = events(task), events(task, FOLD), events(task, REFIT)
    assert events(task) == own != fold
    untuned = task.score(config(task, FOLD), None, "validation")

    trained, scored = ([row for n, row in enumerate(rows) if (n % 5 > 1) == trains] for trains in (True, False))
    of_fold = task_on(models, name, trained, scored)
    assert fold == events(of_fold)
    assert untuned == of_fold.score(config(of_fold), None, "validation")

    # Only a validation split that holds every training row leaves them all in training.
    of_all = events(task_on(models, name, rows, rows))
    assert [event for event in refit if isinstance(event, Step)] == [e for e in of_all if isinstance(e, Step)]
    assert "train_loss" in refit[-1].metrics and all(metric.startswith("train_") for metric in refit[-1].metrics)


def test_a_refit_keeps_its_last_model(models):
    task = task_on(models, "torch", pooled("scored")[:BOUNDARY], pooled("scored")[BOUNDARY:])
    request = Train(config(task, REFIT), TrialArtifacts(ArtifactStore((str(Path.cwd()),)), "trial"))
    *_, last, _ = Trainer(task, task.study.goals).train(request)
    assert isinstance(last, Evaluated) and last.evaluation.last and last.model


def test_a_checkpoint_resumes_only_on_its_own_rows(models):
    task = task_on(models, "torch", pooled("scored")[:BOUNDARY], pooled("scored")[BOUNDARY:])
    paused = task.start(config(task, FOLD))
    seen = list(itertools.islice(paused.events(), 2))
    paused.save_checkpoint(Path())
    # The study's own training split is as long as the fold's.
    with pytest.raises(Damaged, match="other rows"):
        task.start(config(task)).restore(Path())
    resumed = task.start(config(task, FOLD))
    resumed.restore(Path())
    assert [*seen, *resumed.events()] == events(task, FOLD)


def test_rows_of_two_shapes_are_not_mixed(models):
    task = task_on(models, "embedding", pooled("pairs")[:BOUNDARY], pooled("scored")[BOUNDARY:])
    with pytest.raises(InputError, match="cannot be mixed"):
        task.start(config(task, FOLD))

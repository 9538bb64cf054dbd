from pathlib import Path

import pytest
import torch

from hptune.core.errors import Damaged
from tests import tiny

CODE = """
import collections, copy, enum, os, numpy as np, torch
from torch import nn

calls = []
def points():
    inputs = torch.randn(24, 2)
    return inputs, inputs @ torch.tensor([[2.0], [-3.0]])

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)
        self.setup()

    def forward(self, inputs):
        calls.append(self.training)
        if self.training:
            self.update(inputs)
        return self.net(inputs) + self.shift(inputs)

    def setup(self): pass
    def update(self, inputs): pass
    def shift(self, inputs): return 0

class Ema(Base):
    def setup(self): self.ema = copy.deepcopy(self.net).requires_grad_(False)
    def update(self, inputs):
        for average, weight in zip(self.ema.parameters(), self.net.parameters()):
            average.data.lerp_(weight.data, 0.3)
    def shift(self, inputs): return self.ema(inputs)

class LazyEma(Ema):
    def setup(self): self.ema = None
    def update(self, inputs):
        if self.ema is None:
            Ema.setup(self)
        super().update(inputs)

class Buffers(Base):
    def setup(self):
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.register_buffer("queue", torch.zeros(0))
    def update(self, inputs):
        self.total += inputs.mean()
        self.queue = torch.cat([self.queue, inputs.mean(0)])
    def shift(self, inputs): return self.total + self.queue.sum()

class Attributes(Base):
    def setup(self):
        self.steps, self.start, self.history = 0, self.net.bias.data, collections.deque(maxlen=2)
        self.stats = {"mean": np.zeros(2), "last": np.float32(0)}
        self.noise, self.dice = torch.Generator().manual_seed(1), np.random.default_rng(1)
    def update(self, inputs):
        self.steps += 1
        self.start = self.start * 0.9
        self.history.append(inputs.mean())
        self.stats["mean"] += inputs.mean(0).numpy()
        self.stats["last"] += np.float32(0.1)
        self.drawn = torch.rand((), generator=self.noise) + self.dice.random() + getattr(self, "drawn", 0)
    def shift(self, inputs):
        numbers = 0.1 * self.steps + float(self.stats["mean"].sum() + self.stats["last"])
        return numbers + self.start + sum(self.history) + self.drawn

class Shared(Base):
    def setup(self):
        self.sums, self.history = np.zeros(3), collections.deque()
        self.last_two, self.push = self.sums[1:], self.history.append
    def update(self, inputs):
        self.last_two += inputs.mean(0).numpy()
        self.push(0.1)
    def shift(self, inputs): return float(self.sums.sum()) + sum(self.history)

class Rebound(Base):
    def setup(self):
        self.rates = [1.0, 2.0]
        self.initial = {"rates": self.rates}
    def update(self, inputs): self.rates = [0.9 * rate for rate in self.rates]
    def shift(self, inputs): return self.rates[0] + self.initial["rates"][0]

class Extra(Base):
    def setup(self): self.counter = iter(range(1000))
    def update(self, inputs): next(self.counter)
    def shift(self, inputs): return 0.1 * self.get_extra_state()["count"]
    def get_extra_state(self): return {"count": 1000 - self.counter.__length_hint__()}
    def set_extra_state(self, state): self.counter = iter(range(state["count"], 1000))

Phase = enum.Enum("Phase", "EARLY LATE")
class Phases(Base):
    def setup(self): self.steps, self.phase = 0, Phase.EARLY
    def update(self, inputs):
        self.steps += 1
        if self.steps == 2:
            self.phase = Phase.LATE
    def shift(self, inputs): return self.phase.value

class Backbone(Ema):
    def setup(self):
        super().setup()
        self.backbone, self.table = nn.Linear(500, 500).requires_grad_(False), torch.randn(500, 500)

class Unseeded(Base):
    def setup(self): self.projection = nn.Parameter(torch.tensor(list(os.urandom(16))), requires_grad=False)

class Late(Base):
    def setup(self):
        self.register_buffer("steps", torch.zeros(()))
        self.scale = 0
    def update(self, inputs):
        self.steps += 1
        self.scale += int(self.steps > 33)

class Annealed:
    steps = 0
    def __call__(self, outputs, targets):
        self.steps += outputs.requires_grad
        return (outputs - targets).square().mean() / (1 + self.steps)

class AnnealedModule(Annealed, nn.Module): pass
annealed = AnnealedModule()

class Growing:
    steps = 0
    def __call__(self, model):
        self.steps += 1
        return self.steps * model.net.weight.square().sum()

class Plugin:
    columns, metrics = ("text", "label"), {"size": "minimize"}
    def build(self, params, rows):
        model = nn.Linear(1, 1)
        self.teacher = copy.deepcopy(model)
        return model
    def loss(self, model, rows):
        self.teacher.bias.data.lerp_(model.bias.data, 0.5)
        return model(torch.ones(1)).square()
    def evaluate(self, model, rows): return {"size": self.teacher.bias.item()}
"""
OPTIMIZATION_KEYS = ("optimizer", "scaler", "plateau", "progress", "most_rows", "random")


@pytest.fixture(autouse=True)
def _code(child_in_process):
    Path("stateful.py").write_text(CODE)


def study(model="Base", **params):
    fixed = {"model": f"stateful.py:{model}", "loss": "MSELoss", "epochs": 3, "lr": 0.05, "batch_size": 8, **params}
    data = dict.fromkeys(("train", "validation"), "stateful.py:points")
    return {"task": "torch", "data": data, "params": fixed, "precision": "fp32"}


def resume_twice(values, pauses=(4, 2), only_weights=False):
    """Returns the events of a run that is paused after these numbers of events, and its notices."""
    run, seen, notices = tiny.training(values), [], []
    for count in pauses:
        events = run.events()
        seen += [next(events) for _ in range(count)]
        run.save_checkpoint(Path())
        if only_weights:
            state, only_weights = torch.load("training.pt"), False
            kept = {*run.adaptation.trained, *dict(run.learner.module.named_buffers())}
            weights = {name: tensor for name, tensor in run.learner.module.state_dict().items() if name in kept}
            torch.save({"weights": weights} | {key: state[key] for key in OPTIMIZATION_KEYS}, "training.pt")
        run = tiny.training(values)
        run.restore(Path())
        notices += run.notices
    return [*seen, *run.events()], notices


@pytest.mark.parametrize(
    "values",
    [
        *map(study, ("Ema", "LazyEma", "Buffers", "Attributes", "Shared", "Rebound", "Extra")),
        study(loss="stateful.py:Annealed"),
        study(loss="stateful.py:annealed"),
        study(regularizer="stateful.py:Growing"),
    ],
    ids=["ema", "lazy ema", "buffers", "attributes", "shared", "rebound", "extra", "loss", "object", "regularizer"],
)
def test_state_that_changes_without_gradients_survives_a_pause(values):
    assert resume_twice(values) == (list(tiny.training(values).events()), [])


def test_state_in_a_task_class_survives_a_pause():
    data = {"train": tiny.write_csv("rows.csv", tiny.rows("classes", 30))}
    values = {"task": "stateful.py:Plugin", "data": data, "params": {"epochs": 3, "batch_size": 8, "lr": 0.1}}
    assert resume_twice(values) == (list(tiny.training(values).events()), [])


@pytest.mark.parametrize(
    ("model", "only_weights", "missing"), [("Phases", False, "model.phase"), ("Ema", True, "model.ema.weight")]
)
def test_state_that_a_checkpoint_lacks_is_made_again_with_a_notice(model, only_weights, missing):
    events, notices = resume_twice(study(model), only_weights=only_weights)
    assert events == list(tiny.training(study(model)).events())
    assert missing in notices[0]


def test_a_checkpoint_of_weights_alone_that_lacks_nothing_resumes_without_a_notice():
    assert resume_twice(study(), only_weights=True) == (list(tiny.training(study()).events()), [])


def test_state_that_first_changes_late_is_made_again_for_a_checkpoint_of_weights_alone():
    values = study("Late", batch_size=1, epochs=2)
    events, notices = resume_twice(values, pauses=(40,), only_weights=True)
    assert events == list(tiny.training(values).events())
    assert "model.scale" in notices[0]


def test_a_checkpoint_leaves_out_what_has_not_changed():
    resume_twice(study("Backbone"))
    assert Path("training.pt").stat().st_size < 50_000


def test_a_frozen_weight_that_is_built_differently_is_not_resumed_on():
    with pytest.raises(Damaged, match=r"model\.projection"):
        resume_twice(study("Unseeded"))


def test_extra_state_is_exported_and_loaded():
    _, recorded = tiny.trained(study("Extra"))
    assert tiny.scores(study("Extra"), "model")["loss"] == recorded["loss"]

"""What hptune does about devices and precisions that this machine may not have, which are simulated."""

import itertools

import psutil
import pytest
import torch
from torch.nn import functional

import hptune
from hptune.core import descendants
from hptune.core.errors import CannotResume, Diverged
from hptune.core.protocols import RunConfig
from hptune.training import devices, hardware
from hptune.training.fastpath.kernels import UnfusedAttentionDropout
from hptune.worker.local import worker_environments
from tests import tiny


@pytest.fixture(autouse=True)
def _no_remembered_devices():
    yield
    devices.unused_gpu_warning.cache_clear()


@pytest.mark.skipif(devices.best_device() != "cpu", reason="it needs a torch that cannot use a GPU")
@pytest.mark.parametrize(
    ("visible", "device", "warns"), [("0", "auto", True), ("", "auto", False), ("0", "cpu", False)]
)
def test_a_gpu_that_torch_cannot_use_is_named(tiny_model, monkeypatch, visible, device, warns):
    devices.unused_gpu_warning.cache_clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    notices = " ".join(tiny.training({**tiny.study(tiny_model), "device": device}).notices)
    assert ("has a GPU that torch cannot use" in notices) == warns


def test_a_gpu_that_is_available_but_fails_is_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "device_problem", lambda name: "no kernel image")
    assert devices.best_device() == "cpu"


def test_a_run_says_its_device_and_precision(tiny_model, warm_child):
    file = tiny.save(tiny.study(tiny_model, params={"epochs": 1}, search={"trials": 1}))
    assert tiny.invoke("run", file).stderr.count("Training on the CPU with 1 thread, in fp32.") == 1


@pytest.mark.parametrize(("precision", "inside"), [("bf16", "tf32"), ("fp16", "tf32"), ("fp32", None)])
def test_a_gpu_evaluates_in_tf32_unless_the_study_asks_for_fp32(precision, inside):
    before = torch.backends.cuda.matmul.fp32_precision
    with hardware.Hardware(torch.device("cuda"), precision).using_tf32():
        assert torch.backends.cuda.matmul.fp32_precision == (inside or before)
    assert torch.backends.cuda.matmul.fp32_precision == before


@pytest.fixture
def fp16_by_default(monkeypatch):
    monkeypatch.setattr(hardware, "fastest_precision", lambda _: "fp16")


def large_activations(tiny_model):
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(tiny_model)
    model.encoder.layer[0].intermediate.dense.weight.data *= 1e6
    model.save_pretrained("large")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained("large")
    return {**tiny.study("./large", params={"epochs": 1}), "precision": "auto"}


@pytest.mark.usefixtures("fp16_by_default")
def test_a_model_that_overflows_in_fp16_goes_on_in_fp32_and_so_do_later_trials(tiny_model):
    task = tiny.task(large_activations(tiny_model))
    settings = task.study.space.defaults()
    with pytest.raises(CannotResume, match="overflowed in fp16"):
        list(task.start(RunConfig(settings, 0)).events())
    for lr in (settings["lr"], 1e-3):
        run = task.start(RunConfig({**settings, "lr": lr}, 0))
        assert (run.facts["precision"], list(run.events())[-1].last) == ("fp32", True)


def test_a_loss_that_diverges_in_fp32_fails_its_trial(tiny_model):
    with pytest.raises(Diverged):
        list(tiny.training(tiny.study(tiny_model, params={"lr": 1e30, "warmup_ratio": 0})).events())


def test_a_trial_moves_from_fp16_to_a_cpu(tiny_model, tmp_path, monkeypatch):
    values = {**tiny.study(tiny_model), "precision": "auto"}
    with monkeypatch.context() as gpu:
        gpu.setattr(hardware, "fastest_precision", lambda _: "fp16")
        paused = tiny.training(values)
        list(itertools.islice(paused.events(), 3))
        paused.save_checkpoint(tmp_path)
    task = tiny.task(values)
    resumed = task.start(RunConfig(task.study.space.defaults(), 0, {**paused.facts, "device": "cuda:0"}))
    resumed.restore(tmp_path)
    assert (next(resumed.events()).number, resumed.facts["precision"] != "fp16") == (4, True)
    assert "It began on cuda in fp16" in " ".join(resumed.notices)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.tensor([[True, True, False]])}])
def test_unfused_attention_dropout_is_torchs_own(options):
    query, key, value = torch.randn(3, 2, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    expected = functional.scaled_dot_product_attention(query, key, value, dropout_p=0.5, scale=0.3, **options)
    torch.manual_seed(0)
    with UnfusedAttentionDropout(), torch.nn.attention.sdpa_kernel([]):
        found = functional.scaled_dot_product_attention(query, key, value, dropout_p=0.5, scale=0.3, **options)
    torch.testing.assert_close(found, expected)


def test_a_process_whose_environment_cannot_be_read_is_passed_over(monkeypatch):
    asked = []

    def environ(process):
        asked.append(process.pid)
        raise SystemError

    monkeypatch.setattr(psutil.Process, "environ", environ)
    descendants.kill_marked("NAME", "value")
    assert asked


def test_workers_get_several_gpus_of_their_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,4,5,6")
    assert [share["CUDA_VISIBLE_DEVICES"] for share in worker_environments(2, "auto", 2)] == ["0,1", "4,5"]


@pytest.mark.slow
def test_one_workers_code_sees_its_gpus_and_too_few_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")

    def objective(params):
        import os

        return int(os.environ["CUDA_VISIBLE_DEVICES"].replace(",", ""))

    study = {
        "task": "function",
        "objective": objective,
        "direction": "maximize",
        "params": {"x": 1},
        "search": {"trials": 1},
    }
    with pytest.raises(hptune.InputError, match="the 3 GPUs here have room for 1 of the 2 workers"):
        hptune.run(study, workers=2, gpus_per_worker=2)
    assert hptune.run(study, gpus_per_worker=2).best.value == 35

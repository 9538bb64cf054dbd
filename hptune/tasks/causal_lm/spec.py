"""The columns, parameters and metrics of the causal_lm task."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from hptune.config.parameters import Parameter, only_when
from hptune.config.paths import model_folder
from hptune.config.space import Settings, Space
from hptune.config.study import Study
from hptune.core.errors import BadParameter, Problem
from hptune.core.metrics import Direction, Goals, Metric
from hptune.data.shapes import DataTraits, Shape
from hptune.models.text_generation.parameters import GENERATION_PARAMETERS, TEXT_METRICS, postprocess_problems
from hptune.tasks.base import LOOP_COMPONENTS, Recommendation, TaskSpec, TokenLengths, TokenLimits
from hptune.tasks.causal_lm.card import card_example
from hptune.training.parameters import LOOP_PARAMETERS, MODEL, TRANSFORMER_PARAMETERS, Problems

if TYPE_CHECKING:
    from hptune.data.model_inputs import ModelInputs
    from hptune.models.truncation import ModelFiles, TokenCounter

BYTES = "bytes"
PRESETS = {
    "gpt-nano": {"n_layer": 3, "n_head": 3, "n_embd": 48},
    "gpt-micro": {"n_layer": 4, "n_head": 4, "n_embd": 128},
    "gpt-mini": {"n_layer": 6, "n_head": 6, "n_embd": 192},
    "gopher-44m": {"n_layer": 8, "n_head": 16, "n_embd": 512},
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768},
}
"""The sizes and their names are minGPT's."""
_INSTRUCTION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOOL_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
"""SmolLM2's template leaves out tools and calls."""


def from_scratch(settings: Mapping[str, Any]) -> bool:
    model = str(settings.get("model"))
    return settings.get("pretrained") is False or (model in PRESETS and model != "gpt2")


def is_running_text(shape: Shape) -> bool:
    return shape.texts == ("text",)


class CausalLM(TaskSpec):
    def recommend(self, data: DataTraits, goals: Goals, written: Mapping[str, Any]) -> Recommendation:
        recommended = super().recommend(data, goals, written)
        if "messages" in data.shape.texts:
            recommended.values["chat_template"] = True
        if is_running_text(data.shape) or "pretrained" in written or from_scratch(written):
            return recommended
        recommended.values["model"] = _TOOL_MODEL if data.uses_tools else _INSTRUCTION_MODEL
        # A rate or frozen layers that the file gives are meant for training the model's own weights.
        if written.keys() & {"adaptation", "freeze", "lr"} or not isinstance(written.get("model", ""), str):
            return recommended
        searched = {"lora.r": {"choices": [8, 16, 32]}, "lr": {"low": 1e-4, "high": 2e-3, "log": True}}
        return Recommendation(recommended.values | {"adaptation": "lora", "epochs": 2}, searched)

    def model_defaults(self, settings: Settings, data: DataTraits, folder: Path) -> Settings:
        from hptune.models.truncation import ModelFiles

        if "source" not in data.shape.texts or from_scratch(settings):
            return {}
        # If the model's files are out of reach, loading it says why.
        with suppress(Exception):
            if settings["model"] == _INSTRUCTION_MODEL or ModelFiles(settings["model"], folder).has_chat_template():
                return {"chat_template": True}
        return {}

    def model_notices(self, files: "ModelFiles", settings: Settings, shape: Shape) -> list[str]:
        # A study that sets `chat_template` has made its choice.
        if not is_running_text(shape) or "chat_template" in settings or not files.has_chat_template():
            return []
        unused = f"{settings['model']} has a chat template, but running text is trained without it"
        fix = "For a chat model, train on conversations. `chat_template: false` turns this notice off."
        return [f"{unused}, so the export is tuned for plain text. {fix}"]

    def switched_off(self, settings: Settings) -> Settings:
        return {"chat_template": False}

    def metrics(self, data: DataTraits) -> Mapping[str, Direction]:
        text_metrics = () if is_running_text(data.held_out) else TEXT_METRICS
        return {
            "loss": "minimize",
            "perplexity": "minimize",
            **dict.fromkeys(("token_accuracy", *text_metrics), "maximize"),
        }

    def problems(self, space: Space, data: DataTraits, metric: Metric) -> Problems:
        yield from super().problems(space, data, metric)
        yield from postprocess_problems(space, metric)
        for settings in space.cases("chat_template"):
            texts = {*data.shape.texts, *data.held_out.texts}
            if settings.get("chat_template") and texts == {"text"}:
                cause = "has no effect on running text, which has no turns."
                yield BadParameter("chat_template", cause, "Remove it, or train on conversations.")
            if "messages" in texts and not settings.get("chat_template"):
                cause = "must be true for conversations, which have no form without a template."
                fix = "Set it to true. To leave out a system column instead, add `system: null` to data.columns."
                yield BadParameter("chat_template", cause, fix)
        for settings in space.cases("model", "pretrained", "tokenizer", "dropout"):
            model, model_keys = settings["model"], [key for key in settings if key.startswith("model.")]
            if from_scratch(settings) and settings.get("pretrained"):
                yield BadParameter("pretrained", f"is true, but {model} is a size, which has no weights.", "Remove it.")
            for key in model_keys:
                if "drop" in key and settings.get("dropout") is not None:
                    yield BadParameter(key, "is also set by dropout, which sets every rate.", "Keep one.")
            for key in [*model_keys, "tokenizer"]:
                if key in settings and not from_scratch(settings):
                    fix = only_when(key, "model", "gpt-nano") if space.varies("model") else "Add `pretrained: false`."
                    yield BadParameter(key, f"cannot change {model}, whose weights are trained already.", fix)

    def study_problems(self, study: Study) -> Iterator[Problem]:
        """Finds the settings of generation that would change nothing, or would depend on a batch's padding."""
        may_generate = study.compares_by(*TEXT_METRICS) or study.user_metrics
        for name in dict.fromkeys(branch.name for branch in study.space.branches):
            if name in ("generation.max_length", "generation.min_length"):
                fix = f"Use {name.replace('length', 'new_tokens')}."
                yield study.locate(BadParameter(name, "counts the prompt's tokens too.", fix))
            elif not may_generate and (
                name == "postprocess" or (name.startswith("generation.") and study.space.varies(name))
            ):
                cause = "changes no score, because no metric of this study reads generated text."
                yield study.locate(BadParameter(name, cause, "Use a metric such as chrf, or remove it."))

    def extra_identity(self, study: Study) -> dict[str, Any]:
        """The digest of a model's folder leaves out its chat template."""
        cases = [case for case in study.space.cases("model", "tokenizer", "chat_template") if case.get("chat_template")]
        folders = [model_folder(case.get("tokenizer") or case["model"], study.folder) for case in cases]
        files = [file for folder in folders if folder for file in folder.glob("chat_template.jinja")]
        digests = sorted({xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files})
        return {"the digest of the chat template": digests} if digests else {}

    def prediction_roles(self, inputs: "ModelInputs") -> list[tuple[str, ...]]:
        """A chat model answers a conversation, or a single message."""
        if not inputs.chat_template:
            return super().prediction_roles(inputs)
        return [("messages",), ("source",)] if "messages" in inputs.texts else [("source",), ("messages",)]

    def trains_from_scratch(self, settings: Settings) -> bool:
        return from_scratch(settings)


class _PromptLimits(TokenLimits):
    def apply(self, settings: Settings, shape: Shape) -> bool:
        # Running text is split into blocks, which loses nothing.
        return not (is_running_text(shape) or from_scratch(settings))

    def lengths(self, counter: "TokenCounter", texts: Mapping[str, list[str]]) -> TokenLengths:
        from hptune.tasks.causal_lm.lengths import row_lengths

        return {"max_length": row_lengths(counter, texts)}


CAUSAL_LM = CausalLM(
    name="causal_lm",
    implementation="hptune.tasks.causal_lm.learner:CausalLMTask",
    predictor="hptune.tasks.causal_lm.predictor:CausalLMPredictor",
    card_example=card_example,
    shapes=(
        Shape("texts", ("text",)),
        Shape("prompts and completions", ("source", "target")),
        Shape("conversations", ("messages",), optional=("system", "tools")),
        Shape("plain text", ("text",), source="text"),
    ),
    parameters={
        "tokenizer": Parameter(
            str,
            changes_tokens=True,
            help="For a model trained from scratch: a name, a folder or `bytes`. By default the model's, or `bytes`.",
        ),
        "model": replace(
            MODEL,
            default="distilbert/distilgpt2",
            help=f"A name on the Hub, a folder, or a size to train from scratch: {', '.join(PRESETS)}. "
            f"For prompts and conversations the default is {_INSTRUCTION_MODEL}, or with tools {_TOOL_MODEL}.",
        ),
        "pretrained": Parameter(bool, changes_tokens=True, help="False trains `model` from random weights."),
        "chat_template": Parameter(
            bool,
            changes_tokens=True,
            needs_libraries=True,
            help="True trains sources and targets as user and assistant turns, through the model's chat template. "
            "Conversations always are. By default true for a model that has one.",
        ),
        **LOOP_PARAMETERS,
        "lr": LOOP_PARAMETERS["lr"].with_default(5e-5),
        "batch_size": LOOP_PARAMETERS["batch_size"].with_default(8),
        **GENERATION_PARAMETERS,
        **TRANSFORMER_PARAMETERS,
    },
    token_limits=_PromptLimits(),
    demo="hptune.tasks.causal_lm.demo",
    has_init=True,
    components=(*LOOP_COMPONENTS, "model", "generation"),
)

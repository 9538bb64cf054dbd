"""The example in a model card: Python that runs an export without hptune, and gives what `predict` gives."""

import functools
import json
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hptune.core.facts import RunFacts
from hptune.core.files import ADAPTER_CONFIG, is_adapter
from hptune.core.objects import is_in_memory
from hptune.data.model_inputs import ModelInputs

_SAMPLES = ("Your text goes here.", "The other text goes here.")
_NEW_TOKENS = 256
"""What `predict` allows a model whose study set no limit."""
_SIMILARITIES = {
    "cosine": "first @ second / np.linalg.norm(first) / np.linalg.norm(second)",
    "dot": "first @ second",
    "dot_product": "first @ second",
    "euclidean": "-np.linalg.norm(first - second)",
    "manhattan": "-np.abs(first - second).sum()",
}
_STANDARD_MODULES = {"json": "json.load(", "os": "os.path.expandvars("}
_IMPORTABLE = re.compile(r"((?!.*:-).+\.py|[\w.]+):[\w.]+")
"""A variable may stand for a file's folder, but not for its name or the function's."""

Lines = Iterator[str]


@dataclass(frozen=True)
class Example:
    """Every text of the user's enters the code through `repr`."""

    folder: Path
    """Where the export's files are."""
    name: str
    """What the export's folder will be called."""
    inputs: ModelInputs | None
    facts: RunFacts
    trust_remote_code: bool = False
    module: str | None = None
    """The reference to the user's code that builds the model, if it does."""
    hides_values: bool = False
    """Whether variables gave some of the study's settings. The code then reads them from the export's files."""
    hides_columns: bool = False
    """Whether variables gave its template or its columns."""

    def markdown(self) -> str | None:
        """None for files that only the user's own code can load."""
        if not (lines := list(self._lines())):
            return None
        lines += [f"import {name}" for name, use in _STANDARD_MODULES.items() if any(use in line for line in lines)]
        imports = sorted({line for line in lines if line.startswith(("import ", "from "))}, key=lambda i: (i < "i", i))
        code = [*imports, "", f"folder = {self.name!r}  # Where this card is.", *(n for n in lines if n not in imports)]
        return "\n".join(["```python", *code, "```"])

    def _lines(self) -> Lines:
        if self.module:
            yield from self._own_module(self.module)
        elif self.inputs:
            write = {
                "embedding": self._embedding,
                "token_classification": self._tagger,
                "causal_lm": self._language_model,
                "seq2seq": self._seq2seq,
            }.get(self.inputs.task, self._classifier)
            yield from write(self.inputs)
            yield "print(prediction)"
        elif self._is_stock_model and re.fullmatch(
            r"[A-Z]\w+", name := "".join(self._config.get("architectures") or ())
        ):
            yield from self._model(name)

    @property
    def _is_onnx(self) -> bool:
        return (self.folder / "model.onnx").is_file()

    @property
    def _is_stock_model(self) -> bool:
        """Whether transformers saved it, as a Trainer in the user's own code does."""
        return not self._is_onnx and "transformers_version" in self._config and "auto_map" not in self._config

    @property
    def _trust(self) -> str:
        return ", trust_remote_code=True" if self.trust_remote_code else ""

    @property
    def _config(self) -> dict[str, Any]:
        return self._json("config.json") or self._json("model_config.json")

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _setting(self, file: str, *keys: str) -> str:
        """The code for a value in one of the export's JSON files."""
        if not self.hides_values:
            return repr(functools.reduce(operator.getitem, keys, self._json(file)))
        return f'json.load(open(f"{{folder}}/{file}", "rb"))' + "".join(f"[{key!r}]" for key in keys)

    def _tokenizer(self) -> Lines:
        yield "from transformers import AutoTokenizer"
        yield f"tokenizer = AutoTokenizer.from_pretrained(folder{self._trust})"

    def _model(self, auto_class: str) -> Lines:
        if self._is_onnx:
            yield "import onnxruntime"
            yield 'session = onnxruntime.InferenceSession(f"{folder}/model.onnx")'
            return
        yield f"from transformers import {auto_class}"
        if not is_adapter(self.folder):
            yield f"model = {auto_class}.from_pretrained(folder{self._trust})"
            return
        adapter = self._json(ADAPTER_CONFIG)
        yield "from peft import PeftModel"
        yield "from transformers import AutoConfig"
        comment = "" if adapter["revision"] else "  # The base model's folder."
        yield f"base = {self._setting(ADAPTER_CONFIG, 'base_model_name_or_path')}{comment}"
        yield f'config = AutoConfig.from_pretrained(f"{{folder}}/model_config.json"{self._trust})'
        revision = f", revision={self._setting(ADAPTER_CONFIG, 'revision')}" if adapter["revision"] else ""
        yield f'options = dict(config=config, dtype="float32", ignore_mismatched_sizes=True{revision}{self._trust})'
        yield f"model = PeftModel.from_pretrained({auto_class}.from_pretrained(base, **options), folder)"
        yield "model = model.merge_and_unload()"
        if (self.folder / "generation_config.json").is_file():
            yield "from transformers import GenerationConfig"
            yield "model.generation_config = GenerationConfig.from_pretrained(folder)"

    def _output(self, arguments: str, variable: str) -> Lines:
        """Runs the model on one row."""
        yield f'inputs = tokenizer({arguments}, truncation=True, return_tensors="{"np" if self._is_onnx else "pt"}")'
        if self._is_onnx:
            yield f"{variable} = session.run(None, {{i.name: inputs[i.name] for i in session.get_inputs()}})[0][0]"
        else:
            yield f"{variable} = model(**inputs).logits[0].detach().numpy()"

    def _labels(self) -> Lines:
        if self._is_onnx:
            yield "from transformers import AutoConfig"
            yield f"labels = AutoConfig.from_pretrained(folder{self._trust}).id2label"
        else:
            yield "labels = model.config.id2label"

    def _classifier(self, inputs: ModelInputs) -> Lines:
        config = self._config
        yield from self._tokenizer()
        yield from self._model("AutoModelForSequenceClassification")
        yield from self._texts(inputs, inputs.texts)
        yield from self._output(", ".join(inputs.texts), "logits")
        if inputs.target == "score":
            output = "logits[0]"
            if config.get("problem_type") == "multi_label_classification":
                yield "import numpy as np"
                output = "1 / (1 + np.exp(-logits[0]))"
            if config.get("score_range"):
                file = "model_config.json" if is_adapter(self.folder) else "config.json"
                yield f"low, high = {self._setting(file, 'score_range')}"
                output = f"low + (high - low) * {output}"
            yield f"prediction = float({output})"
        elif inputs.labels == "class" and len(config.get("id2label", ())) == 1:
            yield f"prediction = {inputs.classes[-1]!r} if logits[0] > 0 else {inputs.classes[0]!r}"
        else:
            yield from self._labels()
            if inputs.labels == "set":
                yield "prediction = [labels[index] for index, logit in enumerate(logits) if logit > 0]"
            else:
                yield "prediction = labels[int(logits.argmax())]"

    def _tagger(self, inputs: ModelInputs) -> Lines:
        yield from self._tokenizer()
        yield from self._model("AutoModelForTokenClassification")
        if self._is_onnx:
            yield from ("", f"tokens = {_SAMPLES[0].replace('.', ' .').split()!r}")
            yield from self._output("tokens, is_split_into_words=True", "logits")
            yield from self._labels()
            yield "# A word has the tag of its first token."
            yield "words = inputs.word_ids()"
            yield "firsts = {word: words.index(word) for word in words if word is not None}"
            yield "prediction = [(tokens[word], labels[int(logits[at].argmax())]) for word, at in firsts.items()]"
            return
        options = "".join(f", {name}={value!r}" for name, value in self.facts.get("pipeline", {}).items())
        yield "from transformers import pipeline"
        without = "Without `stride`, the" if "stride" in options else "The"
        length = "`tokenizer.model_max_length`" if self.hides_values else self.facts["max_length"]
        yield f"# {without} pipeline ignores all but the first {length} tokens of a text."
        yield f'tagger = pipeline("token-classification", model, tokenizer=tokenizer{options})'
        yield from self._texts(inputs, ["text"])
        yield "prediction = tagger(text)"

    def _embedding(self, inputs: ModelInputs) -> Lines:
        config = self._json(file := "config_sentence_transformers.json")
        searches = "anchor" in inputs.texts
        names = ["query", "document"] if searches else ["text", "text_pair"]
        kinds = names if searches else [config.get("default_prompt_name")] * 2
        prompts = [
            (config.get("prompts") or {}).get(kind) and self._setting(file, "prompts", str(kind)) for kind in kinds
        ]
        if self._is_onnx:
            yield from self._tokenizer()
            yield from self._model("")
            yield from ("", "def embed(text):")
            yield from (f"    {line}" for line in [*self._output("text", "embedding"), "return embedding"])
        else:
            yield "from sentence_transformers import SentenceTransformer"
            if is_adapter(self.folder) and not self._json(ADAPTER_CONFIG)["revision"]:
                yield f"# base_model_name_or_path in {ADAPTER_CONFIG} must lead to the base model's folder."
            yield f"model = SentenceTransformer(folder{self._trust})"
        yield from self._texts(inputs, ["anchor", "positive"] if searches else names, names)
        for variable, name, prompt in zip(("first", "second"), names, prompts, strict=True):
            if self._is_onnx:
                yield f"{variable} = embed({f'{prompt} + ' if prompt else ''}{name})"
            else:
                method = f"encode_{name}" if searches else "encode"
                yield f"{variable} = model.{method}({name}{f', prompt={prompt}' if prompt else ''})"
        if self._is_onnx:
            yield "import numpy as np"
            yield f"prediction = float({_SIMILARITIES[config.get('similarity_fn_name') or 'cosine']})"
        else:
            yield "prediction = model.similarity(first, second).item()"

    def _language_model(self, inputs: ModelInputs) -> Lines:
        yield from self._tokenizer()
        yield from self._model("AutoModelForCausalLM")
        yield from self._texts(inputs, inputs.texts[:1], ["text"])
        generation = self._json("generation_config.json")
        if generation.get("max_new_tokens"):
            limit = self._setting("generation_config.json", "max_new_tokens")
        else:
            positions = self._config.get("max_position_embeddings") or self._config.get("n_positions") or 0
            limit = str(min(_NEW_TOKENS, positions // 2) if positions > 0 else _NEW_TOKENS)
        if inputs.chat_template:
            # The pipeline parses the reply, so a model's reasoning stays out of the answer.
            yield "from transformers import pipeline"
            yield 'chat = pipeline("text-generation", model, tokenizer=tokenizer, clean_up_tokenization_spaces=False)'
            options = f"max_new_tokens={limit}, do_sample={bool(generation.get('do_sample'))}"
            yield f'(reply,) = chat([{{"role": "user", "content": text}}], {options})'
            yield 'prediction = reply["generated_text"][-1]["content"]'
            return
        yield 'inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)'
        yield f"output = model.generate(**inputs, max_new_tokens={limit}, tokenizer=tokenizer)"
        yield 'prediction = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)'

    def _seq2seq(self, inputs: ModelInputs) -> Lines:
        yield from self._tokenizer()
        yield from self._model("AutoModelForSeq2SeqLM")
        yield from self._texts(inputs, ["source"])
        yield 'inputs = tokenizer(source, truncation=True, return_tensors="pt", return_token_type_ids=False)'
        yield "prediction = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"

    def _own_module(self, reference: str) -> Lines:
        source, _, name = reference.rpartition(":")
        description = self._json("model.json")
        yield "import torch"
        yield 'weights = torch.load(f"{folder}/model.pt", weights_only=True)'
        if "arguments" not in description or is_in_memory(reference) or not _IMPORTABLE.fullmatch(reference):
            yield f"# Build the model with {name!r} and the settings in model.json, then load these weights."
            return
        if source.endswith(".py"):
            yield "import runpy"
            path = f"os.path.expandvars({source!r})" if "${" in source else repr(source)
            yield f"build = runpy.run_path({path})[{name!r}]"
        else:
            yield f"from {source} import {name} as build"
        yield f"model = build(**{self._setting('model.json', 'arguments')})"
        yield "model.load_state_dict(weights)"
        yield "model.eval()"

    def _texts(self, inputs: ModelInputs, roles: list[str], variables: list[str] | None = None) -> Lines:
        """Makes each text as the study made it from a row."""
        # It loads pyarrow, which a study of the user's own code does without.
        from hptune.data.templates import TEMPLATE_COLUMN, pieces

        yield ""
        for role, variable, sample in zip(roles, variables or roles, _SAMPLES, strict=False):
            columns = inputs.columns.get(role)
            if self.hides_columns:
                yield f"{variable} = {sample!r}  # Made from a row as `data` in the study file says."
            elif columns == TEMPLATE_COLUMN and inputs.template:
                parts = pieces(inputs.template)
                yield f"row = { ({column: sample for _, column in parts if column is not None})!r}"
                terms = [repr(text) if column is None else f"row[{column!r}]" for text, column in parts if text]
                yield f"{variable} = {' + '.join(terms)}"
            elif isinstance(columns, list) and role != "positive":
                yield f"row = {dict.fromkeys(columns, sample)!r}"
                yield f'{variable} = "\\n\\n".join(cell for cell in row.values() if cell.strip())'
            else:
                yield f"{variable} = {sample!r}"

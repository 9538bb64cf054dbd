"""The example in the card of an embedding model."""

from hptune.core.files import ADAPTER_CONFIG, is_adapter
from hptune.data.model_inputs import ModelInputs
from hptune.models.card_code import CardCode, Lines

_SIMILARITIES = {
    "cosine": "first @ second / np.linalg.norm(first) / np.linalg.norm(second)",
    "dot": "first @ second",
    "dot_product": "first @ second",
    "euclidean": "-np.linalg.norm(first - second)",
    "manhattan": "-np.abs(first - second).sum()",
}


def card_example(code: CardCode, inputs: ModelInputs) -> Lines:
    config = code.read(file := "config_sentence_transformers.json")
    searches = "anchor" in inputs.texts
    names = ["query", "document"] if searches else ["text", "text_pair"]
    kinds = names if searches else [config.get("default_prompt_name")] * 2
    prompts = [(config.get("prompts") or {}).get(kind) and code.setting(file, "prompts", str(kind)) for kind in kinds]
    if code.is_onnx:
        yield from code.tokenizer()
        yield from code.model("")
        yield from ("", "def embed(text):")
        yield from (f"    {line}" for line in [*code.output("text", "embedding"), "return embedding"])
    else:
        yield "from sentence_transformers import SentenceTransformer"
        if is_adapter(code.folder) and not code.read(ADAPTER_CONFIG)["revision"]:
            yield f"# base_model_name_or_path in {ADAPTER_CONFIG} must lead to the base model's folder."
        yield f"model = SentenceTransformer(folder{code.trust})"
    yield from code.texts(inputs, ["anchor", "positive"] if searches else names, names)
    for variable, name, prompt in zip(("first", "second"), names, prompts, strict=True):
        if code.is_onnx:
            yield f"{variable} = embed({f'{prompt} + ' if prompt else ''}{name})"
        else:
            method = f"encode_{name}" if searches else "encode"
            yield f"{variable} = model.{method}({name}{f', prompt={prompt}' if prompt else ''})"
    if code.is_onnx:
        yield "import numpy as np"
        yield f"prediction = float({_SIMILARITIES[config.get('similarity_fn_name') or 'cosine']})"
    else:
        yield "prediction = model.similarity(first, second).item()"

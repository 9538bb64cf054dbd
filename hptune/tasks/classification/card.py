"""The example in the card of a classifier."""

from hptune.core.files import is_adapter
from hptune.data.model_inputs import ModelInputs
from hptune.models.card_code import CardCode, Lines


def card_example(code: CardCode, inputs: ModelInputs) -> Lines:
    config = code.config
    yield from code.tokenizer()
    yield from code.model("AutoModelForSequenceClassification")
    yield from code.texts(inputs, inputs.texts)
    yield from code.output(", ".join(inputs.texts), "logits")
    if inputs.target == "score":
        output = "logits[0]"
        if config.get("problem_type") == "multi_label_classification":
            yield "import numpy as np"
            output = "1 / (1 + np.exp(-logits[0]))"
        if config.get("score_range"):
            file = "model_config.json" if is_adapter(code.folder) else "config.json"
            yield f"low, high = {code.setting(file, 'score_range')}"
            output = f"low + (high - low) * {output}"
        yield f"prediction = float({output})"
    elif inputs.labels == "class" and len(config.get("id2label", ())) == 1:
        yield f"prediction = {inputs.classes[-1]!r} if logits[0] > 0 else {inputs.classes[0]!r}"
    else:
        yield from code.labels()
        if inputs.labels == "set":
            yield "prediction = [labels[index] for index, logit in enumerate(logits) if logit > 0]"
        else:
            yield "prediction = labels[int(logits.argmax())]"

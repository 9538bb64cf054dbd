"""The example in the card of an encoder-decoder model."""

from hptune.data.model_inputs import ModelInputs
from hptune.models.card_code import CardCode, Lines


def card_example(code: CardCode, inputs: ModelInputs) -> Lines:
    yield from code.tokenizer()
    yield from code.model("AutoModelForSeq2SeqLM")
    yield from code.texts(inputs, ["source"])
    yield 'inputs = tokenizer(source, truncation=True, return_tensors="pt", return_token_type_ids=False)'
    yield "prediction = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"

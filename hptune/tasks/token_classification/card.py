"""The example in the card of a tagger."""

from hptune.data.model_inputs import ModelInputs
from hptune.models.card_code import SAMPLES, CardCode, Lines


def card_example(code: CardCode, inputs: ModelInputs) -> Lines:
    yield from code.tokenizer()
    yield from code.model("AutoModelForTokenClassification")
    if code.is_onnx:
        yield from ("", f"tokens = {SAMPLES[0].replace('.', ' .').split()!r}")
        yield from code.output("tokens, is_split_into_words=True", "logits")
        yield from code.labels()
        yield "# A word has the tag of its first token."
        yield "words = inputs.word_ids()"
        yield "firsts = {word: words.index(word) for word in words if word is not None}"
        yield "prediction = [(tokens[word], labels[int(logits[at].argmax())]) for word, at in firsts.items()]"
        return
    options = "".join(f", {name}={value!r}" for name, value in code.facts.get("pipeline", {}).items())
    yield "from transformers import pipeline"
    without = "Without `stride`, the" if "stride" in options else "The"
    length = "`tokenizer.model_max_length`" if code.hides_values else code.facts["max_length"]
    yield f"# {without} pipeline ignores all but the first {length} tokens of a text."
    yield f'tagger = pipeline("token-classification", model, tokenizer=tokenizer{options})'
    yield from code.texts(inputs, ["text"])
    yield "prediction = tagger(text)"

"""The example in the card of a GPT-style model."""

from hptune.data.model_inputs import ModelInputs
from hptune.models.card_code import CardCode, Lines

NEW_TOKENS = 256
"""What the example and `predict` allow a model whose study set no limit. It is that of transformers' pipeline."""


def card_example(code: CardCode, inputs: ModelInputs) -> Lines:
    yield from code.tokenizer()
    yield from code.model("AutoModelForCausalLM")
    yield from code.texts(inputs, inputs.texts[:1], ["text"])
    generation = code.read("generation_config.json")
    if generation.get("max_new_tokens"):
        limit = code.setting("generation_config.json", "max_new_tokens")
    else:
        positions = code.config.get("max_position_embeddings") or code.config.get("n_positions") or 0
        limit = str(min(NEW_TOKENS, positions // 2) if positions > 0 else NEW_TOKENS)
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

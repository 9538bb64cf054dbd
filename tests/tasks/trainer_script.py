"""A user's training script, for the tests of `hptune.TrainerCallback`. It is copied into their folders."""

import json
import os
import random
import sys
from pathlib import Path

import transformers

import hptune


class Witness(transformers.TrainerCallback):
    """Notes each epoch that begins. Once, it kills the training process as the epoch `crash_at` begins."""

    def __init__(self, crash_at, pid):
        self.crash_at, self.pid = crash_at, pid

    def on_epoch_begin(self, args, state, control, **_):
        epoch = int(state.epoch or 0) + 1
        with Path("begun").open("a") as file:
            file.write(str(epoch))
        if epoch == self.crash_at and not Path("crashed").exists():
            Path("crashed").touch()
            os.kill(self.pid, 9)


def texts(count, seed):
    """In the tiny model's words, about three topics in turn. Importing `tests.tiny` would slow every trial's start."""
    generator = random.Random(seed)
    return [" ".join(f"{'abc'[n % 3]}{generator.randrange(8)}" for _ in range(6)) for n in range(count)]


def examples(tokenizer, count, seed, shift):
    """With a shift the labels are wrong, so the loss on them rises as the model learns."""
    return [{**tokenizer(text), "label": (n + shift) % 3} for n, text in enumerate(texts(count, seed))]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def classifier(model, shift=0, eval_sets=None, shows_tokenizer=True, callbacks=(), lora=False, **arguments):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    validation = examples(tokenizer, 12, 1, shift)
    arguments = {"eval_strategy": "epoch", "per_device_train_batch_size": 8, "disable_tqdm": True, **arguments}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=3)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments("output", use_cpu=True, **arguments),
        train_dataset=examples(tokenizer, 24, 0, 0),
        eval_dataset=dict.fromkeys(eval_sets, validation) if eval_sets else validation,
        processing_class=tokenizer if shows_tokenizer else None,
        compute_metrics=accuracy,
        callbacks=list(callbacks),
    )
    return trainer, tokenizer


def encoder(model, callbacks=(), **arguments):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    transformers.set_seed(0)
    model = st.SentenceTransformer(model, device="cpu")
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments("output", use_cpu=True, eval_strategy="epoch", **arguments),
        datasets.Dataset.from_dict({"anchor": texts(24, 0), "positive": texts(24, 1)}),
        datasets.Dataset.from_dict({"anchor": texts(8, 2), "positive": texts(8, 3)}),
        MultipleNegativesRankingLoss(model),
        callbacks=list(callbacks),
    )
    return trainer, model.tokenizer


def train(params, pid=None):
    params = dict(params)
    build, resume, patience = params.pop("build", "classifier"), params.pop("resume", None), params.pop("patience", 0)
    callback = hptune.TrainerCallback()
    adds_later = params.pop("adds_later", False)
    callbacks = [callback, Witness(params.pop("crash_at", None), pid or os.getpid())]
    if patience:
        callbacks.append(transformers.EarlyStoppingCallback(patience))
    epochs, lr = params.pop("epochs", 3), params.pop("lr", 0.02)
    given = [] if adds_later else callbacks
    trainer, _tokenizer = globals()[build](callbacks=given, num_train_epochs=epochs, learning_rate=lr, **params)
    for later in callbacks if adds_later else ():
        trainer.add_callback(later)
    checkpoint = callback.checkpoint if resume in ("passed", "dropped") else resume
    trainer.train(resume_from_checkpoint=None if resume == "dropped" else checkpoint)
    return trainer


def objective(params):
    trainer = train(params)
    Path("final").write_text(json.dumps(scores := trainer.evaluate()))
    trainer.save_model()
    return scores.get("eval_loss")


def twice(params):
    train(params)
    train(params)


def error_rate(params):
    return 1 - train(params).evaluate()["eval_accuracy"]


if __name__ == "__main__":
    train(json.loads(sys.argv[1]), os.getppid())

"""Rows of text and of token ids, a small tokenizer, and a plain PyTorch loop to compare the engine with."""

import json

import numpy as np
import torch

from raytrain_app.data.collate_sequences import collate_sequences
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support.jobs import table_job

IGNORE_INDEX = -100
WORDS = ["<unk>", "<s>", "</s>", "system:", "user:", "assistant:", "tool:", *"abcdefgh"]
CHAT_TEMPLATE = (
    "<s>{% for message in messages %} {{ message.role }}: {{ message.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %} assistant:{% endif %}"
)


def uneven_rows(count, vocabulary):
    """Returns rows in which every token, one token or none counts. They cycle through the four ways to say which."""
    rng = np.random.default_rng(0)
    rows = []
    for index in range(count):
        length = rng.choice([1, 3, 25])
        # Each row starts with the highest id, so that the data's vocabulary is exactly the requested one.
        input_ids = [vocabulary - 1, *rng.integers(vocabulary, size=length).tolist()]
        draws = rng.random(len(input_ids))
        keep_probability = rng.choice([0.05, 1])
        loss_mask = (draws < keep_probability).tolist()
        labels = [token if is_kept else IGNORE_INDEX for token, is_kept in zip(input_ids, loss_mask, strict=True)]
        label_columns = [{}, {"loss_mask": loss_mask}, {"labels": labels}, {"shift_labels": [*labels[1:], 0]}]
        rows.append({"input_ids": input_ids} | label_columns[index % len(label_columns)])
    return rows


def plain_language_loop(model, job, rows):
    """Trains the model by SGD on the job's batches, and returns it. Each row is run alone, so none is padded."""
    optimizer = torch.optim.SGD(model.parameters(), job.optim.lr)
    for batch in resolve(job).training_batches(DataShard(), 0):
        losses = []
        for index in batch.tags["index"]:
            losses += token_losses(model, rows[index])
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
    return model


def token_losses(model, row):
    """Returns the cross-entropy of each of the row's tokens that counts."""
    output = model(torch.tensor([row["input_ids"]]))
    logits = getattr(output, "logits", output)
    log_probabilities = logits[0].log_softmax(dim=1)
    labels = row.get("labels", row["input_ids"])
    targets = row.get("shift_labels", labels[1:])
    losses = []
    for position, target in enumerate(targets):
        is_masked = "loss_mask" in row and not row["loss_mask"][position + 1]
        if target != IGNORE_INDEX and not is_masked:
            losses.append(-log_probabilities[position, target])
    return losses


def save_tokenizer(folder, words=WORDS, chat_template=CHAT_TEMPLATE, adds="<s> $A", **special_tokens):
    """Saves and returns a tokenizer of whole words. Like Llama's, it puts `<s>` first, and it pads with `</s>`."""
    import tokenizers
    import transformers

    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} | special_tokens
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special_tokens)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return tokenizer


def conversation(*contents):
    """Returns messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def write_rows(path, rows):
    path.write_text("\n".join(json.dumps(row) for row in rows))
    return path


def text_job(path, overrides=None, **task):
    """Returns a job that trains a tiny transformer on all the rows of a file."""
    task = {"use": "causal_lm", "model_args": {"width": 16, "depth": 1}} | task
    return table_job(path, {"task": task, "data.validation": 0, "train.batch_size": 4} | (overrides or {}))


def prepare_rows(folder, rows, **task):
    """Writes the rows as JSON Lines, and resolves a job that reads them."""
    return resolve(text_job(write_rows(folder / "t.jsonl", rows), **task))


def stored_rows(resolved):
    """Returns the first source's rows as a task gets them, but with `labels` in the unshifted form of transformers."""
    store = resolved.mixture.sources[0].store
    batch = collate_sequences(store, np.arange(store.rows), resolved.mixture.spec)
    rows = []
    for index, length in enumerate(batch.lengths["inputs/input_ids"]):
        row = {name: values[index, :length].tolist() for name, values in batch.inputs.items()}
        *labels, last_target = row.pop("shift_labels")
        assert last_target == IGNORE_INDEX
        rows.append(row | {"labels": [IGNORE_INDEX, *labels]})
    return rows

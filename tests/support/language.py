"""Token sequences with very uneven masks, and a plain PyTorch loop to compare the engine with."""

import numpy as np
import torch

from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve

IGNORE_INDEX = -100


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
            losses += _token_losses(model, rows[index])
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
    return model


def _token_losses(model, row):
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

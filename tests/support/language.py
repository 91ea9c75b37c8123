"""Sequences with very uneven masks, and a plain loop over them."""

import numpy as np
import torch

from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve


def uneven_rows(count, vocabulary):
    """Some rows count every token, some one or none, and each says so in its own way."""
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        ids = [vocabulary - 1, *random.integers(vocabulary, size=random.choice([1, 3, 25])).tolist()]
        keep = (random.random(len(ids)) < random.choice([0.05, 1])).tolist()
        labels = [each if kept else -100 for each, kept in zip(ids, keep, strict=True)]
        ways = [{}, {"loss_mask": keep}, {"labels": labels}, {"shift_labels": [*labels[1:], 0]}]
        rows.append({"input_ids": ids} | ways[number % 4])
    return rows


def plain_language_loop(model, job, rows):
    """SGD, a row at a time, with no padding."""
    optimizer = torch.optim.SGD(model.parameters(), job.optim.lr)
    for batch in resolve(job).training_batches(DataShard(), 0):
        losses = []
        for row in (rows[index] for index in batch.tags["index"]):
            output = model(torch.tensor([row["input_ids"]]))
            scores = getattr(output, "logits", output)[0].log_softmax(1)
            targets = row.get("shift_labels") or row.get("labels", row["input_ids"])[1:]
            counted = row.get("loss_mask", [True] * 99)[1:]
            losses += [-scores[at, target] for at, target in enumerate(targets) if target != -100 and counted[at]]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
    return model

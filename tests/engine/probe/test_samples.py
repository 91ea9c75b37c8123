"""A costly model is probed on fewer and shorter samples."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raytrain_app.core.batch import Batch
from raytrain_app.engine.probe import samples


def choose(required_length=None):
    """Each of the rows has 30 ids, and trains on those from position 20 on."""
    mask = np.tile(np.arange(30) >= 20, (12, 1))
    batch = Batch(
        inputs={"input_ids": np.tile(np.arange(30), (12, 1))},
        masks={"text": mask},
        tokens={"text": mask.sum(axis=1)},
        tags={"key": np.arange(12)},
        lengths={"inputs/input_ids": np.full(12, 30), "masks/text": np.full(12, 30)},
    )

    def compute_losses(batch, active_terms):
        if required_length not in (None, batch.inputs["input_ids"].shape[1]):
            raise ValueError("another length")
        return torch.ones(len(batch), 1)

    task_runner = SimpleNamespace(
        model=torch.nn.Linear(3, 3),
        term_weights=np.ones(1),
        count_tokens=lambda batch: batch.tokens["text"][:, None],
        compute_losses=compute_losses,
    )
    return samples.choose_samples(task_runner, [batch], max_rows=None)


@pytest.mark.parametrize(
    ("costly_parameters", "required_length", "rows", "ids"),
    [(100, None, 8, range(30)), (10, None, 2, range(20, 28)), (10, 30, 2, range(30))],
)
def test_only_a_costly_model_gets_short_rows(monkeypatch, costly_parameters, required_length, rows, ids):
    monkeypatch.setattr(samples, "_COSTLY_PARAMETERS", costly_parameters)
    whole_rows, batch = choose(required_length)
    assert whole_rows.inputs["input_ids"].shape == (rows, 30)
    assert batch.inputs["input_ids"].tolist() == [list(ids)] * rows
    assert batch.tokens["text"].tolist() == [sum(position >= 20 for position in ids)] * rows

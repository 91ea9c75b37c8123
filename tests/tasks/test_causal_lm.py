"""Tests the causal_lm task on ragged sequences, with their masks and token counts."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.data.plan import DataShard
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.models.transformer import Transformer
from tests.support import toys
from tests.support.jobs import SGD, lines, run_engine, table_job
from tests.support.language import plain_language_loop, uneven_rows


def language_job(folder, rows, overrides=None):
    """Writes the rows to a file, and returns a job that trains a tiny transformer on all of them."""
    path = folder / "t.jsonl"
    path.write_text("\n".join(json.dumps(row) for row in rows))
    defaults = {
        "task": {"use": "causal_lm", "model_args": {"width": 16, "depth": 1}},
        "data.validation": 0,
        "train.batch_size": 6,
    }
    return table_job(path, defaults | (overrides or {}))


def test_uneven_masks_on_three_ranks_match_one_process_on_unpadded_rows(tmp_path):
    rows = uneven_rows(count=24, vocabulary=30)
    rows[3]["speech_labels"] = [1, -100, 2]
    job = language_job(tmp_path, rows, SGD | {"train.epochs": 2, "train.micro_batch_size": 1, "train.log_every": 99})
    run_engine(job, tmp_path / "run", world_size=3)
    torch.manual_seed(0)
    model = plain_language_loop(Transformer(vocab_size=30, width=16, depth=1), job, rows)
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), model.state_dict())

    (metrics,) = lines(tmp_path / "run/metrics.jsonl")
    counts = raytrain_app.count_loss_tokens([{"labels": row["input_ids"]} | row for row in rows])
    assert metrics["train_tokens/foundation"] == 2 * counts["foundation_tokens"]
    assert metrics["train_tokens/speech"] == 4
    # The run has 4 speech tokens in 8 steps.
    assert metrics["train_tokens_per_sec/speech"] == pytest.approx(4 / 8 * metrics["train/steps_per_sec"])


def test_each_micro_batch_is_padded_to_its_own_longest_row(tmp_path):
    rows = [{"input_ids": [1] * length} for length in (2, 3, 50, 4, 0, 1)]
    resolved = resolve(language_job(tmp_path, rows))
    batch = next(iter(resolved.training_batches(DataShard(), 0)))
    without_longest = batch.take(np.flatnonzero(batch.tags["index"] != 2))
    assert batch.inputs["input_ids"].shape == (6, 50)
    assert without_longest.inputs["input_ids"].shape == (5, 4)
    assert without_longest.masks["foundation"].shape == (5, 4)


def test_it_learns_text_and_continues_it(tmp_path):
    rows = [{"text": "open the café"}, {"text": "shut it"}]
    overrides = {"train.steps": 150, "optim.lr": 0.02, "task.model_args.width": 32}
    run_engine(language_job(tmp_path, rows, overrides), tmp_path / "run")
    model = raytrain_app.load(tmp_path / "run")
    assert model.predict(text="open") == " the café"
    assert model.predict(input_ids=list(b"sh"), max_new_tokens=2, temperature=0.01, seed=0) == list(b"ut")


class Bigram(torch.nn.Embedding):
    """A user's model, whose vocabulary of 10 the task must find out by itself."""

    def __init__(self):
        super().__init__(10, 10)


@pytest.mark.parametrize(
    ("bad_row", "message"),
    [
        ({"input_ids": [1, 10]}, "the token id 10 in input_ids is out of range, which is 0 to 9"),
        ({"input_ids": [-1, 2]}, "the token id -1"),
        ({"input_ids": [1, 2], "labels": [1, 44]}, "the token id 44 in the labels"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 values and input_ids has 2"),
        ({"input_ids": [1, 2], "loss_mask": [1, 1, 1]}, r"loss_mask has shape \(3,\)"),
        ({"input_ids": [1, None]}, "input_ids holds a null"),
        ({"input_ids": [1, 2.5]}, "input_ids holds 2.5"),
        ({"input_ids": None}, "it has no input_ids"),
    ],
)
def test_a_bad_row_is_named(tmp_path, bad_row, message):
    good_rows = [{"input_ids": [1, 2, 3]}] * 20
    overrides = {"task.model": f"{__name__}:Bigram", "task.model_args": {}}
    with pytest.raises(JobError, match=rf"t\.jsonl, row 20 \(line 21\): {message}"):
        resolve(language_job(tmp_path, [*good_rows, bad_row], overrides))

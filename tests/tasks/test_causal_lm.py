"""Ragged sequences, their masks and their counts."""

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


def job_of(folder, rows, overrides=None):
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"use": "causal_lm", "model_args": {"width": 16, "depth": 1}}
    return table_job(
        folder / "t.jsonl", {"task": task, "data.validation": 0, "train.batch_size": 6, **(overrides or {})}
    )


def test_uneven_masks_on_three_ranks_match_one_process_on_unpadded_rows(tmp_path):
    rows = uneven_rows(24, 30)
    rows[3]["speech_labels"] = [1, -100, 2]
    job = job_of(tmp_path, rows, SGD | {"train.epochs": 2, "train.micro_batch_size": 1, "train.log_every": 99})
    run_engine(job, tmp_path / "run", 3)
    torch.manual_seed(0)
    model = plain_language_loop(Transformer(30, width=16, depth=1), job, rows)
    toys.assert_close(load_file(tmp_path / "run/final/model.safetensors"), model.state_dict())

    (row,) = lines(tmp_path / "run/metrics.jsonl")
    counts = raytrain_app.count_loss_tokens([{"labels": each["input_ids"]} | each for each in rows])
    assert (row["train_tokens/foundation"], row["train_tokens/speech"]) == (2 * counts["foundation_tokens"], 4)
    assert row["train_tokens_per_sec/speech"] == pytest.approx(4 / 8 * row["train/steps_per_sec"])


def test_each_micro_batch_is_padded_to_its_own_longest_row(tmp_path):
    lengths = [2, 3, 50, 4, 0, 1]
    batch = next(
        iter(resolve(job_of(tmp_path, [{"input_ids": [1] * n} for n in lengths])).training_batches(DataShard(), 0))
    )
    part = batch.take(np.flatnonzero(batch.tags["index"] != 2))
    assert (batch.inputs["input_ids"].shape, part.inputs["input_ids"].shape, part.masks["foundation"].shape) == (
        (6, 50),
        (5, 4),
        (5, 4),
    )


def test_it_learns_text_and_continues_it(tmp_path):
    overrides = {"train.steps": 150, "optim.lr": 0.02, "task.model_args.width": 32}
    run_engine(job_of(tmp_path, [{"text": "open the café"}, {"text": "shut it"}], overrides), tmp_path / "run")
    model = raytrain_app.load(tmp_path / "run")
    assert model.predict(text="open") == " the café"
    assert model.predict(input_ids=list(b"sh"), max_new_tokens=2, temperature=0.01, seed=0) == list(b"ut")


class Bigram(torch.nn.Embedding):
    def __init__(self):
        super().__init__(10, 10)


@pytest.mark.parametrize(
    ("row", "words"),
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
def test_a_bad_row_is_named(tmp_path, row, words):
    own = {"task.model": f"{__name__}:Bigram", "task.model_args": {}}
    with pytest.raises(JobError, match=rf"t\.jsonl, row 20 \(line 21\): {words}"):
        resolve(job_of(tmp_path, [*[{"input_ids": [1, 2, 3]}] * 20, row], own))

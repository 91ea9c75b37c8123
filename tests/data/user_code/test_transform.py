"""`data.transform` on tables, sequences and a robot's chunks."""

import itertools

import numpy as np
import pytest
import torch

from raytrain_app.config.schema import replace_keys
from raytrain_app.core import read_errors
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from tests.support import datasets, reading
from tests.support.jobs import policy_job, table_job
from tests.support.language import text_job, write_rows
from tests.support.reading import all_samples, assert_same_samples, reasons, register

JITTER = {"data.transform": f"{reading.MODULE}:jitter"}


@pytest.fixture
def with_transform(monkeypatch):
    return lambda job, function: replace_keys(job, {"data.transform": register(monkeypatch, function)})


@pytest.fixture
def job(tmp_path):
    return table_job(datasets.table(tmp_path / "t.parquet", 40), {"train.steps": 9, "train.batch_size": 8})


def validation_samples(job):
    return Batch.join(list(resolve(job).validation_batches(DataShard())))


def test_draws_depend_on_the_seed_the_row_and_the_epoch_and_on_nothing_else(job):
    jittered = replace_keys(job, JITTER)
    samples = all_samples(jittered)
    assert_same_samples(samples, all_samples(jittered, world_size=3))
    assert_same_samples(samples.take(slice(40, None)), all_samples(jittered, world_size=2, steps_taken=5))
    assert_same_samples(validation_samples(jittered), validation_samples(job))

    noise = samples.inputs["x"][:, 1:] - all_samples(job).inputs["x"][:, 1:]
    # These are two epochs of 36 rows, with four draws for each.
    assert len(np.unique(noise)) == 2 * 36 * 4
    assert noise.std() == pytest.approx(0.1, rel=0.15)
    by_batch_size = all_samples(replace_keys(jittered, {"train.batch_size": 4, "train.steps": 18}))
    np.testing.assert_array_equal(by_batch_size.inputs["x"], samples.inputs["x"])
    other_seed = all_samples(replace_keys(jittered, {"run.seed": 1}))
    assert not np.isin(other_seed.inputs["x"][:, 1:], samples.inputs["x"]).any()


def test_tokens_are_counted_after_the_transform(job):
    samples = all_samples(replace_keys(job, JITTER))
    np.testing.assert_array_equal(samples.tokens["target"], samples.inputs["loss_mask"].sum(axis=1))
    assert set(samples.tokens["target"]) == {1, 2}


def test_a_row_that_it_fails_on_is_marked_with_the_reason(tmp_path):
    path = datasets.table(tmp_path / "t.parquet", 16, codes={5: reading.RAISES})
    resolved = resolve(table_job(path, JITTER | {"data.validation": 0, "train.steps": 2}))
    ((row, reason),) = reasons(all_samples(resolved)).items()
    assert row == 5
    assert reason.startswith("data.transform raised ValueError in reading.py, line ")
    assert reason.endswith(": an empty crop")
    assert "data.transform failed on 1 of the 16 rows" in " ".join(resolved.warnings)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sample, rng: sample["image"], r"(?s)failed on all 36 rows of t.parquet.*Traceback.*KeyError: 'image'"),
        (lambda sample, rng: None, r"On t.parquet row \d+: data.transform returned None. It must return the sample"),
        (lambda sample, rng: (sample["x"], sample["target"]), "returned a tuple"),
        (lambda sample, rng: {"x": sample["x"]}, "returned no target"),
        (lambda sample, rng: sample | {"weight": 1.0}, "returned weight, which the sample did not have"),
        (lambda sample, rng: sample | {"x": sample["x"][:3]}, r"x with shape \[3\], and was given \[5\]"),
        (lambda sample, rng: sample | {"x": "text"}, "x as a str that does not hold real numbers"),
        (lambda sample, rng: sample | {"loss_mask": np.ones(3)}, r"loss_mask has shape \[3\]"),
        (lambda sample: sample, r"cannot be called as \(sample, rng\)"),
        (dict, "is a class"),
        (3, "Name a function"),
    ],
)
def test_a_mistake_stops_the_job_before_training(job, with_transform, function, message):
    with pytest.raises(JobError, match=message):
        resolve(with_transform(job, function))


def test_a_mistake_that_the_trial_misses_stops_the_run_and_drops_nothing(job, with_transform):
    calls = itertools.count()
    resolved = resolve(with_transform(job, lambda sample, rng: sample if next(calls) < 60 else None))
    texts = reasons(all_samples(resolved)).values()
    assert texts
    assert all(read_errors.fatal_message(text).startswith("data.transform returned None") for text in texts)


def test_a_generator_of_its_own_gets_a_warning(job, with_transform):
    own = np.random.default_rng(0)
    resolved = resolve(with_transform(job, lambda sample, rng: sample | {"x": sample["x"] + own.random()}))
    assert "gave two results for the same sample and seed" in " ".join(resolved.warnings)
    assert not resolve(replace_keys(job, JITTER)).warnings


@pytest.mark.parametrize(("label", "message"), [(3, "built for 3 classes.*task.num_classes"), (0.5, "0.5 in target")])
def test_a_label_that_is_no_class_is_refused(tmp_path, with_transform, label, message):
    path = datasets.write_parquet(tmp_path / "t.parquet", {"x": [[1.0]] * 30, "target": [0, 1, 2] * 10})
    job = table_job(path, {"task.loss": "cross_entropy", "task.model": None})
    job = with_transform(job, lambda sample, rng: sample | {"target": label})
    with pytest.raises(JobError, match=message):
        resolve(job)
    if label == 3:
        resolved = resolve(replace_keys(job, {"task": job.task | {"num_classes": 4}}))
        assert resolved.mixture.spec.classes["target"].count == 4


def test_the_transform_is_part_of_a_runs_identity_and_is_not_needed_to_score(job):
    def identity(job, **keywords):
        resolver = JobResolver(job, **keywords)
        resolver.prepare(run_in_process)
        resolver.resolve()
        return resolver.identity()

    earlier_values = {key: value for key, value in identity(job).values.items() if key != "data.transform"}
    assert not identity(job).changes_since(earlier_values)
    assert "data.transform: was" in identity(replace_keys(job, JITTER)).changes_since(earlier_values)
    identity(replace_keys(job, {"data.transform": "live:gone"}), for_training=False)


@pytest.fixture
def sequence_job(tmp_path):
    rows = [{"input_ids": list(range(row, 2 * row + 5))} for row in range(10)]
    write_rows(tmp_path / "t.jsonl", rows)
    return text_job(tmp_path / "t.jsonl", {"data.validation": 0, "train.steps": 4, "train.batch_size": 5})


def test_a_sequence_may_change_its_length(sequence_job, with_transform):
    def keep_a_tail(sample, rng):
        start = rng.integers(4)
        return {name: torch.tensor(values[start:]) for name, values in sample.items()}

    job = with_transform(sequence_job, keep_a_tail)
    samples = all_samples(job)
    assert_same_samples(samples, all_samples(job, world_size=3))
    starts = set()
    for position, row in enumerate(samples.tags["index"]):
        length = samples.lengths["inputs/input_ids"][position]
        tail = list(range(row, 2 * row + 5))[-length:]
        assert samples.inputs["input_ids"][position, :length].tolist() == tail
        assert samples.inputs["shift_labels"][position][samples.masks["foundation"][position]].tolist() == tail[1:]
        assert samples.tokens["foundation"][position] == length - 1
        starts.add(tail[0] - row)
    assert starts == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sample, rng: sample | {"input_ids": sample["input_ids"][1:]}, "4 input_ids and 5 shift_labels"),
        (lambda sample, rng: {name: values[:0] for name, values in sample.items()}, "no tokens"),
        (lambda sample, rng: sample | {"input_ids": sample["input_ids"] + 50}, "0 to 22.*task.vocab_size"),
        (lambda sample, rng: sample | {"shift_labels": sample["input_ids"] * 0 - 1}, "shift_labels holds -1"),
    ],
)
def test_a_wrong_sequence_is_refused(sequence_job, with_transform, function, message):
    with pytest.raises(JobError, match=message):
        resolve(with_transform(sequence_job, function))


def test_a_chunk_is_transformed_in_the_robots_own_units(tmp_path, with_transform):
    def shift(sample, rng):
        assert (sample.source, sample.embodiment) == ("robot", "bot")
        # `datasets.frames` makes each action the negative of its frame's state.
        np.testing.assert_array_equal(sample["action"][0], -sample["state"][:2])
        return sample | {"action": sample["action"] + 7, "action_mask": np.array([True, False, True, True])}

    job = policy_job(datasets.lerobot(tmp_path / "robot"), **{"data.sources.0.relative": []})
    plain = all_samples(job)
    resolved = resolve(with_transform(job, shift))
    shifted = all_samples(resolved, world_size=3)
    scale = np.array(resolved.mixture.spec.robots["bot"].action.scale)
    np.testing.assert_allclose((shifted.inputs["action"] - plain.inputs["action"]) * scale, 7, atol=1e-3)
    np.testing.assert_array_equal(shifted.inputs["state"], plain.inputs["state"])
    expected_mask = plain.masks["action"] & np.array([True, False, True, True])[:, None]
    np.testing.assert_array_equal(shifted.masks["action"], expected_mask)
    np.testing.assert_array_equal(shifted.tokens["action"], expected_mask.sum(axis=(1, 2)))

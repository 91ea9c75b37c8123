"""Python datasets with `cache: false`, and the warning for a random one that is cached."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from raytrain_app.config.schema import replace_keys
from raytrain_app.core import read_errors
from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.data.user_code.survey import spread_rows
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolver import resolve
from tests.support import reading
from tests.support.reading import Noisy, all_samples, assert_same_samples, job_for, reasons, register

CLASSIFY = {"task.loss": "cross_entropy", "task.model": None}
LANGUAGE = {"task": {"use": "causal_lm"}}
ROWS = 320
# The describing sample does not hold this row.
UNSEEN_ROW = min(set(range(ROWS)) - set(spread_rows(ROWS, 256)))


class Rows:
    def __init__(self, item, length=ROWS, **attributes):
        self.item = item
        self.length = length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.item(row)


@pytest.fixture
def job_of(tmp_path, monkeypatch):
    def job_of(dataset, overrides=None, cache=False, **source):
        epoch = {"train.steps": 2, "train.batch_size": (len(dataset) + 1) // 2}
        source = {"path": register(monkeypatch, dataset), "cache": cache, **source}
        return job_for(tmp_path, source, epoch | (overrides or {}))

    return job_of


def in_new_process(resolved):
    return pickle.loads(pickle.dumps(resolved))


def test_its_own_augmentation_is_fresh_in_each_epoch_and_the_same_on_any_workers(job_of):
    job = job_of(Noisy(32), {"train.steps": 4})
    resolved = resolve(job)
    samples = all_samples(resolved)
    assert not resolved.warnings
    np.testing.assert_array_equal(samples.inputs["x"][:, 1], samples.tags["index"] / 32)
    assert len(np.unique(samples.inputs["x"][:, 2:])) == 2 * 32 * 3
    assert_same_samples(samples, all_samples(in_new_process(resolved), world_size=3))
    assert_same_samples(samples.take(slice(48, None)), all_samples(job, world_size=2, steps_taken=3))


def picture(row):
    return Image.fromarray(np.full((4 + row % 3, 6, 3), 8 * row, np.uint8))


@pytest.mark.parametrize(
    ("item", "overrides"),
    [
        (lambda row: {"x": np.full(5, row), "target": [row / 2, 1.0], "embodiment": "ab"[row % 2]}, {}),
        (lambda row: (picture(row), row % 3), CLASSIFY | {"data.image_size": 4, "data.augment.flip": True}),
        (lambda row: ([float(row)], "cab"[row % 3]), CLASSIFY),
        (lambda row: "ab" * (1 + row), LANGUAGE),
        (lambda row: {"input_ids": [1, 2, 3, row], "position_ids": [0, 1, 0, 1]}, LANGUAGE),
    ],
    ids=["numbers", "pictures", "class names", "text", "packed ids"],
)
def test_a_dataset_without_randomness_gives_the_samples_that_caching_it_gives(job_of, item, overrides):
    overrides = overrides | {"data.validation": 0.25}
    cached = resolve(job_of(Rows(item, 24), overrides, cache=True))
    in_place = resolve(job_of(Rows(item, 24), overrides))
    assert in_place.mixture.spec.columns == cached.mixture.spec.columns
    assert_same_samples(all_samples(in_place, world_size=2), all_samples(cached))
    assert_same_samples(*(Batch.join(list(each.validation_batches(DataShard()))) for each in (in_place, cached)))


def test_a_hugging_face_dataset_is_read_with_its_class_names_and_its_own_transform(job_of):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list("abcde"))})
    dataset = datasets.Dataset.from_dict(
        {"image": [picture(3 * row) for row in range(8)], "label": [0, 1] * 4}, features
    )
    resolved = resolve(job_of(dataset, CLASSIFY))
    assert resolved.mixture.spec.classes["target"].count == 5
    assert_same_samples(all_samples(resolved), all_samples(job_of(dataset, CLASSIFY, cache=True)))

    noisy = dataset.with_transform(lambda rows: {"x": torch.rand(len(rows["label"]), 2), "target": rows["label"]})
    samples = all_samples(job_of(noisy, CLASSIFY | {"train.steps": 4}))
    assert len(np.unique(samples.inputs["x"])) == 2 * 8 * 2


def test_start_up_reads_few_rows_and_a_process_builds_the_dataset_once(tmp_path, job_of):
    dataset = Noisy(10**9)
    resolve(job_of(dataset, {"train.batch_size": 16}))
    assert dataset.reads < 400

    log = tmp_path / "builds"
    source = {"path": f"{reading.MODULE}:counted", "args": {"log": str(log)}, "cache": False}
    resolved = resolve(job_for(tmp_path, source, {"train.steps": 40}))
    all_samples(resolved)
    all_samples(in_new_process(resolved), world_size=2)
    assert len(log.read_text().split()) == 2


def test_rows_that_raise_or_do_not_fit_are_marked_and_cost_no_other(job_of):
    def item(row):
        if row in (0, 7):
            raise OSError("image file is truncated")
        return np.full(4 if row == UNSEEN_ROW else 5, float(row)), [0.0, 1.0]

    resolved = resolve(job_of(Rows(item)))
    assert "of the 256 rows that were tried cannot be read" in " ".join(resolved.warnings)
    samples = all_samples(resolved, world_size=2)
    found = reasons(samples)
    assert found.keys() == {0, 7, UNSEEN_ROW}
    assert found[7].startswith("__getitem__ raised OSError in test_datasets.py, line ")
    assert found[UNSEEN_ROW].startswith("x has 4 values")
    assert not any(map(read_errors.fatal_message, found.values()))
    readable = samples.without_unreadable()
    assert len(readable) == ROWS - 3
    np.testing.assert_array_equal(readable.inputs["x"][:, 0], readable.tags["index"])


def rarely(usual, rare):
    return Rows(lambda row: rare if row == UNSEEN_ROW else usual(row))


@pytest.mark.parametrize(
    ("dataset", "overrides", "message"),
    [
        (rarely(lambda row: ([1.0], row % 3), ([1.0], 3)), CLASSIFY, "task.num_classes"),
        (rarely(lambda row: ([1.0], row % 3), ([1.0], -1)), CLASSIFY, "task.ignore_index"),
        (rarely(lambda row: ([1.0], "ab"[row % 2]), ([1.0], "c")), CLASSIFY, "c"),
        (rarely(lambda row: ([row], [1.0]), ([0.5], [1.0])), {"task.model": None}, "x holds 0.5"),
        (rarely(lambda row: [1, 2, 3], [1, 9, 3]), LANGUAGE, "task.vocab_size"),
        (rarely(lambda row: [1, 2], {"input_ids": [1, 2, 1, 2], "seq_lengths": [2, 2]}), LANGUAGE, "packs several"),
        (rarely(lambda row: {"text": "ab"}, {"text": "ab", "embodiment": "new"}), LANGUAGE, "embodiment is new"),
    ],
)
def test_a_row_that_the_model_was_not_built_for_stops_the_run(job_of, dataset, overrides, message):
    found = reasons(all_samples(job_of(dataset, overrides)))
    assert found.keys() == {UNSEEN_ROW}
    assert message in read_errors.fatal_message(found[UNSEEN_ROW])


def test_the_number_of_classes_can_be_declared(job_of):
    def item(row):
        return [1.0], 4 if row == UNSEEN_ROW else 2 * (row % 2)

    assert "Set task.num_classes" in " ".join(resolve(job_of(Rows(item), CLASSIFY)).warnings)
    for job in (
        lambda: job_of(Rows(item), CLASSIFY | {"task.num_classes": 5}),
        lambda: job_of(torch.utils.data.Subset(Rows(item, classes=list("abcde")), range(ROWS)), CLASSIFY),
    ):
        resolved = resolve(job())
        assert not resolved.warnings
        assert resolved.mixture.spec.classes["target"].count == 5
        assert not reasons(all_samples(resolved))


def test_a_dataset_that_cannot_be_read_at_all_is_refused(job_of):
    with pytest.raises(JobError, match=r"(?s)none of the 64 rows.*Traceback.*ZeroDivisionError"):
        resolve(job_of(Rows(lambda row: 1 / 0)))
    with pytest.raises(JobError, match="__len__ and __getitem__"):
        resolve(job_of({1, 2}))


def test_a_process_that_finds_other_rows_or_none_stops_the_run(tmp_path, job_of):
    split = resolve(job_for(tmp_path, {"path": f"{reading.MODULE}:shuffled", "cache": False}))
    assert_same_samples(all_samples(split), all_samples(in_new_process(split)))

    dataset = Rows(lambda row: ([float(row)] * 5, [0.0, 1.0]), 20)
    resolved = resolve(job_of(dataset))
    for change, message in [
        ({"item": lambda row: ([19.0 - row] * 5, [0.0, 1.0])}, "row 0 is not the row that it was"),
        ({"item": lambda row: (tmp_path / "unmounted").read_bytes()}, "No sample is to blame"),
        ({"length": 21}, "has 21 rows in this process"),
    ]:
        vars(dataset).update(change)
        with pytest.raises(RunFailed, match=message):
            all_samples(in_new_process(resolved))


def test_the_identity_follows_the_rows_and_not_the_seed_or_the_generators_state(job_of):
    def content(dataset, **overrides):
        return resolve(job_of(dataset, overrides)).mixture.sources[0].content

    first = content(Noisy())
    torch.manual_seed(5)
    assert content(Noisy(), **{"run.seed": 3}) == first
    assert content(Noisy(noise=0.2)) != first
    assert content(Noisy(65)) != first


def test_doubts_about_randomness(job_of):
    def warnings(dataset, overrides=None, cache=False):
        return " ".join(resolve(job_of(dataset, overrides, cache=cache)).warnings)

    assert "two different answers for index 0" in warnings(Noisy(), cache=True)
    assert "`cache: false`" in warnings(Noisy(), cache=True)
    assert not warnings(Noisy(noise=0, codes={0: 1}), cache=True)
    assert "held out of it are augmented too" in warnings(Noisy(), {"data.validation": 0.1})

    own = np.random.default_rng()
    unseeded = Rows(lambda row: (own.random(5), [0.0, 1.0]), 20)
    assert "two answers for the same index and seed" in warnings(unseeded)
    assert "two different answers" in warnings(unseeded, cache=True)
    # Such a run cannot be exact, but it can resume.
    job = job_of(unseeded)
    assert resolve(job).mixture.sources[0].content == resolve(replace_keys(job, {})).mixture.sources[0].content

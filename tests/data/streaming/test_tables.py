"""Tables with `cache: false`, from files to batches."""

import os
import pickle
import shutil

import numpy as np
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.data.streaming import fetching
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolver import JobResolver, resolve
from tests.data.streaming.support import (
    bytes_on_disk,
    numbered_rows,
    numbers,
    streamed_job,
    write_shard,
    write_shards,
)
from tests.data.support import training_samples, validation_samples
from tests.support import videos

SIZES = [9, 12, 7, 10, 11, 8, 13, 10, 6, 14]
ROWS = sum(SIZES)
ONE_EPOCH = {"train.steps": None, "train.epochs": 1, "train.batch_size": 1, "data.validation": 0}
NARROW = {"data.sources.0.shuffle_shards": 3}
FORMATS = [".parquet", ".tar", ".jsonl"]


@pytest.fixture
def downloads(monkeypatch):
    """Lists the name and the size of each download."""
    log = []
    read_chunks = fetching.read_chunks

    def logged(file, span, timeout_s):
        log.append((file.name, len(span)))
        return read_chunks(file, span, timeout_s)

    monkeypatch.setattr(fetching, "read_chunks", logged)
    return log


def first_steps(resolved, steps):
    return resolved.training_batches(DataShard(), 0).load(0, steps)


def errors_of(batch):
    return {index: text for index, text in zip(batch.tags["index"].tolist(), batch.tags["error"], strict=True) if text}


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_row_is_trained_on_once_an_epoch_or_else_held_out(tmp_path, suffix):
    folder = write_shards(tmp_path / "shards", SIZES, suffix)
    resolved = resolve(streamed_job(folder, ONE_EPOCH | NARROW | {"train.epochs": 2, "data.validation": 0.1}))
    held_out = numbers(validation_samples(resolved))
    first, second = np.reshape(numbers(first_steps(resolved, resolved.config.train.steps)), (2, -1)).tolist()
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(ROWS))
    assert first != second
    # Without footers, the fraction is taken of an estimate.
    assert len(held_out) == pytest.approx(10, abs=0 if suffix == ".parquet" else 2)
    assert len(set(np.searchsorted(np.cumsum(SIZES), held_out, side="right"))) == 2


def test_a_large_parquet_file_is_read_by_row_groups_and_only_in_the_used_columns(tmp_path, downloads):
    rows = [row | {"unused": os.urandom(20_000)} for row in numbered_rows(0, 400, width=1000)]
    file = write_shard(tmp_path / "one.parquet", rows, row_group_size=10, compression="none", use_dictionary=False)
    job = streamed_job(file, ONE_EPOCH | {"data.local_cache_gb": file.stat().st_size / 5e9})
    batch = training_samples(resolve(job))
    assert batch.tags["index"].tolist() == numbers(batch)
    assert np.array_equal(batch.inputs["x"][np.argsort(numbers(batch))], [row["x"] for row in rows])
    assert sum(size for _, size in downloads) < file.stat().st_size / 2


@pytest.mark.parametrize("suffix", [".parquet", ".tar"])
def test_a_source_ten_times_the_limit_is_read_about_once_within_it(tmp_path, node, downloads, suffix):
    folder = write_shards(tmp_path / "shards", [4] * 60, suffix, width=8000)
    size = sum(file.stat().st_size for file in folder.iterdir())
    cache = node("small")
    resolved = resolve(streamed_job(folder, {"data.local_cache_gb": size / 10e9, "train.batch_size": 2}))
    held_out = numbers(validation_samples(resolved))
    streams = [pickle.loads(pickle.dumps(resolved.training_batches(DataShard(rank, 2), 0))) for rank in range(2)]
    seen = []
    for step in range((240 - len(held_out)) // 2):
        seen += [number for stream in streams for number in numbers(stream.load(step, step + 1))]
        if step % 4 == 0:
            assert bytes_on_disk(cache) <= size / 10
    assert len(set(seen + held_out)) >= 239
    assert size <= sum(size for _, size in downloads) <= 1.3 * size


def test_tars_are_counted_only_as_they_are_reached_and_a_resumed_run_reads_none_again(tmp_path, node, downloads):
    folder = write_shards(tmp_path / "shards", [3, 4, 5] * 20, ".tar")
    job = streamed_job(folder, NARROW | {"train.batch_size": 1, "data.validation": 0})
    resolved = resolve(job)
    assert "about 2" in resolved.describe_sources()[0]
    first_steps(resolved, 1)
    assert len(downloads) <= 4 + 3
    expected = numbers(first_steps(resolved, 200))[-1:]

    node("replacement")
    downloads.clear()
    assert numbers(resolve(job).training_batches(DataShard(), 0).load(199, 200)) == expected
    assert len(downloads) <= 1 + 3
    node("another")
    shutil.rmtree(tmp_path / "runs/.cache")
    assert numbers(resolve(job).training_batches(DataShard(), 0).load(199, 200)) == expected


def test_bad_rows_and_a_corrupt_row_group_cost_only_themselves(tmp_path):
    folder = write_shards(tmp_path / "shards", SIZES)
    rows = numbered_rows(9, 12)
    rows[0]["x"] = None
    rows[7]["x"] = np.zeros(3, np.float32)
    write_shard(folder / "0001.parquet", rows)
    corrupt = write_shard(folder / "0003.parquet", numbered_rows(28, 10), row_group_size=5)
    data = corrupt.read_bytes()
    corrupt.write_bytes(data[:4] + b"\xff" * 30 + data[34:])

    batch = training_samples(resolve(streamed_job(folder, ONE_EPOCH)))
    errors = errors_of(batch)
    assert sorted(errors) == [9, 16, 28, 29, 30, 31, 32]
    assert "0001.parquet, row 7: x has 3 values" in errors[16]
    assert "0003.parquet is corrupt" in errors[30]
    sound = batch.take(np.flatnonzero(batch.tags["error"] == ""))
    assert numbers(sound) == sound.tags["index"].tolist()
    assert len(sound) == ROWS - 7


def test_a_tar_that_is_cut_short_gives_its_whole_samples_and_one_that_names_it(tmp_path):
    folder = write_shards(tmp_path / "shards", SIZES, ".tar")
    # Each sample has two members, of a header and one block.
    (folder / "0001.tar").write_bytes((folder / "0001.tar").read_bytes()[: 5 * 2048 + 700])
    (folder / "0002.tar").write_bytes(b"not a tar" * 100)
    counted = resolve(streamed_job(folder, ONE_EPOCH))
    batch = training_samples(counted)
    errors = errors_of(batch)
    assert sorted(errors) == [1_000_000_005, 2_000_000_000]
    assert "0001.tar is cut short" in errors[1_000_000_005]
    sound = batch.take(np.flatnonzero(batch.tags["error"] == ""))
    assert sorted(numbers(sound)) == [*range(9 + 5), *range(28, ROWS)]


def identity(job):
    resolver = JobResolver(job)
    resolver.prepare(run_in_process)
    return resolver.identity().values


@pytest.mark.parametrize("suffix", [".parquet", ".tar"])
def test_a_file_that_changes_stops_the_run_and_its_resumption(tmp_path, suffix):
    folder = write_shards(tmp_path / "shards", SIZES, suffix)
    job = streamed_job(folder, ONE_EPOCH)
    before = identity(job)
    assert identity(streamed_job(shutil.copytree(folder, tmp_path / "moved/shards"), ONE_EPOCH)) == before
    resolved = resolve(job)

    write_shard(folder / f"0004{suffix}", numbered_rows(500, SIZES[4]))
    with pytest.raises(JobError, match=f"0004{suffix} has changed since the run began"):
        training_samples(resolved)
    assert identity(job)["data.sources.0.content"] != before["data.sources.0.content"]
    (folder / f"0004{suffix}").unlink()
    with pytest.raises(JobError, match=f"0004{suffix} has gone"):
        training_samples(resolved)


def test_values_that_the_sample_does_not_foresee_stop_the_run(tmp_path):
    for number in range(5):
        write_shard(tmp_path / f"shards/{number}.jsonl", [{"x": [1, 2.5 if number == 2 else 2], "target": 0.5}] * 4)
    resolved = resolve(streamed_job(tmp_path / "shards", ONE_EPOCH))
    with pytest.raises(JobError, match=r"x holds float32 in .*2\.jsonl, and int64 in the sampled shards"):
        training_samples(resolved)


def test_parquet_footers_give_the_number_of_classes_and_sorted_classes_get_a_warning(tmp_path):
    for number, label in enumerate([0, 0, 1, 7, 2, 2]):
        write_shard(tmp_path / f"shards/{number}.parquet", [{"x": [0.5], "target": label}] * 20)
    resolved = resolve(streamed_job(tmp_path / "shards", NARROW | {"task.loss": "cross_entropy"}))
    assert resolved.mixture.spec.classes["target"].count == 8
    (warning,) = resolved.warnings
    assert "sorted by target, and a batch draws on 3 of the 6 shards" in warning

    (tmp_path / "shards/3.parquet").unlink()
    assert resolve(streamed_job(tmp_path / "shards", NARROW | {"task.loss": "cross_entropy"})).warnings == []


def test_token_rows_are_those_of_the_cached_source(tmp_path):
    texts = [f"{'word ' * (number % 7)}{number}" for number in range(60)]
    texts[33] = "é" * 40
    for number in range(6):
        write_shard(tmp_path / f"shards/{number}.parquet", [{"text": text} for text in texts[10 * number :][:10]])

    def rows(cache):
        overrides = {"task.use": "causal_lm", "task.vocab_size": 260, "data.sources.0.cache": cache}
        batch = training_samples(resolve(streamed_job(tmp_path / "shards", ONE_EPOCH | overrides)))
        return batch.take(np.argsort(batch.tags["index"])).to_columns()

    streamed, cached = rows(cache=False), rows(cache=True)
    for name in cached.keys() - {"tags/key"}:
        assert np.array_equal(streamed[name], cached[name]), name


def test_a_limit_that_is_too_small_says_what_is_enough(tmp_path):
    folder = write_shards(tmp_path / "shards", SIZES, width=4000)
    wide = {"data.sources.0.shuffle_shards": 8, "data.local_cache_gb": 0.001}
    with pytest.raises(JobError, match="no room for the 8 shards that are shuffled together") as caught:
        resolve(streamed_job(folder, wide))
    enough = float(str(caught.value).partition("at least ")[2].partition(",")[0])
    resolved = resolve(streamed_job(folder, ONE_EPOCH | wide | {"data.local_cache_gb": enough}))
    assert sorted(numbers(training_samples(resolved))) == list(range(ROWS))


def test_a_validation_source_is_scored_whole_beside_a_cached_source(tmp_path):
    sources = [
        {"path": str(write_shards(tmp_path / "train", [30]))},
        {"path": str(write_shards(tmp_path / "held", SIZES, ".tar")), "cache": False, "split": "validation"},
    ]
    resolved = resolve(streamed_job(tmp_path / "train", {"data.sources.0.cache": True, "data.sources": sources}))
    assert numbers(validation_samples(resolved)) == list(range(ROWS))
    assert set(training_samples(resolved).tags["source"]) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".parquet", ".tar"])
def test_an_outage_is_waited_out_or_ends_the_run_and_never_costs_a_row(tmp_path, s3, suffix):
    address = s3.upload(write_shards(tmp_path / "shards", [5] * 4, suffix), "shards")

    def resolved_with(timeout_s):
        overrides = {"data.sources.0.path": address, "run.storage_timeout_s": timeout_s}
        return resolve(streamed_job(tmp_path / "shards", ONE_EPOCH | overrides))

    impatient, patient = resolved_with(0), resolved_with(30)
    s3.fail_with = lambda environ: 403 if environ["REQUEST_METHOD"] == "GET" else None
    with pytest.raises(RunFailed, match=r"Cannot read .*run\.storage_timeout_s"):
        training_samples(impatient)

    failures = [403] * 2
    s3.fail_with = lambda environ: failures.pop() if failures and environ["REQUEST_METHOD"] == "GET" else None
    batch = Batch.join(list(patient.training_batches(DataShard(), 0)))
    assert not failures
    assert sorted(numbers(batch)) == list(range(20))
    assert "error" not in batch.tags


def test_a_folder_of_images_gives_the_batches_of_the_cached_source(tmp_path):
    for number in range(40):
        file = tmp_path / f"photos/{('cat', 'dog', 'eel')[number % 3]}/{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"no picture" if number == 31 else videos.png(videos.numbered(number)))

    def batch_of(cache):
        overrides = {"task.loss": "cross_entropy", "data.augment": {"flip": True}, "data.sources.0.cache": cache}
        return first_steps(resolve(streamed_job(tmp_path / "photos", overrides | {"data.validation": 0})), 5)

    streamed, cached = batch_of(cache=False), batch_of(cache=True)
    assert errors_of(streamed).keys() == errors_of(cached).keys() != set()
    for name in ("x", "target"):
        assert np.array_equal(streamed.inputs[name], cached.inputs[name])


def test_a_cached_source_that_would_fill_the_disk_is_stopped_early(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "shards", SIZES, width=1000)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=200_000))
    with pytest.raises(JobError, match=r"needs about 0\.0003\d+ GB .* Set `cache: false` on this source"):
        resolve(streamed_job(folder, {"data.sources.0.cache": True}))

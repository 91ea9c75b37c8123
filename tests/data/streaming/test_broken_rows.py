"""A fault in one row of a streamed file costs that row alone."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.data.streaming.support import numbers, streamed_job
from tests.data.streaming.test_tables import ONE_EPOCH, errors_of
from tests.data.support import training_samples


def csv_line(number):
    return f"{number},{number}"


def json_line(number):
    return json.dumps({"x": number, "target": number})


def json_lines(number):
    return json.dumps({"x": number, "target": number, "notes": [{"a": 1}]}, indent=1)


@pytest.mark.parametrize(
    ("write", "line", "reason"),
    [
        (csv_line, "1,5,13", "row 3 (line 5): it has more cells"),
        (csv_line, ",13", "x has a missing or infinite number"),
        (json_line, '{"x": [', "row 3 (line 4): it is not valid JSON"),
        (json_line, "13", "it is not a JSON object"),
        (json_line, '{"x": "one", "target": 13}', "row 3 (line 4): x"),
        (json_line, '{"x": NaN, "target": 13}', "x has a missing or infinite number"),
        (json_lines, json_lines(13).replace('"x":', '"x"'), "it is not valid JSON"),
    ],
)
def test_the_other_rows_of_its_file_are_trained_on(tmp_path, write, line, reason):
    header, suffix = (["x,target"], "csv") if write is csv_line else ([], "jsonl")
    (tmp_path / "shards").mkdir()
    for file in range(3):
        lines = [line if number == 13 else write(number) for number in range(10 * file, 10 * file + 10)]
        (tmp_path / f"shards/{file}.{suffix}").write_text("\n".join([*header, *lines]))
    batch = training_samples(resolve(streamed_job(tmp_path / "shards", ONE_EPOCH)))
    ((row, error),) = errors_of(batch).items()
    assert row == 1_000_000_003
    assert reason in error
    assert "fatal" not in error
    sound = batch.take(np.flatnonzero(batch.tags["error"] == ""))
    assert sorted(numbers(sound)) == [*range(13), *range(14, 30)]
    assert sound.inputs["x"].ravel().tolist() == numbers(sound)


def test_a_shard_that_numbers_the_classes_differently_stops_the_run(tmp_path):
    (tmp_path / "shards").mkdir()
    for file, names in enumerate([["cat", "dog"], ["dog", "cat"], ["cat", "dog"]]):
        features = {"info": {"features": {"target": {"names": names, "_type": "ClassLabel"}}}}
        table = pa.table({"x": [0.5, 1.5], "target": [0, 1]}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, tmp_path / f"shards/{file}.parquet")
    resolved = resolve(streamed_job(tmp_path / "shards", ONE_EPOCH | {"task.loss": "cross_entropy"}))
    with pytest.raises(JobError, match=r"1\.parquet names the ids in target dog, cat, and the sampled shards"):
        training_samples(resolved)

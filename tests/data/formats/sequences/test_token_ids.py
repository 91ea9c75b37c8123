"""Rows that were tokenized elsewhere: their padding, masks and packed sequences, and the doubts about them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app.core.spec import Sequences
from raytrain_app.data.collate_sequences import collate_sequences
from raytrain_app.data.formats.records import rows_from_records
from raytrain_app.data.formats.sequences import SequenceConverter, is_sequence_column
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.data.support import training_samples
from tests.released.support import train_without_ray
from tests.support import toys
from tests.support.jobs import SGD, exported, run_engine
from tests.support.language import prepare_rows, stored_rows, text_job, write_rows

X = -100
IDS = [5, 6, 7, 2]
WHOLE = {"input_ids": IDS, "labels": [X, 6, 7, 2]}
ANSWER = {"input_ids": IDS, "labels": [X, X, 7, 2]}
PACKED = {"input_ids": IDS, "labels": [X, 6, X, 2], "position_ids": [0, 1, 0, 1]}
LEFT = {"input_ids": [2, 2, *IDS], "attention_mask": [0, 0, 1, 1, 1, 1]}
RIGHT = {"input_ids": [*IDS, 2, 2], "attention_mask": [1, 1, 1, 1, 0, 0]}


def corrections(resolved):
    return [note.text for note in resolved.notes if note.is_correction]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (LEFT, WHOLE),
        (RIGHT, WHOLE),
        ({"input_ids": [-1, *IDS, -1], "attention_mask": [False, True, True, True, True, False]}, WHOLE),
        (LEFT | {"position_ids": [1, 1, 0, 1, 2, 3]}, WHOLE),
        (LEFT | {"position_ids": [0, 1, 2, 3, 4, 5]}, WHOLE | {"position_ids": [2, 3, 4, 5]}),
        (LEFT | {"labels": [X, X, X, X, 7, 2]}, ANSWER),
        (LEFT | {"shift_labels": [X, X, X, 7, 2]}, ANSWER),
        (RIGHT | {"loss_mask": [0, 0, 1, 1, 1, 1]}, ANSWER),
        (LEFT | {"speech_labels": [X, X, 1, 2, 3, 4]}, WHOLE | {"speech_labels": [1, 2, 3, 4]}),
        ({"input_ids": IDS, "completion_mask": [0, 0, 1, 1]}, ANSWER),
        ({"input_ids": IDS, "assistant_masks": [0, 0, 1, 1]}, ANSWER),
        (RIGHT | {"completion_mask": [0, 1, 1, 1, 1, 1], "assistant_masks": [1, 0, 1, 1, 1, 1]}, ANSWER),
        ({"input_ids": IDS, "position_ids": [0, 1, 0, 1]}, PACKED),
        ({"input_ids": IDS, "seq_lengths": [2, 2], "labels": IDS}, PACKED),
        (LEFT | {"seq_lengths": [2, 2]}, PACKED),
        (RIGHT | {"seq_lengths": [2, 2, 2]}, PACKED),
        (RIGHT | {"attention_mask": [1, 1, 2, 2, 0, 0]}, PACKED),
        ({"input_ids": IDS, "attention_mask": [1, 1, 2, 2], "position_ids": [0, 1, 2, 3]}, PACKED),
    ],
)
def test_masks_and_boundaries_are_applied_without_a_warning(tmp_path, row, expected):
    resolved = prepare_rows(tmp_path, [row])
    assert stored_rows(resolved) == [expected]
    assert resolved.warnings == []
    assert len(corrections(resolved)) == 1


@pytest.mark.parametrize(
    ("row", "task", "expected", "warning"),
    [
        (RIGHT | {"labels": RIGHT["input_ids"]}, {}, WHOLE, "labels count tokens that attention_mask marks"),
        ({"input_ids": [5, 6, 0, 7, 2], "attention_mask": [1, 1, 0, 1, 1]}, {}, WHOLE, "zeros between tokens"),
        ({"input_ids": IDS, "labels": IDS, "completion_mask": [0, 0, 1, 1]}, {}, WHOLE, "the labels win"),
        (ANSWER, {"train_on": "all"}, ANSWER, "task.train_on is all, but"),
        ({"input_ids": IDS, "loss_mask": [0, 0, 2, 1]}, {}, ANSWER, "not weights"),
        ({"input_ids": IDS, "prompt": "a", "completion": "b"}, {}, WHOLE, "both input_ids and completion"),
        ({"input_ids": [*IDS, 9]}, {"max_length": 4}, WHOLE, "cuts rows to 4 tokens"),
        (WHOLE | {"completion_masks": [1], "weights": [1], "id": 1}, {}, WHOLE, "read: completion_masks, weights."),
        (WHOLE | {"token_type_ids": [0, 0, 1, 1], "images": []}, {}, WHOLE, "images, token_type_ids."),
    ],
)
def test_an_ambiguous_row_is_read_and_named(tmp_path, row, task, expected, warning):
    resolved = prepare_rows(tmp_path, [row], **task)
    assert stored_rows(resolved) == [expected]
    (only_warning,) = resolved.warnings
    assert warning in only_warning


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([{"input_ids": [3, 4, 5, 6, 7], "labels": [4, 5, 6, 7, 8]}], "already shifted"),
        ([{"input_ids": IDS, "shift_labels": IDS}], "repeat its input"),
        ([{"input_ids": [5, 6, 0, 0, 0]}, {"input_ids": [7, 0, 0, 0, 0]}], "run of the token 0.*2 rows"),
        ([{"input_ids": [0, 0, 0, 5, 6]}, {"input_ids": [0, 0, 0, 0, 7]}], "run of the token 0.*2 rows"),
        ([WHOLE, {"text": "ab"}], r"other rows have text.*1 row, starting with t.jsonl, row 1 \(line 2\)"),
        ([WHOLE, {"input_ids": IDS, "labels": [X] * 4}], "no token to train on.*1 row"),
    ],
)
def test_suspect_rows_are_counted(tmp_path, rows, warning):
    resolved = prepare_rows(tmp_path, rows)
    (only_warning,) = resolved.warnings
    assert re.search(warning, only_warning)
    assert corrections(resolved) == []


@pytest.mark.parametrize(
    ("row", "is_changed"),
    [
        ({"input_ids": [*IDS, 9]}, True),
        ({"text": "abcd"}, True),
        ({"text": "abc"}, False),
        ({"input_ids": [*IDS, 9], "labels": [*IDS, X]}, False),
        ({"input_ids": [*IDS, 9], "shift_labels": [6, 7, 2, 9]}, False),
    ],
)
def test_a_cut_is_a_correction_only_if_the_release_trained_on_the_token_beyond_it(tmp_path, row, is_changed):
    texts = corrections(prepare_rows(tmp_path, [row], max_length=4))
    assert ["beyond the cut" in text for text in texts] == [True] * is_changed


def test_train_on_all_counts_the_prompt_but_not_the_padding(tmp_path):
    rows = [LEFT | {"completion_mask": [0, 0, 0, 0, 1, 1]}]
    path = write_rows(tmp_path / "t.jsonl", rows)
    assert stored_rows(resolve(text_job(path))) == [ANSWER]
    assert stored_rows(resolve(text_job(path, train_on="all"))) == [WHOLE]


def test_columns_that_change_nothing_leave_the_checksum_alone(tmp_path):
    row = {"input_ids": IDS, "speech_labels": [1]}
    trivial = {"attention_mask": [1] * 4, "position_ids": [0, 1, 2, 3], "seq_lengths": [4], "token_type_ids": [0] * 4}
    metadata = {"id": 3, "source": "web", "text": "ab", "prompt_id": "x", "special_tokens_mask": [0] * 4}
    plain = prepare_rows(tmp_path, [row])
    resolved = prepare_rows(tmp_path, [row | trivial | metadata])
    assert resolved.mixture.sources[0].store.location == plain.mixture.sources[0].store.location
    assert list(resolved.mixture.spec.columns) == ["input_ids", "shift_labels", "speech_labels"]
    assert list(resolved.notes) == []


def test_a_packed_row_in_a_later_block_gives_the_same_store(tmp_path, monkeypatch):
    rows = [WHOLE] * 20 + [PACKED]
    in_one_block = prepare_rows(tmp_path, rows)
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 100)
    resolved = prepare_rows(tmp_path, rows)
    assert resolved.mixture.sources[0].store.location == in_one_block.mixture.sources[0].store.location
    assert stored_rows(resolved) == [WHOLE | {"position_ids": [0, 1, 2, 3]}] * 20 + [PACKED]


def test_every_source_gets_positions_that_continue_through_the_padding(tmp_path):
    packed = write_rows(tmp_path / "packed.jsonl", [PACKED, {"input_ids": [1] * 7, "seq_lengths": [4, 3]}])
    plain = write_rows(tmp_path / "plain.jsonl", [{"input_ids": [1] * 9}, {"input_ids": [3, 4]}])
    resolved = resolve(text_job(packed, {"data.sources": [{"path": str(packed)}, {"path": str(plain)}]}))
    spec = resolved.mixture.spec
    assert spec.columns["position_ids"] == spec.columns["input_ids"]
    batch = training_samples(resolved)
    assert batch.inputs["position_ids"].dtype == np.int64
    positions = {tuple(batch.take(slice(row, row + 1)).inputs["position_ids"][0]) for row in range(len(batch))}
    assert positions == {(0, 1, 0, 1), (0, 1, 2, 3, 0, 1, 2), (0, 1), tuple(range(9))}

    store = resolved.mixture.sources[0].store
    assert collate_sequences(store, np.arange(2), spec).inputs["position_ids"][0].tolist() == [0, 1, 0, 1, 2, 3, 4]
    limited = collate_sequences(store, np.arange(2), spec, context_length=4)
    assert limited.inputs["position_ids"][0].tolist() == [0, 1, 0, 1, 2, 3, 0]


def test_the_context_limit_applies_to_each_sequence_without_its_padding():
    def convert(row):
        rows = rows_from_records([row], is_sequence_column, origin="t", row_names=[0])
        return SequenceConverter.from_head(rows, Sequences(longest=4))(rows)

    assert len(convert(LEFT)["input_ids[]"][0]) == 4
    assert len(convert({"input_ids": IDS * 2, "seq_lengths": [4, 4]})["input_ids[]"][0]) == 8
    with pytest.raises(JobError, match="reaches position 4, and the model takes 4"):
        convert({"input_ids": IDS * 2, "seq_lengths": [3, 5]})


def test_parquet_and_npz_are_read_like_json_lines(tmp_path):
    columns = {name: [LEFT[name], RIGHT[name]] for name in LEFT}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **columns)
    for name in ("t.parquet", "t.npz"):
        assert stored_rows(resolve(text_job(tmp_path / name))) == [WHOLE, WHOLE]


@pytest.mark.parametrize(
    ("row", "task", "message"),
    [
        ({"input_ids": IDS, "attention_mask": [1]}, {}, "attention_mask has 1 values and input_ids has 4"),
        ({"input_ids": IDS, "attention_mask": [0, 0, 0, -9]}, {}, "attention_mask holds -9"),
        ({"input_ids": IDS, "completion_mask": [X, X, 1, 1]}, {}, "completion_mask holds -100"),
        ({"input_ids": IDS, "position_ids": [-1, 0, 1, 2]}, {}, "position_ids holds -1"),
        ({"input_ids": IDS, "seq_lengths": [2, 3]}, {}, "add up to the row's 4 tokens"),
        ({"input_ids": IDS, "attention_mask": [0] * 4}, {}, "t.jsonl has no token to train on"),
        ({"input_ids": IDS, "assistant_masks": [0] * 4}, {}, "t.jsonl has no token to train on.*task.train_on"),
        (ANSWER, {"max_length": 2}, "t.jsonl has no token to train on. task.max_length"),
        ({"instruction": "a", "output": "b"}, {}, "columns are instruction, output. Name a question prompt"),
    ],
)
def test_an_unusable_row_is_refused(tmp_path, row, task, message):
    with pytest.raises(JobError, match=message):
        prepare_rows(tmp_path, [row], **task)


@pytest.mark.slow
def test_padded_rows_on_two_ranks_train_like_unpadded_ones_on_one(tmp_path):
    overrides = SGD | {"train.steps": 3}
    padded_rows = [LEFT | {"completion_mask": [0, 0, 0, 0, 1, 1]}, RIGHT | {"completion_mask": [1] * 6}] * 2
    padded = text_job(write_rows(tmp_path / "padded.jsonl", padded_rows), overrides)
    plain = text_job(write_rows(tmp_path / "plain.jsonl", [ANSWER, WHOLE] * 2), overrides)
    run_engine(padded, tmp_path / "padded", world_size=2)
    run_engine(plain, tmp_path / "plain")
    toys.assert_close(exported(tmp_path / "padded"), exported(tmp_path / "plain"))


@pytest.mark.slow
def test_a_released_run_that_trained_on_padding_resumes_and_says_what_changed(tmp_path):
    # The release ignored attention_mask, so it stored these rows as if they had none.
    path = write_rows(tmp_path / "t.jsonl", [{"input_ids": RIGHT["input_ids"]}] * 4)
    config = text_job(path, {"run.name": "run"}).model_dump(mode="json")
    folder = train_without_ray(config, {"train.steps": 2})
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"format_version": 1}))

    write_rows(path, [RIGHT] * 4)
    warnings = []
    train_without_ray(config, {"train.steps": 4}, on_warning=warnings.append)
    assert any(text.startswith("Changed since this run began: t.jsonl: Padding that") for text in warnings)

"""`raytrain inspect` lists all the faults of tables and images, and prints an entry only if `check` passes it."""

import io
import json
import re

import numpy as np
import pytest
import yaml

from raytrain_app.commands.check import check
from raytrain_app.config.jobfile import read_job
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console
from tests.data.formats.sources import source_job
from tests.inspection.test_inspect import run_inspect
from tests.support.datasets import write_parquet
from tests.support.images import encode, photo, with_damaged_chunk_length, write_files
from tests.support.pretrained import save_tokenizer

ENTRY_HEADING = "For data.sources:"
BROKEN_PNG = with_damaged_chunk_length(encode(photo()))


def write_lines(tmp_path, rows):
    lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
    return write_files(tmp_path, {"t.jsonl": b"\n".join(lines)}) / "t.jsonl"


def write_npz(tmp_path, **columns):
    np.savez(tmp_path / "t.npz", **columns)
    return tmp_path / "t.npz"


def assert_lists(path, *expected):
    """Asserts that the output has all these texts, and no entry."""
    output = run_inspect(path)
    for text in expected:
        assert text in output, output
    assert ENTRY_HEADING not in output
    return output


USABLE = {
    "photographs": lambda path: write_files(path / "set", {f"{n}.jpg": photo(n) for n in range(3)}),
    "pairs": lambda path: write_files(path / "set", {"x/a.png": photo(), "target/a.ppm": photo()}),
    "a folder called meta": lambda path: write_files(path / "set", {"images/a.png": photo(), "meta/README": b""}),
    "image column": lambda path: write_parquet(path / "t.parquet", {"target": [encode(photo())] * 3}),
    "unused objects": lambda path: write_npz(path, x=np.eye(3), target=np.ones(3), notes=np.array([{}])),
    "unused mixed types": lambda path: write_lines(path, [{"text": "ab", "id": 1}, {"text": "cd", "id": "two"}]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", USABLE)
def test_the_printed_entry_passes_check(tmp_path, kind):
    description, _, entry = run_inspect(USABLE[kind](tmp_path)).partition(ENTRY_HEADING)
    assert "warning" not in description
    task = re.search(r"task\.use: (\w+)", description)[1]
    output = io.StringIO()
    check(read_job(source_job(tmp_path, "", task), {"data.sources": yaml.safe_load(entry)}), Console(output))
    assert "One step" in output.getvalue()


@pytest.mark.parametrize(
    ("columns", "task", "expected"),
    [
        ({"x": np.eye(3), "target": np.eye(3), "loss_mask": np.ones((3, 2))}, "supervised", "Give the mask that shape"),
        ({"x": np.eye(3) * np.nan, "target": np.eye(3)}, "supervised", "Most rows have a NaN"),
        ({"x": np.ones((0, 2)), "target": np.ones(0)}, "supervised", "has no rows"),
        ({"x": np.eye(3), "target": np.eye(3), "timestep": np.ones((3, 2))}, "supervised", "timestep has shape [2]"),
        ({"x": np.eye(3), "target": np.eye(3) * 1e30}, "supervised", "whose square overflows"),
        ({"target": np.ones(3)}, "diffusion", "Diffusion takes channels"),
        ({"features": np.eye(3)}, "supervised", "name them x and target"),
    ],
)
def test_no_entry_is_printed_for_a_table_that_check_refuses(tmp_path, columns, task, expected):
    path = write_npz(tmp_path, **columns)
    assert_lists(path, expected)
    with pytest.raises(JobError):
        check(read_job(source_job(tmp_path, path, task)), Console(io.StringIO()))


def test_class_folders_with_mixed_sizes_and_corrupt_files(tmp_path):
    files = {f"cat/{n}.png": photo() for n in range(3)} | {"cat/bad.png": BROKEN_PNG, "dog/empty.jpg": b""}
    files |= {"dog/wide.png": photo(size=(9, 2)), "dog/tall.png": photo(size=(2, 9)), "dog/a.heic": b""}
    output = run_inspect(write_files(tmp_path / "set", files))
    for text in (
        "2 of 7 images cannot be read. Training drops",
        "and set data.image_size",
        ENTRY_HEADING,
        "bad.png is not a readable image",
        "empty.jpg is not a readable image",
        "3 sizes",
        "8 x 6 (3), 2 x 9 (1), 9 x 2 (1).",
        f"{tmp_path}/set/dog/wide.png is 9 x 2",
        "a.heic",
    ):
        assert text in output, output


def test_every_missing_partner_is_listed(tmp_path):
    files = dict.fromkeys(["x/a.png", "target/a.png", "x/b.png", "x/a.bmp"], photo()) | {"target/c.png": BROKEN_PNG}
    expected = ["b.png has no partner", "c.png has no partner", "have the same name", "c.png is not a readable"]
    assert_lists(write_files(tmp_path / "set", files), *expected)


@pytest.mark.parametrize("column", ["target", "image"])
def test_every_bad_image_of_a_column_is_listed(tmp_path, column):
    images = [BROKEN_PNG, encode(photo()), None, encode(photo(size=(3, 3)))]
    path = write_parquet(tmp_path / "t.parquet", {column: images})
    assert_lists(path, "row 0: target is not a readable", "row 2: target is null", "2 sizes")


def test_every_bad_line_is_listed(tmp_path):
    rows = [{"x": [1.0, 2.0], "target": 1.0}] * 40
    rows[0] = b'{"x": [1.0,'
    rows[3] = {"x": [1.0], "target": 1.0}
    rows[9] = {"x": "one", "target": 1.0}
    rows[20] = {"x": [1.0, 2.0]}
    rows[25] = b"[1, 2]"
    rows[30] = b'{"x": "\xff"}'
    rows[35] = {"x": [1.0, float("nan")], "target": 1.0}
    output = assert_lists(write_lines(tmp_path, rows), "x: NaN or infinity in 1 rows")
    warnings = output[output.index("warning:") :]
    assert sorted(map(int, re.findall(r"row (\d+) \(line", warnings))) == [0, 3, 9, 20, 25, 30]


def test_faults_across_files_are_listed_and_counted(tmp_path):
    folder = write_files(tmp_path / "set", {"a.parquet": b"junk", "e.parquet": b"junk"})
    write_parquet(folder / "b.parquet", {"x": [[1.0, 2.0]] * 16 + [[1.0]] * 70, "target": [1.0] * 85 + [None]})
    write_parquet(folder / "c.parquet", {"x": [[1.0, 2.0]], "target": ["one"], "timestep": [1]})
    write_parquet(folder / "d.parquet", {"x": [[1.0, 2.0]]})
    assert_lists(
        folder,
        "a.parquet is corrupt",
        "e.parquet is corrupt",
        "first 50 of 70 faults in rows of x",
        "row 85: target is null",
        "target holds string",
        "c.parquet has timestep",
        "d.parquet has no column target",
        "timestep is missing from 2 of 3",
    )


def test_a_column_of_messages_is_described_as_lists(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    assert "messages: list" in run_inspect(write_lines(tmp_path, [chat] * 2))


def test_every_bad_sequence_is_listed(tmp_path):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [1, -2]}, {"input_ids": [1, 2]}, {"input_ids": [1.5, 2]}]
    assert_lists(write_lines(tmp_path, rows), "row 1 (line 2): the token id -2", "row 3 (line 4): input_ids holds 1.5")


QUESTION = {"role": "user", "content": "w1 w2"}
ANSWER = {"role": "assistant", "content": "w3"}
TOOL_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "w4", "arguments": {"a": 1}}}]}
CHAT_ROWS = {
    "messages": {"messages": [QUESTION, ANSWER]},
    "a JSON string": {"messages": json.dumps([QUESTION, ANSWER])},
    "ShareGPT": {"conversations": [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]},
    "tool calls": {"messages": [QUESTION, TOOL_CALL, {"role": "tool", "content": "w5"}, ANSWER], "tools": "[{}]"},
    "text": {"text": [QUESTION, ANSWER], "chat_template_kwargs": {"enable_thinking": False}},
    "prompt and completion": {"prompt": [QUESTION], "completion": [ANSWER]},
}


@pytest.mark.parametrize("kind", CHAT_ROWS)
def test_the_entry_for_chat_rows_suits_a_model_with_a_template(tmp_path, kind):
    description, _, entry = run_inspect(write_lines(tmp_path, [CHAT_ROWS[kind]] * 4)).partition(ENTRY_HEADING)
    assert "task.use: causal_lm, and a task.model that has a chat template" in description
    assert "warning" not in description
    job = source_job(tmp_path, "", "causal_lm", tokenizer=save_tokenizer(tmp_path / "tokenizer"))
    assert resolve(read_job(job, {"data.sources": yaml.safe_load(entry)})).mixture.sources[0].store.rows == 4


def test_a_prompt_and_a_completion_as_strings_need_no_template(tmp_path):
    output = run_inspect(write_lines(tmp_path, [{"prompt": "a", "completion": "b", "weight": 2}] * 2))
    assert "task.use: causal_lm.\n" in output
    assert "These columns are not read: weight" in output


def test_every_bad_conversation_is_listed(tmp_path):
    chats = [[], [QUESTION, ANSWER], [{"content": "Hi"}], "Hi", [QUESTION], [QUESTION, ANSWER | {"content": "\ud800"}]]
    assert_lists(
        write_lines(tmp_path, [{"messages": chat} for chat in chats]),
        "row 0 (line 1): messages is []",
        "row 2 (line 3): a message in messages has no role",
        "row 3 (line 4): messages holds the string 'Hi'",
        "row 5 (line 6): a message holds half of a surrogate pair",
        "Rows that mark no answer",
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"input_ids": [1, 2], "completion_mask": [0, 0]}] * 4, "No row has a token to train on"),
        ([{"input_ids": [1, 2], "position_ids": [0]}] * 4, "row 3 (line 4): position_ids has 1 values"),
        ([{"input_ids": [1, 2]}] * 20 + [{"input_ids": [1, 2], "a_labels": [1, 2]}], "first rows lack"),
    ],
)
def test_no_entry_is_printed_for_sequences_that_a_job_refuses(tmp_path, rows, expected):
    path = write_lines(tmp_path, rows)
    assert_lists(path, expected)
    with pytest.raises(JobError):
        resolve(read_job(source_job(tmp_path, path, "causal_lm")))


def test_a_dataset_that_cannot_be_opened_at_all_is_refused(tmp_path):
    folder = write_files(tmp_path / "set", {"a.parquet": b"junk", "b.parquet": b""})
    output = run_inspect(folder, exit_code=2)
    assert "a.parquet is corrupt" in output
    assert "b.parquet is corrupt" in output

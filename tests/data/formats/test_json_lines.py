"""JSON Lines gives the same rows however it was saved, and a bad line is named."""

import gzip
import json

import pytest

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver
from tests.data.support import ROWS, assert_has_the_rows, read_table
from tests.support.jobs import table_job

LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
ROWS_WITH_NOTES = [row | {"note": [n, "a", None][n % 3]} for n, row in enumerate(ROWS)]
SAVED_AS = {
    "clean": CLEAN.encode(),
    "crlf and bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "blank lines, no last newline": ("\n" + "\n \n".join(LINES)).encode(),
    "trailing commas": ",\n".join([*LINES, ""]).encode(),
    "one array": json.dumps(ROWS, indent=2).encode(),
    "indented": "\n".join(json.dumps(row, indent=1, sort_keys=True) for row in ROWS).encode(),
    "broken over lines": CLEAN.replace(", ", ",\n").encode(),
    "lists of objects": CLEAN.replace("{", '{"note": [{"a": 1},\n{"a": 2}], ').encode(),
    "whole floats as integers": CLEAN.replace(".0", "").encode(),
    "other fields": "\n".join(json.dumps(row) for row in ROWS_WITH_NOTES).encode(),
    "stray spaces, other accents": CLEAN.replace('"é"', '" e\u0301\u2028"').encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("task_bytes", [1, 1 << 20])
@pytest.mark.parametrize("variant", SAVED_AS)
def test_json_lines_as_people_save_them(tmp_path, variant, task_bytes, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", task_bytes)
    (tmp_path / "t.jsonl").write_bytes(SAVED_AS[variant])
    assert_has_the_rows(*read_table(tmp_path / "t.jsonl"))


@pytest.mark.parametrize("task_bytes", [200, 1 << 20])
@pytest.mark.parametrize(
    ("bad_line", "message"),
    [
        ('{"x": [1, 2], "target": ', "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"x": [1], "target": 1}', "x has 1 values"),
        ('{"x": [1, null], "target": 1}', "x is null, or holds a null"),
        ('{"x": [1, 2]}', "target is null"),
        ('{"x": [1, "2"], "target": 1}', r"x is \[1, '2'\]"),
        ('{"x": 1, "target": 1}', "x is 1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, bad_line, message, task_bytes, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", task_bytes)
    (tmp_path / "t.jsonl").write_text("\n".join(["", *LINES[:30], bad_line, *LINES[30:]]))
    with pytest.raises(JobError, match=rf"t\.jsonl, row 30 \(line 32\): .*{message}"):
        read_table(tmp_path / "t.jsonl")


def test_a_line_over_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 10)
    monkeypatch.setattr("raytrain_app.data.formats.json_lines.MAX_ROW_BYTES", 50)
    short_line = json.dumps({"x": [1], "target": [1]})
    long_line = json.dumps({"x": [1] * 100, "target": [1]})
    (tmp_path / "t.jsonl").write_text(f"{short_line}\n{long_line}\n")
    with pytest.raises(JobError, match="line 2, is over"):
        JobResolver(table_job(tmp_path / "t.jsonl"))

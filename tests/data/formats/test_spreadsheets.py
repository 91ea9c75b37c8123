"""CSV and TSV files as spreadsheets save them give a clean file's rows, or a message that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest

from raytrain_app.data.formats.files import file_row_readers
from raytrain_app.data.formats.plain_csv import LineNames
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location
from tests.data.formats.reading import CLASSIFY, read_all, warning_with

COLUMNS = {"x": ["size", "price"], "target": "kind"}
X = [[1.5, 1200], [-0.25, 35], [3, 25000]]
CLEAN = "size,price,kind\n1.5,1200,cat\n-0.25,35,é\n3,25000,cat\n"

SAVED_AS = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "German": "size;price;kind\n1,5;1.200,00;cat\n-0,25;35,00;é\n3;25.000,00;cat\n",
    "French": "size;price;kind\n1,5;1\u202f200 €;cat\n\u22120,25;35 €;e\u0301\n3;25\u00a0000 €;cat\n",
    "commas in quotes": 'size,price,kind\n"1,5",1200,cat\n"-0,25",35,é\n3,25000,cat\n',
    "accounts": 'size,price,kind\n150%,"$1,200.00",cat\n(0.25),$35.00,é\n3E+00,"$25,000.00",cat\n',
    "declared delimiter": "sep=|\n" + CLEAN.replace(",", "|"),
    "spaces": 'Size , PRICE, kind\n1.5, 1200, "cat"\n-0.25, 35, é \n3, 25000, cat\n',
    "empty rows and columns": ",,,,\n,size,price,kind,\n,1.5,1200,cat,\n,,,,\n,-0.25,35,é,\n\n,3,25000,cat,\n,,,,\n",
    "index and notes": ',kind,note,price,size\n0,cat,"a, ""b""\nc",1200,1.5\n1,é,,35,-0.25\n2,cat,;,25000,3',
    "joined files": CLEAN.replace("3,25000", "size,price,kind\n3,25000"),
}
WARNED = {
    "titles": ("Pets,,\nExported,2024-01-05,\n,,\n" + CLEAN, "above the header is left out"),
    "bare title": ("My pets\n" + CLEAN.replace(",", "\t"), "'My pets'"),
    "totals": ("name,size,price,kind\na,1.5,1200,cat\nb,-0.25,35,é\nc,3,25000,cat\nTotal,4.25,26235,\n", "line 5"),
    "remark": (CLEAN + "\nSource: the shop,,\n", "Totals or remarks below the table"),
    "thousands": ("size;price;kind\n1,5;1.200;cat\n-0,25;35;é\n3;25.000;cat\n", "thousands separator"),
}


def read_text(tmp_path, text, name="t.csv", columns=COLUMNS, **options):
    file = tmp_path / name
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_all(tmp_path, {"path": file, "columns": columns}, **{"task": CLASSIFY} | options)


def assert_has_the_rows(reading):
    assert reading.inputs["x"].tolist() == X
    assert reading.inputs["target"].tolist() == [0, 1, 0]
    assert reading.class_names == {"target": ["cat", "é"]}


@pytest.mark.parametrize("task_bytes", [4, 1 << 20])
@pytest.mark.parametrize("form", SAVED_AS)
def test_each_form_gives_the_clean_rows(tmp_path, monkeypatch, form, task_bytes):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", task_bytes)
    reading = read_text(tmp_path, SAVED_AS[form])
    assert_has_the_rows(reading)
    assert reading.warnings == []


@pytest.mark.parametrize("task_bytes", [4, 1 << 20])
@pytest.mark.parametrize("form", WARNED)
def test_what_is_left_out_or_inferred_is_named(tmp_path, monkeypatch, form, task_bytes):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", task_bytes)
    text, expected = WARNED[form]
    reading = read_text(tmp_path, text)
    assert_has_the_rows(reading)
    assert reading.warnings == [warning_with(reading, expected)]


def test_a_gzipped_file(tmp_path):
    assert_has_the_rows(read_text(tmp_path, gzip.compress(CLEAN.encode()), name="t.csv.gz"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size;price;kind\n1;1.200;cat\n2;35;dog\n", r"row 0 \(line 2\): price is '1.200', which may mean 1.2 or 1200"),
        ('size,price,kind\n1,35,cat\n2,"1,200",dog\n', r"row 1 \(line 3\): price is '1,200', which may mean"),
        ("size;price;kind\n1,5;1;a\n2,5;1;b\n3.5;1;a\n", r"line 4\): size is '3.5', and .* have a decimal comma"),
        (CLEAN.replace("-0.25", "about 3"), r"row 1 \(line 3\): size is 'about 3', which is not a number"),
        (CLEAN.replace("-0.25", "-0,25"), r"line 3\): it has more cells than the 3"),
        (CLEAN.replace("35,é", "35,"), r"line 3\): kind is \"\", and must be the name of a class"),
        (CLEAN.replace("é", '"é'), "line 3: a quotation mark is not closed"),
        (CLEAN.encode("cp1252"), "line 3, is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1, is not UTF-8"),
        ("1.5,1200,0\n2,35,1\n", "has no header"),
        ("size,price,kind\n", "has no rows"),
        ("", "has no rows"),
        (CLEAN.replace("price", "size"), "2 columns called size"),
        (CLEAN.replace("price", "prize"), "no column price, from which x is read. Did you mean prize"),
        ("size,price,kind\n1,$2,a\n1,€2,b\n", "amounts in \\$, €"),
    ],
)
def test_a_file_that_is_ambiguous_or_broken_is_refused(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        read_text(tmp_path, text)


@pytest.mark.parametrize("gap", ["", "NA", "#DIV/0!"])
def test_a_missing_number_is_a_nan_for_the_guard(tmp_path, gap):
    reading = read_text(tmp_path, CLEAN.replace("35", gap))
    np.testing.assert_array_equal(reading.inputs["x"][:, 1], [1200, np.nan, 25000])
    assert "row 1 (line 3)" in warning_with(reading, "are read as NaN")


@pytest.mark.parametrize("options", [{}, {"sep": "\t", "float_format": "%.3f"}, {"sep": ";", "decimal": ","}])
def test_a_large_file_equals_what_pandas_reads(tmp_path, monkeypatch, options):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 8000)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 12)) * 50, columns=[f"pixel{n}" for n in rng.permutation(12)])
    frame["note"] = ["one\ntwo" if row % 7 else "" for row in range(300)]
    frame["y"] = rng.integers(2, size=300).astype(bool)
    frame.to_csv(tmp_path / "t.csv", **options)
    reading = read_all(tmp_path, {"path": tmp_path / "t.csv", "columns": {"x": "pixel*", "target": "y"}})
    expected = pd.read_csv(tmp_path / "t.csv", sep=options.get("sep", ","), decimal=options.get("decimal", "."))
    np.testing.assert_array_equal(reading.inputs["x"], expected[[f"pixel{n}" for n in range(12)]].astype("float32"))
    assert reading.inputs["target"].tolist() == expected["y"].tolist()


def test_lists_that_pandas_saved(tmp_path):
    pd.DataFrame({"x": X, "target": [1, 2, 3]}).to_csv(tmp_path / "t.csv")
    assert read_all(tmp_path, tmp_path / "t.csv").inputs["x"].tolist() == X


def test_text_for_a_language_model_stays_as_it_is(tmp_path):
    text = 'question,answer\n"1,000", 007\nTotal,NA\n'
    columns = {"prompt": "question", "completion": "answer"}
    reading = read_text(tmp_path, text, columns=columns, task={"use": "causal_lm"})
    texts = [bytes(token for token in row if 0 < token < 256) for row in reading.inputs["input_ids"].tolist()]
    assert texts == [b"1,000 007", b"TotalNA"]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("odd_line", ["", ",,", "size,price,kind", '"7",8,cat', "7,8", "\u00a0,,", "Total,1,2"])
def test_arrow_and_python_read_a_file_alike(tmp_path, monkeypatch, ending, odd_line):
    monkeypatch.setattr("raytrain_app.data.formats.files.READ_TASK_BYTES", 200)
    lines = [f"{row}.5,{-row},é{row % 3}" for row in range(30)]
    file = tmp_path / "t.csv"
    file.write_bytes(ending.join(["size,price,kind", *lines[:20], odd_line, *lines[20:], "Source: a shop"]).encode())

    def read():
        parts = [reader(lambda name: name != "price", None) for reader in file_row_readers(Location.of(file))]
        rows = [pair for part in parts for pair in zip(part.row_names, part.table.to_pylist(), strict=True)]
        return rows, [finding for part in parts for finding in part.findings], type(parts[0].row_names)

    *by_arrow, names_type = read()
    assert names_type is LineNames
    monkeypatch.setattr("raytrain_app.data.formats.spreadsheets.count_plain_rows", lambda data, sheet: 0)
    assert read() == (*by_arrow, list)


def test_class_names_for_a_language_model_get_a_warning(tmp_path):
    options = {"task": {"use": "causal_lm"}, "data__class_names": ["cat", "dog"]}
    assert warning_with(read_text(tmp_path, "text\nhello\n", columns={}, **options), "data.class_names has no effect")

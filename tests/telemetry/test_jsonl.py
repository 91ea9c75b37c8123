"""Files that grow, and are taken back."""

from raytrain_app.telemetry import jsonl
from tests.support.jobs import lines


def test_taking_a_file_back_keeps_what_lasts_and_drops_a_half_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(f'{{"n": {n}}}\n' for n in (9, 1, 2, 3, 7, 4)) + '{"n": 1}')
    for limit, left in ((2, [9, 1, 2, 7]), (0, [7]), (0, [7])):
        jsonl.take_back(path, lambda row, limit=limit: row["n"] > limit, lambda row: row["n"] == 7)
        assert [row["n"] for row in lines(path)] == left


def test_following_a_file_through_half_lines_and_a_rewind(tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = jsonl.Follower(path)
    assert list(rows) == []
    path.write_text('{"n": 1}\n{"n": 2}\n{"n"')
    assert next(iter(rows)) == {"n": 1} and list(rows) == [{"n": 2}] and list(rows) == []
    path.write_text('{"n": 1}\n{"n": 2}\n{"n": 3}\n')
    assert list(rows) == [{"n": 3}]
    path.write_text('{"n": 1}\n{"n": 20}\n{"n": 30}\n')
    assert [row["n"] for row in rows] == [1, 20, 30]

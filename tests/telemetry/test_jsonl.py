"""Tests JSON Lines files that grow and are rolled back."""

from raytrain_app.telemetry import jsonl
from tests.support.jobs import lines


def test_a_rollback_keeps_permanent_records_and_drops_an_unfinished_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    jsonl.append(path, [{"n": n} for n in (9, 1, 2, 3, 7, 4)])
    with path.open("a") as file:
        file.write('{"n": 1}')

    def numbers_after_rollback(limit):
        jsonl.roll_back(path, is_undone=lambda row: row["n"] > limit, is_permanent=lambda row: row["n"] == 7)
        return [row["n"] for row in lines(path)]

    assert numbers_after_rollback(limit=2) == [9, 1, 2, 7]
    assert numbers_after_rollback(limit=0) == [7]
    assert numbers_after_rollback(limit=0) == [7]


def test_a_follower_waits_for_unfinished_lines_and_starts_again_after_a_rollback(tmp_path):
    path = tmp_path / "rows.jsonl"
    follower = jsonl.Follower(path)
    assert list(follower) == []

    path.write_text('{"n": 1}\n{"n": 2}\n{"n"')
    assert next(iter(follower)) == {"n": 1}
    assert list(follower) == [{"n": 2}]
    assert list(follower) == []

    path.write_text('{"n": 1}\n{"n": 2}\n{"n": 3}\n')
    assert list(follower) == [{"n": 3}]

    path.write_text('{"n": 1}\n{"n": 20}\n{"n": 30}\n')
    assert [row["n"] for row in follower] == [1, 20, 30]

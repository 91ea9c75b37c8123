"""Adds closed-loop scores to the rows of the steps that they score, which were written some time before."""

import json
from collections.abc import Mapping
from pathlib import Path

from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.stats import Row
from raytrain_app.utils.partial_files import open_atomically


def merge_scores(path: Path, scores_by_step: Mapping[int, Row]) -> list[Row]:
    """Replaces the file, which keeps one row for each step, in order. Returns the scores that were not in it yet."""
    pending = dict(scores_by_step)
    news = []
    lines = []
    for row in jsonl.read(path):
        step = row["global_step"]
        # A step has no row if its metrics were lost with a worker.
        for earlier_step in sorted(each for each in pending if each < step):
            news.append({"global_step": earlier_step, **pending.pop(earlier_step)})
            lines.append(json.dumps(news[-1]))
        scores = pending.pop(step, {})
        if not scores.items() <= row.items():
            news.append({"global_step": step, **scores})
        lines.append(json.dumps(row | scores))
    for step in sorted(pending):
        news.append({"global_step": step, **pending[step]})
        lines.append(json.dumps(news[-1]))
    if news:
        with open_atomically(path) as file:
            file.writelines(f"{line}\n".encode() for line in lines)
    return news

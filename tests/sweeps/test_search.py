"""Each search proposes values from its space, and the same ones for the same seed."""

import itertools
import json
import math
import statistics

import pytest

from raytrain_app.config.schema import replace_keys
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.search import propose
from raytrain_app.sweeps.trial_log import TrialRecord


def test_random_and_grid_search():
    space = {
        "a.a": {"grid": [1, 2, 3]},
        "a.b": {"loguniform": [1e-6, 1]},
        "a.c": {"grid": ["x", "y"]},
        "a.d": {"randint": [2, 5]},
        "a.e": {"choice": [None, [1]]},
        "a.f": {"uniform": [-3, 1]},
    }
    sweep = Sweep(job="j", space=space, samples=100)
    proposals = [propose(sweep, index, earlier_trials=[]) for index in range(sweep.num_trials)]

    grid = list(itertools.product([1, 2, 3], "xy"))
    assert [(params["a.a"], params["a.c"]) for params in proposals] == grid * 100
    assert statistics.mean(math.log10(params["a.b"]) for params in proposals) == pytest.approx(-3, abs=0.3)
    assert statistics.mean(params["a.f"] for params in proposals) == pytest.approx(-1, abs=0.2)
    drawn_pairs = {json.dumps([params["a.d"], params["a.e"]]) for params in proposals}
    assert drawn_pairs == {json.dumps(pair) for pair in itertools.product([2, 3, 4], [None, [1]])}

    assert propose(sweep, trial_index=7, earlier_trials=[]) == proposals[7]
    reseeded = replace_keys(sweep, {"seed": 1})
    assert propose(reseeded, trial_index=7, earlier_trials=[]) != proposals[7]


def test_a_pure_grid_runs_once_by_default():
    assert Sweep(job="j", space={"a.a": {"grid": [1, 2, 3]}}).num_trials == 3


@pytest.mark.parametrize("mode", ["min", "max"])
def test_optuna_closes_in_on_the_best_and_learns_from_divergence(mode):
    space = {"a.x": {"uniform": [-10, 10]}, "a.kind": {"choice": [["bad"], ["good"]]}}
    sweep = Sweep(job="j", space=space, search="optuna", mode=mode)
    sign = 1 if mode == "min" else -1
    records = []
    for index in range(50):
        # A resumed sweep reads its trials back from JSON.
        params = json.loads(json.dumps(propose(sweep, index, records)))
        record = TrialRecord(trial=str(index), params=params, steps=9, status="diverged")
        if params["a.kind"] == ["good"]:
            record.status = "finished"
            record.metric = sign * abs(params["a.x"] - 3)
        records.append(record)

    # A random search would finish 10 of the last 20 trials, with a median distance of 5 from the best value.
    late_finished = [record for record in records[30:] if record.status == "finished"]
    assert len(late_finished) >= 14
    assert statistics.median(abs(record.metric) for record in late_finished) < 2

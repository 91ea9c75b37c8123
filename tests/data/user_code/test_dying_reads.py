"""A row whose reading ends the process."""

import signal
import sys

import numpy as np
import pytest

from raytrain_app.config.schema import replace_keys
from raytrain_app.core.crashes import READ, Conviction, CrashFindings, RowId
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import datasets, reading
from tests.support.commands import Command, wait_until, write_job
from tests.support.jobs import SGD, exported, lines, plain_table_loop, policy_job, table_job
from tests.support.poison import POISON, assert_same_weights, drive


@pytest.mark.slow
def test_the_row_is_found_and_named_and_the_weights_are_those_of_training_without_it(tmp_path):
    # The trial of the transform does not take this row.
    path = datasets.table(tmp_path / "t.parquet", codes={41: POISON})
    job = table_job(path, SGD | {"data.validation": 0, "train.steps": 12})
    outcome = drive(replace_keys(job, {"data.transform": f"{reading.MODULE}:die_on_poison"}), tmp_path / "run")
    assert outcome.results == [True]
    assert [(death.stage, len(death.rows)) for death in outcome.deaths] == [(READ, 96), (READ, 1), (READ, 1)]
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))
    incidents = lines(tmp_path / "run/incidents.jsonl")
    assert [(each["kind"], each["action"], each["phase"]) for each in incidents] == [("crash", "dropped", "read")] * 2
    assert incidents[0]["samples"] == [{"source": "t.parquet", "index": 41}]
    assert incidents[0]["detail"].startswith("Segmentation fault in poison.py")


def test_a_convicted_frame_keeps_its_name_and_leaves_the_others_as_they_are(tmp_path):
    resolved = resolve(policy_job(datasets.lerobot(tmp_path / "robot")))
    plain = resolved.training_batches(DataShard(), 0).load(0, 3)
    resolved.mixture.watch.findings = CrashFindings({RowId(0, 6): Conviction(READ, "")})
    batch = resolved.training_batches(DataShard(), 0).load(0, 3)
    is_convicted = plain.tags["index"] == 6
    assert batch.unreadable_rows().tolist() == np.flatnonzero(is_convicted).tolist() != []
    reading.assert_same_samples(batch, plain.take(np.flatnonzero(~is_convicted)))
    for tag in ("index", "episode", "frame", "key"):
        np.testing.assert_array_equal(batch.tags[tag], plain.tags[tag])


@pytest.mark.slow
def test_a_row_that_ends_the_process_while_its_dataset_is_described_is_named(tmp_path):
    source = {"path": f"{reading.MODULE}:Noisy", "args": {"codes": {"9": POISON}}, "cache": False}
    write_job(tmp_path, reading.job_for(tmp_path, source))
    script = "from raytrain_app.config.jobfile import read_job; from raytrain_app.job.resolver import resolve; "
    with Command(tmp_path, script + "resolve(read_job('job.yaml'))", program=(sys.executable, "-c")) as command:
        command.ends_with(-signal.SIGSEGV)
        wait_until(lambda: "while it was reading Noisy row 9: Segmentation fault" in command.output)

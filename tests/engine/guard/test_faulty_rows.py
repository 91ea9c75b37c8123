"""A whole job on a file with faulty rows, against a plain loop over the clean ones."""

from safetensors.torch import load_file

from tests.support import datasets, toys
from tests.support.jobs import SGD, lines, plain_table_loop, run_engine, table_job

EPOCHS = 3
FAULTY_ROWS = dict(zip([3, 20, 41, 77, 90], toys.KINDS, strict=True))


def test_five_faults_from_inside_a_users_model_cost_five_samples(tmp_path):
    path = datasets.table(tmp_path / "t.parquet", codes=FAULTY_ROWS)
    job = table_job(path, SGD | {"data.validation": 0, "train.epochs": EPOCHS})
    run = tmp_path / "run"
    run_engine(job, run, world_size=2)

    toys.assert_close(load_file(run / "final/model.safetensors"), plain_table_loop(job))
    dropped_rows = []
    for incident in lines(run / "incidents.jsonl"):
        if incident["action"] == "dropped":
            dropped_rows += [sample["index"] for sample in incident["samples"]]
    assert sorted(dropped_rows) == sorted([*FAULTY_ROWS] * EPOCHS)
    assert lines(run / "metrics.jsonl")[-1]["guard/samples_dropped"] == 15

"""Class names have the same ids in every source, in `eval` and under `run.init_from`, and stay with the model."""

import io
import json

import datasets
import numpy as np
import pytest
import torch

import raytrain_app
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.config import live
from raytrain_app.config.jobfile import dump_job, read_job
from raytrain_app.core.spec import Classes, DataSpec
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.telemetry.console import Console
from tests.commands.export.support import run_export
from tests.data.formats.reading import CLASSIFY, in_order, job_for, read_all, warning_with
from tests.data.support import training_samples
from tests.support import classifiers, pretrained
from tests.support.images import photo, write_files
from tests.support.jobs import SGD, lines, run_engine

NAMES = ["ant", "bee", "cat"]
TASK = CLASSIFY | {"model": "torch.nn:Linear", "model_args": {"in_features": 2, "out_features": 3}}
# The classes first appear in another order than the sorted one.
LABELS = [NAMES[-row % 3] for row in range(24)]
NAN_ROW = 4


def write_csv(path, labels, gap_at=None):
    cells = [f"{'' if row == gap_at else row / 10},{ord(label[0]) % 3},{label}" for row, label in enumerate(labels)]
    path.write_text("\n".join(["a,b,kind", *cells]))
    return {"path": str(path), "columns": {"x": ["a", "b"], "target": "kind"}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains through a NaN and an out-of-memory error, and resumes on two workers."""
    folder = tmp_path_factory.mktemp("classes")
    keys = SGD | {"train.epochs": None, "train.batch_size": 8, "train.ema_decay": None, "train.steps": 6}
    keys |= {"guard.faults": [{"step": 2, "kind": "oom"}]}
    job = job_for(folder, [write_csv(folder / "t.csv", LABELS, gap_at=NAN_ROW)], TASK, **keys)
    run_engine(read_job(job.model_dump(), {"train.steps": 3}), folder / "run")
    run_engine(job, folder / "run", world_size=2)
    (folder / "run/config.yaml").write_text(dump_job(job))
    return folder / "run"


@pytest.mark.slow
def test_the_run_has_a_plain_loops_weights_and_its_class_names(run):
    x = torch.tensor([[row / 10, ord(label[0]) % 3] for row, label in enumerate(LABELS)])
    ids = torch.tensor([NAMES.index(label) for label in LABELS])
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in resolve(read_job(str(run / "config.yaml"))).training_batches(DataShard(), 0):
        rows = [row for row in batch.tags["index"].tolist() if row != NAN_ROW]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), ids[rows]).backward()
        optimizer.step()
    trained = raytrain_app.load(run)
    torch.testing.assert_close(trained.model.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    assert trained.class_names == NAMES
    assert {incident["kind"] for incident in lines(run / "incidents.jsonl")} == {"nonfinite_input", "oom"}


def score(run, source):
    output = io.StringIO()
    evaluate(str(run), {"data.sources": [source | {"split": "validation"}]}, None, Console(output))
    return output.getvalue()


@pytest.mark.slow
def test_eval_warns_that_another_cache_setting_holds_out_other_rows(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    output = io.StringIO()
    evaluate(str(run), {"data.sources.0.cache": False, "data.validation": 0.5}, None, Console(output))
    assert "may include rows that the model was trained on" in output.getvalue()


@pytest.mark.slow
def test_eval_on_other_data_uses_the_models_ids(run, tmp_path):
    x = torch.tensor([[0, 0], [0.1, 2]])
    expected = torch.nn.functional.cross_entropy(raytrain_app.load(run).model(x), torch.tensor([2, 1]))
    assert f"{expected.item():.4g}" in score(run, write_csv(tmp_path / "t.csv", ["cat", "bee"]))
    with pytest.raises(JobError, match=r"\(dog\) that the model does not know. It knows: ant, bee, cat"):
        score(run, write_csv(tmp_path / "t.csv", ["cat", "dog"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "names", "ids", "warning"),
    [
        (["cat", "bee"], NAMES, [2, 1], "no row to train on for: ant"),
        (["cat", "aardvark"], [*NAMES, "aardvark"], [2, 3], "get the ids from 3 on: aardvark"),
        (["oak", "elm", "ash"], ["ash", "elm", "oak"], [2, 1, 0], "None of the classes"),
    ],
)
def test_init_from_keeps_the_earlier_ids(run, tmp_path, labels, names, ids, warning):
    reading = read_all(tmp_path, write_csv(tmp_path / "t.csv", labels), task=TASK, run__init_from=str(run))
    assert reading.class_names == {"target": names}
    assert reading.inputs["target"].tolist() == ids
    assert warning_with(reading, warning)


def test_sources_share_their_ids_and_bare_ids_are_doubted(tmp_path):
    sources = [write_csv(tmp_path / "a.csv", ["cat", "ant"]), write_csv(tmp_path / "b.csv", ["cat", "bee"])]
    reading = read_all(tmp_path, *sources, write_csv(tmp_path / "c.csv", ["1"]), task=CLASSIFY)
    assert reading.inputs["target"].tolist() == [2, 0, 2, 1, 1]
    assert reading.warnings == [warning_with(reading, "c.csv has only ids")]


def test_class_names_order_text_and_name_ids(tmp_path):
    sources = [write_csv(tmp_path / "a.csv", ["cat", "ant"]), write_csv(tmp_path / "b.csv", ["1"])]
    reading = read_all(tmp_path, *sources, task=CLASSIFY, data__class_names=["cat", "bee", "ant"])
    assert reading.inputs["target"].tolist() == [0, 2, 1]
    assert reading.warnings == []
    with pytest.raises(JobError, match=r"\(ant\) that data\.class_names lacks"):
        read_all(tmp_path, *sources, task=CLASSIFY, data__class_names=["cat", "bee"])
    assert warning_with(read_all(tmp_path, sources[1], data__class_names=NAMES), "data.class_names has no effect")


@pytest.mark.parametrize(
    ("labels", "text"),
    [(["cat", "Cat."], "differ only in case"), (["cat", "N/A"], "marks a missing label"), (["0", "1", "l"], "also l")],
)
def test_labels_that_look_like_slips_are_named(tmp_path, labels, text):
    assert warning_with(read_all(tmp_path, write_csv(tmp_path / "t.csv", labels), task=CLASSIFY), text)


def test_a_run_that_began_without_names_keeps_its_ids_and_its_number_of_classes(tmp_path):
    def labelled(names):
        features = datasets.Features(x=datasets.Value("float32"), target=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict({"x": [0, 1], "target": [0, 1]}, features)

    stored_spec = DataSpec(sources=["a", "b"], embodiments=["a", "b"], classes={"target": Classes(count=2)})
    with live.registered({"live:a": labelled(NAMES), "live:b": labelled(NAMES[::-1])}):
        resolver = JobResolver(job_for(tmp_path, ["live:a", "live:b"], CLASSIFY))
        resolver.prepare(run_in_process)
        resolved = resolver.resolve(stored_spec)
    assert in_order(training_samples(resolved))["target"].tolist() == [0, 1, 0, 1]
    assert resolved.mixture.spec.classes["target"].count == 2
    assert resolved.warnings == []


@pytest.mark.slow
def test_an_export_has_the_names_in_id2label(tmp_path):
    size = (classifiers.SIDE, classifiers.SIDE)
    folder = write_files(tmp_path / "set", {f"{name}/a.png": photo(seed, size) for seed, name in enumerate(NAMES)})
    model = classifiers.save_classifier(tmp_path / "model")
    job = classifiers.classifier_job(tmp_path, model, {"data.sources": [{"path": str(folder)}], "train.steps": 1})
    exported = run_export(pretrained.train_here(job), tmp_path / "out")
    config = json.loads((exported.folder / "config.json").read_text())
    assert config["id2label"] == {"0": "ant", "1": "bee", "2": "cat"}
    assert config["label2id"] == dict(zip(NAMES, np.arange(3).tolist(), strict=True))

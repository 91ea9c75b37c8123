"""A checkpoint's folder serves wherever an export does, for every job."""

import io
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import raytrain_app
from raytrain_app import JobError
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors, stream_tensors
from tests.base.support import checkpoint_of, folder_of, loaded_outputs, make_job, meta_of, model_keys, start, train
from tests.released import release
from tests.released.record_v2 import FIXTURES as VERSION_2
from tests.released.support import train_without_ray
from tests.support import toys


class Restless(toys.TableNet):
    """Has a tied weight, and state of each kind that its output depends on."""

    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(4, 8)
        self.twin.weight = self.first.weight
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("trend", torch.zeros(2), persistent=False)
        self.register_buffer("history", torch.zeros(0))
        self.calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state

    def forward(self, x):
        output = self.norm(super().forward(x) + self.twin(x[:, 1:])[:, :2])
        if self.training:
            self.calls += 1
            self.trend.lerp_(output.detach()[0], 0.5)
            self.history = torch.cat([self.history, output.detach()[0]])
        return output + 0.1 * (self.trend + self.calls + self.history.sum())


def scores(path, **overrides):
    text = io.StringIO()
    evaluate(str(path), overrides, None, Console(text))
    return text.getvalue().splitlines()


@pytest.mark.parametrize("finetune", [{}, {"freeze": ["first.*", "twin.weight"]}])
def test_a_copied_checkpoint_loads_and_starts_a_run_like_the_export_of_its_step(tmp_path, finetune):
    job = make_job(tmp_path, model=model_keys(Restless), finetune=finetune, optim__name="adamw", optim__lr=0.01)
    train(job)
    run = folder_of(job)
    copy = shutil.copytree(checkpoint_of(run, 4), tmp_path / "away/snapshot")
    if finetune:
        shutil.copytree(run / "base", copy / "base")

    for weights in ("ema", "model"):
        assert torch.equal(loaded_outputs(copy, weights=weights), loaded_outputs(run / "final", weights=weights))
    assert not torch.equal(loaded_outputs(copy), loaded_outputs(copy, weights="model"))
    for name, source in (("a", copy), ("b", run / "final")):
        new = make_job(tmp_path, name, model=model_keys(Restless), finetune=finetune, run__init_from=str(source))
        trainer = start(new)
        assert "New layers: none. Left out: none." in trainer.start_message
        trainer.due_work.export("final", scores={})
        assert torch.equal(loaded_outputs(folder_of(new)), loaded_outputs(copy))


def test_a_job_with_no_new_key_keeps_the_earlier_formats(tmp_path):
    job = make_job(tmp_path, finetune={}, train__ema_decay=None)
    train(job)
    checkpoint = checkpoint_of(folder_of(job), 2)
    assert meta_of(folder_of(job))["format_version"] == 2
    assert json.loads((checkpoint / "state.json").read_text())["format_version"] == 1
    with pytest.raises(JobError, match="has no 'ema' weights"):
        raytrain_app.load(checkpoint, weights="ema")
    file = checkpoint / "state.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(JobError, match="does not match its checksum"):
        raytrain_app.load(checkpoint)


def test_scoring_a_checkpoint_leaves_the_runs_results_alone(tmp_path):
    run = train_without_ray(make_job(tmp_path, finetune={}).model_dump(), {})
    expected = scores(run / "final")
    results = (run / "eval.json").read_bytes()
    copy = shutil.copytree(checkpoint_of(run, 4), tmp_path / "away" / checkpoint_of(run, 4).name)

    for path in (checkpoint_of(run, 4), copy):
        assert [line for line in scores(path) if "loss" in line] == [line for line in expected if "loss" in line] != []
    assert scores(checkpoint_of(run, 2)) != scores(checkpoint_of(run, 4))
    assert (run / "eval.json").read_bytes() == results
    assert not list(copy.parent.rglob("eval.json"))


@pytest.mark.slow
@pytest.mark.parametrize("task", release.TASKS)
def test_a_checkpoint_of_version_1_opens_through_its_run(tmp_path, task):
    copy = release.Copy(tmp_path / "release")
    (checkpoint,) = (copy.root / "interrupted" / task).glob("checkpoints/step-*")
    tensors = load_file(checkpoint / "state.safetensors")
    for weights in {"model", "ema"} & {key.partition("/")[0] for key in tensors}:
        trained = raytrain_app.load(checkpoint, weights=weights)
        assert trained.meta["step"] == release.STOPPED_AT
        for name, parameter in trained.model.named_parameters():
            assert torch.equal(parameter, tensors[f"{weights}/{name}"])

    config, overrides = copy.job(f"interrupted/{task}")
    assert scores(checkpoint, **{key: value for key, value in overrides.items() if key.startswith("data.")})
    overrides |= {"run.name": "new", "run.init_from": str(checkpoint), "train.steps": 1, "optim.lr": 1e-9}
    new = train_without_ray(config, overrides | {"guard.faults": []})
    expected = raytrain_app.load(checkpoint).model.state_dict()
    torch.testing.assert_close(load_file(new / "final/model.safetensors"), expected, rtol=0, atol=1e-6)
    with pytest.raises(JobError, match="Put it back into the checkpoints/ of its own run"):
        raytrain_app.load(shutil.copytree(checkpoint, tmp_path / "away"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy", "chat"])
def test_a_checkpoint_of_version_2_gives_its_exports_model(name):
    run = VERSION_2 / "runs" / name
    trained = raytrain_app.load(checkpoint_of(run, 4))
    toys.assert_identical(trained.model.state_dict(), raytrain_app.load(run / "final").model.state_dict())


def test_a_stream_gives_what_the_library_gives_and_notices_any_cut(tmp_path):
    tensors = {
        "matrix": torch.randn(3, 2).bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2),
        "flags": torch.tensor([True, False, True]),
    }
    file = tmp_path / "file.safetensors"
    save_file(tensors, file, metadata={"format": "pt"})
    torch.testing.assert_close(dict(stream_tensors(Location.of(file))), load_file(file), rtol=0, atol=0)
    data = file.read_bytes()
    for length in range(0, len(data), 7):
        file.write_bytes(data[:length])
        with pytest.raises(DamagedTensors):
            list(stream_tensors(Location.of(file)))

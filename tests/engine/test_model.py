"""Models that are refused, and runs that start from an earlier run's weights."""

import pytest
import torch
from torch import nn

import raytrain_app
from raytrain_app.config.schema import Job, TaskSettings
from raytrain_app.engine.model import build_model
from raytrain_app.errors import JobError
from tests.support import datasets, toys
from tests.support.jobs import policy_job, run_engine
from tests.support.probing import FunctionTask, train
from tests.support.ranks import on_ranks

DEFAULT_JOB = Job.model_construct()


def sharded():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(nn.Linear(4, 4))


def complex_layer():
    return nn.Linear(2, 2, dtype=torch.cfloat)


class ObjectState(nn.Linear):
    def get_extra_state(self):
        return {"version": object()}


def sparse_parameter():
    model = nn.Linear(2, 2)
    model.edges = nn.Parameter(torch.eye(2).to_sparse())
    return model


def broken_factory():
    raise KeyError("width")


def test_float64_is_not_narrowed_in_silence():
    run = train(FunctionTask(lambda: nn.Linear(4, 5).double()), steps=1)
    (warning,) = run.warnings
    assert "float64" in warning
    assert run.model.weight.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_trains_and_resumes_like_the_plain_one(tmp_path):
    def plain():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).eval()

    task = FunctionTask(lambda: torch.jit.script(plain()))
    train(task, steps=1, folder=tmp_path)
    resumed = train(task, steps=3, folder=tmp_path)
    assert not resumed.warnings
    toys.assert_close(resumed.model.state_dict(), train(FunctionTask(plain), steps=3).model.state_dict())


def test_a_sharded_model_is_refused_at_the_start():
    def build(rank):
        task = toys.ToyTask(TaskSettings(use="toy", model=f"{__name__}:sharded"), toys.SPEC)
        build_model(task, DEFAULT_JOB, torch.device("cpu"))

    for result in on_ranks(2, build, may_fail=True):
        assert result.type is JobError
        assert "is sharded" in result.message


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("torch.nn:SyncBatchNorm", {"num_features": 2}, "SyncBatchNorm"),
        ("torch.nn:LazyLinear", {"out_features": 2}, "lazy"),
        ("torch.nn:Embedding", {"num_embeddings": 2, "embedding_dim": 2, "sparse": True}, "sparse"),
        ("torch.nn:Tanh", {}, "no parameter"),
        (f"{__name__}:complex_layer", {}, "complex parameter"),
        ("torch.nn:Linear", {"in_features": 2, "out_features": 2, "device": "meta"}, "meta device"),
        ("torch.ao.nn.quantized:Quantize", {"scale": 1, "zero_point": 0, "dtype": None}, "is quantised"),
        (f"{__name__}:broken_factory", {}, r"task.model raised KeyError: 'width'\n.*test_model.py"),
        (f"{__name__}:ObjectState", {"in_features": 2, "out_features": 2}, r"_extra_state\['version'\] .* pickle"),
        (f"{__name__}:sparse_parameter", {}, "has a sparse parameter"),
        ("builtins:dict", {}, "must return a torch.nn.Module"),
    ],
)
def test_models_that_cannot_be_guarded_are_refused(model, arguments, words):
    task = toys.ToyTask(TaskSettings(use="toy", model=model, model_args=arguments), toys.SPEC)
    with pytest.raises(JobError, match=words):
        build_model(task, DEFAULT_JOB, torch.device("cpu"))


def test_a_new_run_starts_from_earlier_weights_with_a_new_robot(tmp_path):
    old = datasets.lerobot(tmp_path / "old")
    new = datasets.lerobot(tmp_path / "new", robot="wide", state=6, action=5)
    # This is the old robot again, with other statistics.
    more = datasets.lerobot(tmp_path / "more", lengths=(9, 9, 9, 9))
    run_engine(policy_job(old), tmp_path / "first")
    run_engine(policy_job(new, more, run__init_from=str(tmp_path / "first"), optim__lr=1e-12), tmp_path / "second")
    first = raytrain_app.load(tmp_path / "first")
    second = raytrain_app.load(tmp_path / "second")
    earlier = first.model.state_dict()
    toys.assert_close({name: second.model.state_dict()[name] for name in earlier}, earlier, 1e-7)
    # The robot keeps all that the first run knew about it, except that each run finds its own baselines and summaries.
    ignored = dict.fromkeys(["mean_action", "held", "held_by", "state_summary", "action_summary"])
    assert second.meta["data"]["robots"]["bot"] | ignored == first.meta["data"]["robots"]["bot"] | ignored
    assert second.predict(embodiment="wide", state=[0.0] * 6).shape == (4, 5)
    assert "New layers: heads.robot_wide" in (tmp_path / "second/messages.txt").read_text()

    job = policy_job(old, run__init_from=str(tmp_path / "first"), task__model_args__width=16)
    (result,) = run_engine(job, tmp_path / "third", may_fail=True)
    assert result.type is JobError
    assert "do not fit" in result.message


class EmbodimentTable(torch.nn.Module):
    def __init__(self, embodiments):
        super().__init__()
        self.robots = torch.nn.Embedding(len(embodiments), 1)

    def forward(self, observation, actions, time):
        return actions * self.robots(observation.embodiment)[:, :, None]


def test_a_users_table_of_embodiments_grows(tmp_path):
    old = datasets.lerobot(tmp_path / "old")
    new = datasets.lerobot(tmp_path / "new", robot="other")
    model_keys = {"task__model": f"{__name__}:EmbodimentTable", "task__model_args": {}}
    run_engine(policy_job(old, **model_keys), tmp_path / "first")
    run_engine(
        policy_job(new, old, run__init_from=str(tmp_path / "first"), optim__lr=1e-12, **model_keys), tmp_path / "second"
    )
    first = raytrain_app.load(tmp_path / "first")
    second = raytrain_app.load(tmp_path / "second")
    assert second.meta["data"]["embodiments"] == ["bot", "other"]
    torch.testing.assert_close(second.model.robots.weight[:1], first.model.robots.weight)

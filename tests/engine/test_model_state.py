"""State other than trained parameters, through faults, resumes, handovers and exports."""

import copy
import math
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

import raytrain_app
from raytrain_app.engine import regroup
from raytrain_app.engine.guard import buffers as buffers_module
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.model_state.encoding import decode, encode
from tests.support import datasets, toys
from tests.support.jobs import SGD, run_engine, table_job
from tests.support.probing import FunctionTask, make_batch, squared_error, train
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")

STEPS = 6
# A row with this first feature has finite inputs, but fills the model's state with NaN.
SPOILER = 7.0


class Hoarder(nn.Module):
    """Has every kind of state. All of it reaches the output, and most of it follows the data."""

    def __init__(self, inputs=4, outputs=5):
        super().__init__()
        self.first = nn.Linear(inputs, 4)
        self.last = nn.Linear(4, outputs)
        self.teacher = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.late_teacher = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.register_buffer("count", torch.zeros(2, dtype=torch.int16))
        self.register_buffer("queue", torch.zeros(0, 4))
        self.register_buffer("large", torch.zeros(2**16 + 1))
        self.register_buffer("graph", (torch.eye(4) + torch.eye(4).roll(1, 0)).to_sparse_csr())
        self.register_buffer("visits", torch.zeros(8, 4).to_sparse(), persistent=False)
        self.calls = 0
        self.recent = torch.zeros(4)

    def get_extra_state(self):
        return {"calls": self.calls, "recent": self.recent}

    def set_extra_state(self, state):
        self.calls = state["calls"]
        self.recent = state["recent"]

    def forward(self, x):
        hidden = self.first(x / (x[:, :1] != SPOILER))
        offset = self.teacher + self.late_teacher + self.mean + self.recent + self.large[-4:] + self.queue.sum(dim=0)
        offset = offset + self.visits.to_dense().sum(dim=0) + 0.1 * (self.calls + self.count[0])
        output = self.last((self.graph @ hidden.T).T + 0.1 * offset)
        if self.training:
            self.remember(hidden.detach().mean(dim=0))
        return output

    def remember(self, mean):
        self.calls += 1
        self.count += 1
        self.recent = mean
        self.teacher.data.lerp_(mean, 0.3)
        self.mean.lerp_(mean, 0.2)
        self.queue = torch.cat([self.queue, mean[None]])
        self.visits += (torch.eye(8)[self.calls % 8, :, None] * mean).to_sparse()
        # The probe does not get this far.
        if self.calls >= 3:
            self.late_teacher.data.lerp_(mean, 0.5)
            self.large[-4:] += mean


def state_of(model):
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    tensors |= {"calls": torch.tensor(model.calls), "recent": model.recent}
    return {name: tensor.detach().to_dense().clone() for name, tensor in tensors.items()}


def spoiled_batch(step):
    """The second step is before any change to the late state, and the third has the first."""
    batch = make_batch(step)
    if step in (1, 2):
        batch.inputs["x"][step + 1, 1] = SPOILER
    return batch


def shard_of(step, rank, world_size):
    return toys.deal(spoiled_batch(step), rank, world_size)


def plain_loop(world_sizes):
    """Stock torch on the sound rows. As with DDP's buffers, each shard starts from the state that the first left."""
    torch.manual_seed(0)
    model = Hoarder()
    for step, world_size in enumerate(world_sizes):
        replicas = [Hoarder() for _ in range(world_size)]
        losses = []
        for rank, replica in enumerate(replicas):
            copy_model(model, replica)
            inputs = shard_of(step, rank, world_size).inputs
            is_sound = inputs["x"][:, 1] != SPOILER
            losses.append(squared_error(replica, {name: torch.tensor(rows[is_sound]) for name, rows in inputs.items()}))
        torch.cat(losses).mean().backward()
        model = replicas[0]
        for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
            if copies[0].requires_grad:
                copies[0].data -= 0.1 * sum(parameter.grad for parameter in copies)
    return state_of(model)


def copy_model(source, target):
    for name, buffer in source.named_buffers():
        setattr(target, name, buffer.clone())
    target.load_state_dict(source.state_dict())
    target.set_extra_state(copy.deepcopy(source.get_extra_state()))


def train_hoarder(rank, world_size, steps, folder=None):
    run = train(
        FunctionTask(Hoarder),
        steps=steps,
        batch_fn=lambda step: shard_of(step, rank, world_size),
        folder=folder,
    )
    assert not [warning for warning in run.warnings if "task.model" in warning]
    return run


def take_over_from(survivor, rank):
    """Rank 1 stands in for a newcomer. Both ranks build a new trainer, because that runs collectives."""
    newcomer = Trainer(FunctionTask(Hoarder), toys.make_job(), torch.device("cpu"), TrainerIO(list), starts=False)
    trainer = newcomer if rank == 1 else survivor
    regroup.leave(trainer)
    regroup.join(trainer, generation=1)
    return state_of(trainer.state.model)


@pytest.mark.slow
def test_state_survives_bad_rows_a_resume_a_handover_and_another_worker_count(tmp_path):
    def scenarios(rank):
        whole = train_hoarder(rank, 2, STEPS)
        dropped = whole.trainer.meter.counts["guard/samples_dropped"]
        train_hoarder(rank, 2, 4, tmp_path / "resumed")
        resumed = train_hoarder(rank, 2, STEPS, tmp_path / "resumed")
        return dropped, [state_of(whole.model), state_of(resumed.model), take_over_from(whole.trainer, rank)]

    results = on_ranks(2, scenarios)
    _, (first_state, *_) = results[0]
    toys.assert_close(first_state, plain_loop([2] * STEPS))
    for dropped, states in results:
        assert dropped == 2
        for state in states:
            toys.assert_identical(state, first_state)

    alone = train_hoarder(0, 1, STEPS + 1, tmp_path / "resumed")
    toys.assert_close(state_of(alone.model), plain_loop([2] * STEPS + [1]))


class RunsOutOfMemoryOnce(Hoarder):
    has_failed = False

    def forward(self, x):
        output = super().forward(x)
        if self.calls == 3 and not RunsOutOfMemoryOnce.has_failed:
            RunsOutOfMemoryOnce.has_failed = True
            raise torch.OutOfMemoryError("out of memory")
        return output


def test_a_pass_that_ran_out_of_memory_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(RunsOutOfMemoryOnce, "has_failed", False)
    torch.manual_seed(0)
    expected = Hoarder()
    run = train(FunctionTask(RunsOutOfMemoryOnce), optim={"lr": 1e-20})
    # The third batch is retried as two micro-batches.
    for step, micro_batch_count in enumerate([1, 1, 2]):
        for x in torch.tensor(make_batch(step).inputs["x"][:, 1:]).chunk(micro_batch_count):
            expected(x)
    toys.assert_close(state_of(run.model), state_of(expected))


@pytest.mark.slow
def test_an_export_and_a_warm_start_have_all_the_state(tmp_path):
    datasets.table(tmp_path / "t.parquet")
    keys = SGD | {"task.model": f"{__name__}:Hoarder", "task.model_args": {"inputs": 5, "outputs": 2}, "train.steps": 4}
    keys["train.ema_decay"] = None
    state_file = tmp_path / "state.pt"

    def save_state_after(trainer, io, rank):
        run = trainer.run
        trainer.run = lambda: (run(), torch.save(state_of(trainer.state.model), state_file))

    run_engine(table_job(tmp_path / "t.parquet", keys), tmp_path / "first", prepare=save_state_after)
    trained = torch.load(state_file)
    loaded = raytrain_app.load(tmp_path / "first/final")
    assert trained["calls"] == 4
    toys.assert_identical(state_of(loaded.model), trained)
    assert np.isfinite(np.asarray(loaded.predict(x=[0.0] * 5))).all()

    keys["run.init_from"] = str(tmp_path / "first/final")
    job = table_job(tmp_path / "t.parquet", keys)

    def report_state(trainer, io, rank):
        trainer.run = lambda: state_of(trainer.state.model)

    (started,) = run_engine(job, tmp_path / "second", prepare=report_state)
    toys.assert_identical(started, trained)


def test_constant_tensors_are_neither_copied_nor_read_by_a_step():
    model = nn.Sequential(nn.Linear(4, 300), nn.LayerNorm(300), nn.Linear(300, 5))
    model[:2].requires_grad_(False)
    model.register_buffer("table", torch.ones(2**17))
    buffers = Buffers(model)
    buffers.save()
    with torch.profiler.profile() as profile:
        buffers.save()
    (model(torch.ones(2, 4)) * model.table[:5]).sum().backward()
    with torch.profiler.profile() as later_profile:
        assert buffers.expected_finite() == []
        assert buffers.newly_changed_names() == []
        buffers.restore()
    assert not [event.name for event in (*profile.events(), *later_profile.events()) if "aten::" in event.name]


class LateTeacher(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.teacher = nn.Parameter(torch.zeros(5), requires_grad=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        if self.training and self.calls >= 2:
            self.teacher.data += 1
        return super().forward(x) + self.teacher


def test_a_late_change_to_a_parameter_that_is_too_large_to_watch_is_named(monkeypatch):
    monkeypatch.setattr(buffers_module, "MAX_WATCHED_PARAMETER_BYTES", 0)
    run = train(FunctionTask(LateTeacher), steps=4, guard={"faults": [{"kind": "nonfinite_loss", "step": 3}]})
    (warning,) = [warning for warning in run.warnings if "task.model" in warning]
    assert "begun to change teacher" in warning
    # The tries that step 3 threw away were undone.
    assert run.model.teacher.tolist() == [3] * 5


class Renormalised(nn.Module):
    """Has no buffer. Its forward pass shortens the rows of a trained table that it looks up."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(16, 5, max_norm=0.5)

    def forward(self, x):
        return self.codes((8 + 4 * x[:, 0]).long().clamp(0, 15))


def test_what_each_rank_writes_to_a_trained_parameter_reaches_all_ranks():
    def train_rank(rank):
        run = train(FunctionTask(Renormalised), batch_fn=lambda step: toys.deal(make_batch(step), rank, 2))
        return run.model.state_dict()

    torch.manual_seed(0)
    model = Renormalised()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        inputs = {name: torch.tensor(values) for name, values in make_batch(step).inputs.items()}
        optimizer.zero_grad()
        squared_error(model, inputs).mean().backward()
        optimizer.step()
    first, second = on_ranks(2, train_rank)
    toys.assert_identical(first, second)
    toys.assert_close(first, model.state_dict())


class LateBuffer(nn.Linear):
    def __init__(self, is_declared):
        super().__init__(4, 5)
        if is_declared:
            self.register_buffer("centre", None)

    def forward(self, x):
        centre = getattr(self, "centre", None)
        centre = torch.zeros(4) if centre is None else centre
        if self.training:
            self.register_buffer("centre", centre.lerp(x.mean(dim=0), 0.5))
        return super().forward(x - centre)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_buffer_that_only_the_forward_pass_registers_gets_a_warning(is_declared):
    run = train(FunctionTask(lambda: LateBuffer(is_declared)))
    assert any("Training changes centre" in warning for warning in run.warnings) != is_declared
    assert ("model/centre" in run.trainer.state.state_dict()) == is_declared


def test_extra_state_comes_back_with_its_types():
    value = {
        (1, "key"): [None, True, 2**70, -math.inf, 1j, b"\n", torch.int8, torch.Size([2])],
        "containers": (deque([1], maxlen=3), Counter("aab"), {1, 2}),
        "scalar": np.float32(0.1),
    }
    decoded = decode(encode(value, "state"), torch.device("cpu"))
    assert repr(decoded) == repr(value)
    tensors = [torch.eye(2).bfloat16().T, torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csc(), np.arange(3)]
    torch.testing.assert_close(decode(encode(tensors, "state"), torch.device("cpu")), tensors, rtol=0, atol=0)

"""The optimiser and the EMA over one rank's rows, against plain torch loops in one process."""

import pytest
import torch
from torch import nn

from raytrain_app.config.schema import TaskSettings
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.parallel import exchange
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import Diverged, JobError
from raytrain_app.model_state.shards import RowShard, is_sharded
from tests.engine.optim.optimizers import HERE
from tests.engine.optim.test_updates import BATCHES, CASES, SCHEDULE, TRAIN, plain_loop
from tests.engine.steps import take_steps
from tests.support import datasets, toys
from tests.support.jobs import exported, lines, run_engine, table_job
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
SETTINGS = ["optimizer", "full"]
SPLITTABLE = [name for name in CASES if name != "hoarder"]


def make_trainer(shard, optim, model=toys.Net, device="cpu", **train):
    task = type("Task", (toys.ToyTask,), {"default_model": model})(TaskSettings(use="toy"), toys.SPEC)
    job = toys.make_job(optim=SCHEDULE | optim, train=TRAIN | train, scaling={"shard": shard})
    return Trainer(task, job, torch.device(device), TrainerIO(lambda step: []))


def train(trainer, batches):
    group = trainer.group
    return take_steps(trainer, [toys.deal(batch, group.rank, group.world_size) for batch in batches])


def whole_state(trainer):
    """Joins all ranks' rows, and checks that they cover each tensor once."""
    trainer.state.prepare_state_dict()
    own = trainer.state.state_dict()
    by_rank = trainer.group.all_gather_object({key: on_host(value) for key, value in own.items()})
    assert all(state.keys() == own.keys() for state in by_rank)
    whole = dict(by_rank[0])
    for key in (key for key, value in own.items() if isinstance(value, RowShard)):
        shards = sorted((state[key] for state in by_rank if len(state[key].local)), key=lambda shard: shard.first_row)
        assert [row for shard in shards for row in range(own[key].shape[0])[shard.rows]] == [*range(own[key].shape[0])]
        whole[key] = torch.cat([shard.local for shard in shards]) if shards else own[key].local
    return whole


def on_host(value):
    if isinstance(value, RowShard):
        return RowShard(on_host(value.local), value.shape, value.first_row)
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def part(state, prefix):
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def states_of_all_cases(world_size, shard, batches, earlier=None):
    def run(rank):
        states = {}
        for name in SPLITTABLE:
            trainer = make_trainer(shard, CASES[name].optim, ema_decay=0.9)
            # A fault is handled before the optimiser runs, so one case with faults is enough.
            own_batches = batches if name == "groups" else map(toys.clean, batches)
            if earlier:
                trainer.state.load_state_dict(earlier[name])
            assert {result.action for result in train(trainer, own_batches)} == {"applied"}
            states[name] = whole_state(trainer)
        return states

    first, *others = on_ranks(world_size, run) if world_size > 1 else [run(0)]
    for states in others:
        for name in SPLITTABLE:
            toys.assert_identical(part(states[name], "model/"), part(first[name], "model/"))
    return first


@pytest.mark.parametrize("shard", SETTINGS)
def test_every_optimiser_resumes_through_other_layouts_and_matches_a_plain_loop(shard):
    states = states_of_all_cases(1, "none", BATCHES[:1])
    states = states_of_all_cases(3, shard, BATCHES[1:6], states)
    states = states_of_all_cases(2, shard, BATCHES[6:7], states)
    states = states_of_all_cases(1, shard, BATCHES[7:], states)

    unsharded = states_of_all_cases(1, "none", BATCHES)
    for name in SPLITTABLE:
        case = CASES[name]
        toys.assert_close(part(states[name], "model/"), plain_loop(case.build), case.tolerance)
        toys.assert_close(part(states[name], "ema/"), part(unsharded[name], "ema/"), case.tolerance)


@pytest.mark.parametrize("shard", SETTINGS)
def test_a_users_optimiser_goes_through_real_checkpoints_and_a_rollback(shard, tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    keys = {
        "optim": {"name": f"{HERE}:lookahead", "lr": 0.05, "schedule": "constant", "warmup_steps": 0},
        "checkpoint.every": 4,
        "guard.max_rollbacks": 1,
        "guard.faults": [{"kind": "diverged", "step": 14}],
    }
    for name, layouts in {"plain": [("none", 1)] * 2, "mixed": [(shard, 2), ("none", 1)]}.items():
        for steps, (setting, world_size) in zip((20, 24), layouts, strict=True):
            job = table_job(path, keys | {"train.steps": steps, "scaling.shard": setting})
            run_engine(job, tmp_path / name, world_size)

    assert "rolled_back" in [incident["action"] for incident in lines(tmp_path / "mixed/incidents.jsonl")]
    toys.assert_close(exported(tmp_path / "mixed"), exported(tmp_path / "plain"))


class Shares(torch.optim.SGD):
    """Keeps one tensor and one dtype in the state of every parameter."""

    def step(self, closure=None):
        factor = torch.tensor(0.5)
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                parameter.grad.mul_(state.setdefault("factor", factor).to(state.setdefault("type", torch.float32)))
        super().step()


def test_a_rank_finds_a_shared_value_that_was_stored_with_another_ranks_parameter():
    optim = {"name": f"{__name__}:Shares"}
    unsharded = make_trainer("none", optim)
    train(unsharded, BATCHES[-2:-1])
    stored = whole_state(unsharded)
    train(unsharded, BATCHES[-1:])

    def run(rank):
        trainer = make_trainer("optimizer", optim)
        trainer.state.load_state_dict(stored)
        train(trainer, BATCHES[-1:])
        return part(whole_state(trainer), "model/")

    toys.assert_close(on_ranks(2, run)[1], part(whole_state(unsharded), "model/"))


class Awkward(toys.Net):
    """Has a scalar, a tied weight, one with a single row, a transposed one, and one that is never used."""

    def __init__(self):
        super().__init__()
        self.heads[1].weight = self.heads[0].weight
        self.second.weight = nn.Parameter(self.second.weight.detach().t())
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.offset = nn.Parameter(torch.randn(1, 5))
        self.spare = nn.Parameter(torch.randn(4, 2))

    def forward(self, x, embodiment):
        return self.gain * super().forward(x, embodiment) + self.offset


class Unsettled(Awkward):
    """Also gives a parameter new memory in every pass, and has two parameters on the same memory."""

    def __init__(self):
        super().__init__()
        self.heads[2].bias = nn.Parameter(self.heads[0].bias.detach())

    def forward(self, x, embodiment):
        self.first.weight.data = self.first.weight.data.clone()
        return super().forward(x, embodiment)


@pytest.mark.parametrize(("shard", "model"), [(shard, Awkward) for shard in SETTINGS] + [("optimizer", Unsettled)])
def test_awkward_parameters_and_their_ema(shard, model):
    optim = {"name": "adamw", "weight_decay": 0.1, "args": {"eps": 1e-4}}

    @torch.no_grad()
    def loss_of(trainer):
        with trainer.state.parallel.running_pass():
            return toys.plain_loss(trainer.state.model, toys.make_batch(9, 6))

    def run(rank, shard):
        # Buckets this small cut through the tensors.
        exchange._BUCKET_BYTES, exchange._ALIGNMENT_BYTES = 100, 2
        trainer = make_trainer(shard, optim, model, ema_decay=0.9)
        train(trainer, map(toys.clean, BATCHES[:4]))
        before = whole_state(trainer)
        with trainer.state.use_ema_weights():
            ema_loss = loss_of(trainer)
        with trainer.state.use_weights([torch.zeros(each.shape) for each in trainer.state.parameters]):
            zero_loss = loss_of(trainer)
        after = whole_state(trainer)
        for prefix in ("model/", "ema/"):
            toys.assert_identical(part(after, prefix), part(before, prefix))
        moments = {key: value for key, value in after.items() if isinstance(value, torch.Tensor)}
        return moments | {"ema_loss": ema_loss, "zero_loss": zero_loss}

    (expected,) = on_ranks(1, lambda rank: run(rank, "none"))
    for state in on_ranks(3, lambda rank: run(rank, shard)):
        toys.assert_close(state, expected)


@pytest.mark.parametrize("shard", SETTINGS)
def test_in_fp16_all_ranks_lower_the_scale_and_match_one_process(shard):
    def run(rank, shard):
        trainer = make_trainer(shard, CASES["momentum"].optim, precision="fp16", loss_scale=2.0**18)
        train(trainer, [toys.clean(batch) for batch in BATCHES])
        return trainer.state.loss_scale.value, part(whole_state(trainer), "model/")

    results = on_ranks(3, lambda rank: run(rank, shard))

    (scale,) = {scale for scale, _ in results}
    assert scale < 2.0**18
    toys.assert_close(results[0][1], plain_loop(CASES["momentum"].build, fp16_scale=scale), tolerance=1e-4)


@pytest.mark.parametrize("shard", SETTINGS)
def test_a_nan_in_one_ranks_rows_is_known_to_all(shard):
    def run(rank):
        trainer = make_trainer(shard, {"name": "adamw"})
        train(trainer, BATCHES[:1])
        was_finite = trainer.state.is_finite()
        if rank == 1:
            trainer.state.state_dict()["optimizer/exp_avg/second.weight"].local[0, 0] = torch.nan
            with pytest.raises(Diverged):
                trainer.state.check_finite()
        return was_finite, trainer.state.is_finite()

    assert on_ranks(3, run) == [(True, False)] * 3


class GlobalNorm(torch.optim.SGD):
    def step(self, closure=None):
        gradients = [each.grad for group in self.param_groups for each in group["params"] if each.grad is not None]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients))
        super().step()


class Tallying(torch.optim.SGD):
    def step(self, closure=None):
        self.total = sum(float(each.grad.sum()) for each in self.param_groups[0]["params"] if each.grad is not None)
        super().step()


def test_an_optimiser_that_couples_its_parameters_is_refused_with_the_reason():
    reasons = {
        f"{__name__}:GlobalNorm": "its update of one parameter depends on the others",
        f"{HERE}:Noisy": "or on random draws",
        f"{HERE}:Hoarder": "its update of one parameter depends on the others",
        f"{__name__}:Tallying": "it keeps a value that depends on several parameters",
        f"{HERE}:Unstorable": "(?s)it failed in a trial on small stand-in parameters.*cannot be saved without pickle",
    }

    def run(rank):
        for name, reason in reasons.items():
            with pytest.raises(JobError, match=reason) as raised:
                make_trainer("optimizer", {"name": name})
            assert "`scaling.shard: none`" in str(raised.value)

    on_ranks(2, run)


def test_an_elastic_run_is_refused_while_it_has_only_one_worker():
    optim = {"name": f"{__name__}:GlobalNorm"}
    toys.make_trainer(optim=optim, scaling={"shard": "optimizer", "workers": 1})
    with pytest.raises(JobError, match="depends on the others"):
        toys.make_trainer(optim=optim, scaling={"shard": "optimizer", "workers": [1, 2]})


class Wide(toys.Net):
    def __init__(self):
        super().__init__()
        self.middle = nn.Sequential(nn.Linear(8, 96), *(nn.Linear(96, 96) for _ in range(6)), nn.Linear(96, 8))


@pytest.mark.parametrize(("name", "state_bytes"), [("adamw", 12), ("torch.optim:Adagrad", 8)])
def test_each_rank_holds_a_third_of_the_moments_and_the_ema(name, state_bytes):
    def run(rank):
        trainer = make_trainer("optimizer", {"name": name}, Wide, ema_decay=0.9)
        train(trainer, BATCHES[-1:])
        assert not any(map(is_sharded, trainer.state.parameters))
        moments = [tensor for state in trainer.state.optimizer.inner.state.values() for tensor in state.values()]
        held = sum(tensor.untyped_storage().nbytes() for tensor in [*moments, *trainer.state.ema])
        return held / sum(parameter.numel() for parameter in trainer.state.parameters)

    assert on_ranks(3, run) == [pytest.approx(state_bytes / 3, rel=0.02)] * 3

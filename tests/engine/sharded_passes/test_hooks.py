"""A hook may use a sharded model on one rank alone, sees its whole weights, and cannot change the training."""

import pytest
import torch

import raytrain_app
from tests.engine.sharded_passes import models
from tests.engine.sharded_passes.comparing import SHARDED, assert_same_toy_run, run_toys

pytestmark = pytest.mark.slow


class Reader(raytrain_app.Callback):
    """Each rank does something else with the model, and the last does nothing."""

    def on_step_end(self, run):
        x = torch.ones(3, 4, requires_grad=True)
        if run.rank == 0:
            run.log({"norm": sum(parameter.norm() for parameter in run.model.parameters())})
            run.log({"stored": sum(tensor.abs().sum() for tensor in run.model.state_dict().values())})
            run.log({"part": run.model.blocks[1].inner(torch.ones(8)).sum()})
        if run.rank == 1:
            run.model(x).sum().backward()
            run.log({"saliency": x.grad.abs().sum()})

    def on_validation_end(self, run):
        if run.rank == 1:
            run.log({"ema_output": sum(run.model(torch.full((1, 4), value)).abs().sum() for value in (1.0, 2.0))})


class Writer(raytrain_app.Callback):
    def on_step_end(self, run):
        if run.rank == 1:
            run.model.blocks[0].inner.weight.data.mul_(2)


class Freezer(raytrain_app.Callback):
    def on_step_end(self, run):
        run.model.head.bias.requires_grad_(False)


class Failing(raytrain_app.Callback):
    def on_validation_end(self, run):
        run.model(torch.ones(1, 3 if run.rank == 2 else 4))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = ["Reader", "Writer", "Freezer", "Failing"]
    cases = {name: {"factory": models.Stack, "callbacks": [f"{__name__}:{name}"]} for name in names}
    return run_toys(cases | {"plain": {"factory": models.Stack}}, tmp_path_factory.mktemp("hooks"))


@pytest.mark.parametrize("shard", SHARDED)
def test_a_hook_reads_the_whole_model_and_leaves_no_trace(runs, shard):
    assert runs["Reader", "none"].logged[-1].keys() == {"norm", "stored", "part", "saliency", "ema_output"}
    assert_same_toy_run(runs["Reader", shard], runs["Reader", "none"])
    torch.testing.assert_close(runs["Reader", shard].exports, runs["plain", shard].exports, rtol=0, atol=0)


@pytest.mark.parametrize("shard", SHARDED)
def test_a_hook_that_changes_the_model_or_raises_ends_the_run_on_all_ranks(runs, shard):
    assert "Writer.on_step_end changed blocks.0.inner.weight in the model" in runs["Writer", shard].error
    assert "Freezer.on_step_end changed head.bias in the model" in runs["Freezer", shard].error
    assert runs["Failing", shard].error.startswith("Rank 2 failed in a callback's on_validation_end at step 2")

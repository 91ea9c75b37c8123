"""Building a sharded model on CUDA, and the advice after a real out-of-memory error. These need no Ray."""

import pytest
import torch

from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.model import build_model
from raytrain_app.engine.state_fit import preview_size
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolver import resolve
from raytrain_app.model_state.shards import own_rows
from tests.engine.building.test_sharded_build import CPU, FULL, job_for, rows_of
from tests.support.jobs import trainer_io
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.gpu
# The weights take about 400 MiB.
LARGE = {"task.model_args": {"depth": 24, "width": 2048}, "optim.name": "adamw", "optim.lr": 1e-5}


def current_device():
    return torch.device("cuda", torch.cuda.current_device())


def test_a_gpu_holds_its_rows_and_what_the_estimate_says(tmp_path):
    resolved = resolve(job_for(tmp_path, overrides=LARGE | FULL))

    def train(rank):
        task = resolved.build_task()
        size = preview_size(task, resolved.config, current_device())
        io = trainer_io(resolved, DataShard(rank, 2), tmp_path)
        trainer = Trainer(task, resolved.config, current_device(), io)
        whole = build_model(task, resolved.config, CPU).model
        for name, parameter in trainer.state.model.named_parameters():
            assert torch.equal(own_rows(parameter).cpu(), rows_of(whole.get_parameter(name), parameter, rank, 2)), name
        assert torch.equal(trainer.state.model.table.cpu(), whole.table)
        assert trainer.state.model.table.is_cuda
        # The rows of the weights, the gradients and the EMA are 1.5 models, and a whole copy would add one more.
        assert torch.cuda.max_memory_allocated() < 1.8 * size.weight_bytes

        for batch in io.batches(0):
            trainer.step(batch)
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), size

    for held, peak, size in on_ranks(2, train, backend="nccl"):
        # cuBLAS keeps up to 64 MiB of workspace, and the model has a table of 16 MiB that the estimate leaves out.
        slack = 100 * 2**20
        assert 0 <= held - size.state_bytes("full", 2) - size.reserve_bytes < slack
        assert peak < size.peak_bytes("full", 2) + slack


@pytest.mark.parametrize(
    ("limit_mib", "error", "message"),
    [(1500, JobError, "The model does not fit"), (2400, RunFailed, "ran out of memory in the first update")],
)
def test_a_state_that_does_not_fit_names_what_would(tmp_path, limit_mib, error, message):
    resolved = resolve(job_for(tmp_path, overrides=LARGE))

    def train(rank):
        device = current_device()
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(limit_mib * 2**20 / total_bytes)
        io = trainer_io(resolved, DataShard(), tmp_path)
        with pytest.raises(error, match=rf"{message}.*Set scaling.shard=\w+ and scaling.workers=2"):
            trainer = Trainer(resolved.build_task(), resolved.config, device, io)
            # This stands for another user of the GPU. It leaves room for the passes, but not for AdamW's moments.
            io.taken = torch.empty(600 * 2**20, dtype=torch.uint8, device=device)
            trainer.run()

    on_ranks(1, train, backend="nccl")

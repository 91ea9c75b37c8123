"""The estimate of a worker's memory is what a worker holds, and an error says what would fit."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn

from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.parallel import exchange
from raytrain_app.engine.state_fit import Room, advise, preview_size, require_room
from raytrain_app.engine.state_size import StateSize
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolver import resolve
from raytrain_app.model_state.base.checksums import quick_checksum
from raytrain_app.model_state.shards import own_rows
from tests.engine.building import models
from tests.engine.building.test_sharded_build import CPU, job_for
from tests.support import toys
from tests.support.jobs import trainer_io
from tests.support.ranks import on_ranks

GIB = 2**30
ADAMW = {"optim.name": "adamw", "optim.lr": 1e-4, "task.model_args": {"depth": 24, "width": 128}, "train.steps": 1}
MUON = {"optim.name": "muon", "optim.args": {"ns_steps": 1}}


def live_bytes():
    """Returns the size of all memory that the tensors of this rank use."""
    gc.collect()
    tensors = [own_rows(each) for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    storages = [tensor.untyped_storage() for tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter)]
    return sum({id(storage): storage.nbytes() for storage in storages if storage.device == CPU}.values())


@pytest.mark.parametrize(
    ("shard", "overrides"),
    [
        ("none", {}),
        ("optimizer", {}),
        ("full", {}),
        ("optimizer", MUON),
        ("full", MUON | {"train.ema_decay": None}),
        ("full", {"finetune.freeze": ["layers.[0-5].*"], "finetune.frozen_dtype": "bf16"}),
    ],
)
def test_the_estimate_is_what_a_worker_holds(tmp_path, shard, overrides):
    resolved = resolve(job_for(tmp_path, overrides=ADAMW | {"scaling.shard": shard} | overrides))

    def measure(rank):
        models.shard_all_frozen_weights()
        size = preview_size(resolved.build_task(), resolved.config, CPU)
        io = trainer_io(resolved, DataShard(rank, 3), tmp_path)
        # What has a fixed size would be a large part of so small a model.
        exchange._BUCKET_BYTES = 2**16
        quick_checksum(torch.zeros(1))
        before = live_bytes()
        with mock.patch("gc.freeze"):
            trainer = Trainer(resolved.build_task(), resolved.config, CPU, io)
        trainer.step(next(iter(io.batches(0))))
        if trainer.state.base is not None:
            # These are on the host, whatever the device.
            trainer.state.base.initial_entries.clear()
        # A plain attribute stays on the host too, and the guard's lazy copy of a buffer takes no memory.
        uncounted = trainer.state.model.shift.nbytes + trainer.state.model.table.nbytes
        return live_bytes() - before - uncounted, size.state_bytes(shard, 3) + (
            size.reserve_bytes if shard == "full" else 0
        )

    results = on_ranks(3, measure)
    measured = max(measured for measured, _ in results)
    _, estimate = results[0]
    assert measured == pytest.approx(estimate, rel=0.02)


def test_no_pass_keeps_a_whole_copy_of_a_narrowed_base(tmp_path):
    tuning = {"finetune.freeze": ["layers.*"], "finetune.frozen_dtype": "bf16", "scaling.shard": "full"}
    resolved = resolve(job_for(tmp_path, overrides=ADAMW | tuning))

    def train(rank):
        models.shard_all_frozen_weights()
        trainer = Trainer(
            resolved.build_task(), resolved.config, CPU, trainer_io(resolved, DataShard(rank, 2), tmp_path)
        )
        counts = []

        def count_copies(*_):
            parameters = [each for each in gc.get_objects() if type(each) is nn.Parameter]
            counts.append(sum(each.dtype == torch.float32 and not each.requires_grad for each in parameters))

        trainer.state.model.last.register_forward_hook(count_copies)
        trainer.run()
        return max(counts)

    assert on_ranks(2, train) == [0, 0]


def size_of(billions, depth=32, **sections):
    """The model is a stack of equal layers."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(10**5, billions * 10**4 // depth, bias=False) for _ in range(depth)))
    return StateSize.of(model, toys.make_job(optim={"name": "adamw"}, **sections), CPU)


@pytest.mark.parametrize(
    ("billions", "workers", "advice"),
    [
        # A parameter takes 20 bytes unsharded, 8 + 12 / W with `optimizer`, and 20 / W with `full`.
        (4, 2, "Set scaling.shard=optimizer, which needs 52.2 GiB."),
        (8, 4, "Set scaling.shard=full, which needs 43.8 GiB."),
        (8, 1, "Set scaling.shard=full and scaling.workers=3, which needs 56.2 GiB for each worker."),
        (80, 8, "No number of such workers would do"),
    ],
)
def test_the_advice_names_the_mildest_setting_that_fits(billions, workers, advice):
    assert advise(size_of(billions), Room(80 * GIB, "the card"), workers).startswith(advice)


def test_a_guess_at_the_state_of_a_users_optimiser_refuses_no_job():
    with torch.device("meta"):
        model = nn.Linear(2**15, 2**15, bias=False)
    job = toys.make_job(optim={"name": "torch.optim:Adafactor"}, train={"ema_decay": None})
    size = StateSize.of(model, job, CPU)
    # The weights, the gradient and its copy take 12 GiB, and AdamW's moments would take 8 GiB more.
    require_room(size, Room(13 * GIB, "the card"), shard="none", workers=1)
    with pytest.raises(JobError, match="does not fit"):
        require_room(size, Room(11 * GIB, "the card"), shard="none", workers=1)


def test_a_state_that_cannot_fit_is_refused_before_it_reaches_the_device(tmp_path):
    resolved = resolve(job_for(tmp_path, overrides=ADAMW))
    io = trainer_io(resolved, DataShard(), tmp_path)
    with (
        mock.patch.object(Room, "of", lambda device: Room(5 * 2**20, "the toy card")),
        mock.patch.object(nn.Module, "to", side_effect=AssertionError),
        pytest.raises(JobError, match=r"take 7\.95 MiB, and the toy card has 5 MiB\. Set .*=full and .*=3"),
    ):
        Trainer(resolved.build_task(), resolved.config, CPU, io)


@pytest.mark.parametrize(
    ("target", "when"),
    [
        ("torch.nn.Module.float", "while building the model"),
        ("raytrain_app.engine.state.TrainState.reset_ema", "while setting up"),
        ("torch.optim.AdamW.step", "in the first update"),
    ],
)
def test_running_out_of_memory_at_the_start_says_what_would_fit(tmp_path, target, when):
    resolved = resolve(job_for(tmp_path, overrides=ADAMW))
    io = trainer_io(resolved, DataShard(), tmp_path)

    def allocate_too_much(*args):
        torch.empty(2**60, dtype=torch.uint8)

    message = rf"ran out of memory {when}.*Set scaling.shard=optimizer and scaling.workers=2.*\n.*can't allocate"
    with mock.patch(target, allocate_too_much), pytest.raises(RunFailed, match=message):
        Trainer(resolved.build_task(), resolved.config, CPU, io).run()


def test_a_model_that_is_too_large_to_build_is_measured_without_its_weights(tmp_path):
    resolved = resolve(job_for(tmp_path, overrides=ADAMW | {"task.model_args.width": 2**22, "scaling.gpu": False}))
    with pytest.raises(RunFailed, match=r"while building the model.*take 8,257,5\d+ GiB"):
        Trainer(resolved.build_task(), resolved.config, CPU, trainer_io(resolved, DataShard(), tmp_path))

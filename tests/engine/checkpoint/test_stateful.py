"""Each part's state goes through JSON into a fresh part, which then behaves like the original."""

import json
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raytrain_app.config.schema import Checkpoint, Fault, Guard
from raytrain_app.engine.checkpoint.checkpoints import Snapshot
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.checkpoint.stateful import PerRank, load_snapshot, make_snapshot
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.guard.limits import DropLimits
from raytrain_app.engine.guard.spikes import SpikeDetector
from raytrain_app.engine.memory import MicroBatch
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.precision import LossScale
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import Diverged
from raytrain_app.utils.storage import Location
from tests.engine.steps import ADAMW
from tests.support import toys
from tests.support.ranks import on_ranks


def copy_state(original, fresh):
    """Loads the original's state into the fresh part, by way of JSON text, and returns the fresh part."""
    snapshot = make_snapshot({"part": original.state_dict()})
    values = json.loads(json.dumps(snapshot.values))
    load_snapshot(Snapshot(snapshot.tensors, values), {"part": fresh})
    return fresh


def test_the_train_state_trains_on_bit_identically():
    settings = {
        "model_args": {"batch_norm": True},
        "optim": ADAMW,
        "train": {"precision": "fp16", "loss_scale": 2.0**24},
        "guard": {"spike_factor": 50},
    }
    original = toys.make_trainer(**settings)
    for step in range(12):
        original.step(toys.make_batch(step, 16))
    original.state.best = 0.25
    restored = toys.make_trainer(**settings)
    copy_state(original.state, restored.state)

    snapshots = []
    for trainer in (original, restored):
        for step in range(12, 15):
            trainer.step(toys.make_batch(step, 16))
        snapshots.append(make_snapshot({"state": trainer.state.state_dict()}))
    expected, actual = snapshots
    toys.assert_identical(actual.tensors, expected.tensors)
    assert actual.values == expected.values
    assert restored.state.best == 0.25
    assert restored.state.loss_scale.value < 2**24
    assert restored.state.spike_detector.threshold() < math.inf


def test_the_loss_scale_remembers_its_last_overflow():
    original = LossScale(4096.0, dynamic=True)
    original.update(successful_scale=64.0)
    restored = copy_state(original, LossScale(4096.0, dynamic=True))
    assert restored == original
    restored.update(successful_scale=32.0)
    assert restored.value == 64


@pytest.mark.parametrize("was_fp16", [True, False])
def test_the_loss_scale_stays_fresh_when_the_precision_has_changed(was_fp16):
    restored = copy_state(LossScale(512.0, dynamic=was_fp16), LossScale(1.0, dynamic=not was_fp16))
    assert restored == LossScale(1.0, dynamic=not was_fp16)


def test_the_spike_detector_keeps_its_window():
    settings = Guard(spike_factor=2, window=10)
    original = SpikeDetector(settings)
    for norm in range(1, 11):
        original.record(norm)
    restored = copy_state(original, SpikeDetector(settings))
    assert restored.threshold() == original.threshold() == 11
    for detector in (original, restored):
        detector.record(100)
    assert restored.threshold() == original.threshold() == 13


def lowered_micro_batch(size):
    micro_batch = MicroBatch(ceiling=16)
    micro_batch.record_oom(1, smaller_size=size)
    micro_batch.record_oom(2, smaller_size=size)
    return micro_batch


def test_the_micro_batch_size_is_kept_and_probed_at_the_same_step():
    original = lowered_micro_batch(4)
    restored = copy_state(original, MicroBatch(ceiling=16))
    assert restored == original
    restored.record_success(201, shard_size=32)
    assert restored.size() == 4
    restored.record_success(202, shard_size=32)
    assert restored.size() == 8


def test_the_micro_batch_size_stays_fresh_under_a_new_ceiling():
    assert copy_state(lowered_micro_batch(4), MicroBatch(ceiling=8)) == MicroBatch(ceiling=8)


@pytest.mark.parametrize(("stored_sizes", "expected_size"), [((2, 4), 4), ((2, 4, 6), 16)])
def test_a_rank_takes_its_own_state_only_at_the_same_world_size(stored_sizes, expected_size):
    stored = [lowered_micro_batch(size).state_dict() for size in stored_sizes]

    def load(rank):
        micro_batch = MicroBatch(ceiling=16)
        PerRank(micro_batch, Group()).load_state_dict(stored)
        return micro_batch.size()

    assert on_ranks(2, load)[1] == expected_size


def test_the_meter_goes_on_with_its_counts_and_open_window():
    trainer = toys.make_trainer()
    first_batch = toys.make_batch(0, 8, {1: toys.NAN_LOSS})
    trainer.meter.record_step(1, first_batch, trainer.step(first_batch))
    restored = copy_state(trainer.meter, toys.make_trainer().meter)

    second_batch = toys.make_batch(1, 8)
    result = trainer.step(second_batch)
    metrics = []
    for meter in (trainer.meter, restored):
        meter.record_step(2, second_batch, result)
        metrics.append(meter.collect_metrics(trainer.state, close_window=True))
    expected, actual = metrics
    assert actual.counts == expected.counts
    assert actual.counts["source_samples/toy"] == 15
    assert actual.gauges == expected.gauges
    assert actual.train.to_json() == expected.train.to_json()


def test_the_limits_keep_their_run_of_skips_and_do_not_warn_again():
    settings = Guard(max_consecutive_skips=4, window=2, max_drop_rate=None)
    state = toys.make_trainer().state
    skip = SimpleNamespace(action="skipped", cause="oom", detail="why", discarded_samples=8, global_batch_size=8)
    original = DropLimits(settings)
    state.step = 1
    assert original.check_step(skip, state) is None
    state.step = 2
    assert "HIGH DROP RATE" in original.check_step(skip, state)

    restored = copy_state(original, DropLimits(settings))
    assert restored.state_dict() == original.state_dict()
    with pytest.raises(Diverged, match=r"oom in 2 \(why\)"):
        restored.check_end(state)
    state.step = 3
    assert restored.check_step(skip, state) is None
    with pytest.raises(Diverged, match="4 steps in a row"):
        restored.check_step(skip, state)


def test_the_fault_injector_does_not_repeat_a_validation_fault():
    def make_injector():
        return FaultInjector([Fault(kind="error", phase="validation", step=3, every=10)], Group(), folder=None)

    batch = toys.make_batch(0, 4)
    original = make_injector()
    original.begin_validation(5, batch)
    restored = copy_state(original, make_injector())
    restored.begin_validation(10, batch)
    restored.maybe_raise("forward", batch)
    restored.begin_validation(15, batch)
    with pytest.raises(RuntimeError, match="scripted for step 3"):
        restored.maybe_raise("forward", batch)


class Part:
    """A part whose state is whatever it was given."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state_dict):
        self.state = dict(state_dict)


def make_saver(parts, folder):
    io = TrainerIO(lambda step: [], folder=Location.of(folder))
    return Saver(parts, settings=Checkpoint(), io=io, group=Group(), check_before_saving=lambda: None)


def test_a_new_part_is_one_more_entry_and_one_that_the_checkpoint_lacks_stays_fresh(tmp_path):
    saved_parts = {"state": Part(step=7, w=torch.tensor(1)), "extra": Part(count=3, w=torch.tensor(2))}
    saver = make_saver(saved_parts, tmp_path)
    saver.save_checkpoint(7)
    saver.wait()

    parts = {"state": Part(), "extra": Part(), "newer": Part(count=0)}
    assert make_saver(parts, tmp_path).resume(warn=pytest.fail)
    assert parts["state"].state == {"step": 7, "w": 1}
    assert parts["extra"].state == {"count": 3, "w": 2}
    assert parts["newer"].state == {"count": 0}


def test_a_checkpoint_has_the_keys_of_format_1_and_takes_one_collective(tmp_path):
    def save(rank):
        trainer = toys.make_trainer(TrainerIO(lambda step: [], folder=Location.of(tmp_path)))
        with (
            mock.patch.object(dist, "gather_object", wraps=dist.gather_object) as gather,
            mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as all_gather,
        ):
            trainer._saver.save_checkpoint(0)
        trainer._saver.wait()
        return gather.call_count + all_gather.call_count

    assert on_ranks(2, save) == [1, 1]
    (manifest,) = tmp_path.glob("checkpoints/*/state.json")
    values = json.loads(manifest.read_text())["body"]["values"]
    added_parts = ["health", "checkpoint_marks", "rollbacks", "selection", "callbacks", "snapshots", "description"]
    assert list(values) == ["run_id", "state", "meter", "guard", "micro_batch", "teachers", "due", *added_parts]
    released_keys = ["step", "updates", "lr", "best", "run_format_version", "loss_scale", "spikes"]
    assert list(values["state"]) == [*released_keys, "changing_tensors", "is_model_examined", "absent_buffers"]
    assert list(values["state"]["loss_scale"]) == ["value", "dynamic", "streak", "needed"]
    assert values["state"]["spikes"] == []
    assert list(values["meter"]) == ["counts", "sums", "norms", "incidents", "validation", "warnings"]
    assert list(values["guard"]) == ["streak", "recent", "warn_at", "detail", "validated_at"]
    micro_batch_keys = ["ceiling", "learnt", "last_failure", "probing", "patience", "probe_at"]
    assert [list(rank_state) for rank_state in values["micro_batch"]] == [micro_batch_keys] * 2

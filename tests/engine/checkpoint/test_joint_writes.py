"""Checkpoints and exports of which every rank writes a part, while ranks and storage fail."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raytrain_app.config.schema import Checkpoint
from raytrain_app.engine.checkpoint import joint, reading, saver, writer
from raytrain_app.engine.checkpoint.marks import CheckpointMarks
from raytrain_app.engine.checkpoint.saver import Saver, StateLost
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.handover import hand_over
from raytrain_app.engine.parallel.group import Group, PeerLost
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import RunFailed
from raytrain_app.export import read_meta, read_weights
from raytrain_app.model_state.checkpoint_files import DamagedCheckpoint
from raytrain_app.model_state.part_reader import PartReader
from raytrain_app.model_state.shards import RowShard, rows_of_rank
from raytrain_app.model_state.stored import load_into
from raytrain_app.utils.storage import Location
from tests.engine.checkpoint.test_outage import no_space
from tests.engine.checkpoint.test_part_files import REQUIRED_META
from tests.engine.checkpoint.test_resume import saved_steps
from tests.support.parts import save_in_parts
from tests.support.ranks import on_ranks

BASE = torch.arange(70.0).view(14, 5)


class Rank:
    """A rank whose state is one tensor, which is `BASE` plus the step. The test can make its storage fail."""

    def __init__(self, folder, *, is_sharded=False, timeout_s=60):
        save_in_parts()
        self.group = Group()
        self.rows = rows_of_rank(len(BASE), self.group.rank, self.group.world_size) if is_sharded else slice(None)
        self.is_sharded = is_sharded
        self.values = torch.zeros_like(BASE[self.rows])
        self.step = 0
        self.check_storage = lambda: None
        self.saver = Saver(
            {"state": self},
            settings=Checkpoint(keep=9),
            io=TrainerIO(lambda step: [], folder=Location.of(folder)),
            group=self.group,
            check_before_saving=lambda: None,
            storage_timeout_s=timeout_s,
            check_storage=lambda: self.check_storage(),
        )

    def state_dict(self):
        return {
            "step": self.step,
            "w": RowShard(self.values, BASE.shape, self.rows.start) if self.is_sharded else self.values,
        }

    def load_state_dict(self, state_dict):
        load_into(self.state_dict()["w"], state_dict["w"])
        self.step = state_dict["step"]

    def go_to(self, step):
        self.step = step
        self.values.copy_(BASE[self.rows] + step)

    def save(self, step):
        self.go_to(step)
        self.saver.save_checkpoint(step)

    def export(self, step):
        self.go_to(step)
        export = Export({"model": {"w": self.state_dict()["w"]}}, REQUIRED_META | {"step": step})
        self.saver.export("best", lambda: export, is_sharded=True)

    def is_at(self, step):
        return self.step == step and torch.equal(self.values, BASE[self.rows] + step)


def resumes_at(folder, step, world_size=1, is_sharded=False):
    def resume(_):
        rank = Rank(folder, is_sharded=is_sharded)
        return rank.saver.resume(warn=pytest.fail) and rank.is_at(step)

    return all(on_ranks(world_size, resume))


def save_steps(folder, world_size, *steps):
    def save(_):
        rank = Rank(folder, is_sharded=True)
        for step in steps:
            rank.save(step)
        rank.saver.wait()

    on_ranks(world_size, save)


def assert_tidy(folder):
    assert len(list(folder.glob("checkpoints/*"))) == len(saved_steps(folder))
    assert not [*folder.rglob("part-*.json"), *folder.rglob(".*")]


def test_any_layout_resumes_and_every_checkpoint_is_published(tmp_path):
    save_steps(tmp_path, 3, 1, 2, 3)
    assert saved_steps(tmp_path) == [1, 2, 3]
    assert_tidy(tmp_path)
    # With six ranks, the last has no rows.
    assert resumes_at(tmp_path, 3, world_size=6, is_sharded=True)
    assert resumes_at(tmp_path, 3, world_size=2)


def test_an_outage_on_one_node_holds_up_no_save_and_no_checkpoint_precedes_its_export(tmp_path):
    def train(number):
        rank = Rank(tmp_path, is_sharded=True)
        rank.save(1)
        rank.saver.wait()
        reports = []
        rank.saver._io.report_storage = reports.append
        if number == 1:
            rank.check_storage = no_space
        # A save that waited for the failing rank would outlast the test's deadline.
        writer._PATIENCE_S = 1000
        for step in range(2, 6):
            rank.export(step)
            rank.save(step)
        assert None not in reports
        assert bool(reports) == (number == 1)
        stored_in_outage = saved_steps(tmp_path), (tmp_path / "best").exists()
        dist.barrier()
        rank.check_storage = lambda: None
        best_steps = []
        rank.saver._io.on_checkpoint = lambda _: best_steps.append(read_meta(Location.of(tmp_path / "best"))["step"])
        rank.saver.wait()
        assert (None in reports) == (number == 0)
        return stored_in_outage, best_steps

    results = on_ranks(3, train)
    assert [stored for stored, _ in results] == [([1], False)] * 3
    _, best_steps = results[0]
    assert best_steps[-1] == 5
    best = Location.of(tmp_path / "best")
    assert torch.equal(read_weights(best, read_meta(best))["w"], BASE + 5)
    assert resumes_at(tmp_path, 5)
    assert_tidy(tmp_path)


def test_an_outage_on_one_node_that_lasts_ends_every_rank(tmp_path):
    def train(number):
        rank = Rank(tmp_path, timeout_s=0)
        if number == 1:
            rank.check_storage = no_space
        rank.save(1)
        while number == 1 and not rank.saver.is_checkpoint_due():
            time.sleep(0.01)
        rank.save(2)

    for result in on_ranks(2, train, may_fail=True, deadline=30):
        assert result.type is RunFailed
        assert "Cannot write the checkpoint of step 1" in result.message
    assert saved_steps(tmp_path) == []


def test_an_overdue_part_is_finished_and_the_newest_follows_it(tmp_path):
    def train(number):
        writer._PATIENCE_S = 0
        writer._POLL_S = 0.01
        rank = Rank(tmp_path)
        is_busy = threading.Event()
        may_go_on = threading.Event()
        if number == 1:
            rank.check_storage = lambda: (is_busy.set(), may_go_on.wait(30))
        rank.save(1)
        assert number != 1 or is_busy.wait(30)
        for step in (2, 3, 4):
            rank.save(step)
        may_go_on.set()
        rank.saver.wait()

    on_ranks(2, train)
    assert saved_steps(tmp_path) == [1, 4]
    assert resumes_at(tmp_path, 4)
    assert_tidy(tmp_path)


def test_parts_that_rank_zero_never_sees_fail_the_run(tmp_path):
    def train(number):
        joint._VISIBLE_AFTER_S = 0
        if number == 1:
            joint._receipt = lambda job, rank: Location.of(tmp_path / "another disk")
        rank = Rank(tmp_path, timeout_s=0)
        rank.save(1)
        rank.saver.wait()

    for result in on_ranks(2, train, may_fail=True, deadline=30):
        assert "rank 0 cannot see the files that rank 1 wrote" in result.message
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(("is_sharded", "steps"), [(False, [1, 3]), (True, [1])])
def test_a_lone_survivor_writes_a_whole_state_and_never_a_part_of_one(tmp_path, is_sharded, steps):
    def train(number):
        saver._LOST_PEERS_WAIT_S = 0.1
        rank = Rank(tmp_path, is_sharded=is_sharded)
        rank.save(1)
        rank.saver.wait()
        if number == 1:
            rank.check_storage = threading.Event().wait
        rank.save(2)
        if number == 0:
            rank.group.detach()
            rank.save(3)
            rank.saver.wait()

    on_ranks(2, train, deadline=30)
    assert saved_steps(tmp_path) == steps
    assert resumes_at(tmp_path, steps[-1])


@pytest.mark.parametrize(("new_ranks", "is_lost"), [([0, 2, 1], False), ([1, 0, 2], True), ([0, None, 1], True)])
def test_a_checkpoint_outlives_a_regrouping_only_with_all_its_writers(tmp_path, new_ranks, is_lost):
    def train(number):
        rank = Rank(tmp_path)
        may_go_on = threading.Event()
        rank.check_storage = may_go_on.wait
        rank.save(1)
        rank.group.detach()
        dist.destroy_process_group()
        if new_ranks[number] is None:
            os._exit(0)
        size = len(new_ranks) - new_ranks.count(None)
        store = dist.FileStore(str(tmp_path / "store"), size)
        dist.init_process_group("gloo", store=store, rank=new_ranks[number], world_size=size)
        rank.group.attach()
        has_lost_checkpoint = rank.saver.regroup()
        may_go_on.set()
        rank.saver.wait()
        rank.save(2)
        rank.saver.wait()
        return has_lost_checkpoint

    results = on_ranks(3, train, may_fail=True, deadline=30)
    assert [results[0], results[2]] == [is_lost, is_lost]
    assert saved_steps(tmp_path) == ([2] if is_lost else [1, 2])
    assert_tidy(tmp_path)


def test_a_node_that_cannot_read_a_whole_checkpoint_does_not_make_the_run_fall_back(tmp_path):
    def resume(number):
        if number == 1:
            reading.read_manifest = mock.Mock(side_effect=DamagedCheckpoint("a file is missing"))
        Rank(tmp_path).saver.resume(warn=pytest.fail)

    save_steps(tmp_path, 2, 1, 2)
    for result in on_ranks(2, resume, may_fail=True):
        assert result.type is RunFailed
        assert "Rank 1 cannot read" in result.message


def test_a_load_outlasts_an_outage_and_one_that_is_cut_short_is_never_used(tmp_path):
    def load(_):
        rank = Rank(tmp_path)
        snapshot = rank.saver.read_newest(warn=pytest.fail)
        real_open = Location.open
        failures = [OSError("The storage is down.")]
        with mock.patch.object(
            Location, "open", lambda file: no_space(failures.pop()) if failures else real_open(file)
        ):
            rank.saver.load(snapshot)
        assert rank.is_at(1)
        assert not failures

        snapshot = rank.saver.read_newest(warn=pytest.fail)
        max(tmp_path.glob("checkpoints/*/part-*")).unlink()
        with pytest.raises(StateLost, match="is missing"):
            rank.saver.load(snapshot)
        with pytest.raises(StateLost, match="no checkpoint to load"):
            rank.saver.resume(warn=lambda text: None)

    save_steps(tmp_path, 2, 1)
    on_ranks(1, load)


def test_newcomers_load_as_the_state_arrives_and_a_survivor_only_once_it_has_all(tmp_path):
    def catch_up(number):
        rank = Rank(tmp_path)
        rank.go_to([5, 4, 0, 0][number])
        given_types = []

        def load(snapshot):
            given_types.append(type(snapshot.tensors["w"]).__name__)
            rank.saver.load(snapshot)

        hand_over({"state": rank}, rank.group, source=0, receivers=[1, 2, 3], newcomers=[2, 3], load=load)
        return rank.is_at(5), given_types

    assert on_ranks(4, catch_up) == [(True, []), (True, ["Tensor"]), (True, ["StoredTensor"]), (True, ["StoredTensor"])]


def test_a_newcomer_whose_source_is_lost_does_not_start_afresh_from_a_mixture(tmp_path):
    def catch_up(number):
        rank = Rank(tmp_path)
        if number == 0:
            Group.send = lambda *_: os._exit(0)
        with pytest.raises(PeerLost):
            hand_over({"state": rank}, rank.group, source=0, receivers=[1], newcomers=[1], load=rank.saver.load)
        rank.group.detach()
        rank.saver.resume(warn=pytest.fail)

    assert on_ranks(2, catch_up, may_fail=True)[1].type is StateLost


def unmount_at_first_call(owner, name, folder, rank):
    """Takes the run's folder away just before a function runs, and puts it back once the outage is reported."""
    real = getattr(owner, name)
    away = folder.with_name("away")

    def unmount_and_call(*args):
        setattr(owner, name, real)
        folder.rename(away)
        return real(*args)

    setattr(owner, name, unmount_and_call)
    rank.saver._io.report_storage = lambda cause: cause and away.rename(folder)


@pytest.mark.parametrize("work", ["resume", "rollback", "export"])
def test_a_folder_that_is_unmounted_in_the_middle_of_a_read_is_not_taken_for_damage(tmp_path, work):
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "run.json").touch()
    save_steps(folder, 2, 1, 2)

    def run(_):
        rank = Rank(folder, is_sharded=True)
        unmount_at_first_call(PartReader, "read_entries", folder, rank)
        if work == "resume":
            return rank.saver.resume(warn=pytest.fail) and rank.is_at(2)
        if work == "rollback":
            marks = CheckpointMarks()
            marks.mark_healthy(2)
            return rank.saver.ask_writer("", lambda manager: manager.find_healthy_step(marks)) == 2
        rank.export(3)
        rank.saver.wait()
        return read_meta(Location.of(folder / "best"))["step"] == 3

    assert on_ranks(1, run) == [True]

"""The watchdog tells a hung rank from a waiting one, and slow work from a hang. These run on gloo ranks."""

import gc
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

import pytest
import torch

import raytrain_app
from raytrain_app.data.streaming import fetching
from raytrain_app.engine.parallel.group import Group, PeerLost
from raytrain_app.engine.trainer_io import NO_SIGNALS
from raytrain_app.runtime.worker.watchdog import Watchdog, _stacks_by_thread
from tests.data.streaming.support import streamed_job, write_shards
from tests.support import datasets
from tests.support.jobs import run_engine, table_job
from tests.support.ranks import Killed, on_ranks

pytestmark = pytest.mark.slow
TIMEOUT_S = 1.5


def watch(io, verdict_file):
    """Starts a watchdog as a worker does. If it ends the process, it first writes its reason to the file."""
    dog = Watchdog(TIMEOUT_S, on_hang=verdict_file.write_text)
    io.poll_signals = lambda: dog.begin_step() or NO_SIGNALS
    return dog


@pytest.mark.parametrize("phase", ["forward", "validation"])
def test_of_two_stalled_ranks_only_the_hung_one_is_ended(tmp_path, phase):
    def prepare(trainer, io, rank):
        watch(io, tmp_path / f"verdict-{rank}")

        def hang(model, inputs, output):
            if rank == 1 and trainer.state.step > 3 and model.training == (phase == "forward"):
                time.sleep(60)

        trainer.state.model.register_forward_hook(hang)

    job = table_job(datasets.table(tmp_path / "t.parquet"))
    waiting, hung = run_engine(job, tmp_path / "run", world_size=2, prepare=prepare, may_fail=True)
    assert isinstance(hung, Killed)
    assert "no progress for 1.5 s" in (tmp_path / "verdict-1").read_text()
    assert waiting.type.__name__ == "PeerLost"
    assert not (tmp_path / "verdict-0").exists()


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_a_sharded_rank_that_waits_for_a_hung_ones_rows_is_not_ended(tmp_path, shard):
    def prepare(trainer, io, rank):
        watch(io, tmp_path / f"verdict-{rank}")

        def hang(*_):
            if rank == 1 and trainer.state.step > 3:
                time.sleep(60)

        # The next collective is the exchange of the new rows, or else the first all-gather of the next pass.
        trainer.state.optimizer.inner.register_step_post_hook(hang)

    job = table_job(datasets.table(tmp_path / "t.parquet"), {"scaling.shard": shard})
    waiting, hung = run_engine(job, tmp_path / "run", world_size=2, prepare=prepare, may_fail=True)
    assert isinstance(hung, Killed)
    assert waiting.type.__name__ == "PeerLost"
    assert not (tmp_path / "verdict-0").exists()


def test_a_slow_download_of_a_shard_is_no_hang(tmp_path, monkeypatch):
    def prepare(trainer, io, rank):
        watch(io, tmp_path / "verdict")
        read_chunks = fetching.read_chunks

        def slow_once(*arguments):
            if trainer.state.step > 3 and not (tmp_path / "waited").exists():
                (tmp_path / "waited").touch()
                time.sleep(2 * TIMEOUT_S)
            return read_chunks(*arguments)

        fetching.read_chunks = slow_once

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    settings = {"data.sources.0.shuffle_shards": 1, "train.batch_size": 2, "train.steps": 40}
    run_engine(streamed_job(write_shards(tmp_path / "shards", [8] * 10), settings), tmp_path / "run", prepare=prepare)
    assert (tmp_path / "waited").exists()
    assert not (tmp_path / "verdict").exists()


def test_a_rank_that_waits_in_a_broadcast_says_that_it_is_stalled_and_lives(tmp_path):
    def wait_or_sleep(rank):
        group = Group()
        if rank == 0:
            time.sleep(2.5 * TIMEOUT_S)
            group.broadcast([torch.ones(1)])
            return None
        dog = Watchdog(TIMEOUT_S, on_hang=(tmp_path / "verdict").write_text)
        dog.begin_step()
        dog.begin_step()
        group.broadcast([torch.zeros(1)])
        return dog.is_stalled

    assert on_ranks(2, wait_or_sleep) == [None, True]
    assert not (tmp_path / "verdict").exists()


@pytest.mark.parametrize("peer_dies", [False, True])
@pytest.mark.parametrize("then_hangs", [False, True])
def test_a_wait_for_a_peer_does_not_use_up_a_ranks_own_time(tmp_path, peer_dies, then_hangs):
    """The wait ends just before it would count as a stall. The wait and the work after it exceed the timeout."""
    timeout_s = 3.0

    def wait_and_work(rank):
        group = Group()
        group.all_reduce([0])
        if rank == 1:
            time.sleep(0.9 * timeout_s)
            if peer_dies:
                os._exit(1)
            group.all_reduce([0])
            return
        dog = Watchdog(timeout_s, on_hang=(tmp_path / "verdict").write_text)
        dog.begin_step()
        dog.begin_step()
        with suppress(PeerLost):
            group.all_reduce([0])
        time.sleep(60 if then_hangs else 0.5 * timeout_s)
        dog.close()

    waiting, _ = on_ranks(2, wait_and_work, may_fail=True)
    assert isinstance(waiting, Killed) == then_hangs
    assert (tmp_path / "verdict").exists() == then_hangs


def test_a_probe_a_first_step_and_a_save_that_outlast_the_timeout_are_no_hang(tmp_path):
    def prepare(trainer, io, rank):
        watch(io, tmp_path / "verdict")
        trainer.task_runner.task.model_notes = lambda model, samples: time.sleep(2 * TIMEOUT_S) or []
        io.flush_metrics = lambda step: time.sleep(2 * TIMEOUT_S)

        def compile_slowly(*_):
            # By now the loop has fetched the second batch too, which is not progress.
            if trainer.state.updates == 0:
                time.sleep(2 * TIMEOUT_S)

        trainer.state.optimizer.inner.register_step_pre_hook(compile_slowly)

    job = table_job(datasets.table(tmp_path / "t.parquet"))
    assert run_engine(job, tmp_path / "run", prepare=prepare) == [True]
    assert not (tmp_path / "verdict").exists()


def test_a_compilation_on_another_thread_is_no_hang(tmp_path):
    def slow_backend(graph, inputs):
        time.sleep(2 * TIMEOUT_S)
        return graph

    def compile_as_a_backward_pass_on_a_gpu_does(rank):
        thread = threading.Thread(target=torch.compile(lambda x: x + 1, backend=slow_backend), args=[torch.ones(1)])
        dog = Watchdog(TIMEOUT_S, on_hang=(tmp_path / "verdict").write_text)
        dog.begin_step()
        dog.begin_step()
        thread.start()
        thread.join()

    on_ranks(1, compile_as_a_backward_pass_on_a_gpu_does)
    assert not (tmp_path / "verdict").exists()


class Sleeper(raytrain_app.Callback):
    def on_step_end(self, run):
        time.sleep({3: 1.0, 5: 60}.get(run.step, 0))


def test_a_hook_gets_more_time_than_a_step_and_is_named_if_it_hangs(tmp_path):
    def prepare(trainer, io, rank):
        dog = Watchdog(0.5, lambda text: (tmp_path / "verdict").write_text(f"{trainer.state.step}: {text}"))
        io.poll_signals = lambda: dog.begin_step() or NO_SIGNALS

    job = table_job(datasets.table(tmp_path / "t.parquet"), {"callbacks": [f"{__name__}:Sleeper"]})
    (result,) = run_engine(job, tmp_path / "run", prepare=prepare, may_fail=True)
    assert isinstance(result, Killed)
    assert (tmp_path / "verdict").read_text().startswith("5: the callback Sleeper.on_step_end took over 5 times")


def test_no_garbage_is_collected_while_stacks_are_read():
    """A collection at that moment can end Python 3.11 with a segmentation fault, but only by rare chance."""
    interrupted_code = []

    def record(phase, info):
        interrupted_code.append(sys._getframe(1).f_code)

    def read_from_depth(depth):
        return read_from_depth(depth - 1) if depth else _stacks_by_thread()

    thresholds = gc.get_threshold()
    gc.callbacks.append(record)
    gc.set_threshold(1)
    try:
        stacks = read_from_depth(20)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(record)

    assert stacks[threading.get_ident()].count(read_from_depth.__code__) == 21
    assert traceback.walk_stack.__code__ not in interrupted_code
    assert gc.isenabled()

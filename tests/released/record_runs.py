"""The half of `record.py` that needs Ray: it trains the runs and the sweep, and copies their folders."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import numpy as np
import yaml
from ray.cluster_utils import Cluster

from tests.released.release import STEPS, STOPPED_AT, set_times
from tests.support import datasets, videos
from tests.support.commands import Command, summary

# The logs name the machine. Reports and plots are large, and the tests write them again.
LEFT_OUT = ("log.txt", "report.html", "sweep.png")

_COMMON = {
    "train": {"steps": STEPS, "batch_size": 8, "log_every": 5, "validate_every": 10},
    "checkpoint": {"keep": 1, "every_minutes": None},
    "scaling": {"workers": 1, "cpus_per_worker": 1, "gpu": False},
    "wandb": {"mode": "disabled"},
}
_TINY = {"width": 8, "depth": 1}

# Each fault after step 13 has another outcome if some part of the checkpoint is lost.
JOBS = {
    # Its text and image encoders have a fixed size. With no EMA, moments or early `best/`, they are stored least often.
    "policy": {
        "task": {
            "use": "policy",
            "horizon": 3,
            "history": 2,
            "image_size": 16,
            "modes": {"policy": 3, "forward_dynamics": 1, "inverse_dynamics": 1, "wam": 1},
            "model_args": _TINY,
        },
        "data": {"sources": [{"path": "data/arm", "cameras": ["top"], "weight": 2}, {"path": "data/cart"}]},
        "train": {"ema_decay": None, "validate_every": STEPS},
        "optim": {"name": "sgd", "lr": 0.1},
        "guard": {"faults": [{"kind": "nonfinite_input", "step": 4, "every": 12}]},
    },
    # It saves no checkpoint before the kill, so the new workers count their updates from step 0, as the gate expects.
    "supervised": {
        "task": {"use": "supervised", "loss": "huber", "model_args": _TINY},
        "data": {"sources": [{"path": "data/table.parquet"}]},
        "optim": {"lr": 0.02, "weight_decay": 0.1},
        "scaling": {"workers": 2},
        "guard": {
            "spike_factor": 20,
            "faults": [
                {"kind": "kill", "step": 6, "rank": 1},
                {"kind": "nonfinite_loss", "step": 11, "rank": 1},
                {"kind": "spike", "step": 15},
            ],
        },
    },
    "diffusion": {
        "task": {"use": "diffusion", "clip": 1.0, "model_args": _TINY | {"learn_variance": True}},
        "data": {"sources": [{"path": "data/pictures.parquet"}]},
        "optim": {"lr": 0.01},
        "checkpoint": {"every": 4},
        "guard": {"faults": [{"kind": "oom", "step": step, "above": 4} for step in (7, 8, 15)]},
    },
    "causal_lm": {
        "task": {"use": "causal_lm", "model_args": _TINY | {"heads": 2}},
        "data": {"sources": [{"path": "data/sentences.jsonl"}]},
        "train": {"precision": "fp16", "loss_scale": 2.0**20},
        "optim": {"name": "sgd", "lr": 0.5},
        "guard": {"faults": [{"kind": "nonfinite_grad", "step": 9}]},
    },
}
_SWEPT_JOB = {
    "task": {"use": "supervised", "model_args": _TINY},
    "data": {"sources": [{"path": "data/table.parquet"}]},
    "train": {"validate_every": 5},
}
# The second trial is the better one, so ASHA lets it finish and the resume changes the winner.
_SWEEP = {"job": "job.yaml", "name": "sweep", "space": {"optim.lr": {"grid": [0.001, 0.02]}}}

# A run of a few steps is over before a signal arrives. Every worker loads this module, which holds it after as many
# updates as the file `gate` says, until that file is gone. The job itself stays as a user would write it.
_GATE = """
import itertools, pathlib, sys, threading, time

gate, updates = pathlib.Path(__file__).with_name("gate"), itertools.count(1)

def hold(*_):
    time.sleep(0.2)  # Reports must reach the monitor before a scripted kill.
    count = next(updates)
    if gate.exists() and count == int(gate.read_text()):
        gate.with_name("held").touch()
        while gate.exists():
            time.sleep(0.05)

def install():
    while not (register := getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", 0)):
        time.sleep(0.2)
    register(hold)

threading.Thread(target=install, daemon=True).start()
"""


def whole_job(own):
    return {section: _COMMON.get(section, {}) | own.get(section, {}) for section in own | _COMMON}


def write_sources(folder):
    random = np.random.default_rng(0)

    def waves(columns):
        """Smooth movements that differ by episode. The action is where the first dimensions will be next."""
        length, width = np.shape(columns["observation.state"])
        path = np.sin(0.4 * np.arange(length + 1)[:, None] + random.uniform(0, 6, width)).round(3)
        action = path[1:, : len(columns["action"][0])]
        return columns | {"observation.state": path[:-1].tolist(), "action": action.tolist()}

    lengths = (9, 8, 7)
    videos.filmed(folder / "arm", lengths, robot="arm.v2", change=waves, state=3, action=3)
    texts = ("lift the cube", "push the cube left", "lift the cube")
    episodes = [{"episode_index": n, "length": lengths[n], "tasks": [texts[n]]} for n in range(3)]
    (folder / "arm/meta/episodes.jsonl").write_text("".join(json.dumps(each) + "\n" for each in episodes))
    datasets.lerobot(folder / "cart", (8, 9, 6), "v3.0", robot="cart", change=waves, state=4, action=2)

    x = random.normal(size=(60, 4)).round(2)
    table = {"x": x.tolist(), "target": (np.tanh(x[:, :2]) + 0.5 * x[:, 2:]).round(2).tolist()}
    table |= {"timestep": random.integers(1, 9, 60).tolist(), "embodiment": ["left", "right", "right"] * 20}
    datasets.write_parquet(folder / "table.parquet", table)

    clean = random.uniform(-1, 1, (30, 1, 4, 4)).round(1)
    noisy = (clean + random.normal(0, 0.2, clean.shape)).round(1)
    datasets.write_parquet(folder / "pictures.parquet", {"x": noisy.tolist(), "target": clean.tolist()})

    words = ["red", "cube", "on", "the", "mat"]
    rows = [{"text": " ".join(random.choice(words, random.integers(1, 5)))} for _ in range(40)]
    (folder / "sentences.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def record_runs(scratch, fixtures):
    """Interrupts each run and copies it, then resumes it to its end and copies it again."""
    scratch.mkdir()
    write_sources(scratch / "data")
    set_times(scratch / "data")
    shutil.copytree(scratch / "data", fixtures / "data")
    with _cluster(scratch):
        for name, own in JOBS.items():
            _record_run(scratch, fixtures, name, whole_job(own) | {"run": {"name": name, "seed": 7}})
        _record_sweep(scratch, fixtures)
    _copy(scratch / "runs/.cache", fixtures / ".cache")


@contextmanager
def _cluster(scratch):
    (scratch / "sitecustomize.py").write_text(_GATE)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(scratch), os.environ.get("PYTHONPATH", "")])
    os.environ.update(RAY_AUTH_TOKEN="a token for recording", OMP_NUM_THREADS="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    os.environ["RAY_ADDRESS"] = cluster.address
    try:
        yield
    finally:
        cluster.shutdown()


def _record_run(scratch, fixtures, name, job):
    (scratch / f"{name}.yaml").write_text(yaml.safe_dump(job))
    folder = scratch / "runs" / name
    with Command(scratch, "train", f"{name}.yaml") as command:
        _interrupt(command, scratch)
    assert summary(folder)["steps"] == STOPPED_AT, summary(folder)
    _copy(folder, fixtures / "interrupted" / name)
    with Command(scratch, "train", f"{name}.yaml") as command:
        print(command.ends_with(0, deadline=400), flush=True)
    # The policy's last checkpoint would be a fourth copy of its encoders.
    _copy(folder, fixtures / "finished" / name, *(["checkpoints"] if name == "policy" else []))


def _record_sweep(scratch, fixtures):
    for name, values in {"job.yaml": whole_job(_SWEPT_JOB), "sweep.yaml": _SWEEP}.items():
        (scratch / name).write_text(yaml.safe_dump(values))
        shutil.copy(scratch / name, fixtures / name)
    with Command(scratch, "sweep", "sweep.yaml") as command:
        command.until("trial-001 finished", deadline=400)
        _interrupt(command, scratch)
    assert summary(scratch / "runs/sweep/trial-002")["steps"] == STOPPED_AT
    _copy(scratch / "runs/sweep", fixtures / "interrupted/sweep")
    with Command(scratch, "sweep", "sweep.yaml") as command:
        print(command.ends_with(0, deadline=400), flush=True)
    _copy(scratch / "runs/sweep", fixtures / "finished/sweep")


def _interrupt(command, scratch):
    """Sends SIGTERM while the workers are held. They take one more step, save and stop."""
    (scratch / "gate").write_text(str(STOPPED_AT - 1))
    command.until((scratch / "held").exists, deadline=400)
    time.sleep(3)  # The driver must hear that training has begun, or it has nothing to save.
    command.process.terminate()
    command.until("and stopping")
    time.sleep(6)  # The request to stop must reach rank 0.
    (scratch / "gate").unlink()
    print(command.ends_with(130), flush=True)
    (scratch / "held").unlink()


def _copy(source, target, *also_left_out):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*LEFT_OUT, *also_left_out))

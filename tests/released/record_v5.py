"""Writes `v5/`, whose policies use what version 5 of `meta.json` added.

Never record it again: it is worth having only because the release of that version wrote it. The command was
`python -m tests.released.record_v5`.

| Run | What it stores |
|---|---|
| `default` | `time_power`, the layers of `loss_weighting: uncertainty`, and a history that the data decided |
| `encoders` | `image_history`, a trained image encoder, a text encoder, and the sizes of the robot's frames |
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np

import raytrain_app
from tests.released import support
from tests.support import datasets
from tests.support.jobs import steady_metrics
from tests.tasks.policy import encoders

FIXTURES = Path(__file__).parent / "v5"
_RECORDED_IN = Path("/tmp/raytrain-v5")
_SMALL = {"width": 8, "depth": 1}
_ENCODERS = {"encoder": "data/resnet", "train_encoder": True, "text_encoder": "data/bert"}
_TRAIN = {"steps": 4, "batch_size": 8, "log_every": 2}
# These leave out every key whose default a later release might change. The stored runs must resume under them.
JOBS = {
    "default": {
        "task": {"use": "policy", "horizon": 4, "model_args": _SMALL},
        "data": {"sources": [{"path": "data/arm"}]},
        "train": _TRAIN,
    },
    "encoders": {
        "task": {"use": "policy", "horizon": 2, "image_history": 1, "model_args": _SMALL | _ENCODERS},
        "data": {"sources": [{"path": "data/camera", "cameras": ["top"]}]},
        "train": _TRAIN | {"ema_decay": None},
        "optim": {"name": "sgd", "lr": 0.05},
    },
}


def answers(model_folder):
    """The first actions that the policy's controller gives."""
    policy = raytrain_app.load(model_folder)
    robot = policy.task.data.robots["bot"]
    controller = policy.controller(replan=1, seed=0)
    actions = []
    for frame in range(3):
        observation = {"state": np.full(robot.state.width, frame / 20)}
        if robot.cameras:
            observation |= {"images": np.full((12, 12, 3), 90 * frame, np.uint8), "text": encoders.TEXTS[0]}
        actions.append(controller.act(**observation).tolist())
    return actions


def resume(name):
    """Trains a run for further steps. The current folder must be a copy of the fixtures."""
    run = support.train_without_ray(JOBS[name], {"run.name": name, "train.steps": 8})
    return {"metrics": steady_metrics(run)[-1], "answers": answers(run / "final")}


def _record():
    paths = datasets.joint_paths(length=60, joints=2).round(3)
    datasets.recorded_robot(Path("data/arm"), paths[:, :-1], paths[:, 1:])
    encoders.write_robot(Path("data/camera"))
    encoders.image_encoder(Path("data/resnet"), "resnet")
    encoders.text_encoder(Path("data/bert"), width=8)
    for name, job in JOBS.items():
        run = support.train_without_ray(job, {"run.name": name})
        # It would be a further copy of the encoders.
        shutil.rmtree(run / "best")
    shutil.rmtree("runs/.cache")
    shutil.copytree(_RECORDED_IN, FIXTURES)
    values = {name: {"answers": answers(f"runs/{name}/final"), "resumed": resume(name)} for name in JOBS}
    (FIXTURES / "values.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    _RECORDED_IN.mkdir()
    with contextlib.chdir(_RECORDED_IN):
        _record()
    shutil.rmtree(_RECORDED_IN)

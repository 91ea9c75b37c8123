"""Writes `v2/`, whose runs use what format version 2 added to `run.json`, `summary.json` and `meta.json`.

Never record it again: it is worth having only because the release of that version wrote it. The command was
`python -m tests.released.record_v2`. Prepared data did not change, and checkpoints only gained optional entries.

| Run | What it stores |
|---|---|
| `policy` | A state in another order than the action, an angle that wraps, the dimensions' names and their ranges |
| `chat` | A copy of the tokenizer with its chat template, and `task.train_on` |
"""

import contextlib
import json
import shutil
import warnings
from pathlib import Path

import numpy as np

import raytrain_app
from tests.released import support
from tests.released.release import read_yaml
from tests.support import datasets, pretrained
from tests.support.jobs import steady_metrics

FIXTURES = Path(__file__).parent / "v2"
RUNS = ("policy", "chat")
_RECORDED_IN = Path("/tmp/raytrain-v2")
_STORED_STEPS = 4
_RESUMED_STEPS = 6


def answers(run):
    """The predictions of a run's export, and the warnings that come with them."""
    trained = raytrain_app.load(run)
    if run.name == "chat":
        messages = [{"role": "user", "content": "w3"}]
        return {"answer": trained.predict(messages=messages, max_new_tokens=6, temperature=1.0, seed=1)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actions = trained.predict(embodiment="bot", state=[0.2, -0.3, -3.1], seed=1)
        trained.predict(embodiment="bot", state=[200.0, -0.3, -3.1], seed=1)
    return {"actions": actions.tolist(), "warnings": len(caught)}


def resume(root, name):
    """Trains the run in a copy of the fixtures for further steps, and returns its last row of metrics."""
    config = root / "runs" / name / "config.yaml"
    source = Path(read_yaml(config)["data"]["sources"][0]["path"])
    overrides = {
        "run.storage": str(root / "runs"),
        "data.sources.0.path": str(root / "data" / source.name),
        "train.steps": _RESUMED_STEPS,
    }
    return steady_metrics(support.train_without_ray(config, overrides))[-1]


def _write_sources():
    paths = datasets.joint_paths(episodes=8, length=30, joints=3)
    roll = np.pi + paths[..., 2] - paths[..., 2].mean(axis=1, keepdims=True)
    paths[..., 2] = (roll + np.pi) % (2 * np.pi) - np.pi
    datasets.recorded_robot(
        Path("data/arm"),
        states=paths[:, :-1][..., [1, 0, 2]],
        actions=paths[:, 1:],
        state_names=["elbow", "shoulder", "roll"],
        action_names=["shoulder", "elbow", "roll"],
    )
    turns = [[{"role": "user", "content": f"w{n}"}, {"role": "assistant", "content": f"w{n + 1}"}] for n in range(20)]
    Path("data/chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    pretrained.save_model(Path("data/model"), num_hidden_layers=1)


def _record():
    _write_sources()
    small_network = {"width": 16, "depth": 1}
    tasks = {
        "policy": ({"use": "policy", "horizon": 4, "model_args": small_network}, "data/arm"),
        # The model's path stays relative, so the run resumes from any copy of the folder.
        "chat": ({"use": "causal_lm", "model": "data/model"}, "data/chats.jsonl"),
    }
    for name, (task, path) in tasks.items():
        train = {"steps": _STORED_STEPS, "batch_size": 8, "log_every": 2, "ema_decay": None}
        job = {"run": {"name": name}, "task": task, "data": {"sources": [{"path": path}]}, "train": train}
        support.train_without_ray(job, {})
    shutil.rmtree("runs/.cache")
    shutil.copytree(_RECORDED_IN, FIXTURES)
    values = {name: answers(_RECORDED_IN / "runs" / name) for name in RUNS}
    for name in RUNS:
        values[name] = {"answers": values[name], "resumed": resume(_RECORDED_IN, name)}
    (FIXTURES / "values.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    _RECORDED_IN.mkdir()
    with contextlib.chdir(_RECORDED_IN):
        _record()

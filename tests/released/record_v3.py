"""Writes `v3/`, whose runs use what version 3 of `meta.json` and version 2 of a checkpoint added.

Never record it again: it is worth having only because the release of those versions wrote it. The command was
`python -m tests.released.record_v3`.

| Run | What it stores |
|---|---|
| `frozen` | A base in `base/`, momentum in two groups, a callback's state, and the state of early stopping |
| `lora` | Adapters and their EMA, the record of a base in a model's folder, and Muon's state |
| `factory` | The state of an optimiser that the job names by reference |
| `photographs` | Class names, resized and augmented JPEGs, and version 2 of prepared data, in `cache/` |
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import raytrain_app
from tests.released import support
from tests.released.release import read_yaml
from tests.support import datasets, pretrained
from tests.support.jobs import steady_metrics

FIXTURES = Path(__file__).parent / "v3"
RUNS = ("frozen", "lora", "factory", "photographs")
_RECORDED_IN = Path("/tmp/raytrain-v3")
_STORED_STEPS = 4
_RESUMED_STEPS = 8


class StepTotal(raytrain_app.Callback):
    """The recorded job names this class, so it must keep its name and its state's keys."""

    def __init__(self):
        self.total = torch.zeros(())

    def on_step_end(self, run):
        self.total += run.step
        run.log({"step_total": self.total.item()})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state_dict):
        self.total = state_dict["total"]


def classifier(num_classes):
    """The recorded job names this function."""
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 4 * 4, num_classes))


def answers(model_folder):
    """The outputs of an export or a checkpoint. The current folder must be that of the fixtures, or a copy of it."""
    trained = raytrain_app.load(model_folder)
    if trained.class_names:
        return dict(
            zip(trained.class_names, trained.predict(x=Image.open("data/pets/cat/0.jpg")).tolist(), strict=True)
        )
    if trained.meta["task"]["use"] == "supervised":
        return torch.as_tensor(trained.predict(x=[[0.0, 0.5, -1.0, 2.0, 0.25]])).tolist()
    with torch.no_grad():
        return trained.model(input_ids=torch.tensor([[6, 7, 8]])).logits[0, -1, :8].tolist()


def resume(root, name):
    """Trains the run in a copy of the fixtures for further steps, and returns its last metrics and its outputs."""
    config = root / "runs" / name / "config.yaml"
    source = Path(read_yaml(config)["data"]["sources"][0]["path"])
    overrides = {
        "run.storage": str(root / "runs"),
        "data.sources.0.path": str(root / "data" / source.name),
        "data.cache": str(root / "cache"),
        "train.steps": _RESUMED_STEPS,
    }
    run = support.train_without_ray(config, overrides)
    return {"metrics": steady_metrics(run)[-1], "answers": answers(run / "final")}


def _jobs():
    table = {
        "task": {"use": "supervised", "model_args": {"width": 8, "depth": 1}},
        "data": {"sources": [{"path": "data/table.parquet"}]},
    }
    groups = [{"match": "decode.*", "lr": 0.02, "momentum": 0.5}]
    return {
        "frozen": table
        | {
            "finetune": {"freeze": ["encode.*"]},
            "optim": {"name": "sgd", "lr": 0.05, "args": {"momentum": 0.9}, "groups": groups},
            "train": {"early_stopping": 5, "validate_every": 2},
            "callbacks": ["tests.released.record_v3:StepTotal"],
        },
        # The model's path stays relative, so the run finds its base in any copy of the folder.
        "lora": {
            "task": {"use": "causal_lm", "model": "data/model"},
            "data": {"sources": [{"path": "data/texts.jsonl"}]},
            "finetune": {"lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}},
            "optim": {"name": "muon", "lr": 0.05},
        },
        "photographs": {
            "task": {"use": "supervised", "loss": "cross_entropy", "model": "tests.released.record_v3:classifier"},
            "data": {
                "sources": [{"path": "data/pets"}],
                "cache": "cache",
                "image_size": 4,
                "augment": {"crop": 0.6, "flip": True, "colour": 0.3},
            },
            "optim": {"lr": 0.05},
        },
        "factory": table | {"optim": {"name": "torch.optim:RMSprop", "lr": 0.01}, "train": {"ema_decay": None}},
    }


def _record():
    Path("data").mkdir()
    datasets.table(Path("data/table.parquet"), rows=48)
    Path("data/texts.jsonl").write_text("".join(json.dumps({"text": f"w{n} w{n + 1} w3"}) + "\n" for n in range(20)))
    pretrained.save_model(Path("data/model"), num_hidden_layers=1)
    rng = np.random.default_rng(0)
    for number in range(10):
        file = Path("data/pets", ("cat", "dog")[number % 2], f"{number}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 6 + number, 3), np.uint8)).save(file)
    for name, job in _jobs().items():
        overrides = {"run.name": name, "train.steps": _STORED_STEPS, "train.batch_size": 8, "train.log_every": 2}
        support.train_without_ray(job, overrides)
    shutil.rmtree("runs/.cache")
    shutil.rmtree("cache/index")
    shutil.copytree(_RECORDED_IN, FIXTURES)
    values = {name: {"answers": answers(f"runs/{name}/final"), "resumed": resume(_RECORDED_IN, name)} for name in RUNS}
    (FIXTURES / "values.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    _RECORDED_IN.mkdir()
    with contextlib.chdir(_RECORDED_IN):
        _record()
    # The runs record their base's full path, and would otherwise go on loading it from here.
    shutil.rmtree(_RECORDED_IN)

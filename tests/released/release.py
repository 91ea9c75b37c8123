"""A working copy of the fixtures, and the questions that `record.py` and the tests both ask of it."""

import hashlib
import html
import json
import os
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import torch
import yaml
from click.testing import CliRunner

import raytrain_app
from raytrain_app.cli import main
from tests.released import support

VERSION = "v1"
FIXTURES = Path(__file__).parent / VERSION
RECORDED_IN = Path(f"/tmp/raytrain-{VERSION}")
TASKS = ("policy", "supervised", "diffusion", "causal_lm")
RUNS = [f"{state}/{task}" for state in ("finished", "interrupted") for task in TASKS]
STEPS = 18
STOPPED_AT = 13  # Rows are logged every 5 steps, so this leaves a window of metrics open.
MODIFIED_AT = 1_700_000_000  # The cache knows a source by its time, which git does not keep.


@cache
def recorded(name="values.json"):
    return read_json(FIXTURES / name)


def read_json(path):
    return json.loads(path.read_text())


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def set_times(sources):
    for path in sources.rglob("*"):
        os.utime(path, (MODIFIED_AT, MODIFIED_AT))


class Copy:
    """The fixtures in `root`, as if the release had written them there."""

    def __init__(self, root, cache_keys=None):
        self.root = root
        self.cache = root / ".cache"
        shutil.copytree(FIXTURES, root)
        set_times(root / "data")
        self._move_index(cache_keys or recorded()["cache_keys"])

    def _move_index(self, cache_keys):
        """A key is a hash of the source's path. A camera's key also holds that of its rows, which comes first."""
        moved = {str(RECORDED_IN): json.dumps(str(self.root))[1:-1]}
        for key, text in cache_keys.items():
            for old, new in moved.items():
                text = text.replace(old, new)
            moved[key] = hashlib.sha256(text.encode()).hexdigest()[:32]
            (self.cache / "index" / key).rename(self.cache / "index" / moved[key])

    def job(self, run):
        """The `config.yaml` of a run such as `finished/policy`, and the overrides that point it at this copy."""
        config = self.root / run / "config.yaml"
        overrides = {"run.storage": str(config.parents[1]), "data.cache": str(self.cache)}
        for position, source in enumerate(read_yaml(config)["data"]["sources"]):
            overrides[f"data.sources.{position}.path"] = str(self.root / "data" / Path(source["path"]).name)
        return config, overrides

    def sweep_arguments(self, state):
        paths = {"run.storage": state, "data.cache": ".cache", "data.sources.0.path": "data/table.parquet"}
        return ["sweep", self.root / "sweep.yaml", *(f"{key}={self.root / path}" for key, path in paths.items())]


def raytrain(*arguments):
    """Runs the command in this process, and returns its output."""
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def _ramp(*shape):
    return np.sin(np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


def _questions(task):
    """Keyword arguments for `predict`, by a name for each case."""
    if task == "supervised":
        return {"one": {"x": _ramp(4)}, "batch": {"x": _ramp(2, 4), "timestep": [1, 5]}}
    if task == "diffusion":
        return {name: {"x": _ramp(1, 4, 4), "sampler": name, "steps": 4, "seed": 1} for name in ("ddim", "ddpm")}
    if task == "causal_lm":
        sampled = {"input_ids": [114, 101], "max_new_tokens": 6, "temperature": 1.0, "seed": 1}
        return {"text": {"text": "the c", "max_new_tokens": 6}, "sampled": sampled}
    image = (127 + 120 * _ramp(16, 16, 3)).astype(np.uint8)
    arm = {"embodiment": "arm.v2", "state": _ramp(3), "history": _ramp(2, 3), "images": {"top": image}, "seed": 1}
    cart = {"embodiment": "cart", "state": _ramp(4), "seed": 1}
    return {
        "lift": arm | {"text": "lift the cube"},
        "push": arm | {"text": "push the cube left"},
        "batch": cart | {"state": _ramp(2, 4)},
        "forward_dynamics": cart | {"mode": "forward_dynamics", "actions": _ramp(3, 2)},
        "inverse_dynamics": cart | {"mode": "inverse_dynamics", "states": _ramp(3, 4)},
        "wam": cart | {"mode": "wam"},
    }


def _plain(answer):
    if isinstance(answer, tuple):
        return [_plain(each) for each in answer]
    return np.round(answer.astype(float), 6).tolist() if isinstance(answer, np.ndarray) else answer


def predictions(folder, task):
    """The answers of the default weights, and of each set of weights by its name."""
    answers = {}
    for weights in [None, *sorted(path.stem for path in (folder / "final").glob("*.safetensors"))]:
        trained = raytrain_app.load(folder, weights=weights)
        own = {name: _plain(trained.predict(**inputs)) for name, inputs in _questions(task).items()}
        if task == "causal_lm":  # Token ids hide small changes.
            own["logits"] = _plain(_logits(trained.model))
        answers[weights or "default"] = own
    return answers


def _logits(model):
    return model(torch.tensor([list(b"the cu")]))[0, -1, 97:105].detach().numpy()


def batches(config, overrides):
    """The first training batch and the first validation batch in full, and which rows make up every step."""
    training, validation = support.batches(config, overrides)
    order = [[batch.tags["source"].tolist(), batch.tags["index"].tolist()] for batch in training]
    return {"order": order, "training": _columns(training[0]), "validation": _columns(validation[0])}


def _columns(batch):
    columns = {}
    for group in ("inputs", "masks", "tokens", "tags", "lengths"):
        for name, values in getattr(batch, group).items():
            facts = {"dtype": values.dtype.name, "shape": list(values.shape)}
            if name == "images":  # The mean of each quarter of the width, of each channel.
                facts["brightness"] = _plain(values.reshape(len(values), 3, 16, 4, 4).mean((2, 4)).round(1))
            else:
                facts["values"] = _plain(values.ravel()) if values.dtype.kind == "f" else values.ravel().tolist()
            columns[f"{group}/{name}"] = facts
    return columns


def scores(copy, task):
    """What `raytrain eval` stores. It stores nothing if it is given overrides, so `config.yaml` is edited instead."""
    config, overrides = copy.job(f"finished/{task}")
    job = read_yaml(config)
    job["data"]["cache"] = overrides["data.cache"]
    for position, source in enumerate(job["data"]["sources"]):
        source["path"] = overrides[f"data.sources.{position}.path"]
    config.write_text(yaml.safe_dump(job))
    stored = config.with_name("eval.json")
    stored.unlink(missing_ok=True)
    raytrain("eval", config.parent)
    return read_json(stored)


def report_facts(folder):
    """The report without its wording: the status, the numbers in its first sentence, its tables and its pictures."""
    raytrain("report", folder)
    page = (folder / "report.html").read_text()
    lead = re.search(r'<p class="lead">(.*?)</p>', page, re.DOTALL)[1]
    rows = [re.findall(r"<td>([^<]+)</td>", row) for row in re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)]
    return {
        "status": re.search(r'<span class="status[^>]*>(\w+)', page)[1],
        "numbers": re.findall(r"\d+(?:\.\d+)?", lead),
        "rows": {"at least": [html.unescape(" | ".join(cells)) for cells in rows if cells]},
        "has pictures": 'src="data:image/' in page,
    }


def leaderboard(output):
    """The rows of the table that ends a sweep, best first."""
    return [line.split() for line in output.splitlines() if re.match(r"trial-\d+ +[\d-]", line)]

"""Describes the public interface as JSON. `record.py` stores the release's, and `test_interface.py` takes today's."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import click
import torch
from pydantic import BaseModel

import raytrain_app
from raytrain_app.cli import main
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.models.mlp import Mlp
from raytrain_app.models.policy import Inputs, PolicyNetwork
from raytrain_app.models.transformer import Transformer
from raytrain_app.tasks import find_task
from raytrain_app.tasks.losses import find_loss
from tests.released import support
from tests.released.release import TASKS, read_json
from tests.released.signatures import describe_class, describe_instance, describe_schema, describe_signature
from tests.support.jobs import lines

# For each layout, the run whose sources a user's own task reads.
LAYOUTS = {"table": "supervised", "chunks": "policy", "sequences": "causal_lm"}


def describe(copy, names):
    return {
        "commands": commands(),
        "job keys": job_keys(),
        "package": package(),
        "modules": modules(names),
        "named losses": named_losses(),
        "default models": default_models(),
        "returned": returned(copy),
        "handed to a task": {layout: handed_to_a_task(copy, layout) for layout in LAYOUTS},
        "handed to a model": {task: handed_to_a_model(copy, task) for task in TASKS},
    }


def commands():
    return {name: _command(command) for name, command in {"raytrain": main, **main.commands}.items()}


def _command(command):
    context = click.Context(command, **main.context_settings)
    arguments, flags, required = [], {}, []
    for parameter in command.get_params(context):
        facts = parameter.to_info_dict()
        if isinstance(parameter, click.Argument):
            name = parameter.metavar or parameter.human_readable_name
            arguments.append([name, parameter.nargs])
        else:
            name = parameter.opts[0]
            choices = {"at least": list(facts["type"].get("choices", ()))}
            own = {"is a switch": facts["is_flag"], "default": facts["default"] or None, "choices": choices}
            flags |= dict.fromkeys(parameter.opts, own)
        if parameter.required:
            required.append(name)
    return {"by position": arguments, "flags": flags, "required ones": required}


def job_keys():
    keys = {"job": describe_schema(support.JOB_SCHEMA), "sweep": describe_schema(support.SWEEP_SCHEMA)}
    for name in TASKS:
        task, settings = find_task({"use": name})
        keys[f"task.use: {name}"] = describe_schema(task.Settings) | {"optim.lr": task.default_lr(settings)}
    return keys


def package():
    members = {name: getattr(raytrain_app, name) for name in raytrain_app.__all__}
    return {
        name: describe_class(each) if inspect.isclass(each) else describe_signature(each)
        for name, each in members.items()
    }


def defined_names():
    """The public classes and functions that each module under `models` and `tasks` defines."""
    names = {}
    for top in ("raytrain_app.models", "raytrain_app.tasks"):
        below = pkgutil.walk_packages(importlib.import_module(top).__path__, f"{top}.")
        for module in [top, *(each.name for each in below)]:
            members = vars(importlib.import_module(module)).items()
            own = [name for name, each in members if callable(each) and getattr(each, "__module__", None) == module]
            names[module] = [name for name in own if not name.startswith("_")]
    return names


def modules(names):
    """A name may be defined elsewhere, as long as it can be imported from its module."""
    described = {}
    for path, wanted in names.items():
        module = importlib.import_module(path)
        described[path] = {name: _nameable(getattr(module, name)) for name in wanted if hasattr(module, name)}
    return described


def _nameable(member):
    """Signatures are held only for what a job can name or a model is handed. Of a helper, only the name is."""
    kinds = (raytrain_app.Task, BaseModel, torch.nn.Module)
    if inspect.isclass(member) and (issubclass(member, kinds) or member.__name__ in ("Inputs", "Observation")):
        return describe_class(member)
    return {}


def named_losses():
    prediction, target = torch.tensor([[0.5, 3.0]]), torch.zeros(1, 2)
    names = ("mse", "l2", "smoothl1", "huber", "torch.nn.functional:l1_loss", "torch.nn:L1Loss")
    return {name: find_loss(name, "task.loss")(prediction, target, None).tolist() for name in names}


def default_models():
    """The names and shapes in each `state_dict`, at the default sizes."""
    inputs = Inputs(history=2, cameras={"arm.v2": 2}, image_size=16, text=True, states=True)
    models = {
        "policy": PolicyNetwork({"arm.v2": (3, 2), "a/b": (4, 4)}, 5, inputs),
        "policy from states alone": PolicyNetwork({"arm": (3, 2)}, 5, Inputs()),
        "supervised": Mlp((4,), (2,)),
        "diffusion": Denoiser((3, 8, 8), (1, 8, 8)),
        "diffusion of vectors": Denoiser((3,), (2, 5), learn_variance=True),
        "causal_lm": Transformer(50),
    }
    return {
        name: {key: list(tensor.shape) for key, tensor in model.state_dict().items()} for name, model in models.items()
    }


def returned(copy):
    config, overrides = copy.job("finished/supervised")
    result = raytrain_app.train(config, overrides)
    trained = raytrain_app.load(result.path)
    return {
        "train": describe_instance(result) | {"path is a Path": isinstance(result.path, Path)},
        "train.summary": {"at least": list(result.summary)},
        "load": describe_instance(trained),
        "load.meta": {"at least": list(trained.meta)},
        "load.model": {"is a module": isinstance(trained.model, torch.nn.Module), "training": trained.model.training},
        "load.task": {"is a Task": isinstance(trained.task, raytrain_app.Task)},
    }


def handed_to_a_task(copy, layout):
    notes = copy.root / f"notes-{layout}"
    task = {"use": "tests.released.probes:ProbeTask", "reads": layout, "notes": str(notes)}
    return _probe(copy, LAYOUTS[layout], notes, {"task": task})


def handed_to_a_model(copy, task):
    notes = copy.root / f"notes-{task}"
    model = {"task.model": f"tests.released.probes:{task}", "task.model_args": {"notes": str(notes)}}
    return _probe(copy, task, notes, model)


def _probe(copy, task, notes, changes):
    """Takes one step of the task's released job with these changes, and returns the notes that it leaves."""
    notes.mkdir()
    config, overrides = copy.job(f"finished/{task}")
    one_step = {"run.name": notes.name, "train.steps": 1, "train.precision": "fp32", "guard.faults": []}
    # At the job's own rate, one step blows up a probe whose inputs are not scaled, and the run fails.
    one_step["optim.lr"] = 1e-3
    support.train_without_ray(config, overrides | one_step | changes)
    return {file.stem: read_json(file) for file in sorted(notes.iterdir())}


def stored_keys(folder):
    """The keys that a finished run has in the files that users read."""
    incidents = lines(folder / "incidents.jsonl")
    summary = read_json(folder / "summary.json")
    keys = {
        "metrics": {key for row in lines(folder / "metrics.jsonl") for key in row},
        "summary": {*summary, *(f"badput/{key}" for key in summary["badput"])},
        "incident": {key for incident in incidents for key in incident},
        "incident's sample": {key for incident in incidents for sample in incident["samples"] for key in sample},
    }
    return {name: {"at least": sorted(each)} for name, each in keys.items()}

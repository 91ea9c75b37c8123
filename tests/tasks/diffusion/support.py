"""Tiny diffusers models, and jobs that train them in the test's own process."""

import io
import textwrap

import diffusers
import numpy as np
import peft
import torch

from raytrain_app.commands.export.command import export
from raytrain_app.core.contract import Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console
from tests.support.jobs import SGD, table_job, trainer_io

CPU = torch.device("cpu")
ROWS = 40
SHAPE = (2, 4, 4)
CLASSES = np.arange(ROWS) % 3
UNET = {
    "in_channels": 2,
    "out_channels": 2,
    "block_out_channels": [8],
    "down_block_types": ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "attention_head_dim": 4,
}
CONDITION_UNET = UNET | {"cross_attention_dim": 6, "attention_head_dim": 2}
DIT = {
    "in_channels": 2,
    "out_channels": 4,
    "num_attention_heads": 2,
    "attention_head_dim": 4,
    "num_layers": 2,
    "sample_size": 4,
    "num_embeds_ada_norm": 3,
}


def random_values(*shape):
    return np.random.default_rng(len(shape)).uniform(-1, 1, (ROWS, *shape))


def make_job(folder, task, x=None, shape=SHAPE, overrides=None):
    """Writes random targets with the condition `x`, and returns a short job of plain SGD on them."""
    columns = {"target": random_values(*shape)} | ({} if x is None else {"x": x})
    np.savez(folder / "rows.npz", **columns)
    keys = {"task": {"use": "diffusion", **task}, "train.batch_size": 8, "train.steps": 2, "data.validation": 0}
    return table_job(folder / "rows.npz", SGD | keys | (overrides or {}))


def stock(class_name, arguments, **task):
    return {"model": f"diffusers:{class_name}", "model_args": arguments, **task}


def first_batch(resolved):
    return next(iter(resolved.training_batches(DataShard(), 0)))


def draws(batch):
    """Repeats the task's draws, and returns the samples with their timesteps, noise and numbers for dropout."""
    samples = Samples(batch, CPU)
    timesteps = (1000 * samples.noise.uniform()).long()
    eps = samples.noise.normal(*samples["target"].shape[1:])
    return samples, timesteps, eps, samples.noise.uniform()


def train(job, folder):
    """Trains or resumes on one rank, and returns the trainer. Another process would have to import diffusers again."""
    resolved = resolve(job)
    folder.mkdir(exist_ok=True)
    trainer = Trainer(resolved.build_task(), resolved.config, CPU, trainer_io(resolved, DataShard(), folder))
    trainer.run()
    return trainer


def examine(job):
    """Builds the job's model, and returns the warnings of the task's checks of it."""
    resolved = resolve(job)
    task = resolved.build_task()
    with torch.no_grad():
        notes = task.model_notes(task.build_model().eval(), Samples(first_batch(resolved), CPU))
    return [note.text for note in notes]


def run_printed_python(run, out):
    """Exports the run, runs the Python that the command prints, and returns its variables."""
    text = io.StringIO()
    export(str(run), str(out), console=Console(text))
    names = {"diffusers": diffusers, "peft": peft}
    exec(textwrap.dedent(text.getvalue().partition("with:\n")[2]), names)
    return names

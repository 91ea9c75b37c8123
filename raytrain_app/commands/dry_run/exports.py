"""Loads an export as `raytrain_app.load` does, and compares it with the model that was trained."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain_app.commands.dry_run.batches import DryRunBatches
from raytrain_app.commands.dry_run.placement import free_host_bytes
from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples, seed_everything
from raytrain_app.engine.guard.extra_state import ExtraState
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.memory import is_oom
from raytrain_app.errors import format_list
from raytrain_app.finetune.frozen import NARROW_DTYPES, hold_weights
from raytrain_app.inference import load
from raytrain_app.model_state.encoding import have_same_values
from raytrain_app.model_state.slots import find_slots, has_same_bits

_MAX_ROWS = 4
_MAX_LISTED_NAMES = 6
# The two models do the same arithmetic, so this allows only for kernels that are not deterministic.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-5


class ExportComparison(NamedTuple):
    """Both fields are empty if the export has the trained model's state, and gives its losses."""

    mismatch: str = ""
    why_not_compared: str = ""


def compare_export(trainer: Trainer, batches: DryRunBatches, folder: Path) -> ExportComparison:
    """Call it while the trained model has the EMA's weights. It runs no collective."""
    task_runner = trainer.task_runner
    trained_model = trainer.state.model.eval()
    loaded_bytes = torch.float32.itemsize * sum(parameter.numel() for parameter in trained_model.parameters())
    if trainer.state.is_sharded and loaded_bytes > (free_host_bytes() or loaded_bytes):
        return ExportComparison(why_not_compared="the whole model does not fit in this machine's free memory")
    loaded_model = load(folder).model
    lost_names = _lost_state(trainer, loaded_model)
    if lost_names:
        return ExportComparison(
            f"task.model: after loading the export, this state differs from the trained model's: "
            f"{format_list(lost_names, _MAX_LISTED_NAMES)}. Make set_extra_state restore all that get_extra_state "
            "returns, and let no hook of state_dict or load_state_dict change a value."
        )
    for dtype in {parameter.dtype for parameter in trained_model.parameters()}.intersection(NARROW_DTYPES):
        # A loaded model is in fp32. Its frozen weights must be rounded as the trained model's are.
        hold_weights(loaded_model, dtype)
    batch = batches.example_rows(min(_MAX_ROWS, trainer.state.micro_batch.size() or _MAX_ROWS))
    batch = trainer.io.crashes.without_convicted(batch.without_unreadable())

    with task_runner.eager_mode():
        try:
            expected = _losses(trainer, trained_model, batch)
            repeated = _losses(trainer, trained_model, batch)
        except Exception as error:
            # A run never makes this call, so it may be one that the model rightly does not support.
            reason = f"in evaluation mode, on {len(batch)} samples, the model raised {type(error).__name__}"
            return ExportComparison(why_not_compared=reason)
        if not _are_close(expected, repeated):
            return ExportComparison(why_not_compared="the model gives other outputs at each call")
        try:
            exported = _losses(trainer, loaded_model.to(task_runner.device), batch)
        except Exception as error:
            if not is_oom(error):
                raise
            return ExportComparison(why_not_compared="both do not fit in memory together")
        if _are_close(expected, exported):
            return ExportComparison()

    lost_buffers = _differing_buffers(trained_model, loaded_model)
    if lost_buffers:
        cause = (
            f"These non-persistent buffers differ in a newly built model: {format_list(lost_buffers)}. "
            "Make them persistent."
        )
    else:
        cause = (
            "Some of its state is not in its state_dict. "
            "Keep that in a buffer or a parameter, or define get_extra_state and set_extra_state."
        )
    return ExportComparison(f"task.model: the exported model gives other outputs than the trained one. {cause}")


def _lost_state(trainer: Trainer, loaded_model: nn.Module) -> list[str]:
    """Names the state that training changes and that did not survive the export, whether or not an output shows it."""
    buffers = trainer.replica.buffers
    loaded_slots = find_slots(loaded_model)
    names = []
    for name in sorted(buffers.changing_names & loaded_slots.keys()):
        trained = buffers.slots[name].get()
        loaded = loaded_slots[name].get()
        if trained is not None and loaded is not None:
            # The loaded model is cast to float32, which a buffer that autocast has filled may not be.
            trained = trained.to(loaded.dtype)
        if not has_same_bits(trained, loaded):
            names.append(name)

    trained_states = buffers.extra_state.read()
    loaded_states = ExtraState(loaded_model, buffers.device).read()
    for name in sorted(buffers.extra_state.changing_names & loaded_states.keys()):
        if not have_same_values(trained_states[name], loaded_states[name]):
            names.append(name)
    return names


@torch.no_grad()
def _losses(trainer: Trainer, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Returns the loss of every token. Unlike a prediction, every task can give that for a batch of its data."""
    task_runner = trainer.task_runner
    seed_everything(0)
    torch.cuda.manual_seed_all(0)
    # A model may change its state in evaluation mode too, and each call must start from the exported state.
    with trainer.replica.buffers.left_unchanged(), trainer.state.parallel.running_pass(), trainer.precision.autocast():
        losses = task_runner.task.losses(model, Samples(batch, task_runner.device))
    return {term.name: losses[term.name].float() for term in task_runner.terms if term.name in losses}


def _are_close(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    try:
        torch.testing.assert_close(first, second, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE, equal_nan=True)
    except AssertionError:
        return False
    return True


def _differing_buffers(trained_model: nn.Module, loaded_model: nn.Module) -> list[str]:
    loaded_buffers = dict(loaded_model.named_buffers())
    names = []
    for name, buffer in trained_model.named_buffers():
        if name not in loaded_buffers or not has_same_bits(buffer, loaded_buffers[name]):
            names.append(name)
    return names

"""Examines a denoiser on a few samples before the first step."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from raytrain_app.core.contract import Samples
from raytrain_app.core.notes import Note
from raytrain_app.errors import JobError
from raytrain_app.integrations.diffusers_inputs import pretrained_denoisers
from raytrain_app.integrations.diffusers_models import find_scheduler
from raytrain_app.tasks.checks import ignored_input_notes
from raytrain_app.tasks.diffusion import conditions
from raytrain_app.tasks.diffusion.calling import Caller
from raytrain_app.tasks.diffusion.schedules import pretrained_schedule_notes
from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.pictures import rescaling_notes


def call_notes(caller: Caller, samples: Samples, x_t: Tensor, t: Tensor, *, has_pictures: bool) -> list[Note]:
    """Returns the doubts about how the model uses its inputs. `has_pictures` says whether x was read from images."""
    notes = []
    if "x" in samples:
        conditions.check_training_conditions(caller, samples.host.inputs["x"])
        notes += conditions.null_notes(caller, samples.host.inputs["x"])
    # The condition is prepared here, because its conversion would count as a use.
    condition = caller.prepare(samples.get("x"))

    def call_model(t: Tensor, conditioned: Tensor | None) -> Tensor:
        return caller.call(x_t.clone(), t, conditioned).prediction

    if caller.inputs is not None:
        _check_diffusers_call(call_model, t, condition, class_name=caller.inputs.class_name)
        return notes
    notes += ignored_input_notes(call_model, {"t": t, "conditioned": condition})
    if condition is not None and has_pictures and caller.settings.model:
        notes += rescaling_notes(lambda: call_model(t, condition.clone()), condition)
    return notes


def factory_schedule_notes(model: nn.Module, settings: DiffusionSettings) -> list[Note]:
    """Compares the job with the schedule of each pretrained denoiser that the user's factory has loaded."""
    notes = []
    for name, class_name in pretrained_denoisers(model).items():
        try:
            scheduler = find_scheduler(name)
        except JobError:
            # The factory may have had a token or a cache of its own.
            scheduler = None
        notes += pretrained_schedule_notes(settings, name, scheduler, class_name)
    return notes


def _check_diffusers_call(
    call_model: Callable[..., Tensor], t: Tensor, condition: Tensor | None, class_name: str
) -> None:
    """Finds what a model's signature and configuration do not show. The user cannot edit it, so these are errors."""
    try:
        ignores_time = ignored_input_notes(partial(call_model, conditioned=condition), {"t": t})
        ignores_x = ignored_input_notes(partial(call_model, t=t), {"conditioned": condition})
    except (TypeError, ValueError, AttributeError, AssertionError) as error:
        raise JobError(
            f"task.model: this {class_name} raised {type(error).__name__}: {error}. It is given only a noised sample, "
            "a timestep and x. Check the shapes of those. If it needs more, call it from a module of your own."
        ) from error
    if ignores_time or ignores_x:
        ignored = "the timestep" if ignores_time else "x"
        raise JobError(f"task.model: this {class_name} never uses {ignored}. Check task.model_args.")

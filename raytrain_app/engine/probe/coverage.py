"""Finding the trainable parameters that get no gradient, from the first real steps of an attempt."""

from collections.abc import Iterator

import numpy as np
from torch import nn

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.step import StepResult
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.probe import resumes_despite
from raytrain_app.engine.probe.trace import Trace
from raytrain_app.errors import JobError, format_list

# The clear cases are named after this many steps, which `check` can afford.
_EARLY_STEPS = 3
# A layer that only some samples reach has this many steps to get a gradient.
_LATE_STEPS = 200
_MAX_LISTED_NAMES = 6
# The default models have layers for inputs that a job need not have.
_DEFAULT_MODELS = "raytrain_app.models."
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CUT_OFF_ADVICE = (
    "Look for a detach(), a no_grad(), an output that the loss does not use, or a checkpoint() that needs "
    "use_reentrant=False."
)


class GradientCoverage:
    """Watches the flags that every step already computes, until each parameter has had a gradient or has been named.

    A gradient of zero counts as a gradient, so a layer behind a zero-initialised one is not named.
    """

    def __init__(
        self,
        replica: Replica,
        config: ResolvedConfig,
        group: Group,
        *,
        trace: Trace | None,
        may_refuse: bool,
        steps_taken: int,
    ) -> None:
        self._task_runner = replica.task_runner
        self._config = config
        self._group = group
        self._trace = trace
        self._may_refuse = may_refuse
        self._starts_late = steps_taken >= _EARLY_STEPS
        names = {id(parameter): name for name, parameter in replica.task_runner.model.named_parameters()}
        self._parameters = {names[id(parameter)]: parameter for parameter in replica.trained_parameters}
        # This flags the parameters that have had no gradient, and have not been named either.
        self._is_waiting = np.ones(len(self._parameters), bool) if trace is None else ~trace.has_gradient
        self._steps = 0
        self._is_finished = False

        self._zero_gradient_steps = 0
        self._has_nonzero_loss = False
        self._seen_embodiments: set[int] = set()
        self._seen_modes: set[int] = set()

    def record_step(self, batch: Batch, result: StepResult, *, is_last: bool) -> list[str]:
        """Returns any warnings, which are the same on all ranks. Raises JobError if nothing can be learnt."""
        if self._is_finished or result.used_parameters is None:
            return []
        self._steps += 1
        self._is_waiting &= ~result.used_parameters
        self._zero_gradient_steps += result.grad_norm == 0
        self._has_nonzero_loss |= bool(result.losses[:, self._task_runner.term_weights != 0].any())
        self._seen_embodiments.update(batch.tags["embodiment"].tolist())
        self._seen_modes.update(batch.tags["mode"].tolist())

        warnings: list[str] = []
        # A short run is judged by the steps that it has. The few steps that remain after a late restart say too little.
        is_short_run = is_last and self._steps < _EARLY_STEPS and not self._starts_late
        if self._steps == _EARLY_STEPS or is_short_run:
            warnings += self._check_anything_is_learnt()
            warnings += self._name_clear_cases()
        elif self._steps == _LATE_STEPS:
            warnings += self._name_the_rest()
        self._is_finished = self._steps >= _EARLY_STEPS and not self._is_waiting.any()
        return warnings

    def _check_anything_is_learnt(self) -> Iterator[str]:
        if self._trace is not None and self._is_waiting.all():
            self._is_waiting[:] = False
            problem = f"No parameter of task.model gets a gradient from the loss. {_CUT_OFF_ADVICE}"
        elif self._steps == 1 or self._zero_gradient_steps < self._steps:
            return
        elif self._group.any(self._has_nonzero_loss):
            problem = (
                "The gradient was exactly zero in each of the first steps, so the loss does not respond to the model. "
                "Look in task.model and the loss for an argmax, a rounding, a comparison or a product with zero."
            )
        elif self._starts_late:
            # The model may have learnt to be right on these samples.
            return
        else:
            yield (
                "The loss and its gradient were exactly zero in each of the first steps, so nothing was learnt from "
                "them. Unless the model is already right on those samples, check the loss and the targets."
            )
            return
        if self._may_refuse:
            raise JobError(problem)
        yield resumes_despite(problem)

    def _name_clear_cases(self) -> Iterator[str]:
        if self._trace is None or not self._is_waiting.any():
            return
        is_cut_off = self._is_waiting & self._trace.is_cut_off
        if is_cut_off.any():
            yield (
                f"These trainable parameters are used but get no gradient in the first steps: "
                f"{self._pop_names(is_cut_off)}. {_CUT_OFF_ADVICE} If that is meant, call requires_grad_(False) on "
                "them in task.model."
            )

        self._is_waiting &= ~self._belong_to(self._default_models())
        if not self._has_seen_every_kind_of_sample():
            return
        is_unused = self._is_waiting & ~self._trace.may_branch & ~self._belong_to(self._lists_in_use())
        is_bypassed = is_unused & np.array([".lora_" in name for name in self._parameters])
        if is_bypassed.any():
            yield (
                f"These adapters get no gradient, because the model never calls their layers: "
                f"{self._pop_names(is_bypassed)}. Reading a layer's weight bypasses its adapter. Call the layers, or "
                "list them in exclude_modules."
            )
        is_unused &= ~is_bypassed
        if is_unused.any():
            yield (
                f"These trainable parameters are not used, so they get no gradient and never change: "
                f"{self._pop_names(is_unused)}. Use them in task.model, remove them, or call requires_grad_(False)."
            )

    def _name_the_rest(self) -> Iterator[str]:
        self._is_waiting &= ~self._belong_to(self._default_models())
        if self._is_waiting.any() and self._has_seen_every_kind_of_sample():
            yield (
                f"These trainable parameters have had no gradient in {_LATE_STEPS} steps: "
                f"{self._pop_names(self._is_waiting)}. Unless only rare samples reach them, use them in task.model, "
                "remove them, or call requires_grad_(False)."
            )
        self._is_waiting[:] = False

    def _has_seen_every_kind_of_sample(self) -> bool:
        """Returns whether the steps have had each embodiment and mode that is trained on. Every rank must call it."""
        data = self._task_runner.task.data
        sources = self._config.data.sources
        trained = {source.embodiment for source in sources if source.split == "train" and source.weight}
        only_held_out = {source.embodiment for source in sources} - trained
        missing_embodiments = {index for index, name in enumerate(data.embodiments) if name not in only_held_out}
        missing_modes = set(range(len(data.modes)))
        for embodiments, modes in self._group.all_gather_object((self._seen_embodiments, self._seen_modes)):
            missing_embodiments -= embodiments
            missing_modes -= modes
        return not missing_embodiments and not missing_modes

    def _default_models(self) -> list[nn.Module]:
        modules = self._task_runner.model.modules()
        return [module for module in modules if _own_class(module).__module__.startswith(_DEFAULT_MODELS)]

    def _lists_in_use(self) -> list[nn.Module]:
        """Returns the members of each list of layers that has had a gradient in part. They may be experts."""
        members: list[nn.Module] = []
        for module in self._task_runner.model.modules():
            if not isinstance(module, _CONTAINERS) or self._is_waiting[self._belong_to([module])].all():
                continue
            # In a member that has had a gradient, a parameter without one is simply unused.
            parts = list(module.children()) or [module]
            members += [part for part in parts if part is module or self._is_waiting[self._belong_to([part])].all()]
        return members

    def _belong_to(self, modules: list[nn.Module]) -> np.ndarray:
        """Returns a flag for each trained parameter, which is true if one of the modules has it."""
        ids = {id(parameter) for module in modules for parameter in module.parameters()}
        return np.array([id(parameter) in ids for parameter in self._parameters.values()])

    def _pop_names(self, flags: np.ndarray) -> str:
        """Lists the flagged parameters, and stops waiting for them."""
        names = [name for name, flag in zip(self._parameters, flags, strict=True) if flag]
        self._is_waiting = self._is_waiting & ~flags
        return format_list(names, _MAX_LISTED_NAMES)


def _own_class(module: nn.Module) -> type:
    """`fully_shard` gives each block a subclass of the class that it was built with."""
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed."))

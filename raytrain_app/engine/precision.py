"""Mixed precision. Trained weights, losses and the EMA stay in fp32, while the model's arithmetic is narrower."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch

from raytrain_app.config.schema import Train
from raytrain_app.errors import JobError

# No sound gradient overflows fp16 at this scale, so one that is still not finite is its sample's own fault.
MIN_LOSS_SCALE = 2.0**-14
_MAX_LOSS_SCALE = 2.0**40
# The scale doubles after this many updates without an overflow.
_GROWTH_INTERVAL = 2000
# Below this scale, small gradients underflow, so the scale doubles much sooner.
_LOW_LOSS_SCALE = 1024.0
_LOW_SCALE_GROWTH_INTERVAL = 20


class Precision:
    """Settles `train.precision` for one device. On a GPU it also sets the process's TF32 switches."""

    def __init__(self, settings: Train, device: torch.device) -> None:
        self.name = choose_precision(settings.precision, device)
        # This is true if all arithmetic is in full fp32.
        self.is_exact = self.name == "fp32" and not (device.type == "cuda" and settings.tf32)
        self._device_type = device.type
        if device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = settings.tf32
            torch.backends.cudnn.allow_tf32 = settings.tf32

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name == "fp32":
            return nullcontext()
        dtype = torch.bfloat16 if self.name == "bf16" else torch.float16
        return torch.autocast(self._device_type, dtype)


def choose_precision(requested: str, device: torch.device) -> str:
    """Returns fp32, bf16 or fp16 for a value of `train.precision`."""
    if device.type != "cuda":
        return "fp32" if requested == "auto" else requested
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if requested == "auto":
        return "bf16" if has_bf16 else "fp16"
    if requested == "bf16" and not has_bf16:
        raise JobError(f"train.precision: the {torch.cuda.get_device_name(device)} has no bf16. Use fp16 or auto.")
    return requested


@dataclass
class LossScale:
    """The factor on the loss that keeps small fp16 gradients from underflowing.

    Unlike with `GradScaler`, an overflow does not skip the step: the guard retries it at lower scales until one works.
    The fields' names are stored in checkpoints.
    """

    # Each step begins with this scale.
    value: float
    # This is true under fp16. In any other precision the scale stays at 1.
    dynamic: bool
    # This counts the updates since the last overflow.
    streak: int = 0
    # If the last update overflowed at first, this is the scale at which it succeeded.
    needed: float | None = None

    def update(self, successful_scale: float) -> None:
        """Adjusts the scale after an update that was computed at `successful_scale`."""
        if successful_scale < self.value:
            self._back_off(successful_scale)
        elif self.dynamic:
            self.streak += 1
            self.needed = None
            interval = _GROWTH_INTERVAL if self.value >= _LOW_LOSS_SCALE else _LOW_SCALE_GROWTH_INTERVAL
            if self.streak % interval == 0:
                self.value = min(2 * self.value, _MAX_LOSS_SCALE)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the scale, unless the run has changed to or from fp16."""
        if not self.dynamic or not state_dict["dynamic"]:
            return
        self.value = state_dict["value"]
        self.streak = state_dict["streak"]
        self.needed = state_dict["needed"]

    def _back_off(self, successful_scale: float) -> None:
        # One outlier may need a far lower scale than the rest of the run, so a single overflow only halves the scale.
        self.value /= 2
        if self.needed is not None:
            # After two overflows in a row, the scale falls as far as both of them needed.
            self.value = min(self.value, max(successful_scale, self.needed))
        self.streak = 0
        self.needed = successful_scale

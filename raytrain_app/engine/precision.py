"""Mixed precision. Weights, losses and the EMA stay in fp32; only the model's arithmetic is narrowed."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from raytrain_app.config.schema import Train
from raytrain_app.errors import JobError

# At this scale no honest gradient overflows fp16, so one that is still not finite is the sample's own fault.
LOWEST_SCALE = 2.0**-14
_HIGHEST_SCALE = 2.0**40
_GROW_AFTER = 2000
_LOW_SCALE, _REGROW_AFTER = 1024.0, 20  # below this, small gradients are being lost


class Precision:
    def __init__(self, settings: Train, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self.name = settings.precision
        if self.name == "auto":
            self.name = "bf16" if has_bf16 else "fp16" if on_gpu else "fp32"
        if self.name == "bf16" and on_gpu and not has_bf16:
            raise JobError(f"train.precision: the {torch.cuda.get_device_name(device)} has no bf16. Use fp16 or auto.")
        if on_gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings.tf32
        self._device_type = device.type

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name == "fp32":
            return nullcontext()
        return torch.autocast(self._device_type, torch.bfloat16 if self.name == "bf16" else torch.float16)


@dataclass
class LossScale:
    """The factor that keeps small fp16 gradients from vanishing."""

    value: float
    dynamic: bool
    streak: int = 0  # updates since the last overflow
    needed: float | None = None  # what the last update had to lower it to, if it did

    def applied(self, used: float) -> None:
        """An update went through at the scale `used`."""
        if used < self.value:
            # One outlier may need a far lower scale than the run does: go further than half only if it repeats.
            self.value, self.streak, self.needed = min(self.value / 2, max(used, self.needed or math.inf)), 0, used
        elif self.dynamic:
            self.streak, self.needed = self.streak + 1, None
            if self.streak % (_GROW_AFTER if self.value >= _LOW_SCALE else _REGROW_AFTER) == 0:
                self.value = min(2 * self.value, _HIGHEST_SCALE)

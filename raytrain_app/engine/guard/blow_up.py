"""The injected fault of the kind `diverged`."""

from collections.abc import Sequence

import torch

from raytrain_app.config.schema import Fault
from raytrain_app.engine.state import TrainState
from raytrain_app.model_state.shards import own_rows

# The weights stay finite, as they do in most real blow-ups, but the loss overflows.
_FACTOR = 1e30


def blow_up_if_due(faults: Sequence[Fault], state: TrainState, *, after_step: int) -> None:
    """Spoils the update of the step that has just been taken. Steps up to `after_step` have had their fault."""
    for fault in faults:
        if fault.kind != "diverged" or state.step < fault.step or state.step <= after_step:
            continue
        if state.step == fault.step or (fault.every and (state.step - fault.step) % fault.every == 0):
            with torch.no_grad():
                torch._foreach_mul_([own_rows(parameter) for parameter in state.parameters], _FACTOR)

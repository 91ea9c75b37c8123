"""The interface between the engine and the way in which a model is spread over the ranks."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

import numpy as np
from torch import Tensor, nn

from raytrain_app.model_state.shards import RowShard

ShardSetting = Literal["none", "optimizer", "full"]


class Parallel(Protocol):
    """Reduces the gradients, and tells `TrainState` which weights this rank updates. `wrap.py` picks the class.

    `Replica` runs the passes. A round that all ranks share consists of these calls, in this order:

    1. `zero_grad`.
    2. Any number of passes, each inside `running_pass`. The number may differ between the ranks.
    3. `prepare_for_backward`, either before the backward pass of the last of those, or after all of them.
    4. `finalize_backward`, and then `squared_norm`.

    A local round is one that a rank runs by itself. It has `zero_grad`, one pass and `squared_norm`.
    """

    # These are the model's trained parameters. Every list, flag and index below follows their order.
    parameters: list[nn.Parameter]
    # These plain tensors hold the reduced gradients. They stay the same objects from `attach` until `detach`.
    gradients: list[Tensor]
    # The reduction divides the sum over the ranks by this. A caller that wants the sum multiplies its loss by it.
    divisor: int
    # This counts the gradients that this rank's passes have given each parameter in this round.
    gradient_counts: np.ndarray
    # `Replica` sets this before a backward pass that may give a parameter its gradient in several parts.
    is_reentrant: bool
    # These are the modules whose weights are gathered one at a time. A compiler's graph cannot span two of them.
    blocks: Sequence[nn.Module]

    @property
    def shard(self) -> ShardSetting:
        """The setting that is in effect, which is `none` in a world of one rank."""

    def attach(self, *, copy_from_rank_zero: bool) -> None:
        """Joins the group's reduction. Every rank must call it."""

    def detach(self) -> None:
        """Frees the gradients, and lets go of the process group."""

    def zero_grad(self, *, will_accumulate: bool, is_local: bool) -> None:
        """Begins a round. `will_accumulate` says whether a backward pass will come before `prepare_for_backward`."""

    def running_pass(self) -> AbstractContextManager[None]:
        """Surrounds any use of the model, with its backward pass, and resets whatever an exception in it leaves.

        A rank may enter it alone, outside any round, and may nest it.
        """

    def prepare_for_backward(self) -> None:
        """Says that at most one more backward pass will come in this round."""

    def finalize_backward(self) -> np.ndarray:
        """Finishes the reduction, and returns a flag for each parameter that says whether this rank's loss reached it.

        Every rank must call it.
        """

    def squared_norm(self) -> Tensor:
        """Returns the squared L2 norm of the round's whole gradient, as a scalar on the device.

        In a shared round, every rank must call it.
        """

    def local_weights(self, keep_whole: Collection[int]) -> list[Tensor | RowShard]:
        """Returns what this rank updates of each parameter. It is called after `attach`, and before each update.

        A RowShard is a view of this rank's rows. A plain tensor is the parameter itself, which every rank updates
        alike. The parameters at `keep_whole` are given to one rank each, if the ranks hold whole parameters.
        """

    def local_gradients(self) -> list[Tensor]:
        """Returns views of `gradients` that match `local_weights`."""

    def publish_weights(self) -> None:
        """Has the model use what the ranks have written to their `local_weights`. Every rank must call it."""

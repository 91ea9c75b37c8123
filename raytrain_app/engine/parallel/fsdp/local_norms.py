"""The norms of one rank's own gradient, which the search for bad samples needs. No rank has room for the gradient."""

from collections.abc import Mapping

import torch
from torch import Tensor


class LocalNorms:
    """Takes the gradients of a pass as they arrive, by their parameters' indices."""

    def __init__(self, device: torch.device) -> None:
        self._zero = torch.zeros((), device=device)
        self._norms: list[Tensor] = []
        # These are the sums, on the host, of gradients that may still get another part.
        self._partial_sums: dict[int, Tensor] = {}

    def clear(self) -> None:
        self._norms.clear()
        self._partial_sums.clear()

    @torch.no_grad()
    def add(self, gradients: Mapping[int, Tensor], *, may_get_more: bool) -> None:
        """Under reentrant checkpoints, a block that runs twice gets its gradient in two parts. Norms do not add up."""
        for index, gradient in gradients.items():
            dense = gradient.to_dense()
            if index in self._partial_sums:
                self._partial_sums[index] += dense.cpu()
            elif may_get_more:
                self._partial_sums[index] = dense.cpu()
            else:
                self._record(dense)

    @torch.no_grad()
    def finish(self, gradients: Mapping[int, Tensor]) -> None:
        """Ends the pass, and takes the gradients of the parameters that are not sharded."""
        for gradient in (*self._partial_sums.values(), *gradients.values()):
            self._record(gradient)
        self._partial_sums.clear()

    def squared_norm(self) -> Tensor:
        return torch.stack([self._zero, *self._norms]).square().sum()

    def _record(self, gradient: Tensor) -> None:
        self._norms.append(torch.linalg.vector_norm(gradient).to(self._zero))

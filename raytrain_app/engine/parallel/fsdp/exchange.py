"""The collectives of `shard: full`, in which every rank takes part whatever its own model is doing.

Before each all-gather or reduce-scatter, the ranks vote on the host. Each names the one that it needs, or says that it
is idle. All ranks then run the one that comes earliest in a pass, so that a rank that is behind catches up. A rank that
did not ask for it stands in, and then votes again:

- In an all-gather, it sends its real rows and discards the result.
- In a reduce-scatter, it adds nothing, but keeps its rows of the others' sum.

A stand-in allocates no memory, because its rank may just have run out of it. The votes depend only on what each rank
asks for and never on timing, so a run's sums are always taken in the same order.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.parallel.fsdp.torch_compat import Unit, is_in_backward, pack_by_rank
from raytrain_app.engine.parallel.fsdp.transport import Collectives, DirectSends, Transport
from raytrain_app.engine.parallel.group import Group, PeerLost, lost_peer_errors
from raytrain_app.model_state.deferred.heap import HEAP

_IDLE = 0
_LARGE_GATHER_BYTES = 1 << 20


class GradientRows:
    """This rank's rows of the gradients of one unit's trained parameters, in one flat tensor."""

    def __init__(self, unit: Unit) -> None:
        # These are the places of the trained parameters in the unit.
        self.places = [place for place, parameter in enumerate(unit.parameters) if parameter.requires_grad]
        padded_rows = [unit.padded_rows[place] for place in self.places]
        sizes = [len(rows) for rows in padded_rows]
        self.flat = (padded_rows or unit.padded_rows)[0].new_zeros(sum(sizes))
        self.padded_parts = self.flat.split(sizes) if sizes else ()
        # This is true until the round's first reduce-scatter, which overwrites the last round's gradient.
        self.is_stale = True


class Exchange:
    """Runs one model's collectives."""

    def __init__(self, units: Sequence[Unit], group: Group, device: torch.device) -> None:
        self._units = {unit.index: unit for unit in units}
        self._group = group
        self._device = device
        self._unit_count = max(self._units, default=0) + 1
        self.gradients = {unit.index: GradientRows(unit) for unit in units}
        self._row_bytes = {unit.index: [rows.view(torch.uint8) for rows in unit.padded_rows] for unit in units}
        self._part_sizes = {index: sum(map(len, parts)) for index, parts in self._row_bytes.items()}
        transport_class = DirectSends if device.type == "cpu" else Collectives
        self._transport: Transport = transport_class(group, max(self._part_sizes.values(), default=0), device)
        # This counts this rank's passes in a shared round. An earlier pass wins a vote.
        self.pass_index = 0

        # Stand-ins and reduce-scatters share the reserve and the gradients, so they share one stream.
        self._streams = torch.get_device_module(device)
        self._compute_stream = self._streams.current_stream()
        self._stream = self._streams.Stream(priority=-1)
        # The last reduce-scatter's input is kept until the compute stream has waited for it.
        self._in_flight: tuple[Tensor, torch.Event] | None = None
        # After a failure between a vote and its collective, the ranks are out of step for good.
        self._failure: tuple[type[Exception], str] | None = None

    def warm_up(self) -> None:
        """Runs both collectives, because NCCL allocates memory at their first use. Every rank must call it."""
        by_size = sorted(self._part_sizes, key=self._part_sizes.__getitem__)
        with self._communicating():
            # NCCL picks its algorithm by the size.
            for index in by_size[:1] + by_size[-1:]:
                self._stand_in(2 * index, askers=[])
                if self.gradients[index].places:
                    self._stand_in(2 * index + 1, askers=[])
        self.finish_round()

    def all_gather(self, unit: Unit, output: Tensor, own_part: Tensor) -> None:
        """Gathers a unit's weights on the current stream."""
        if output.is_cpu and output.nbytes >= _LARGE_GATHER_BYTES:
            # The blocks that were gathered before have left gaps in the heap.
            HEAP.limit_waste()
        position = self._backward_position(unit) if is_in_backward() else unit.index
        with self._communicating(is_timed=True):
            askers = self._wait_for_turn(2 * unit.index, position)
            self._transport.all_gather(output, own_part, askers)

    def reduce_scatter(self, unit: Unit, gradients: list[Tensor]) -> None:
        """Adds this rank's gradients of the unit's trained parameters to all ranks' rows. It empties the list."""
        self._release_input()
        rows = self.gradients[unit.index]
        packed = rows.flat.new_empty(self._group.world_size, len(rows.flat))
        pack_by_rank(gradients, out=packed)
        gradients.clear()
        with self._communicating(is_timed=True):
            # FSDP prefetches the next block's weights before this block's backward pass.
            askers = self._wait_for_turn(2 * unit.index + 1, self._backward_position(unit) + 3)
            with self._on_own_stream():
                self._reduce(rows, packed, askers)
            if not packed.is_cpu:
                self._in_flight = (packed, self._stream.record_event())

    def serve_until_idle(self) -> None:
        """Stands in until no rank asks for anything. Every rank must call it."""
        with self._communicating():
            while (winner := self._vote(_IDLE)) is not None:
                self._stand_in(*winner)
            # What follows may change the rows that a stand-in reads, or read the gradients that it writes.
            self._compute_stream.wait_stream(self._stream)
            self._in_flight = None

    def finish_round(self) -> None:
        """Completes this rank's rows of the gradient. Every rank must call it."""
        self.serve_until_idle()
        for rows in self.gradients.values():
            if rows.is_stale:
                rows.flat.zero_()
            rows.is_stale = True
        self.pass_index = 0

    def _backward_position(self, unit: Unit) -> int:
        return self._unit_count + 2 * (self._unit_count - unit.index)

    def _wait_for_turn(self, operation: int, position: int) -> list[int]:
        """Stands in until this operation wins a vote, and returns the ranks that asked for it.

        An operation is twice its unit's index for an all-gather, and one more for a reduce-scatter.
        """
        positions_per_pass = 3 * self._unit_count + 4
        ballot = 1 + operation + 2 * self._unit_count * (position + positions_per_pass * self.pass_index)
        while True:
            winner = self._vote(ballot)
            assert winner is not None
            winning_operation, askers = winner
            if winning_operation == operation:
                return askers
            self._stand_in(winning_operation, askers)

    def _vote(self, ballot: int) -> tuple[int, list[int]] | None:
        """Returns the winning operation and the ranks that asked for it, or None if all ranks are idle."""
        ballots = self._group.vote(ballot)
        operations = {rank: (cast - 1) % (2 * self._unit_count) for rank, cast in enumerate(ballots) if cast != _IDLE}
        if not operations:
            return None
        winner = operations[min(operations, key=ballots.__getitem__)]
        return winner, [rank for rank, operation in operations.items() if operation == winner]

    def _stand_in(self, operation: int, askers: list[int]) -> None:
        index, is_reduction = divmod(operation, 2)
        with self._on_own_stream():
            if is_reduction:
                self._reduce(self.gradients[index], None, askers)
                return
            world_size = self._group.world_size
            output = self._transport.reserve[: world_size * self._part_sizes[index]]
            own_part = output.view(world_size, -1)[self._group.rank]
            torch.cat(self._row_bytes[index], out=own_part)
            self._transport.all_gather(output, own_part, askers)

    def _reduce(self, rows: GradientRows, packed: Tensor | None, askers: list[int]) -> None:
        self._transport.reduce_scatter(rows.flat, packed, askers, accumulate=not rows.is_stale)
        rows.is_stale = False

    def _release_input(self) -> None:
        if self._in_flight is not None:
            _, event = self._in_flight
            self._compute_stream.wait_event(event)
            self._in_flight = None

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(self._compute_stream)
        with self._streams.stream(self._stream):
            yield

    @contextmanager
    def _communicating(self, *, is_timed: bool = False) -> Iterator[None]:
        """Makes a failure permanent, because the model's code or a caller may swallow the exception."""
        if self._failure is not None:
            error_class, message = self._failure
            raise error_class(message)
        start = time.perf_counter()
        try:
            with torch.no_grad(), lost_peer_errors():
                yield
        except Exception as error:
            # The guard must not retry after a collective itself has run out of memory.
            error_class = PeerLost if isinstance(error, PeerLost) or is_oom(error) else RuntimeError
            self._failure = (error_class, str(error))
            raise error_class(str(error)) from error
        # A GPU works on while its host waits.
        if is_timed and self._device.type == "cpu":
            self._group.wait_seconds += time.perf_counter() - start

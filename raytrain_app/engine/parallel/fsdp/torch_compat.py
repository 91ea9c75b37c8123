"""Every use of torch's private API for `shard: full`. It is tested with torch 2.11 and 2.13.

FSDP shards the weights, gathers and prefetches them, and frees them again. It is not left to reduce the gradients,
because it packs only those that exist, so two ranks that used different layers would send different layouts. A unit
hands its gradients over just before FSDP would look for them.

`layout_check.py` asserts at start-up that all of this still behaves as it is written here.
"""

import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

TESTED_VERSIONS = ("2.11", "2.13")

# `reading.py` makes it safe to change a block's output in place.
warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")

# Torch 2.13 renamed these two, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class UnitListener(Protocol):
    """What a unit calls from FSDP's hooks."""

    def before_forward(self, unit: "Unit") -> None: ...

    def all_gather(self, unit: "Unit", output: Tensor, own_part: Tensor) -> None:
        """Fills `output` with all ranks' parts. Both are bytes, and `own_part` is a view of its place in `output`."""

    def after_gather(self, unit: "Unit") -> None: ...

    def after_backward(self, unit: "Unit") -> None:
        """Must take the gradients off the gathered weights. It may be called when there are none."""


class Unit:
    """The parameters that FSDP gathers together. All lists are in the order in which FSDP packs them."""

    def __init__(
        self, module: nn.Module, *, index: int, ignored: set[nn.Parameter], mesh: DeviceMesh, listener: UnitListener
    ) -> None:
        """Shards the module's parameters in place, apart from the ignored ones. There must be at least one."""
        sharded_module: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
        sharded_module.set_custom_all_gather(_AllGather(self, listener))
        self.index = index
        state = sharded_module._get_fsdp_state()
        # `Schedule.begin_pass` does the root's work, apart from copying a block's arguments to the device.
        state._root_pre_forward = lambda module, args, kwargs: (args, kwargs)
        self._group = state._fsdp_param_group
        self._members = self._group.fsdp_params
        # These DTensors are in the model while the unit is not gathered.
        self.parameters: list[nn.Parameter] = [member.sharded_param for member in self._members]
        # These are this rank's rows of each parameter, flattened, and padded to the same length on every rank.
        self.padded_rows: list[Tensor] = [member._sharded_param_data for member in self._members]
        # Other code refers to the gathered weights of these members, or to views of them, so they keep their memory.
        self._kept: set[Any] = set()
        for member in self._members:
            member.free_unsharded_param = partial(self._free_unless_kept, member, member.free_unsharded_param)
        self._listen(listener)

    @property
    def has_kept_weights(self) -> bool:
        return bool(self._kept)

    @property
    def is_gathered(self) -> bool:
        return self._group.is_unsharded

    @property
    def gathered_parameters(self) -> list[nn.Parameter]:
        """The leaves that a pass computes with, once there has been a gather. They have memory only while it lasts."""
        if not hasattr(self._members[-1], "_unsharded_param"):
            return []
        return [member._unsharded_param for member in self._members]

    def gathered_parameter(self, place: int) -> nn.Parameter:
        return self._members[place]._unsharded_param

    def gather(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def reshard(self) -> None:
        """Frees the gathered weights' memory, also under any view of them, apart from those known to be kept."""
        self._group._to_sharded()

    def reshard_unless_kept(self) -> None:
        """Frees the memory of each gathered weight to which nothing else refers."""
        if not self.gathered_parameters:
            return
        self._kept = set(self._members)
        self.reshard()
        self._kept = set(filter(_is_referred_to, self._members))
        for member in self._members:
            member.free_unsharded_param()

    def abandon_gathered(self) -> None:
        """Lets go of the gathered weights, so that their memory lasts as long as any view of them."""
        for member in self._members:
            member.all_gather_outputs = []
            vars(member).pop("_unsharded_param", None)
        self._kept = set()
        self.reshard()

    def _free_unless_kept(self, member: Any, free: Callable[[], None]) -> None:
        if member not in self._kept:
            free()

    def _hook_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Has the unit freed and reduced when the backward pass reaches its inputs, or else at the end of that pass.

        FSDP's own way copies any list or dict, so that what the block adds to it is lost. It also forbids changing an
        input in place.
        """
        if not torch.is_grad_enabled():
            return args, kwargs
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.requires_grad]
        # A view's node is older than all of the block's nodes and newer than all others, so it runs between them.
        views = {id(value): value.view_as(value) for value in inputs if value.layout == torch.strided}
        for value in views.values() or torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                value.grad_fn.register_prehook(self._group.post_backward)
        return (
            tuple(views.get(id(value), value) for value in args),
            {name: views.get(id(value), value) for name, value in kwargs.items()},
        )

    def _listen(self, listener: UnitListener) -> None:
        group = self._group
        pre_forward = group.pre_forward
        post_forward = group.post_forward
        wait_for_unshard = group.wait_for_unshard
        post_backward = group.post_backward

        def on_pre_forward(*args: Any) -> Any:
            listener.before_forward(self)
            return pre_forward(*args)

        def on_post_forward(module: nn.Module, inputs: Any, output: Any) -> Any:
            # A forward pass that a checkpoint repeats leaves the unit gathered.
            if not is_in_backward():
                self.reshard_unless_kept()
            return post_forward(module, inputs, output)

        def on_wait_for_unshard() -> None:
            if group._all_gather_result is None:
                return
            # FSDP keeps the forward pass's last buffer until its root's call ends, which never happens here.
            if is_in_backward() and (last := group.comm_ctx.all_gather_state) is not None:
                group._wait_all_gather_streams_on_event(last.event)
                group.comm_ctx.all_gather_state = None
            # FSDP keeps the tensors of its first gather, and those of inference mode could never be trained.
            with torch.inference_mode(False), torch.no_grad():
                wait_for_unshard()
            listener.after_gather(self)

        def on_post_backward(*_: Any) -> None:
            listener.after_backward(self)
            if self.index:
                post_backward()

        group.pre_forward = on_pre_forward
        group.post_forward = on_post_forward
        group.wait_for_unshard = on_wait_for_unshard
        group.post_backward = on_post_backward
        group._register_post_backward_hook = self._hook_inputs
        # These hooks would reshard the root in the middle of a pass that reads the state dict.
        group._register_state_dict_hooks = lambda: None


class Schedule:
    """FSDP's state for one model: its streams, and what is in flight. The root's module is never called."""

    def __init__(self, root: nn.Module, units: Sequence[Unit], device: torch.device) -> None:
        """`root` has been through `fully_shard`, and contains all the units."""
        self._state = root._get_fsdp_state()  # type: ignore[operator]
        self._state._lazy_init()
        self._units = units
        self._streams = torch.get_device_module(device)
        context = self._state._comm_ctx
        self._gather_streams = (context.all_gather_copy_in_stream, context.all_gather_stream)

    def begin_pass(self) -> None:
        """Has the gathers wait for the last update, once, so that each can overlap with the block before it."""
        for stream in self._gather_streams:
            stream.wait_stream(self._streams.current_stream())

    def end_pass(self) -> None:
        """Forgets a pass wherever it stopped. Torch 2.11 has no `reset_iter_state`."""
        # Memory that one stream has allocated and another still uses must not be freed before they have met.
        current_stream = self._streams.current_stream()
        for stream in self._gather_streams:
            current_stream.wait_stream(stream)
        for stream in self._gather_streams:
            stream.wait_stream(current_stream)

        idle = type(self._state._training_state).IDLE
        for unit in self._units:
            group = unit._group
            if group._all_gather_result is not None and not unit.is_gathered:
                # The copy out of this gather may have failed halfway.
                unit.abandon_gathered()
            group._all_gather_result = None
            group._training_state = idle
            group._post_forward_indices.clear()
            if unit.has_kept_weights or not unit.index:
                unit.reshard_unless_kept()
            else:
                unit.reshard()
        context = self._state._state_ctx
        for state in context.all_states:
            state._training_state = idle
        context.post_backward_final_callback_queued = False
        self._state._comm_ctx.all_gather_state = None
        self._state._comm_ctx.post_forward_order.clear()


class _AllGather:
    """Implements FSDP's `AllGather`, whose base class is private."""

    def __init__(self, unit: Unit, listener: UnitListener) -> None:
        self._unit = unit
        self._listener = listener

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self._listener.all_gather(self._unit, output_tensor.view(torch.uint8), input_tensor.view(torch.uint8))


def _count_references(member: Any) -> tuple[int, int]:
    """Counts what holds a gathered weight's memory, and what holds the weight itself from Python."""
    weight = member._unsharded_param
    storage = weight.untyped_storage()
    # All of torch's own references to a tensor, such as autograd's, count as one in Python.
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(weight) - (weight._use_count() > 1)


def _count_references_of_fsdp() -> tuple[int, int]:
    """Counts them for a weight that only FSDP holds."""
    output = torch.empty(1, device="cpu")
    return _count_references(SimpleNamespace(_unsharded_param=nn.Parameter(output)))


_FSDP_STORAGE_REFERENCES, _FSDP_WEIGHT_REFERENCES = _count_references_of_fsdp()


def _is_referred_to(member: Any) -> bool:
    """The member must have been resharded, so that no module holds its gathered weight."""
    to_storage, to_weight = _count_references(member)
    return to_storage > _FSDP_STORAGE_REFERENCES or to_weight > _FSDP_WEIGHT_REFERENCES


def pack_by_rank(gradients: Collection[Tensor], out: Tensor) -> None:
    """Fills row `r` of `out` with rank `r`'s padded rows of each gradient, as FSDP would."""
    torch._chunk_cat(list(gradients), 0, len(out), out=out)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def without_interception(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function of torch as if no argument's class had a `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def map_tensors(function: Callable[[Any], Tensor], of_class: type, values: Any) -> Any:
    """Applies a function to the tensors of one class in any nest of lists, tuples and dicts."""
    return torch.utils._pytree.tree_map_only(of_class, function, values)


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor of which this one is a view, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def storage_of(tensor: Tensor) -> int | None:
    """Returns a number that all aliases of a tensor share, and that stays the same while its memory is freed."""
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


def source_of_cast(tensor: Tensor) -> Tensor | None:
    """Returns the leaf from which `Tensor.to` or autocast made this tensor, if there is one."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def version_of(tensor: Tensor) -> int:
    """Returns how often the tensor or a view of it has been written to."""
    return tensor._version

"""Building the model, and refusing those that the guarded step cannot serve."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_app.core.contract import Task, seed_everything
from raytrain_app.errors import JobError, format_differences, format_list
from raytrain_app.export import find_export, read_meta, read_weights
from raytrain_app.utils.storage import Location


def build_model(task: Task, seed: int, device: torch.device) -> nn.Module:
    seed_everything(seed)
    torch.cuda.manual_seed_all(seed)
    model = task.build_model()
    if not model.training:  # as pretrained models come. Parts that a factory froze on purpose are left so.
        model.train()
    for name, module in model.named_modules():
        if reason := _unsupported(module):
            raise JobError(f"task.model: {name or 'the model'} {reason}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise JobError("task.model has no parameter to train. Unfreeze some, or register them on the module.")
    return model.to(device).float()  # narrower master weights would lose small updates


def warm_start(model: nn.Module, folder: Location, embodiments: int) -> str:
    """Takes an earlier run's weights by name, and says what it took. Layers that are new keep their fresh values."""
    export = find_export(folder)
    meta = read_meta(export)
    earlier, own = read_weights(export, meta), model.state_dict()
    forward_backward = [name for name in own if name in earlier]
    # A table with a row per embodiment grows. The earlier run's embodiments keep their positions.
    rows = (len(meta["data"]["embodiments"]),), (embodiments,)
    was = {name: list(earlier[name].shape) for name in forward_backward}
    now = {name: list(own[name].shape) for name in forward_backward}
    for name in forward_backward:
        if (earlier[name].shape[:1], own[name].shape[:1]) == rows and was[name][1:] == now[name][1:]:
            earlier[name] = torch.cat([earlier[name], own[name][len(earlier[name]) :]])
            was[name] = now[name]
    if not forward_backward or was != now:
        raise JobError(
            f"run.init_from: the weights in {export} do not fit this model. Use that run's task.model and "
            f"task.model_args.\n{format_differences(was, now) or '  No tensor has the same name in both.'}"
        )
    model.load_state_dict({name: earlier[name] for name in forward_backward}, strict=False)
    fresh = dict.fromkeys(name.rpartition(".")[0] or name for name in own if name not in earlier)
    unused = dict.fromkeys(name.rpartition(".")[0] or name for name in earlier if name not in own)
    layers = f"New layers: {format_list(fresh, 6)}. Left out: {format_list(unused, 6)}."
    return f"Started from the weights in {export}. {layers}"


def _unsupported(module: nn.Module) -> str | None:
    parameters = list(module.parameters(recurse=False))
    classes = {each.__name__ for value in (module, *parameters) for each in type(value).__mro__}
    if classes & {"FullyShardedDataParallel", "FSDPModule", "DTensor", "ShardedTensor"}:
        return "is sharded, and recovery needs a whole copy on each rank. Return the plain module"
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "is already wrapped for parallel training. Return the plain module"
    if isinstance(module, nn.SyncBatchNorm):
        return "is a SyncBatchNorm, which would hang when one rank retries. Use GroupNorm, LayerNorm or BatchNorm"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
        return "has sparse gradients. Build it with sparse=False"
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
        return "is lazy, so its shape is not known yet. Give it its input size"
    return None

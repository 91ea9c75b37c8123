"""Finds the hidden matrices of a model. Muon's authors advise it for those alone, and AdamW for all else."""

from torch import nn

# A child of the model that has one of these names holds output layers, wherever it is defined.
_HEAD_NAMES = ("head", "heads", "lm_head", "classifier")


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Returns the two-dimensional weights, except those of embedding tables and output layers."""
    excluded = {parameter for layer in _outer_layers(model) for parameter in layer.parameters()}
    matrices = set()
    for name, parameter in model.named_parameters():
        _, _, own_name = name.rpartition(".")
        is_matrix = not nn.parameter.is_lazy(parameter) and parameter.ndim == 2 and min(parameter.shape) > 1
        # Learnt positions and class tokens can have two dimensions too, and their names tell them apart.
        is_table = any(word in own_name for word in ("pos", "embed", "token")) or "lora_embedding" in name
        if is_matrix and not is_table and parameter not in excluded:
            matrices.add(parameter)
    return matrices


def _outer_layers(model: nn.Module) -> list[nn.Module]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    heads = [child for name, child in model.named_children() if name in _HEAD_NAMES]
    return [*tables, *heads, _last_layer(model)]


def _last_layer(model: nn.Module) -> nn.Module:
    """Returns the layer that is defined last, together with its adapters if it has any."""
    *_, (last_name, _) = model.named_parameters(remove_duplicate=False)
    module_name, _, _ = last_name.rpartition(".")
    layer_name, _, _ = module_name.partition(".lora_")
    # A model whose parameters are all its own has no layers to tell apart.
    return model.get_submodule(layer_name) if layer_name else nn.Identity()

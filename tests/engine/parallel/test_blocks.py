import pytest
import torch
from torch import nn

from raytrain_app.engine.parallel.blocks import find_blocks, root_parameters
from raytrain_app.errors import JobError
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.models.mlp import Block, Mlp
from raytrain_app.models.policy import Inputs, PolicyNetwork
from raytrain_app.models.transformer import Transformer


def numbered(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=3, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Mlp((3,), (1,), depth=1), ["trunk.0"]),
        (lambda: Transformer(16, depth=2), numbered("layers.", 4)),
        (lambda: Denoiser((2, 8), None, depth=3), numbered("blocks.", 3)),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4), nn.Linear(4, 4)), ["0", "3"]),
        (lambda: nn.ModuleDict({"0": Block(4), "1": Block(4)}), ["0", "1"]),
        (lambda: nn.ModuleList([nn.ModuleList([Block(4), Block(4)])]), ["0.0", "0.1"]),
        (lambda: nn.Sequential(nn.Sequential(Block(8), Block(8)), Block(4)), ["0.0", "0.1", "1"]),
        (lambda: nn.ModuleList([Block(4)] * 3), ["0"]),
        (lambda: nn.Linear(4, 4), []),
        (llama, numbered("model.layers.", 3)),
    ],
)
def test_blocks_are_the_members_of_stacks(make, expected):
    with torch.device("meta"):
        assert list(find_blocks(make())) == expected


def test_the_heads_of_robots_stay_in_the_root():
    inputs = Inputs(cameras={"a": 3, "b": 3}, image_size=16)
    model = PolicyNetwork({"a": (3, 2), "b": (3, 2)}, horizon=2, inputs=inputs, width=256, depth=1)
    blocks = find_blocks(model)
    assert "trunk.0" in blocks
    in_root = {id(parameter) for parameter in root_parameters(model, blocks.values())}
    assert in_root >= {id(parameter) for parameter in model.heads.parameters()}
    assert not in_root & {id(parameter) for parameter in model.trunk.parameters()}


def test_adapters_lie_within_their_blocks():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    assert list(find_blocks(model)) == numbered("base_model.model.model.layers.", 3)


def test_the_stages_of_a_unet_are_divided():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.UNet2DConditionModel()
    blocks = find_blocks(model)
    sizes = [sum(map(torch.numel, block.parameters())) for block in blocks.values()]
    total = sum(map(torch.numel, model.parameters()))
    assert max(sizes) < 0.07 * total
    assert sum(sizes) > 0.95 * total


def test_a_tied_weight_stays_in_the_root():
    model = nn.Sequential(Block(4), Block(4), Block(4))
    model[1].layers[1].weight = model[0].layers[1].weight
    blocks = find_blocks(model)
    assert "2" in blocks
    assert any(parameter is model[0].layers[1].weight for parameter in root_parameters(model, blocks.values()))
    with pytest.raises(JobError, match=r"0 shares a weight with 1\.layers\.1\.weight"):
        find_blocks(model, ["0"])


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["blocks.*"], ["blocks.0", "blocks.1"]),
        (["blocks"], ["blocks.0", "blocks.1"]),
        (["decode", "*.first"], ["blocks.0.first", "blocks.1.first", "decode"]),
    ],
)
def test_patterns_replace_the_blocks_that_would_be_found(patterns, expected):
    assert list(find_blocks(Denoiser((2, 8), None, depth=2), patterns)) == expected


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(JobError, match=r"scaling\.blocks: 'block' matches no module.*nearest names are: blocks, "):
        find_blocks(Denoiser((2, 8), None), ["blocks.*", "block"])

"""Factories give the same bits when their large tensors are deferred."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from raytrain_app.core.contract import seed_everything
from raytrain_app.engine.sharded_build import build_deferred
from raytrain_app.model_state.deferred import recording
from raytrain_app.model_state.deferred.tensor import DeferredTensor, values_of
from raytrain_app.model_state.slots import has_same_bits
from raytrain_app.models.transformer import Transformer

WIDTH = 32


@pytest.fixture(autouse=True)
def small_tensors_are_deferred(monkeypatch):
    monkeypatch.setattr(recording, "MIN_DEFERRED_BYTES", 1024)
    monkeypatch.setattr(recording, "_RECENT_BYTES", 0)


def tensors_of(model):
    attributes = {
        f"{name}.{key}": value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return dict(model.named_parameters()) | dict(model.named_buffers()) | attributes


def build_both_ways(factory):
    """Returns the names of the deferred tensors and the notes, once all values have been found to be the same."""

    def build():
        seed_everything(3)
        return factory(), torch.rand(3)

    def finish(built):
        tensors = tensors_of(built[0])
        deferred = {name for name, tensor in tensors.items() if isinstance(tensor, DeferredTensor)}
        # The order is not that of the factory.
        values = {name: values_of(tensors[name]) for name in reversed(tensors)}
        return values, {name: tensor.requires_grad for name, tensor in tensors.items()}, deferred, built[1]

    model, expected_draw = build()
    state_after = torch.get_rng_state()
    (values, is_trained, deferred, next_draw), notes = build_deferred(build, finish)
    expected = tensors_of(model)
    assert is_trained == {name: tensor.requires_grad for name, tensor in expected.items()}
    assert [name for name in expected if not has_same_bits(values[name], expected[name])] == []
    assert torch.equal(next_draw, expected_draw)
    assert torch.equal(torch.get_rng_state(), state_after)
    return deferred, [note.text for note in notes]


def edited(edit):
    def factory():
        layer = nn.Linear(WIDTH, WIDTH)
        with torch.no_grad():
            edit(layer)
        return layer

    return factory


def from_other_weights(layer):
    other = torch.randn(WIDTH, WIDTH)
    layer.weight.copy_(other @ layer.weight / layer.weight.std())
    other.zero_()


def with_tables(layer):
    layer.register_buffer("table", torch.randn(WIDTH, WIDTH).cumsum(0), persistent=False)
    layer.projection = torch.rand(WIDTH, WIDTH, generator=torch.Generator().manual_seed(5))
    layer.mask = torch.ones(2 * WIDTH, WIDTH, dtype=torch.bool).tril()
    layer.twin = copy.deepcopy(layer)
    layer.twin.table += 1


def through_views(layer):
    first, second = layer.weight.chunk(2)
    nn.init.xavier_normal_(first)
    second.t()[3].fill_(7)
    layer.weight.data[:, 1] *= 2


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Transformer(64, width=WIDTH),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), 2),
        lambda: nn.Embedding(WIDTH, WIDTH, padding_idx=2).bfloat16().float(),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
        lambda: nn.LSTM(WIDTH, WIDTH),
        lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last),
        edited(lambda layer: nn.init.trunc_normal_(layer.weight, std=0.02, a=-0.04, b=0.04)),
        edited(lambda layer: nn.init.orthogonal_(layer.weight)),
        edited(lambda layer: layer.weight.copy_(torch.from_numpy(np.random.randn(WIDTH, WIDTH)))),
        edited(lambda layer: setattr(layer.weight, "data", torch.randn(WIDTH, 2 * WIDTH))),
        edited(lambda layer: setattr(layer.bias, "data", torch.randn(WIDTH * WIDTH))),
        edited(lambda layer: layer.weight.detach().numpy().sort()),
        edited(from_other_weights),
        edited(with_tables),
        edited(through_views),
    ],
)
def test_a_factory_gives_the_same_values_when_deferred(factory):
    deferred, notes = build_both_ways(factory)
    assert deferred
    assert notes == []


def test_a_tensor_that_is_filled_in_many_steps_keeps_its_values():
    def fill(layer):
        for index in range(300):
            layer.weight.view(-1)[index].normal_()

    assert build_both_ways(edited(fill))[1] == []


def reuses_an_array():
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    scratch = np.empty((WIDTH, WIDTH), np.float32)
    for layer in layers:
        scratch[:] = np.random.randn(WIDTH, WIDTH)
        layer.weight.data.copy_(torch.from_numpy(scratch))
    return layers


def hides_the_refusal(layer):
    try:
        layer.weight.t_()
    except RuntimeError:
        layer.weight.zero_()


@pytest.mark.parametrize(
    ("factory", "reason"), [(reuses_an_array, "has changed since"), (edited(hides_the_refusal), "in place")]
)
def test_a_factory_that_cannot_be_deferred_is_built_whole(factory, reason):
    deferred, (note,) = build_both_ways(factory)
    assert not deferred
    assert reason in note


def test_a_mapped_file_is_loaded(tmp_path):
    safetensors.torch.save_file(nn.Linear(WIDTH, WIDTH).half().state_dict(), tmp_path / "weights")
    factory = edited(lambda layer: layer.load_state_dict(safetensors.torch.load_file(tmp_path / "weights")))
    assert build_both_ways(factory) == ({"weight"}, [])


@pytest.mark.parametrize("stored_dtype", [torch.bfloat16, torch.float32])
def test_a_pretrained_model_gets_new_layers_and_adapters(tmp_path, stored_dtype):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    config = transformers.GemmaConfig(
        vocab_size=64, hidden_size=WIDTH, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, head_dim=16
    )
    config.num_key_value_heads = 2
    transformers.GemmaForCausalLM(config).to(stored_dtype).save_pretrained(tmp_path)

    def factory():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path, dtype=torch.float32, num_labels=16
        )
        model.resize_token_embeddings(70)
        lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="SEQ_CLS", use_dora=True)
        return peft.get_peft_model(model, lora).bfloat16()

    deferred, notes = build_both_ways(factory)
    assert notes == []
    assert "base_model.model.model.layers.1.mlp.up_proj.base_layer.weight" in deferred


def test_a_model_of_diffusers_is_loaded(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=[WIDTH]).half().save_pretrained(tmp_path)
    deferred, notes = build_both_ways(lambda: diffusers.AutoencoderKL.from_pretrained(tmp_path))
    assert notes == []
    assert "encoder.mid_block.resnets.0.conv1.weight" in deferred

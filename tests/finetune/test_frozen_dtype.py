"""`finetune.frozen_dtype`: narrow weights must compute as fp32 weights with the same values do."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn

from raytrain_app.errors import JobError, RunFailed
from raytrain_app.models.transformer import Transformer
from tests.finetune.support import Encoder, assert_same_trained, build, saved_bytes
from tests.support import pretrained
from tests.support.probing import FunctionTask, train


def convolutional():
    layers = [nn.Unflatten(1, (5, 4)), nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(nn.Linear(4, 20), *layers)


def library_model(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **pretrained.SHAPE | settings, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config)


def representable(factory):
    """Returns a model whose weights lose nothing in either narrow type."""
    model = factory()
    for parameter in model.parameters():
        parameter.data = parameter.data.half().bfloat16().float()
    return model


def token_loss(model, samples):
    output = model((samples["x"].abs() * 10).long())
    return getattr(output, "logits", output).float().flatten(1).sub(1).square().mean(dim=1)


CASES = {
    "convolution": (convolutional, {"freeze": ["2.*", "3.*", "5.*"]}),
    "attention": (Encoder, {"freeze": ["encoder.*"]}),
    "adapted attention": (Encoder, {"lora": {"target_modules": ["self_attn"]}}),
    "tied embedding": (partial(Transformer, 64, width=8, depth=1), {"lora": {"target_modules": ["project"]}}),
    "gpt2": (partial(library_model, "gpt2", n_layer=1), {"lora": {"bias": "all"}}),
    "experts": (partial(library_model, "mixtral", **pretrained.EXPERTS), {"lora": {"target_modules": "all-linear"}}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "name"), [("fp32", "bf16"), ("bf16", "auto")])
@pytest.mark.parametrize("case", CASES)
def test_narrow_weights_train_as_fp32_weights_with_the_same_values(case, precision, name):
    factory, finetune = CASES[case]
    losses = [token_loss] if case in ("tied embedding", "gpt2", "experts") else []
    task = FunctionTask(partial(representable, factory), *losses)
    narrow = train(task, finetune=finetune | {"frozen_dtype": name}, train={"precision": precision})
    wide = train(task, finetune=finetune | {"frozen_dtype": "fp32"}, train={"precision": precision})

    assert {parameter.dtype for parameter in wide.model.parameters()} == {torch.float32}
    matrices = [each for each in narrow.model.parameters() if each.ndim > 1 and not each.requires_grad]
    narrow_count = sum(each.numel() for each in matrices if each.dtype == torch.bfloat16)
    assert narrow_count > 0.9 * sum(each.numel() for each in matrices)
    # Autocast does not cover the fused experts, which compute in the type of their weights.
    tolerance = 1e-4 if (case, precision) == ("experts", "bf16") else 1e-6
    assert_same_trained(narrow.model, wide.model, tolerance)
    assert narrow.warnings == wide.warnings


def vit():
    config = transformers.ViTConfig(**pretrained.SHAPE, image_size=8, patch_size=4)
    return transformers.ViTForImageClassification(config)


IDS = torch.arange(3, 15).reshape(2, 6)
RANDOM_LORA = {"target_modules": "all-linear", "init_lora_weights": False}
TOKENS = {"lora": RANDOM_LORA | {"trainable_token_indices": [4, 5]}}
# In each of these, code outside a layer casts some values to the type of that layer's weight.
CASTING_CASES = {
    "image stem": (vit, {"lora": RANDOM_LORA}, torch.linspace(0, 1, 192).reshape(1, 3, 8, 8)),
    "depthwise": (partial(library_model, "lfm2", layer_types=["conv", "full_attention"]), {"lora": RANDOM_LORA}, IDS),
    "frozen adapter": (partial(library_model, "llama"), {"lora": RANDOM_LORA, "freeze": ["*.lora_A.*"]}, IDS),
    "tokens": (partial(library_model, "llama"), TOKENS, IDS),
    "tied tokens": (partial(library_model, "llama", tie_word_embeddings=True), TOKENS, IDS),
}


@pytest.mark.parametrize("case", CASTING_CASES)
def test_narrow_weights_round_neither_activations_nor_adapters(case):
    factory, finetune, inputs = CASTING_CASES[case]
    narrow = build(partial(representable, factory), finetune=finetune | {"frozen_dtype": "bf16"}).model
    wide = build(partial(representable, factory), finetune=finetune).model
    assert any(parameter.dtype == torch.bfloat16 for parameter in narrow.parameters())
    torch.testing.assert_close(narrow(inputs).logits, wide(inputs).logits, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_only_frozen_layers_are_narrowed(precision, dtype):
    def factory():
        model = convolutional().bfloat16()
        model.keep_in_fp32 = ("5",)
        return model

    model = build(factory, finetune={"freeze": ["[235].*"]}, train={"precision": precision}).model
    types = {name: tensor.dtype for name, tensor in model.state_dict().items() if tensor.dtype != torch.float32}
    assert types == {"2.weight": dtype, "2.bias": dtype, "3.num_batches_tracked": torch.int64}


def test_a_job_without_the_keys_keeps_frozen_weights_in_fp32():
    model = build(
        lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 5)), train={"precision": "bf16"}
    )
    assert {parameter.dtype for parameter in model.model.parameters()} == {torch.float32}


def test_no_fp32_copy_of_a_weight_is_kept_for_the_backward_pass():
    def factory():
        return nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256))

    model = build(factory, finetune={"freeze": ["1.*"], "frozen_dtype": "bf16"}).model
    _, size = saved_bytes(lambda: model(torch.ones(1, 4)))
    assert size < 256 * 256
    # A callback may copy the model, and the copy must use its own weights.
    other = copy.deepcopy(model)
    other[1].weight.zero_()
    assert not torch.equal(other(torch.ones(1, 4)), model(torch.ones(1, 4)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_neither_the_probe_nor_a_step_copies_frozen_weights(precision):
    addresses = {}

    def loss_fn(model, samples):
        for name, parameter in model.layers.named_parameters():
            if parameter.ndim > 1:
                # The guard's lazy copy becomes a real one by moving the parameter.
                addresses.setdefault(name, set()).add(torch._C._data_address(parameter))
        return token_loss(model, samples)

    task = FunctionTask(partial(Transformer, 64, width=8, depth=1), loss_fn)
    train(task, finetune={"freeze": ["layers.*"]}, train={"precision": precision})
    assert {len(places) for places in addresses.values()} == {1}


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(4, 5)
        self.teacher = copy.deepcopy(self.student)

    def forward(self, x):
        for average, parameter in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.data.mul_(0.9999).add_(parameter.data, alpha=0.0001)
        return self.student(x) + self.teacher(x)


class ReadsWeight(Teacher):
    def forward(self, x):
        return self.student(x) + x @ self.teacher.weight.T


@pytest.mark.parametrize(("factory", "error"), [(Teacher, JobError), (ReadsWeight, RunFailed)])
def test_a_model_that_needs_fp32_weights_is_told_the_key(factory, error):
    with pytest.raises(error, match=r"finetune.frozen_dtype: fp32"):
        train(FunctionTask(factory), finetune={"freeze": ["teacher.*"], "frozen_dtype": "bf16"})

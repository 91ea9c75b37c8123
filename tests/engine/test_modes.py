"""Which parts of a model train in training mode, however the model arrived."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain_app.engine.modes import TrainingModes
from tests.support import toys
from tests.support.probing import FunctionTask, make_batch, squared_error, train


def backbone():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))


def with_head(*layers):
    return nn.Sequential(*layers, nn.Linear(4, 5))


def pretrained():
    return with_head(backbone().eval())


def unpacked():
    return with_head(*backbone().eval())


def frozen():
    return with_head(backbone().requires_grad_(False).eval())


def frozen_in_training_mode():
    return with_head(backbone().requires_grad_(False))


def all_in_eval_mode():
    return with_head(backbone()).eval()


def frozen_under_a_root_in_eval_mode():
    return with_head(backbone().requires_grad_(False), nn.Dropout()).eval()


def frozen_norm_in_a_pretrained_part():
    model = pretrained()
    model[0][1].requires_grad_(False)
    return model


def trainable_norm_in_eval_mode():
    return with_head(nn.Linear(4, 4), nn.BatchNorm1d(4).eval())


def dropout_in_eval_mode():
    return with_head(nn.Dropout().eval())


class KeepsNormInEvalMode(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4), nn.Linear(4, 5))

    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


class Distils(nn.Module):
    """Has a teacher whose parameters nobody froze."""

    def __init__(self):
        super().__init__()
        self.student = pretrained()
        self.teacher = with_head(backbone()).eval()

    def forward(self, x):
        return self.student(x) - self.teacher(x).detach()


def in_eval_mode(model):
    return {name for name, module in model.named_modules() if not module.training}


BACKBONE = {"0", "0.0", "0.1", "0.2"}
TEACHER = {"teacher", "teacher.1"} | {f"teacher.{name}" for name in BACKBONE}


@pytest.mark.parametrize(
    ("factory", "expected", "is_corrected", "doubt"),
    [
        (pretrained, set(), True, None),
        (unpacked, set(), True, None),
        (all_in_eval_mode, set(), False, None),
        (frozen, BACKBONE, False, None),
        (frozen_in_training_mode, set(), False, None),
        (frozen_under_a_root_in_eval_mode, BACKBONE, True, None),
        (frozen_norm_in_a_pretrained_part, {"0.1"}, True, None),
        (trainable_norm_in_eval_mode, set(), True, "requires_grad_(False)"),
        (dropout_in_eval_mode, {"0"}, False, "dropout is off"),
        (KeepsNormInEvalMode, {"0"}, True, None),
        (Distils, TEACHER, True, "teacher.0.0.weight"),
    ],
)
def test_modes_hold_through_validation_and_a_resume(tmp_path, factory, expected, is_corrected, doubt):
    first = train(FunctionTask(factory), steps=1, folder=tmp_path)
    assert in_eval_mode(first.model) == expected
    assert [doubt in warning for warning in first.warnings] == [True] * bool(doubt)

    resumed = train(FunctionTask(factory), steps=2, folder=tmp_path, resumes_version_1=True)
    assert in_eval_mode(resumed.model) == expected
    assert any("Changed since this run began" in warning for warning in resumed.warnings) == is_corrected


def test_a_pretrained_part_trains_like_stock_torch_after_train():
    def factory():
        return with_head(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval())

    run = train(FunctionTask(factory))
    torch.manual_seed(0)
    model = factory().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        samples = {name: torch.tensor(values) for name, values in make_batch(step).inputs.items()}
        squared_error(model, samples).mean().backward()
        optimizer.step()
    toys.assert_close(run.model.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_part_that_its_own_checkpoint_cuts_off_is_named_and_not_taken_for_a_teacher():
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True) if self.training else super().forward(x)

    run = train(FunctionTask(lambda: with_head(Checkpointed(4, 4).eval())))
    assert not in_eval_mode(run.model)
    (warning,) = run.warnings
    assert "0.weight, 0.bias" in warning
    assert "use_reentrant=False" in warning


@pytest.mark.slow
def test_lora_gets_its_dropout_and_checkpointing_and_leaves_a_frozen_norm_alone():
    peft = pytest.importorskip("peft")
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16))
    base.transformer.h[0].mlp.norm = nn.BatchNorm1d(8)
    base.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base.eval(), config)
    modes = TrainingModes(model)
    modes.apply()

    assert all(module.training for module in model.modules() if isinstance(module, nn.Dropout))
    assert all(block.training for block in base.transformer.h)
    assert not base.transformer.h[0].mlp.norm.training
    assert all(note.is_correction for note in modes.notes())


class WarmsUpItsHead(nn.Module):
    """Its pretrained backbone runs without gradients for the first two steps."""

    def __init__(self):
        super().__init__()
        self.backbone = backbone().eval()
        self.head = nn.Linear(4, 5)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.steps >= 2)):
            features = self.backbone(x)
        self.steps += self.training
        return self.head(features)


@pytest.mark.parametrize("stop_step", [1, 2, 3])
def test_a_part_that_trains_later_gets_training_mode_at_the_same_step_in_a_resumed_run(tmp_path, stop_step):
    whole = train(FunctionTask(WarmsUpItsHead), steps=5)
    assert not in_eval_mode(whole.model)
    assert whole.model.backbone[1].num_batches_tracked == 2

    train(FunctionTask(WarmsUpItsHead), steps=stop_step, folder=tmp_path)
    resumed = train(FunctionTask(WarmsUpItsHead), steps=5, folder=tmp_path)
    toys.assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)

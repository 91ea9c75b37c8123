"""A model that sees the future is refused, and one whose own loss differs from the task's is named."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from raytrain_app.core.contract import Samples
from raytrain_app.errors import JobError
from tests.support import pretrained, toys
from tests.support.pretrained import factory, first_step, model_warnings, save_model, text_job

pytestmark = pytest.mark.slow
LENGTH = 12
PROMPT_LENGTH = 6
ROWS = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(3, 64, (3, LENGTH)).tolist()]


class Mixer(nn.Module):
    """Averages the tokens that each position may see. Its head and its gate start at zero."""

    def __init__(self, vocab_size, sees="past", has_fixed_length=False, is_noisy=False):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 8)
        self.gate = nn.Parameter(torch.zeros(()))
        self.head = nn.Linear(8, vocab_size, bias=False)
        nn.init.zeros_(self.head.weight)
        query, key = torch.meshgrid(torch.arange(LENGTH), torch.arange(LENGTH), indexing="ij")
        masks = {
            "past": key <= query,
            "next": key <= query + 1,
            "block": key // 2 <= query // 2,
            "prompt": (key <= query) | (key < PROMPT_LENGTH),
        }
        self.register_buffer("mask", masks[sees].float())
        self.has_fixed_length = has_fixed_length
        self.is_noisy = is_noisy

    def forward(self, input_ids):
        length = LENGTH if self.has_fixed_length else input_ids.shape[1]
        hidden = functional.dropout(self.embed(input_ids), 0.5, training=self.is_noisy)
        return self.head(hidden + self.gate * self.mask[:length, :length] @ hidden)


class OwnLoss(nn.Embedding):
    """A bigram model that also computes a loss, in one of several ways."""

    def __init__(self, vocab_size, way):
        super().__init__(vocab_size, vocab_size)
        self.way = way

    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids)
        if self.way == "shifts inputs":
            logits = functional.pad(logits[:, :-1], (0, 0, 1, 0))
        output = SimpleNamespace(logits=logits, loss=None, aux_loss=logits.mean() if self.way == "aux" else None)
        if labels is not None:
            if self.way in ("shifts labels", "scales"):
                labels = functional.pad(labels[:, 1:], (0, 1), value=-100)
            scale = 0.5 if self.way == "scales" else 1
            output.loss = functional.cross_entropy(scale * logits.transpose(1, 2), labels)
        return output


def encoder_decoder():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, d_model=8, num_layers=1))


def job_of(tmp_path, model, rows=ROWS, **model_args):
    return text_job(tmp_path, {"model": f"{__name__}:{model.__name__}", "model_args": model_args}, rows)


@pytest.mark.parametrize("sees", ["next", "block", "prompt"])
@pytest.mark.parametrize("quirk", [{}, {"has_fixed_length": True}, {"is_noisy": True}])
def test_a_users_model_that_looks_ahead_is_refused(tmp_path, sees, quirk):
    with pytest.raises(JobError, match="sees the future"):
        model_warnings(job_of(tmp_path, Mixer, sees=sees, **quirk))


@pytest.mark.parametrize("quirk", [{}, {"has_fixed_length": True}, {"is_noisy": True}])
def test_a_causal_model_passes_and_is_left_as_it_was(tmp_path, quirk):
    task, model, batch = first_step(job_of(tmp_path, Mixer, **quirk))
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator_state = torch.get_rng_state()
    assert task.model_notes(model, Samples(batch, torch.device("cpu"))) == []
    toys.assert_identical(model.state_dict(), weights)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_a_model_may_look_ahead_within_a_prompt_that_is_not_trained_on(tmp_path):
    rows = [row | {"labels": [-100] * PROMPT_LENGTH + row["input_ids"][PROMPT_LENGTH:]} for row in ROWS]
    assert model_warnings(job_of(tmp_path, Mixer, rows, sees="prompt")) == []


@pytest.mark.parametrize("rows", [ROWS, [{"input_ids": [5, 5]}]])
def test_bert_is_refused_until_it_is_a_decoder(tmp_path, rows):
    folder = save_model(tmp_path / "bert", "bert")
    for task in ({"model": folder}, factory(pretrained.lora, folder)):
        with pytest.raises(JobError, match=r"sees the future.*`is_decoder: true`"):
            model_warnings(text_job(tmp_path, task, rows))
    assert model_warnings(text_job(tmp_path, {"model": folder, "model_args": {"is_decoder": True}}, rows)) == []
    assert model_warnings(text_job(tmp_path, {}, rows)) == []


def test_an_encoder_decoder_model_is_refused(tmp_path):
    with pytest.raises(JobError, match="encoder-decoder"):
        model_warnings(job_of(tmp_path, encoder_decoder))


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("shifts labels", None),
        ("takes shifted labels", None),
        ("scales", "computes a loss of"),
        ("shifts inputs", "computes a loss of"),
        ("aux", "has aux_loss, which is not trained on"),
    ],
)
def test_a_loss_of_the_models_own_that_differs_is_named(tmp_path, way, message):
    warnings = model_warnings(job_of(tmp_path, OwnLoss, way=way))
    assert [message in warning for warning in warnings] == ([True] if message else [])

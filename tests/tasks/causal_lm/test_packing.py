"""The loss of a packed row is that of its sequences run apart."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples
from tests.support import pretrained
from tests.support.pretrained import EXPERTS, ROUTER_LOSS, factory, first_step, mean_loss, save_model, text_job

pytestmark = pytest.mark.slow
# Each list holds the lengths of one row's sequences.
LAYOUT = [[9, 2, 3], [4, 8], [5]]


class Recurrent(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 8)
        self.rnn = nn.GRU(8, vocab_size, batch_first=True)

    def forward(self, input_ids):
        return self.rnn(self.embed(input_ids))[0]


def sequences():
    rng = np.random.default_rng(0)
    return [{"input_ids": rng.integers(3, 64, length).tolist()} for row in LAYOUT for length in row]


def packed(batch, continues_count=False):
    """Packs a batch of `sequences` into the rows of `LAYOUT`."""
    shape = (len(LAYOUT), max(map(sum, LAYOUT)))
    inputs = {name: np.zeros(shape, np.int64) for name in ("input_ids", "position_ids")}
    inputs["shift_labels"] = np.full(shape, -100)
    sources = iter(np.argsort(batch.tags["index"]))
    for row, lengths in enumerate(LAYOUT):
        for start, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
            source = next(sources)
            for name in ("input_ids", "shift_labels"):
                inputs[name][row, start : start + length] = batch.inputs[name][source, :length]
            stop = shape[1] if continues_count else start + length
            inputs["position_ids"][row, start:stop] = np.arange(stop - start)
    mask = inputs["shift_labels"] != -100
    lengths = {f"inputs/{name}": np.array(list(map(sum, LAYOUT))) for name in inputs}
    tags = batch.take(slice(len(LAYOUT))).tags
    return Batch(inputs, {"foundation": mask}, {"foundation": mask.sum(axis=1)}, tags, lengths)


def assert_packing_changes_nothing(tmp_path, task_keys):
    task, model, batch = first_step(text_job(tmp_path, task_keys, sequences()))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = mean_loss(task, model, batch)
    expected_gradients = torch.autograd.grad(expected, parameters)
    for continues_count in (False, True):
        loss = mean_loss(task, model, packed(batch, continues_count))
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected_gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("task", [{}, {"model": f"{__name__}:Recurrent"}])
def test_the_default_model_and_a_recurrent_one(tmp_path, task):
    assert_packing_changes_nothing(tmp_path, task)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("name", "attention"), [("plain", "sdpa"), ("plain", "eager"), ("lora", "sdpa")])
def test_hugging_face_models(tmp_path, kind, name, attention):
    folder = save_model(tmp_path / kind, kind, initializer_range=0.3)
    assert_packing_changes_nothing(tmp_path, factory(getattr(pretrained, name), folder, attn_implementation=attention))


def test_a_mixture_of_experts_with_its_router_loss(tmp_path):
    folder = save_model(tmp_path / "mixtral", "mixtral", initializer_range=0.3, **EXPERTS)
    assert_packing_changes_nothing(tmp_path, {"model": folder, "model_args": ROUTER_LOSS})


def test_rows_from_a_source_without_positions_stay_whole(tmp_path):
    task, model, batch = first_step(text_job(tmp_path, {}, sequences()))
    mixed = replace(
        batch,
        inputs=batch.inputs | {"position_ids": np.zeros((len(batch), 1), np.int64)},
        lengths=batch.lengths | {"inputs/position_ids": np.zeros(len(batch), np.int32)},
    )
    assert mean_loss(task, model, mixed).item() == pytest.approx(mean_loss(task, model, batch).item(), abs=1e-5)


def test_a_nan_stays_in_its_own_row_and_padding_stays_small(tmp_path):
    task, model, batch = first_step(text_job(tmp_path, {"model": f"{__name__}:Recurrent"}, sequences()))
    batch = packed(batch)
    batch.inputs["input_ids"][1, 0] = 1
    model.embed.weight.data[1] = torch.nan
    sizes = []
    model.register_forward_pre_hook(lambda module, inputs: sizes.append(inputs[0].numel()))
    losses = task.losses(model, Samples(batch, torch.device("cpu")))["foundation"]
    assert losses.isnan().any(dim=1).tolist() == [False, True, False]
    assert sum(sizes) <= 1.25 * sum(map(sum, LAYOUT))

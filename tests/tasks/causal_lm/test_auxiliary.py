"""The auxiliary losses equal those of transformers, on the whole batch."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from raytrain_app.config.schema import replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import pretrained, toys
from tests.support.jobs import SGD, lines, run_engine
from tests.support.pretrained import (
    EXPERTS,
    ROUTER_LOSS,
    factory,
    first_step,
    mean_loss,
    model_warnings,
    save_model,
    text_job,
)

pytestmark = pytest.mark.slow
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
KINDS = {
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS,
    "gpt_oss": EXPERTS | {"head_dim": 8},
    "olmoe": SMALL_EXPERTS,
    "qwen2_moe": SMALL_EXPERTS | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": SMALL_EXPERTS | {"moe_intermediate_size": 8, "mlp_only_layers": [0]},
}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("mixtral"), "mixtral", initializer_range=0.3, **EXPERTS)


def ragged_rows(count=6):
    """Returns rows of different lengths, in each of which the first token after the start is not trained on."""
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, 64, rng.integers(3, 12)).tolist() for _ in range(count)]
    return [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in rows]


def transformers_output(model, rows):
    def padded(lists, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), batch_first=True, padding_value=value)

    input_ids = padded([row["input_ids"] for row in rows], 0)
    labels = padded([row["labels"] for row in rows], -100)
    return model(input_ids=input_ids, attention_mask=input_ids != 0, labels=labels)


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_gradient_of_padded_rows_are_those_of_transformers(tmp_path, kind):
    folder = save_model(tmp_path / kind, kind, initializer_range=0.3, **KINDS[kind])
    rows = ragged_rows()
    job = text_job(tmp_path, {"model": folder, "model_args": ROUTER_LOSS}, rows)
    task, model, batch = first_step(job)
    loss = mean_loss(task, model, batch)
    expected = transformers_output(model, rows)
    assert loss.item() == pytest.approx(expected.loss.item(), abs=1e-5)
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(loss, parameters)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.loss, parameters), atol=1e-5, rtol=1e-4)
    without_auxiliary = (expected.loss - expected.aux_loss).item()
    assert mean_loss(task, model, batch, validating=True).item() == pytest.approx(without_auxiliary, abs=1e-5)
    assert model_warnings(job) == []


@pytest.mark.parametrize("name", ["Wrapper", "lora"])
def test_a_wrapped_model_keeps_its_router_loss(tmp_path, mixtral, name):
    rows = ragged_rows()
    job = text_job(tmp_path, factory(getattr(pretrained, name), mixtral, **ROUTER_LOSS), rows)
    task, model, batch = first_step(job)
    expected = transformers_output(pretrained.plain(mixtral, **ROUTER_LOSS), rows).loss.item()
    assert [mean_loss(task, model, batch).item() for _ in range(2)] == pytest.approx([expected] * 2, abs=1e-5)


def test_a_z_loss_is_added(tmp_path):
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4, "attn_layer_indices": [1]}
    folder = save_model(tmp_path / "bamba", "bamba", z_loss_coefficient=0.1, **mamba)
    rows = ragged_rows(count=1)
    job = text_job(tmp_path, {"model": folder}, rows)
    task, model, batch = first_step(job)
    expected = transformers_output(model, rows).loss.item()
    assert mean_loss(task, model, batch).item() == pytest.approx(expected, abs=1e-5)
    assert model_warnings(job) == []


@pytest.mark.parametrize(
    ("model_args", "is_named"),
    [({}, True), ({"router_aux_loss_coef": 0.0}, False), (ROUTER_LOSS | {"router_aux_loss_coef": 0.0}, False)],
)
def test_a_coefficient_without_router_logits_is_named(tmp_path, mixtral, model_args, is_named):
    warnings = model_warnings(text_job(tmp_path, {"model": mixtral, "model_args": model_args}, ragged_rows()))
    assert ["output_router_logits: true" in warning for warning in warnings] == [True] * is_named


def test_a_coefficient_for_which_transformers_has_no_loss_is_named_and_not_trained_on(tmp_path):
    folder = save_model(tmp_path / "llama4", "llama4_text", intermediate_size_mlp=8, head_dim=8, **EXPERTS)
    rows = ragged_rows()
    job = text_job(tmp_path, {"model": folder, "model_args": ROUTER_LOSS}, rows)
    task, model, batch = first_step(job)
    expected = transformers_output(model, rows).loss.item()
    assert mean_loss(task, model, batch).item() == pytest.approx(expected, abs=1e-5)
    (warning,) = model_warnings(job)
    assert "has no such loss" in warning


@pytest.mark.parametrize(("model_args", "count"), [(ROUTER_LOSS, 1), ({}, 0)])
def test_a_released_run_is_told_of_the_router_loss_only_if_it_has_one(tmp_path, mixtral, model_args, count):
    job = text_job(tmp_path, {"model": mixtral, "model_args": model_args}, ragged_rows(), {"train.steps": 1})
    record = pretrained.train_here(job) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 1}))
    warnings = []
    pretrained.train_here(replace_keys(job, {"train.steps": 2}), warnings.append)
    assert ["auxiliary loss" in text for text in warnings if text.startswith("Changed")] == [True] * count


def checkpointed(folder, use_reentrant):
    model = pretrained.plain(folder, **ROUTER_LOSS)
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": use_reentrant})
    return model


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_that_cuts_off_the_router_loss_is_named(tmp_path, mixtral, use_reentrant):
    output = checkpointed(mixtral, use_reentrant).train()(torch.tensor([[1, 5, 6]]))
    assert output.aux_loss.requires_grad != use_reentrant
    task = {"model": f"{__name__}:checkpointed", "model_args": {"folder": mixtral, "use_reentrant": use_reentrant}}
    warnings = model_warnings(text_job(tmp_path, task, ragged_rows()))
    assert ["use_reentrant=False" in warning for warning in warnings] == [True] * use_reentrant


class Cramped(pretrained.Wrapper):
    """Runs out of memory on more than two rows, so the pass that counts the experts' choices fails first."""

    def forward(self, input_ids):
        if self.training and len(input_ids) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(input_ids)


def test_running_out_of_memory_while_counting_is_recovered_from(tmp_path, mixtral):
    rows = ragged_rows(count=8)
    task = {"model": f"{__name__}:Cramped", "model_args": {"folder": mixtral} | ROUTER_LOSS}
    run = pretrained.train_here(text_job(tmp_path, task, rows, {"train.steps": 1, "train.micro_batch_size": 4}))
    expected = transformers_output(pretrained.plain(mixtral, **ROUTER_LOSS), rows).loss.item()
    assert lines(run / "metrics.jsonl")[-1]["train/loss"] == pytest.approx(expected, abs=1e-5)
    assert [incident["kind"] for incident in lines(run / "incidents.jsonl")] == ["oom"]


@pytest.mark.timeout(300)
def test_workers_micro_batches_faults_and_a_resume_leave_the_whole_batchs_loss(tmp_path, mixtral):
    rows = ragged_rows(count=8)
    faults = [{"kind": "oom", "step": 1, "above": 2}, {"kind": "nonfinite_loss", "step": 2, "samples": 1}]
    overrides = SGD | {"train.steps": 2, "train.log_every": 1, "train.ema_decay": None, "guard.faults": faults}
    job = text_job(tmp_path, {"model": mixtral, "model_args": ROUTER_LOSS}, rows, overrides)
    run = tmp_path / "run"
    run_engine(job, run, world_size=2, deadline=240)
    job = replace_keys(job, {"train.steps": 3, "train.micro_batch_size": 3, "guard.faults": []})
    run_engine(job, run, deadline=240)

    (dropped,) = [each["samples"] for each in lines(run / "incidents.jsonl") if each["action"] == "dropped"]
    model = pretrained.plain(mixtral, **ROUTER_LOSS)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for step, batch in enumerate(resolve(job).training_batches(DataShard(), 0), start=1):
        kept = [index for index in batch.tags["index"] if step != 2 or index != dropped[0]["index"]]
        loss = transformers_output(model, [rows[index] for index in kept]).loss
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert [row["train/loss"] for row in lines(run / "metrics.jsonl")] == pytest.approx(losses, abs=1e-5)
    toys.assert_close(load_file(run / "final/model.safetensors"), model.state_dict())

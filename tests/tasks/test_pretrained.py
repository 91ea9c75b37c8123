"""A Hugging Face model, given by its name."""

import json

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.job.resolver import resolve
from tests.support import pretrained, toys
from tests.support.jobs import SGD, run_engine, table_job
from tests.support.language import plain_language_loop, uneven_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
NAME = "distilbert/distilgpt2"
VOCABULARY_SIZE = 50257
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
SETTINGS = SGD | {
    "task": {"use": "causal_lm", "model": NAME, "model_args": NO_DROPOUT},
    "optim.lr": 1e-3,
    "train.steps": 4,
    "train.batch_size": 4,
    "train.ema_decay": None,
    "data.validation": 0,
}


@pytest.fixture(autouse=True)
def require_the_model():
    if not isinstance(try_to_load_from_cache(NAME, "model.safetensors"), str):
        pytest.skip(f"{NAME} is not downloaded: run `make models`")


def test_distilgpt2_on_two_workers_matches_one_process(tmp_path):
    from transformers import AutoModelForCausalLM

    rows = uneven_rows(16, VOCABULARY_SIZE)
    path = tmp_path / "t.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    job = table_job(path, SETTINGS)
    run = tmp_path / "run"
    run_engine(job, run, world_size=2, deadline=480)

    model = AutoModelForCausalLM.from_pretrained(NAME, **NO_DROPOUT)
    pretrained_head = model.lm_head.weight.detach().clone()
    trained = load_file(run / "final/model.safetensors")
    toys.assert_close(trained, plain_language_loop(model, job, rows).state_dict(), 1e-4)
    assert (trained["lm_head.weight"] - pretrained_head).abs().max() > 1e-3

    loaded = raytrain_app.load(run)
    assert loaded.model.lm_head.weight is loaded.model.transformer.wte.weight
    assert loaded.predict(text="The United States of", max_new_tokens=1) == " America"
    too_long = [0] * 1030 + [464, 1578, 1829, 286]
    logits = loaded.model(torch.tensor([too_long[-1024:]])).logits
    assert loaded.predict(input_ids=too_long, max_new_tokens=1) == [int(logits[0, -1].argmax())]


def test_distilgpt2s_tokenizer_and_context_length_apply_to_the_data(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text('{"text": "Hello world"}')
    job = table_job(path, SETTINGS)
    assert resolve(job).mixture.sources[0].store.arrays["input_ids[]"].tolist() == [15496, 995, 50256]
    path.write_text(json.dumps({"input_ids": [0] * 1025}))
    with pytest.raises(raytrain_app.JobError, match="1025 tokens, and the model takes 1024"):
        resolve(job)


def test_a_factory_that_returns_distilgpt2_gets_its_tokenizer_rate_and_loss(tmp_path):
    job = pretrained.text_job(tmp_path, pretrained.factory(pretrained.plain, NAME), [{"text": "Hello world"}])
    resolved = resolve(job)
    assert resolved.config.task["tokenizer"] == NAME
    assert resolved.config.optim.lr == 5e-5
    assert resolved.warnings == []
    assert pretrained.model_warnings(job) == []
    task, model, batch = pretrained.first_step(job)
    input_ids = torch.tensor([[15496, 995, 50256]])
    expected = model(input_ids, labels=input_ids).loss.item()
    assert pretrained.mean_loss(task, model, batch).item() == pytest.approx(expected, abs=1e-5)

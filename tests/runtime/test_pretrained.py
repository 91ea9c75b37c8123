"""A Hugging Face model by name, on real Ray."""

import json

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file

import raytrain_app
from raytrain_app.job.resolver import resolve
from tests.support import toys
from tests.support.commands import Command
from tests.support.jobs import SGD, table_job
from tests.support.language import plain_language_loop, uneven_rows

NAME = "distilbert/distilgpt2"
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
pytestmark = pytest.mark.ray


def test_distilgpt2_on_two_workers_matches_one_process(tmp_path):
    if not isinstance(try_to_load_from_cache(NAME, "model.safetensors"), str):
        pytest.skip(f"{NAME} is not downloaded: run `make models`")
    from transformers import AutoModelForCausalLM

    rows, path = uneven_rows(16, 50257), tmp_path / "t.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "task": {"use": "causal_lm", "model": NAME, "model_args": NO_DROPOUT},
        "optim.lr": 1e-3,
        "run.name": "run",
    }
    settings |= {"train.steps": 4, "train.batch_size": 4, "data.validation": 0, "train.ema_decay": None}
    job = table_job(path, SGD | settings | {"scaling.workers": 2, "scaling.gpu": False})
    with Command.train(tmp_path, job) as command:
        command.ends_with(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, **NO_DROPOUT)
    before = model.lm_head.weight.detach().clone()
    trained = load_file(tmp_path / "runs/run/final/model.safetensors")
    toys.assert_close(trained, plain_language_loop(model, job, rows).state_dict(), 1e-4)
    assert (trained["lm_head.weight"] - before).abs().max() > 1e-3

    loaded = raytrain_app.load(tmp_path / "runs/run")
    assert loaded.model.lm_head.weight is loaded.model.transformer.wte.weight
    assert loaded.predict(text="The United States of", max_new_tokens=1) == " America"
    too_long = [0] * 1030 + [464, 1578, 1829, 286]
    assert loaded.predict(input_ids=too_long, max_new_tokens=1) == [
        int(loaded.model(torch.tensor([too_long[-1024:]])).logits[0, -1].argmax())
    ]

    path.write_text('{"text": "Hello world"}')
    assert resolve(job).mixture.sources[0].store.arrays["input_ids[]"].tolist() == [15496, 995, 50256]
    path.write_text(json.dumps({"input_ids": [0] * 1025}))
    with pytest.raises(raytrain_app.JobError, match="1025 tokens, and the model takes 1024"):
        resolve(job)

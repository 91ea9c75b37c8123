"""A Hugging Face model gets its tokenizer, limits and rate, however it was built."""

import random

import numpy as np
import pytest
import torch

from raytrain_app.config import live
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.support import pretrained
from tests.support.pretrained import WORDS, factory, first_step, mean_loss, model_warnings, save_model, text_job

pytestmark = pytest.mark.slow
# These are the ids of the default row, "w1 w2 w3", and of the end token.
IDS = [7, 8, 9, 2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def stored_ids(resolved):
    return resolved.mixture.sources[0].store.arrays["input_ids[]"].tolist()


def assert_recognised(job, lr=5e-5):
    resolved = resolve(job)
    assert stored_ids(resolved) == IDS
    assert resolved.config.optim.lr == lr
    assert resolved.mixture.layout.vocabulary == len(WORDS)
    assert resolved.warnings == []
    return resolved


@pytest.mark.parametrize("name", ["plain", "lora", "prompt_tuned", "Wrapper", "subclassed", "compiled", "copied"])
def test_a_factorys_model_gets_its_tokenizer_and_rate(tmp_path, folder, name):
    job = text_job(tmp_path, factory(getattr(pretrained, name), folder))
    assert assert_recognised(job).stored_config.task["tokenizer"] == folder
    assert model_warnings(job) == []
    _, model, _ = first_step(job)
    assert not any(module.config.use_cache for module in model.modules() if hasattr(module, "lm_head"))


def test_a_loader_of_transformers_and_a_built_model_are_recognised(tmp_path, folder):
    task = {"model": "transformers:AutoModelForCausalLM.from_pretrained"}
    assert_recognised(text_job(tmp_path, task | {"model_args": {"pretrained_model_name_or_path": folder}}))
    with live.registered({"live:model": pretrained.lora(folder)}):
        assert_recognised(text_job(tmp_path, {"model": "live:model"}))
        (warning,) = resolve(text_job(tmp_path, {"model": "live:model", "model_args": {"r": 1}})).warnings
    assert "task.model_args has no effect" in warning


def test_a_folder_may_have_a_colon_in_its_path(tmp_path):
    assert_recognised(text_job(tmp_path, {"model": save_model(tmp_path / "at-12:30")}))


def test_random_weights_keep_the_rate_for_training_from_scratch(tmp_path, folder):
    assert_recognised(text_job(tmp_path, factory(pretrained.from_config, folder)), lr=2e-3)


def test_looking_at_the_model_draws_no_random_numbers(tmp_path, folder):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    pretrained.lora(folder)
    results = []
    for action in (lambda: None, lambda: resolve(text_job(tmp_path, factory(pretrained.lora, folder)))):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        action()
        results.append(draws())
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["plain", "lora", "prompt_tuned"])
def test_the_loss_is_the_models_own(tmp_path, folder, name):
    task, model, batch = first_step(text_job(tmp_path, factory(getattr(pretrained, name), folder)))
    expected = model(input_ids=torch.tensor([IDS]), labels=torch.tensor([[-100, *IDS[1:]]])).loss
    assert mean_loss(task, model, batch).item() == pytest.approx(expected.item(), abs=1e-5)


def test_rows_beyond_the_context_are_refused_or_named(tmp_path, folder):
    gpt2 = save_model(tmp_path / "gpt2", "gpt2")
    with pytest.raises(JobError, match="30 tokens, and the model takes 29"):
        resolve(text_job(tmp_path, factory(pretrained.prompt_tuned, gpt2), [{"input_ids": [1] * 30}]))
    (warning,) = resolve(text_job(tmp_path, factory(pretrained.plain, folder), [{"input_ids": [1] * 33}])).warnings
    assert "33 tokens, and the model was made for 32" in warning


@pytest.mark.parametrize(
    ("task", "row", "warning_count"),
    [
        ({}, {"text": "some text"}, 1),
        ({"max_length": 4}, {"text": "some text"}, 1),
        ({"tokenizer": "bytes"}, {"text": "some text"}, 0),
        ({}, {"input_ids": [5, 9, 3]}, 0),
    ],
)
def test_text_that_reaches_the_model_as_bytes_is_named(tmp_path, task, row, warning_count):
    warnings = model_warnings(text_job(tmp_path, task | {"model": f"{pretrained.__name__}:unnamed"}, [row]))
    assert ["as UTF-8 bytes" in warning for warning in warnings] == [True] * warning_count


def test_a_folder_without_a_tokenizer_cannot_encode_text(tmp_path):
    with pytest.raises(JobError, match=r"task\.tokenizer: .* holds no tokenizer"):
        resolve(text_job(tmp_path, {"model": save_model(tmp_path / "gpt2", "gpt2", has_tokenizer=False)}))


@pytest.mark.parametrize(
    ("words", "message"),
    [(WORDS, None), ([*WORDS[:4], *WORDS[:3:-1]], "does not fit the model"), ([*WORDS, "new"], "has 65 ids")],
)
def test_a_tokenizer_that_does_not_fit_is_named(tmp_path, folder, words, message):
    tokenizer = pretrained.save_tokenizer(tmp_path / "tokenizer", words)
    warnings = resolve(text_job(tmp_path, {"model": folder, "tokenizer": tokenizer})).warnings
    assert [message in warning for warning in warnings] == ([True] if message else [])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"tokenizer": "bytes"}, "task.tokenizer is bytes"),
        ({"vocab_size": 100}, "task.vocab_size is 100"),
        ({"model_args": {"attention_droput": 0.1}}, "task.model_args.attention_droput has no effect"),
        ({"model_args": {"torch_dtype": "bfloat16"}}, "train.precision"),
        ({"model_args": {"use_cache": True}}, "use_cache has no effect"),
        ({"model_args": {"attention_dropout": 0.1, "attn_implementation": "eager", "local_files_only": True}}, None),
    ],
)
def test_a_setting_without_effect_is_named(tmp_path, folder, task, message):
    warnings = resolve(text_job(tmp_path, task | {"model": folder}, [{"input_ids": IDS}])).warnings
    assert [message in warning for warning in warnings] == ([True] if message else [])


def test_a_misspelling_that_a_configuration_swallows_is_named(tmp_path):
    task = {"model": f"{pretrained.__name__}:unnamed", "model_args": {"num_hiden_layers": 1, "head_dim": 4}}
    (warning,) = resolve(text_job(tmp_path, task)).warnings
    assert "task.model_args.num_hiden_layers has no effect" in warning


@pytest.mark.parametrize("model_args", [{"num_hidden_layers": "two"}, {"trust_remote_code": True}])
def test_an_argument_that_transformers_cannot_take_is_an_error(tmp_path, folder, model_args):
    with pytest.raises(JobError, match=next(iter(model_args))):
        resolve(text_job(tmp_path, {"model": folder, "model_args": model_args}))

"""An export predicts and is scored with the tokenizer that it was trained with."""

import hashlib
import io
import json
import shutil
from unittest import mock

import pytest
import torch

import raytrain_app
from raytrain_app.commands.evaluation import evaluate
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import replace_keys
from raytrain_app.core.contract import SettingDefaults
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.causal_lm import CausalTask
from raytrain_app.telemetry.console import Console
from tests.support import pretrained
from tests.support.jobs import lines
from tests.support.language import write_rows
from tests.support.pretrained import WORDS, factory, save_model, text_job, train_here

pytestmark = pytest.mark.slow
ROWS = [{"text": f"w{number} w2 w3"} for number in range(8)]
ONE_STEP = {"train.steps": 1, "data.validation": 0.25, "train.batch_size": 4}


def evaluated_loss(export):
    evaluate(str(export), {}, None, Console(io.StringIO()))
    return json.loads((export.parent / "eval.json").read_text())["metrics"]["val/loss"]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A model that has learnt one answer, and to talk on after its turn has ended."""
    root = tmp_path_factory.mktemp("chat")
    folder = save_model(root / "at-12:30")
    overrides = {"train.steps": 40, "optim.lr": 0.03, "train.ema_decay": None}
    rows = [{"text": "user w1 <end> assistant w7 w8 <end> user w9"}]
    run = train_here(text_job(root, {"model": folder}, rows, overrides))
    shutil.rmtree(folder)
    return raytrain_app.load(run)


def test_an_export_answers_without_the_models_folder_and_stops_at_the_end_of_its_turn(chatty):
    assert chatty.predict(messages=[{"role": "user", "content": "w1"}]) == "w7 w8"
    assert chatty.predict(text="user w1 <end> assistant") == "w7 w8 <end> user w9"
    assert chatty.predict(input_ids=torch.tensor([4, 7, 3, 5]), max_new_tokens=2) == [13, 14]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [1, 64]}, "token id 64.*0 to 63"),
        ({"input_ids": [-1]}, "token id -1"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "one flat sequence"),
        ({"input_ids": "12"}, "as text"),
        ({"input_ids": 3}, "one flat sequence"),
        ({"input_ids": []}, "not empty"),
        ({"text": ["w1"]}, "a string of text"),
        ({"text": "w1", "messages": []}, "either"),
        ({"messages": "w1"}, "one conversation"),
        ({"text": "w1", "temperature": -1}, "temperature is -1"),
        ({"text": "w1", "max_new_tokens": None}, "max_new_tokens is None"),
        ({"text": "w1", "seed": "a"}, "seed is 'a'"),
        ({"prompt": "w1"}, "no input called prompt"),
    ],
)
def test_a_bad_input_of_predict_is_named(chatty, inputs, message):
    with pytest.raises(JobError, match=message):
        chatty.predict(**inputs)


def test_a_retrained_tokenizer_is_not_used(tmp_path):
    folder = save_model(tmp_path / "llama")
    run = train_here(text_job(tmp_path, factory(pretrained.Wrapper, folder), ROWS, ONE_STEP))
    text = raytrain_app.load(run).predict(text="w1 w2", max_new_tokens=4)
    pretrained.save_tokenizer(folder, [*WORDS[:4], *WORDS[:3:-1]])
    assert raytrain_app.load(run).predict(text="w1 w2", max_new_tokens=4) == text
    assert evaluated_loss(run / "final") == pytest.approx(lines(run / "metrics.jsonl")[-1]["val/loss"], abs=1e-6)
    shutil.rmtree(folder)
    with pytest.raises(JobError, match=r"task\.model"):
        raytrain_app.load(run)


@pytest.mark.parametrize("name", ["lora", "prompt_tuned"])
def test_an_adapters_folder_trains_its_adapter(tmp_path, name):
    base = save_model(tmp_path / "base")
    adapter = getattr(pretrained, name)(base)
    adapter.save_pretrained(tmp_path / "adapter")
    job = text_job(tmp_path, {"model": str(tmp_path / "adapter")}, ROWS, ONE_STEP | {"optim.lr": 0.1})
    assert resolve(job).config.task["tokenizer"] == base
    run = train_here(job)
    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "adapter")
    loaded = raytrain_app.load(run, weights="model")
    weights = loaded.model.state_dict()
    changed = {key for key, parameter in adapter.named_parameters() if not torch.equal(parameter, weights[key])}
    assert changed
    assert changed <= {key for key, parameter in adapter.named_parameters() if parameter.requires_grad}
    assert len(loaded.predict(input_ids=[5] * 40, max_new_tokens=1)) == 1


def released_run(tmp_path, function, rows=ROWS):
    """Returns a job, and its run as format version 1 left it: on bytes, at 2e-3 and with no stored tokenizer."""
    folder = save_model(tmp_path / "llama", vocab_size=300)
    job = text_job(tmp_path, factory(function, folder), rows, ONE_STEP)
    with (
        mock.patch.object(CausalTask, "default_settings", return_value=SettingDefaults()),
        mock.patch.object(CausalTask, "trains_pretrained_weights", return_value=False),
        mock.patch.object(CausalTask, "describe_model", return_value=None),
    ):
        run = train_here(job)
    for file in (run / "run.json", run / "best/meta.json", run / "final/meta.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 1}))
    return replace_keys(job, {"train.steps": 2}), run


@pytest.mark.parametrize("from_stored_config", [False, True])
def test_a_released_run_resumes_with_corrections_and_its_export_keeps_bytes(tmp_path, from_stored_config):
    job, run = released_run(tmp_path, pretrained.plain)
    byte_loss = lines(run / "metrics.jsonl")[-1]["val/loss"]
    assert evaluated_loss(run / "final") == pytest.approx(byte_loss, abs=1e-6)
    loaded = raytrain_app.load(run / "final")
    new_ids = loaded.predict(input_ids=list(b"w1"), max_new_tokens=3)
    text = bytes(each for each in new_ids if each < 256).decode(errors="replace")
    assert loaded.predict(text="w1", max_new_tokens=3) == text
    shutil.copytree(run / "final", run / "earlier")
    (warning,) = resolve(replace_keys(job, {"run.init_from": str(run)})).warnings
    assert "run.init_from was trained with the tokenizer bytes" in warning

    if from_stored_config:
        job = read_job(str(run / "config.yaml"), {"train.steps": 2})
    warnings = []
    train_here(job, warnings.append)
    (rate_warning,) = [text for text in warnings if "optim.lr" in text]
    tokenizer_warning, best_warning = [text for text in warnings if text != rate_warning]
    assert "best/ is chosen afresh" in best_warning
    assert "a tokenizer of its own" in tokenizer_warning
    assert ("written out" in rate_warning) == from_stored_config
    assert read_job(str(run / "config.yaml")).optim.lr == (2e-3 if from_stored_config else 5e-5)
    assert evaluated_loss(run / "earlier") == pytest.approx(byte_loss, abs=1e-6)


def test_a_released_run_on_token_ids_is_not_told_of_the_tokenizer_and_keeps_its_rows(tmp_path):
    rows = [{"input_ids": [1, 5 + number, 2]} for number in range(8)]
    job, _ = released_run(tmp_path, pretrained.plain, rows)
    write_rows(tmp_path / "rows.jsonl", rows[::-1])
    with pytest.raises(JobError, match=r"data\.sources\.0\.content"):
        train_here(job)

    write_rows(tmp_path / "rows.jsonl", rows)
    warnings = []
    train_here(job, warnings.append)
    (warning,) = warnings
    assert "optim.lr" in warning


def test_a_released_run_may_keep_its_bytes_by_name(tmp_path):
    job, _ = released_run(tmp_path, pretrained.plain)
    warnings = []
    train_here(replace_keys(job, {"task": job.task | {"tokenizer": "bytes"}, "optim.lr": 1e-3}), warnings.append)
    (warning,) = warnings
    assert warning.startswith("task.tokenizer is bytes")


def test_a_tokenizer_that_is_retrained_during_the_run_is_not_exported(tmp_path):
    folder = save_model(tmp_path / "llama")
    losses = CausalTask.losses

    def retrain_then_score(task, model, samples):
        if model.training:
            pretrained.save_tokenizer(folder, [*WORDS[:4], *WORDS[:3:-1]])
        return losses(task, model, samples)

    with mock.patch.object(CausalTask, "losses", retrain_then_score):
        run = train_here(text_job(tmp_path, {"model": folder}, ROWS, ONE_STEP))
    assert evaluated_loss(run / "final") == pytest.approx(lines(run / "metrics.jsonl")[-1]["val/loss"], abs=1e-6)


def test_a_released_run_from_random_weights_goes_on_with_bytes(tmp_path):
    job, run = released_run(tmp_path, pretrained.from_config)
    for steps in (2, 3):
        train_here(replace_keys(job, {"train.steps": steps}))
        assert read_job(str(run / "config.yaml")).task["tokenizer"] is None


def test_a_released_run_on_stale_cached_ids_resumes_with_the_tokenizers_own(tmp_path):
    folder = save_model(tmp_path / "llama")
    job = text_job(tmp_path, {"model": folder}, ROWS, ONE_STEP)
    run = train_here(job)
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"format_version": 1}))
    store = resolve(job).mixture.sources[0].store
    # This is the release's key, which has only the name of the tokenizer.
    rows = tmp_path / "rows.jsonl"
    settings = {"tokenizer": folder, "vocabulary": 64, "longest": 32, "truncate": None}
    identity = json.dumps([1, "", settings, [[str(rows), rows.stat().st_size, rows.stat().st_mtime_ns]]])
    (store.location.parent / "index" / hashlib.sha256(identity.encode()).hexdigest()[:32]).write_bytes(
        store.location.name.encode()
    )
    pretrained.save_tokenizer(folder, [*pretrained.WORDS[:6], *reversed(pretrained.WORDS[6:])])

    warnings = []
    train_here(replace_keys(job, {"train.steps": 2}), warnings.append)

    assert "in place of those that were cached" in warnings[0]
    assert lines(run / "metrics.jsonl")[-1]["global_step"] == 2

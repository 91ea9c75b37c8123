"""Runs that the release wrote still open, predict, score, report and resume."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from raytrain_app import JobError
from tests.released import release, support
from tests.released.compare import TOLERANCE, assert_kept, assert_same_result
from tests.released.release import FIXTURES, RUNS, STEPS, STOPPED_AT, TASKS, read_json, read_yaml, recorded
from tests.support.jobs import lines

every_task = pytest.mark.parametrize("task", TASKS)


def checkpoint(run):
    (folder,) = run.glob("checkpoints/step-*")
    return read_json(folder / "state.json")["body"]["values"], load_file(folder / "state.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_interrupted_runs_carry_every_kind_of_state():
    values = {task: checkpoint(FIXTURES / "interrupted" / task)[0] for task in TASKS}
    for each in values.values():
        assert each["state"]["step"] == STOPPED_AT
        assert each["meter"]["norms"], "The window of metrics is open."
    supervised = FIXTURES / "interrupted/supervised"
    assert {name.split("/")[0] for name in checkpoint(supervised)[1]} == {"model", "optimizer", "ema"}
    assert len(values["supervised"]["micro_batch"]) == 2
    assert len(values["supervised"]["state"]["spikes"]) == STOPPED_AT
    assert read_json(supervised / ".progress.json")["restarts"] == 1
    assert {each["kind"] for each in lines(supervised / "incidents.jsonl")} == {"worker_lost", "nonfinite_loss"}
    assert values["diffusion"]["micro_batch"][0]["learnt"] == 4
    first_scale = read_yaml(FIXTURES / "interrupted/causal_lm/config.yaml")["train"]["loss_scale"]
    assert 1 < values["causal_lm"]["state"]["loss_scale"]["value"] < first_scale / 2


@every_task
def test_a_finished_run_predicts_the_same(copy, task):
    answers = release.predictions(copy.root / "finished" / task, task)
    assert_kept(recorded()["predictions"][task], answers, 1e-4)


@pytest.mark.slow
@every_task
def test_a_finished_run_scores_the_same(copy, task):
    assert_kept(recorded()["scores"][task], release.scores(copy, task), max(2e-4, TOLERANCE[task]))


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_the_report_has_the_same_facts(copy, run):
    facts = release.report_facts(copy.root / run)
    assert_kept(recorded()["reports"][run], facts)
    assert facts["status"] == run.split("/")[0]
    assert facts["numbers"][0] == str(STEPS if facts["status"] == "finished" else STOPPED_AT)


@pytest.mark.slow
@every_task
def test_a_finished_run_is_known_to_be_finished(copy, no_ray, task):
    config, overrides = copy.job(f"finished/{task}")
    before = contents(config.parent)
    output = release.raytrain("train", config, *(f"{key}={value}" for key, value in overrides.items()))
    assert f"already finished {STEPS} steps" in " ".join(output.split())
    assert contents(config.parent) == before


@pytest.mark.slow
@every_task
def test_a_new_run_starts_from_a_finished_one(copy, task):
    config, overrides = copy.job(f"finished/{task}")
    overrides |= {"run.name": "new", "run.seed": 1, "run.init_from": str(config.parent)}
    folder = support.train_without_ray(config, overrides | {"train.steps": 1, "optim.lr": 1e-9})
    best = config.parent / "best"
    weights = best / ("model.safetensors" if task == "policy" else "ema.safetensors")
    torch.testing.assert_close(load_file(folder / "final/model.safetensors"), load_file(weights), rtol=0, atol=1e-6)
    assert_kept(read_json(best / "meta.json")["data"], read_json(folder / "final/meta.json")["data"], 1e-6)


def test_an_interrupted_run_refuses_another_job(copy):
    config, overrides = copy.job("interrupted/supervised")
    with pytest.raises(JobError, match=r"run\.seed: was 7, now 8"):
        support.train_without_ray(config, overrides | {"run.seed": 8})


@pytest.mark.slow
@every_task
def test_an_interrupted_run_resumes_to_the_same_result_and_keeps_every_stored_key(copy, task):
    config, overrides = copy.job(f"interrupted/{task}")
    released = copy.root / "finished" / task
    earlier_rows = config.with_name("metrics.jsonl").read_text()
    folder = support.train_without_ray(config, overrides, read_yaml(config)["scaling"]["workers"])
    assert (folder / "metrics.jsonl").read_text().startswith(earlier_rows), "The run began again."
    assert_same_result(released, folder, TOLERANCE[task])

    # It is the driver that scores a policy. The finished policy was stored without its checkpoint.
    was = layout(released)
    if task == "policy":
        del was["eval.json"]
        was |= {name: each for name, each in layout(FIXTURES / "interrupted/policy").items() if "checkpoints" in name}
    for name in ("run.json", "summary.json", "final/meta.json"):
        was[name]["format_version"] = 2
    now = layout(folder)
    # A `best/` is replaced only by a better model.
    is_best_new = read_json(folder / "best/meta.json")["step"] > STOPPED_AT
    was["best/meta.json"]["format_version"] = 2 if is_best_new else 1
    assert now.keys() == was.keys()
    assert_kept(was, now)
    if task != "policy":
        (values, tensors), (released_values, released_tensors) = checkpoint(folder), checkpoint(released)
        torch.testing.assert_close(tensors, released_tensors, rtol=TOLERANCE[task], atol=TOLERANCE[task])
        for part in ("run_id", "state", "guard", "micro_batch"):
            assert_kept(released_values[part], values[part], TOLERANCE[task])


def layout(folder):
    """Each file's JSON keys, or the names, types and shapes of its tensors."""
    readers = {
        ".json": lambda path: keys_of(read_json(path)),
        ".yaml": lambda path: keys_of(read_yaml(path)),
        ".jsonl": lambda path: keys_of(lines(path)),
        ".safetensors": lambda path: sorted(f"{n} {t.dtype} {list(t.shape)}" for n, t in load_file(path).items()),
    }
    files = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if path.parent.name == "checkpoints":
            continue  # These are Ray Train's own files, which a run without Ray does not write.
        name = re.sub(r"step-\d{12}-[0-9a-f]{8}", "step-*", str(path.relative_to(folder)))
        files[name] = readers[path.suffix](path) if path.suffix in readers else None
    return files


def keys_of(value):
    """The value with only its keys left, and its format's version."""
    if isinstance(value, dict):
        return {key: each if key == "format_version" else keys_of(each) for key, each in value.items()}
    return [keys_of(each) for each in value if isinstance(each, dict)] if isinstance(value, list) else {}


@pytest.mark.slow
def test_a_run_whose_data_was_corrected_chooses_its_best_afresh_even_after_a_crash(copy, monkeypatch):
    config, overrides = copy.job("interrupted/causal_lm")
    # No loss can beat this one. The mask makes it a loss on other tokens, as it would be in a run that ignored it.
    (folder,) = config.parent.glob("checkpoints/step-*")
    support.set_best_loss(folder, 1e-9)
    path = copy.root / "data/sentences.jsonl"
    ids = [list(row["text"].encode()) for row in lines(path)]
    rows = [{"input_ids": each, "attention_mask": [1] * (len(each) - 1) + [0]} for each in ids]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    warnings = []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(support, "on_ranks", lambda *_: 1 / 0)
        support.train_without_ray(config, overrides, on_warning=warnings.append)
    assert any(each.startswith("Changed since this run began: sentences.jsonl") for each in warnings)

    run = support.train_without_ray(config, overrides)
    assert read_json(run / "best/meta.json")["step"] > STOPPED_AT

"""Whole fine-tuning jobs against plain loops, through faults, a resume and a change of the worker count."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

import raytrain_app
from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.finetune.support import FAULTY_ROWS, ScaledTableNet, assert_same_trained, plain_table_loop, run_here, trained
from tests.support import datasets, pretrained, toys
from tests.support.jobs import SGD, lines, run_engine, table_job

JOBS = Path(__file__).parents[2] / "jobs"
LORA = {"r": 2, "lora_alpha": 8, "target_modules": "all-linear"}
SETTINGS = SGD | {"data.validation": 0, "train.ema_decay": None}


def frozen_first(model):
    model.first.requires_grad_(False)
    return model


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(**LORA)).get_base_model()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finetune", "prepare"),
    [({"freeze": ["first.*"]}, frozen_first), ({"lora": LORA}, with_adapters)],
    ids=["freeze", "lora"],
)
def test_the_five_faults_and_a_resume_on_two_workers_give_a_plain_loops_weights(tmp_path, finetune, prepare):
    path = datasets.table(tmp_path / "t.parquet", codes=FAULTY_ROWS)
    overrides = SETTINGS | {"finetune": finetune, "task.model": "tests.finetune.support:ScaledTableNet"}
    job = table_job(path, overrides | {"train.steps": 12})
    folder = tmp_path / "run"
    run_here(table_job(path, overrides | {"train.steps": 6}), folder)
    run_engine(job, folder, world_size=2)

    torch.manual_seed(0)
    expected = plain_table_loop(job, prepare(ScaledTableNet()))
    loaded = raytrain_app.load(folder).model
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    dropped = [incident for incident in lines(folder / "incidents.jsonl") if incident["action"] == "dropped"]
    for steps in (range(1, 7), range(7, 13)):
        assert {each["kind"] for each in dropped if each["step"] in steps} == set(toys.KINDS.values())


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_on_a_named_language_model_gives_a_plain_peft_loops_weights(tmp_path, checkpointing):
    model_folder = pretrained.save_model(tmp_path / "model")
    rows = [{"text": " ".join(f"w{row + word}" for word in range(3 + row % 4))} for row in range(8)]
    faults = [{"step": 2, "kind": "oom", "phase": "forward"}, {"step": 3, "kind": "oom", "phase": "backward"}]
    overrides = {"finetune.lora": LORA, "train.gradient_checkpointing": checkpointing, "guard.faults": faults}
    job = pretrained.text_job(tmp_path, {"model": model_folder}, rows, SETTINGS | overrides | {"train.steps": 4})
    run_here(job, tmp_path / "run")

    torch.manual_seed(0)
    expected = with_adapters(transformers.AutoModelForCausalLM.from_pretrained(model_folder)).train()
    optimizer = torch.optim.SGD(trained(expected).values(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        logits = expected(torch.tensor(batch.inputs["input_ids"])).logits
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(batch.inputs["shift_labels"])).backward()
        optimizer.step()
    assert_same_trained(raytrain_app.load(tmp_path / "run").model, expected)
    assert all(parameter.abs().max() > 1e-5 for parameter in trained(expected).values())
    assert len(lines(tmp_path / "run" / "incidents.jsonl")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo", "supervised", "diffusion", "causal_lm"])
def test_each_task_trains_adapters_in_bf16_and_checkpointing_changes_nothing(tmp_path, name):
    overrides = {"run.storage": str(tmp_path), "finetune.lora": LORA, "task.model_args.width": 16}
    overrides |= {"train.steps": 3, "train.batch_size": 4, "train.precision": "bf16", "data.validation": 0}
    if name != "demo":
        overrides["data.sources.0.args.rows"] = 12
    models = []
    for checkpointing in (False, True):
        job = read_job(JOBS / f"{name}.yaml", overrides | {"train.gradient_checkpointing": checkpointing})
        run_here(job, tmp_path / str(checkpointing))
        models.append(raytrain_app.load(tmp_path / str(checkpointing)).model)
    assert_same_trained(*models, tolerance=0)
    assert all(".lora_" in key for key in trained(models[0]))
    assert any(parameter.any() for key, parameter in trained(models[0]).items() if ".lora_B" in key)


@pytest.mark.slow
def test_the_routers_loss_trains_the_same_under_checkpointing(tmp_path):
    folder = pretrained.save_model(tmp_path / "model", "mixtral", **pretrained.EXPERTS, **pretrained.ROUTER_LOSS)
    rows = [{"text": "w1 w2 w3 w4"}, {"text": "w9 w8 w7"}]
    overrides = SETTINGS | {"finetune.freeze": ["*.embed_tokens.*"], "train.steps": 3, "train.micro_batch_size": 1}
    models = []
    for checkpointing in (False, True):
        keys = overrides | {"train.gradient_checkpointing": checkpointing}
        run_here(pretrained.text_job(tmp_path, {"model": folder}, rows, keys), tmp_path / str(checkpointing))
        models.append(raytrain_app.load(tmp_path / str(checkpointing)).model)
    assert_same_trained(*models, tolerance=1e-7)


def test_a_loaded_model_has_the_rounded_base_that_it_was_trained_on(tmp_path):
    finetune = {"freeze": ["first.*"], "frozen_dtype": "bf16"}
    job = table_job(datasets.table(tmp_path / "t.parquet"), SETTINGS | {"finetune": finetune, "train.steps": 4})
    run_here(job, tmp_path / "run")

    torch.manual_seed(0)
    expected = frozen_first(toys.TableNet())
    expected.first.bfloat16().float()
    plain_table_loop(job, expected)
    loaded = raytrain_app.load(tmp_path / "run").model
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)

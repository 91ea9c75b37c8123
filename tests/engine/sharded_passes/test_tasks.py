"""Each built-in task gives under both sharded settings what it gives unsharded, in a run with faults."""

from pathlib import Path

import pytest

from jobs import tiny_pipeline
from raytrain_app.config.jobfile import read_job
from tests.engine.sharded_passes.comparing import SHARDED, assert_same_run, run_under_each_setting
from tests.engine.sharded_passes.models import Peeking
from tests.support import language, pretrained
from tests.support.jobs import SGD, run_engine

JOBS = Path(__file__).parents[3] / "jobs"
NAMES = ["supervised", "diffusion", "causal_lm", "policy", "experts", "lora_bf16", "text_to_image"]
COMMON = SGD | {
    "optim.clip_norm": 0.2,
    "optim.args": {"momentum": 0.9},
    "train.steps": 2,
    "train.epochs": None,
    "train.batch_size": 6,
    "train.log_every": 1,
    "train.validate_every": 1,
    "train.ema_decay": 0.9,
    "ofu.peak_tflops": 1,
    "guard.warn_drop_rate": None,
    "guard.faults": [
        {"kind": "nonfinite_grad", "step": 1, "rank": 0},
        {"kind": "oom", "step": 2, "rank": 1, "phase": "backward"},
        {"kind": "oom", "step": 2, "rank": 1, "phase": "validation"},
    ],
}
pytestmark = pytest.mark.slow


def make_jobs(folder):
    def shipped(name, keys):
        return read_job(JOBS / f"{name}.yaml", COMMON | {"data.cache": str(folder / "cache")} | keys)

    def language_job(model, keys):
        rows = [{"text": " ".join(f"w{row * word % 50}" for word in range(3 + row % 7))} for row in range(30)]
        return pretrained.text_job(folder, {"model": model}, rows, COMMON | {"data.validation": 0.2} | keys)

    narrow = {"data.sources.0.args.rows": 40, "data.validation": 0.15, "task.model_args.width": 16}
    checkpointing = {"train.gradient_checkpointing": True}
    experts = pretrained.save_model(folder / "experts", "mixtral", **pretrained.EXPERTS, **pretrained.ROUTER_LOSS)
    llama = pretrained.save_model(folder / "llama", tie_word_embeddings=True)
    tiny_pipeline.build_pipeline().save_pretrained(folder / "pipeline")
    return {
        "supervised": shipped("supervised", narrow | {"finetune.freeze": ["encode.*", "trunk.0.layers.1.*"]}),
        "diffusion": shipped("diffusion", narrow),
        "causal_lm": shipped("causal_lm", narrow | checkpointing),
        # A rank's three rows seldom come from all three robots.
        "policy": shipped("demo", {"task.model_args.width": 16, "data.validation": 0.001} | checkpointing),
        "experts": language_job(experts, {}),
        "lora_bf16": language_job(
            llama,
            {"finetune.lora": {"r": 2, "target_modules": "all-linear"}, "train.precision": "bf16"} | checkpointing,
        ),
        "text_to_image": shipped(
            "diffusion_lora",
            {
                "task.model": str(folder / "pipeline"),
                "data.sources.0.args": {"rows": 14, "size": 16},
                "data.image_size": None,
                "data.validation": 0.15,
                "train.validate_every": 2,
            },
        ),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All jobs share one pair of processes, since importing transformers and diffusers takes longer than they do."""
    folder = tmp_path_factory.mktemp("tasks")
    return run_under_each_setting(make_jobs(folder), folder)


@pytest.mark.parametrize("shard", SHARDED)
@pytest.mark.parametrize("name", NAMES)
def test_a_task_gives_what_it_gives_unsharded(runs, name, shard):
    expected = runs[name, "none"]
    assert {action for _, _, action, _ in expected.incidents} == {"dropped", "retried"}
    assert all(expected.flops_by_rank)
    assert "val/loss" in expected.metrics[-1]
    assert any(key.startswith("ema/") for key in expected.exports["best"])
    assert bool(expected.pictures) == (name in ("diffusion", "text_to_image"))
    assert runs[name, shard].sharded_fraction == (shard == "full")

    assert_same_run(runs[name, shard], expected)


def test_a_sharded_model_that_sees_the_future_behind_zeros_is_refused(tmp_path):
    rows = language.write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(row, row + 12))} for row in range(4)])
    model = f"{Peeking.__module__}:Peeking"
    job = language.text_job(rows, {"scaling.shard": "full", "scaling.blocks": ["mix"]}, model=model, model_args={})
    for result in run_engine(job, tmp_path / "run", world_size=2, may_fail=True):
        assert "task.model sees the future" in result.message

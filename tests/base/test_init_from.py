"""`run.init_from` between plain, frozen and LoRA runs starts from the earlier run's function."""

import shutil
from itertools import product

import pytest
import torch

import raytrain_app
from raytrain_app import JobError
from raytrain_app.config.schema import replace_keys
from tests.base.support import (
    checkpoint_of,
    folder_of,
    from_file,
    loaded_outputs,
    make_job,
    meta_of,
    model_keys,
    outputs,
    save_trunk,
    saved_names,
    start,
    train,
    unseeded,
)
from tests.support import toys

KINDS = {
    "plain": {},
    "frozen": {"freeze": ["first.*"]},
    "lora": {"lora": {"r": 2, "target_modules": ["first"], "modules_to_save": ["second"]}},
    "dora": {"lora": {"r": 3, "target_modules": ["first", "second"], "use_dora": True}},
}


@pytest.fixture(scope="module")
def earlier(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("earlier")
    is_file = request.param == "file"
    model = model_keys(from_file, path=save_trunk(root / "trunk.pt")) if is_file else model_keys(unseeded)
    for kind, finetune in KINDS.items():
        train(make_job(root, kind, model=model, finetune=finetune))
    return root / "runs", model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("earlier", "old_kind", "new_kind"),
    [
        *(("file", old, new) for old, new in product(("plain", "frozen", "lora"), repeat=2)),
        ("file", "plain", "dora"),
        ("unseeded", "frozen", "plain"),
        ("unseeded", "lora", "lora"),
        ("unseeded", "dora", "lora"),
    ],
    indirect=["earlier"],
)
def test_a_run_starts_from_any_kind_and_then_needs_it_no_more(earlier, tmp_path, old_kind, new_kind):
    runs, model = earlier
    old = shutil.copytree(runs / old_kind, tmp_path / "old")
    job = make_job(tmp_path, model=model, finetune=KINDS[new_kind], run__init_from=str(old), run__seed=5)
    checkpoint = checkpoint_of(old, 2)
    from_checkpoint = start(replace_keys(job, {"run.name": "other", "run.init_from": str(checkpoint)}))
    torch.testing.assert_close(outputs(from_checkpoint.state.model), loaded_outputs(checkpoint))
    trainer = start(job)
    torch.testing.assert_close(outputs(trainer.state.model), loaded_outputs(old))
    for each in (trainer, from_checkpoint):
        assert "New layers: none. Left out: none." in each.start_message
    assert ("merged" in trainer.start_message) == ("lora" in KINDS[old_kind] and old_kind != new_kind)

    fresh = start(make_job(tmp_path, "fresh", model=model, finetune=KINDS[new_kind]))
    assert trainer.replica.buffers.trained_names == fresh.replica.buffers.trained_names
    assert trainer.run()
    shutil.rmtree(old)
    expected = outputs(trainer.state.model)
    assert torch.equal(loaded_outputs(folder_of(job) / "final", weights="model"), expected)
    assert torch.equal(outputs(start(replace_keys(job, {"run.init_from": None})).state.model), expected)


def test_only_what_the_earlier_run_has_changed_is_stored(tmp_path):
    model = model_keys(from_file, path=save_trunk(tmp_path / "trunk.pt"))
    train(make_job(tmp_path, "old", model=model, finetune__freeze=["first.weight"]))
    job = make_job(tmp_path, model=model, run__init_from=str(tmp_path / "runs/old"))
    train(job)
    assert saved_names(folder_of(job) / "base") == {"first.bias"}
    assert meta_of(folder_of(job))["base"]["name"] == str(tmp_path / "trunk.pt")


def test_a_run_whose_checkpoints_are_damaged_starts_from_the_earlier_run_again(tmp_path):
    train(make_job(tmp_path, "old", model=model_keys(unseeded), finetune={}))
    job = make_job(tmp_path, model=model_keys(unseeded), run__init_from=str(tmp_path / "runs/old"))
    expected = outputs(train(job).state.model)
    shutil.rmtree(folder_of(job) / "final")
    for file in folder_of(job).glob("checkpoints/*/state.safetensors"):
        file.write_bytes(b"")

    assert torch.equal(outputs(train(job).state.model), expected)
    assert torch.equal(loaded_outputs(folder_of(job) / "final", weights="model"), expected)


def test_a_model_without_the_earlier_runs_pretrained_weights_is_refused(tmp_path):
    train(make_job(tmp_path, "old", model=model_keys(from_file, path=save_trunk(tmp_path / "trunk.pt"))))
    with pytest.raises(JobError, match=r"run\.init_from: The base model has changed.*no pretrained weights"):
        start(make_job(tmp_path, finetune={}, run__init_from=str(tmp_path / "runs/old")))
    assert raytrain_app.load(tmp_path / "runs/old").meta["finetune"]["freeze"] == ["first.*"]


class Tied(toys.TableNet):
    def __init__(self):
        super().__init__()
        self.twin = torch.nn.Linear(4, 8, bias=False)
        self.twin.weight = self.first.weight

    def forward(self, x):
        return super().forward(x) + self.twin(x[:, 1:])[:, :2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "lora", [{"target_modules": ["twin"]}, {"target_modules": ["second"], "modules_to_save": ["twin"]}]
)
def test_adapters_that_would_part_tied_weights_are_not_merged(tmp_path, lora):
    train(make_job(tmp_path, "old", model=model_keys(Tied), finetune={"lora": lora}))
    with pytest.raises(JobError, match="cannot be merged into this model, because twin"):
        start(make_job(tmp_path, model=model_keys(Tied), run__init_from=str(tmp_path / "runs/old")))

"""`finetune.freeze`, and the warning for frozen weights in a job without it."""

import pytest
import torch
from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.finetune import notes
from raytrain_app.job.resolver import resolve
from tests.finetune.support import build, trained, warnings_in
from tests.support import datasets, toys
from tests.support.jobs import table_job
from tests.support.probing import FunctionTask, train


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 3), "middle": nn.Linear(3, 3), "head": nn.Linear(3, 4, bias=False)})
    model["head"].weight = model["embed"].weight
    return model


def test_either_name_of_a_tied_weight_freezes_it_and_the_other_is_named():
    built = build(tied, finetune={"freeze": ["head.*"]})
    assert list(trained(built.model)) == ["middle.weight", "middle.bias"]
    assert "also freezes embed.weight (tied to head.weight)" in warnings_in(built)[0]
    assert not build(tied, finetune={"freeze": ["head.*", "embed.*"]}).notes
    with pytest.raises(JobError, match=r"leaves no parameter to train.*head.weight \(tied to embed.weight\)"):
        build(tied, finetune={"freeze": ["embed.*", "middle.*"]})


@pytest.mark.parametrize(
    ("patterns", "words"), [(["second.*", "frist.*"], r"'frist.\*' matches no.*first.weight"), (["*"], "no parameter")]
)
def test_wrong_patterns_are_refused_when_the_job_is_resolved(tmp_path, patterns, words):
    with pytest.raises(JobError, match=f"finetune.freeze.*{words}"):
        resolve(table_job(datasets.table(tmp_path / "t.parquet"), {"finetune.freeze": patterns}))


@pytest.mark.parametrize("arrives_training", [False, True])
def test_a_frozen_part_keeps_the_mode_that_its_factory_gave_it(arrives_training):
    def factory():
        backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        return nn.Sequential(backbone, nn.Linear(8, 5)).train(arrives_training)

    run = train(FunctionTask(factory), finetune={"freeze": ["0.*"]})
    backbone, head = run.model
    assert head.training
    assert [layer.training for layer in backbone] == [arrives_training] * 3
    assert backbone[1].num_batches_tracked == (3 if arrives_training else 0)


def test_large_frozen_weights_without_the_keys_get_a_pattern_that_works(monkeypatch):
    def factory():
        model = toys.TableNet()
        model.first.requires_grad_(False)
        return model

    assert not build(factory).notes
    monkeypatch.setattr(notes, "_LARGE_FROZEN_BYTES", 100)
    (warning,) = warnings_in(build(factory))
    assert 'finetune.freeze: ["first.*"]' in warning
    assert not build(factory, finetune={"freeze": ["first.*"]}).notes


def test_resolving_a_job_leaves_a_module_that_its_factory_shares_unchanged(tmp_path):
    overrides = {"task.model": f"{__name__}:shared", "finetune.freeze": ["first.*"]}
    resolve(table_job(datasets.table(tmp_path / "t.parquet"), overrides))
    assert SHARED.first.weight.requires_grad
    assert SHARED.first.weight.device == torch.device("cpu")


SHARED = toys.TableNet()


def shared():
    return SHARED

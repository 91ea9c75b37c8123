"""Which group and which optimiser each parameter gets."""

import pytest
from torch import nn

from raytrain_app.config.finetune import Finetune
from raytrain_app.config.optim import Optim
from raytrain_app.engine.optim.groups import group_parameters
from raytrain_app.errors import JobError
from raytrain_app.finetune.adapt import adapt
from raytrain_app.models.transformer import Transformer


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.hidden = nn.Linear(4, 4)
        self.out = nn.Linear(4, 6)
        self.out.weight = self.embed.weight


def names_by_group(model, **optim):
    groups = group_parameters(model, Optim(**optim)).groups
    return {(group.position, group.optimizer): list(group.parameters) for group in groups}


def notes(model, **optim):
    return [note.text for note in group_parameters(model, Optim(**optim)).notes]


def test_the_first_match_wins_and_a_tied_weight_matches_by_either_name():
    groups = [{"match": "out.*"}, {"match": ["*.bias", "embed.*"]}]

    assert names_by_group(Tied(), groups=groups) == {
        (0, "adamw"): ["embed.weight", "out.bias"],
        (1, "adamw"): ["hidden.bias"],
        (None, "adamw"): ["hidden.weight"],
    }
    (note,) = notes(Tied(), groups=groups)
    assert "optim.groups.1.match: 'embed.*' has no effect" in note
    assert "already in optim.groups.0" in note


def test_a_pattern_that_matches_nothing_shows_near_names():
    with pytest.raises(JobError, match=r"optim\.groups\.0\.match: 'hiden\.\*' .* nearest names are: hidden\."):
        names_by_group(Tied(), groups=[{"match": "hiden.*"}])


def test_a_job_in_which_every_rate_is_zero_is_refused():
    with pytest.raises(JobError, match="nothing would be learnt"):
        names_by_group(Tied(), groups=[{"match": "*", "lr": 0}])


@pytest.mark.slow
def test_under_lora_the_adapters_are_grouped_and_frozen_weights_are_reported():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    adapt(model, Finetune(lora={"r": 2, "target_modules": ["0", "1"]}))
    optim = {"name": "muon", "groups": [{"match": "*.lora_B.*", "lr": 0.1}, {"match": "*.bias"}]}

    assert names_by_group(model, **optim) == {
        (0, "muon"): ["0.lora_B.default.weight"],
        (0, "adamw"): ["1.lora_B.default.weight"],
        (None, "muon"): ["0.lora_A.default.weight"],
        (None, "adamw"): ["1.lora_A.default.weight"],
    }
    (note,) = notes(model, **optim)
    assert "matches only frozen parameters: 0.base_layer.bias" in note


def test_muon_gets_the_hidden_matrices():
    assert names_by_group(Tied(), name="muon")[None, "muon"] == ["hidden.weight"]
    assert names_by_group(Transformer(10, width=8, depth=1, heads=2), name="muon")[None, "muon"] == [
        "layers.0.project.weight",
        "layers.0.merge.weight",
        "layers.1.layers.1.weight",
        "layers.1.layers.3.weight",
    ]


def test_a_group_overrides_which_parameters_muon_gets():
    groups = [{"match": "out.*", "optimizer": "muon"}, {"match": "hidden.*", "optimizer": "adamw", "momentum": 0.5}]

    assert names_by_group(Tied(), name="muon", groups=groups) == {
        (0, "muon"): ["embed.weight"],
        (0, "adamw"): ["out.bias"],
        (1, "adamw"): ["hidden.weight", "hidden.bias"],
    }
    (note,) = notes(Tied(), name="muon", groups=groups)
    assert note.startswith("optim.groups.1.momentum has no effect")


def test_muon_without_a_hidden_matrix_is_reported():
    (note,) = notes(nn.Sequential(nn.Linear(4, 4)), name="muon")
    assert "AdamW updates them all" in note

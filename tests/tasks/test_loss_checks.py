"""The checks of a user's loss: those that are refused, those that are doubted, and those that pass in silence."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from raytrain_app.errors import JobError
from raytrain_app.tasks.loss_checks import activation_notes, loss_notes
from raytrain_app.tasks.losses import UserLoss

CLASS_WEIGHTS = torch.tensor([1.0, 5, 2, 9])


def random_pair(seed, *shape):
    return torch.randn(2, 8, *shape, generator=torch.Generator().manual_seed(seed))


def notes_of(function, prediction, target):
    return [note.text for note in loss_notes(UserLoss(function, "task.loss"), prediction, target)]


def info_nce(prediction, target):
    logits = functional.normalize(prediction, dim=1) @ functional.normalize(target, dim=1).T / 0.1
    return functional.cross_entropy(logits, torch.arange(len(logits)))


def triplet(prediction, target):
    return functional.triplet_margin_loss(prediction, target, target.roll(1, dims=0))


def correlation(prediction, target):
    return 1 - functional.cosine_similarity(prediction - prediction.mean(0), target - target.mean(0), dim=0).mean()


def normalised_by_the_batch(prediction, target):
    return ((prediction - target).square().mean(0) / target.var(0, correction=0)).mean()


def plus_mse(function):
    return lambda prediction, target: functional.mse_loss(prediction, target) + function(prediction, target)


def rmse(prediction, target):
    return (prediction - target).square().mean().sqrt()


def dice(prediction, target):
    probabilities = prediction.sigmoid()
    return 1 - (2 * (probabilities * target).sum() + 1) / (probabilities.sum() + target.sum() + 1)


def dice_and_cross_entropy(prediction, target):
    return dice(prediction, target) + functional.binary_cross_entropy_with_logits(prediction, target)


COMPARING = [info_nce, triplet, correlation, normalised_by_the_batch]


@pytest.mark.parametrize("function", [*COMPARING, *map(plus_mse, COMPARING)])
def test_a_loss_that_compares_samples_is_refused(function):
    for seed in range(5):
        with pytest.raises(JobError, match=r"task\.loss compares samples"):
            notes_of(function, *random_pair(seed, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda prediction, target: functional.mse_loss(prediction, target),
        lambda prediction, target: (prediction - target).abs().sum(),
        lambda prediction, target: (prediction - target).norm(),
        lambda prediction, target: (prediction - target).abs().max(),
        lambda prediction, target: 1 - functional.cosine_similarity(prediction, target).mean(),
        lambda prediction, target: -10 * functional.mse_loss(prediction, target).log10(),
        nn.BCEWithLogitsLoss(),
        rmse,
        dice,
        dice_and_cross_entropy,
    ],
)
def test_a_loss_that_sums_or_pools_passes_in_silence(function):
    for seed in range(5):
        prediction, target = random_pair(seed, 1, 4, 4)
        assert not notes_of(function, prediction, (target > 0.5).float())


def test_class_weights_pass_unless_a_call_for_each_sample_cancels_them():
    scores, other = random_pair(0, 4)
    labels = other.argmax(dim=1)
    weighted = partial(functional.cross_entropy, weight=CLASS_WEIGHTS)
    assert not notes_of(nn.CrossEntropyLoss(CLASS_WEIGHTS), scores, labels)
    assert not notes_of(weighted, scores, labels)
    (warning,) = notes_of(lambda prediction, target: weighted(prediction, target), scores, labels)
    assert 'reduction="none"' in warning


def test_the_rmse_of_single_numbers_is_doubted_because_it_becomes_the_absolute_error():
    (warning,) = notes_of(rmse, *random_pair(0, 1))
    assert "each sample alone" in warning


def test_a_broadcast_against_an_integer_target_is_refused():
    prediction, _ = random_pair(0, 1)
    counts = torch.arange(24).reshape(8, 3)
    with pytest.raises(JobError, match=r"broadcasts a prediction of shape \[8, 1\]"):
        notes_of(lambda prediction, target: (prediction - target).abs().mean(), prediction, counts)


@pytest.mark.parametrize(
    ("activation", "function", "words"),
    [
        (nn.Softmax(dim=1), nn.CrossEntropyLoss(), "ends in a softmax"),
        (nn.Sigmoid(), nn.BCEWithLogitsLoss(), "ends in a sigmoid"),
        (nn.Identity(), nn.NLLLoss(), "expects log-probabilities"),
        (nn.Identity(), nn.CrossEntropyLoss(), None),
        (nn.LogSoftmax(dim=1), nn.CrossEntropyLoss(), None),
        (nn.LogSoftmax(dim=1), nn.NLLLoss(), None),
        (nn.Sigmoid(), nn.BCELoss(), None),
    ],
)
def test_the_last_activation_must_suit_the_loss(activation, function, words):
    scores, other = random_pair(0, 4)
    is_binary = isinstance(function, nn.BCELoss | nn.BCEWithLogitsLoss)
    target = (other > 0).float() if is_binary else other.argmax(dim=1)
    notes = activation_notes(UserLoss(function, "task.loss"), lambda: activation(scores), target)
    assert [words in note.text for note in notes] == [True] * bool(words)


def test_a_loss_with_noise_of_its_own_passes():
    def jittered(prediction, target):
        return functional.mse_loss(prediction + torch.randn_like(prediction), target)

    for seed in range(5):
        assert not notes_of(jittered, *random_pair(seed, 2))


def test_a_norm_passes_although_every_sample_starts_with_the_same_error():
    assert not notes_of(torch.dist, torch.zeros(8, 8), torch.eye(8))

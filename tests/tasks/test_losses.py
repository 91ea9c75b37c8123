"""Compares the built-in losses and users' own with torch's reductions."""

import pytest
import torch
from torch.nn import functional

from raytrain_app.errors import JobError
from raytrain_app.tasks.losses import UserLoss, find_loss

PREDICTION, TARGET = 3 * torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 3, 1, 1, 2, 0])


def l1_per_element(prediction, target):
    return (prediction - target).abs()


def l1_per_sample(prediction, target):
    return (prediction - target).abs().mean(dim=1)


def l1_that_branches(prediction, target):
    """Returns a mean over the batch. It branches on a value, so `vmap` cannot run it."""
    if prediction.sum() < 1e9:
        return (prediction - target).abs().mean()
    return None


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("MSE", functional.mse_loss),
        ("l2", functional.mse_loss),
        ("SmoothL1", functional.smooth_l1_loss),
        ("huber", functional.huber_loss),
        ("torch.nn:L1Loss", functional.l1_loss),
        (f"{__name__}:l1_per_element", functional.l1_loss),
        (f"{__name__}:l1_per_sample", functional.l1_loss),
        (f"{__name__}:l1_that_branches", functional.l1_loss),
    ],
)
def test_every_loss_gives_each_samples_own_mean(name, reference):
    values = find_loss(name, "task.loss")(PREDICTION, TARGET)
    assert values.shape == TARGET.shape
    expected = [reference(prediction, target) for prediction, target in zip(PREDICTION, TARGET, strict=True)]
    torch.testing.assert_close(values.mean(dim=1), torch.stack(expected))


def test_a_classification_loss_gives_a_value_for_each_label():
    values = find_loss("torch.nn:CrossEntropyLoss", "task.loss")(PREDICTION, CLASSES)
    torch.testing.assert_close(values, functional.cross_entropy(PREDICTION, CLASSES, reduction="none"))


@pytest.mark.parametrize("name", ["mse", "torch.nn:MSELoss"])
def test_a_shape_mismatch_is_never_a_broadcast(name):
    with pytest.raises(JobError, match=r"\[6, 1\].*\[6\]"):
        find_loss(name, "task.loss")(PREDICTION[:, :1], TARGET[:, 0])


@pytest.mark.parametrize("name", ["torch.nn:L1Loss", f"{__name__}:l1_per_sample", f"{__name__}:l1_that_branches"])
def test_masked_elements_have_no_part_in_a_mean(name):
    unmasked_counts = torch.tensor([0, 1, 2, 3, 4, 1])
    mask = torch.arange(4) < unmasked_counts[:, None]
    prediction = PREDICTION.clone().requires_grad_()
    values = find_loss(name, "task.loss")(prediction, TARGET, mask)
    total = values[mask].sum()
    total.backward()
    torch.testing.assert_close(total, (PREDICTION - TARGET).abs()[mask].sum())
    assert not prediction.grad[~mask].any()


def test_class_weights_and_the_ignored_class_are_kept():
    torch_loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3, 4]), ignore_index=2)
    user_loss = UserLoss(torch_loss, "task.loss")
    # torch divides by the summed weights of the labels that it does not ignore.
    total_weight = 1 + 4 + 2 + 2 + 1
    torch.testing.assert_close(user_loss(PREDICTION, CLASSES).sum() / total_weight, torch_loss(PREDICTION, CLASSES))
    assert user_loss.ignore_index == 2
    assert torch_loss.reduction == "mean"

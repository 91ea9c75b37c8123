"""Compares `count_loss_tokens` with counts that are small enough to check by eye."""

import numpy as np
import pytest
import torch

from raytrain_app import count_loss_tokens

LABELS = torch.tensor([[5, -100, 7, 8], [1, 2, -100, -100]])
MASK = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]], dtype=torch.bool)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"labels": LABELS}, 3),
        ({"labels": LABELS.tolist(), "loss_mask": MASK.numpy()}, 2),
        ({"labels": LABELS[:1], "shift_labels": LABELS}, 5),
        ({"shift_labels": LABELS, "loss_mask": MASK.bfloat16()}, 3),
        ({"labels": LABELS, "padding_flag": True}, 0),
        ({"labels": LABELS, "padding_flag": torch.tensor(False), "shift_labels": None}, 3),
        ({"actions": np.zeros(3)}, 0),
        ([], 0),
    ],
)
def test_foundation_tokens_follow_the_labels_the_mask_and_the_padding_flag(batch, count):
    assert count_loss_tokens(batch) == {"foundation_tokens": count, "image_decoder_tokens": 0}


def test_every_kind_is_summed_over_nested_batches():
    batch = {"labels": LABELS, "image_output_mask": MASK, "soft_labels_labels": LABELS, "image_decoder_labels": LABELS}
    counts = count_loss_tokens([batch, (batch, [batch | {"foundation_labels": LABELS}])])
    assert counts == {"foundation_tokens": 3 * 3 + 5, "image_decoder_tokens": 3 * (6 + 5), "soft_labels_tokens": 15}


def test_a_mask_of_another_shape_and_a_bare_tensor_are_refused():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(2, 4\)"):
        count_loss_tokens({"labels": LABELS, "loss_mask": MASK[:, 1:]})
    with pytest.raises(TypeError, match="not Tensor"):
        count_loss_tokens([LABELS])

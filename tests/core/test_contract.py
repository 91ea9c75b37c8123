"""Tests the noise that a task draws for its samples."""

import numpy as np
import torch

from raytrain_app.core.contract import Noise
from raytrain_app.utils.hashing import keyed_hash

CPU = torch.device("cpu")


def test_noise_is_standard_normal_and_belongs_to_the_sample():
    keys = keyed_hash(np.arange(400))
    noise = Noise(keys, CPU)
    first_draw = noise.normal(500)
    second_draw = noise.normal(500)
    assert torch.equal(Noise(keys[7:9], CPU).normal(500), first_draw[7:9])

    ordered = first_draw.flatten().sort().values
    empirical_cdf = torch.linspace(0, 1, len(ordered))
    kolmogorov_smirnov_distance = (torch.special.ndtr(ordered) - empirical_cdf).abs().max()
    assert kolmogorov_smirnov_distance < 0.004

    # There is no correlation between two draws, between neighbouring samples, or between neighbouring elements.
    assert abs((first_draw * second_draw).mean()) < 0.01
    assert abs((first_draw[1:] * first_draw[:-1]).mean()) < 0.01
    assert abs((first_draw[:, 1:] * first_draw[:, :-1]).mean()) < 0.01

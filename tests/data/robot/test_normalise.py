"""Normalisation of the dimensions that real datasets have."""

import numpy as np
import pytest

from raytrain_app.data.robot.normalise import fit

HEALTHY = np.random.default_rng(0).normal(3, 2, (5000, 1)).astype(np.float32)


@pytest.mark.parametrize("value", [0.0, 1.7, 4096.3, np.nan])
def test_a_constant_dimension_is_restored_exactly_and_a_later_value_stays_moderate(value):
    result = fit(np.full((50, 1), value, np.float32))
    raw = np.nan_to_num(np.float32([[value], [value + 0.5]]))
    assert (result.normaliser.constant, result.normaliser.scale) == ([0], [1.0])
    assert np.abs(result.normaliser.normalise(raw)).max() <= 0.51
    np.testing.assert_allclose(result.normaliser.restore(result.normaliser.normalise(raw)), raw[[0, 0]])


@pytest.mark.parametrize(("glitch", "count"), [(3e38, 1), (-999, 3), (99999, 60), (np.nan, 500), (np.inf, 1)])
def test_glitches_do_not_move_the_statistics(glitch, count):
    values = HEALTHY.copy()
    values[:count] = glitch
    normaliser = fit(values).normaliser
    np.testing.assert_allclose(
        [normaliser.mean, normaliser.scale], [[HEALTHY[count:].mean()], [HEALTHY[count:].std()]], 1e-4
    )
    first = normaliser.normalise(values[:1]).item()
    assert abs(first) == 10 if np.isfinite(glitch) else not np.isfinite(first)  # left for the guard to name


def test_the_rare_moves_of_an_idle_dimension_survive():
    values = np.zeros((5000, 1), np.float32)
    values[:2] = 1
    normaliser = fit(values).normaliser
    assert np.abs(normaliser.normalise(values)).max() <= 10
    np.testing.assert_allclose(normaliser.restore(normaliser.normalise(values)), values, atol=1e-5)

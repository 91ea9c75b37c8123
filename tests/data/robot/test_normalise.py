"""Normalisation of the kinds of dimension that real datasets have."""

import numpy as np
import pytest

from raytrain_app.data.robot.normalise import fit

HEALTHY = np.random.default_rng(0).normal(3, 2, (5000, 1)).astype(np.float32)


@pytest.mark.parametrize("value", [0.0, 1.7, 4096.3, np.nan])
def test_a_constant_dimension_is_restored_exactly_and_a_later_value_stays_moderate(value):
    normaliser = fit(np.full((50, 1), value, np.float32)).normaliser
    raw = np.nan_to_num(np.float32([[value], [value + 0.5]]))
    assert normaliser.constant == [0]
    assert normaliser.scale == [1.0]
    assert np.abs(normaliser.normalise(raw)).max() <= 0.51
    np.testing.assert_allclose(normaliser.restore(normaliser.normalise(raw)), raw[[0, 0]])


@pytest.mark.parametrize(("glitch", "count"), [(3e38, 1), (-999, 3), (99999, 60), (np.nan, 500), (np.inf, 1)])
def test_glitches_do_not_move_the_statistics(glitch, count):
    values = HEALTHY.copy()
    values[:count] = glitch
    normaliser = fit(values).normaliser
    np.testing.assert_allclose(normaliser.mean, [HEALTHY[count:].mean()], rtol=1e-4)
    np.testing.assert_allclose(normaliser.scale, [HEALTHY[count:].std()], rtol=1e-4)
    normalised_glitch = normaliser.normalise(values[:1]).item()
    if np.isfinite(glitch):
        assert abs(normalised_glitch) == 10
    else:
        # A NaN or an infinity is not clipped, so that the guard can name its sample.
        assert not np.isfinite(normalised_glitch)


def test_the_rare_moves_of_an_idle_dimension_survive():
    values = np.zeros((5000, 1), np.float32)
    values[:2] = 1
    normaliser = fit(values).normaliser
    assert np.abs(normaliser.normalise(values)).max() <= 10
    np.testing.assert_allclose(normaliser.restore(normaliser.normalise(values)), values, atol=1e-5)


@pytest.mark.parametrize(("kind", "quantiles"), [("min_max", (0, 1)), ("quantile", (0.01, 0.99))])
def test_ranges_map_to_plus_and_minus_one_and_rare_values_survive(kind, quantiles):
    values = np.random.default_rng(0).gamma(2, size=(5000, 2)).astype(np.float32)
    # The second dimension is almost idle after its first 20 rows.
    values[20:, 1] *= 1e-3
    normaliser = fit(values, kind).normaliser
    normalised = normaliser.normalise(values)
    assert np.quantile(normalised[:, 0], quantiles) == pytest.approx([-1, 1], abs=1e-4)
    np.testing.assert_allclose(normaliser.restore(normalised), values, atol=1e-4)

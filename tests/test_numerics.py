import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sl_tracker.numerics import LeastSquares, evenly_spaced, t_multiplier


@given(st.integers(0, 1000), st.integers(3, 30))
def test_least_squares_agrees_with_scipy(seed, count):
    x, y = np.random.default_rng(seed).normal(size=(2, count))
    line, theirs = LeastSquares(x[:, None], y), stats.linregress(x, y)
    assert [*line.coefficients, line.slope_error()] == pytest.approx(
        [theirs.intercept, theirs.slope, theirs.stderr]
    )
    scatter = line.sum_of_squares / line.freedom
    assert line.prediction_error(np.zeros(1)) ** 2 == pytest.approx(scatter + theirs.intercept_stderr**2)
    assert t_multiplier(line.freedom) == pytest.approx(stats.t.ppf(0.975, count - 2))


def test_a_batch_of_weighted_regressions_equals_each_alone():
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(3, 8, 1)), random.normal(size=8), random.uniform(0.1, 1, 8)
    batch = LeastSquares(x, y, weights)
    for row in range(3):
        assert batch.coefficients[row] == pytest.approx(np.polyfit(x[row, :, 0], y, 1, w=weights**0.5)[::-1])
        alone = LeastSquares(x[row], y, weights).prediction_error(np.ones(1))
        assert batch.prediction_error(np.ones((3, 1)))[row] == pytest.approx(alone)


@given(st.integers(0, 3000), st.integers(2, 600))
def test_thinning_keeps_as_many_as_it_may_and_both_ends(length, most):
    kept = evenly_spaced(length, most).tolist()
    assert len(kept) == min(length, most)
    assert kept[:1] + kept[-1:] == ([0, length - 1] if length else [])

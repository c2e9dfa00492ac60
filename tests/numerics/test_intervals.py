"""Test the documented accuracy of the approximate t quantile."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from stateworth.numerics.intervals import approximate_t_quantile


def test_t_quantile_is_accurate_at_95_percent_level():
    dof = np.array([2, 3, 10, 1e3, 1e12])
    assert_allclose(approximate_t_quantile(1.96, dof), stats.t.ppf(0.975, dof), rtol=0.01)


@pytest.mark.parametrize("z", [1.96, 2.01, 2.58, 3.0, 4.5, 6.0])
def test_t_quantile_is_accurate_with_few_degrees_of_freedom(z):
    dof = np.geomspace(2, 100, 200)
    assert_allclose(approximate_t_quantile(z, dof), stats.t.isf(stats.norm.sf(z), dof), rtol=0.01)

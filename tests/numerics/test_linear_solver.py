import numpy as np
import pytest

from stateworth.numerics.csr import CSRMatrix
from stateworth.numerics.linear_solver import solve_linear_system, solve_linear_systems

# Between them, these chains select every method of the solver.
CHAIN_NAMES = ["random", "random with low discount", "ring", "torus", "ring with hub"]


def make_ring_successors(offsets, state_count):
    return (np.arange(state_count)[:, None] + offsets) % state_count


def make_chain(name, state_count, rng):
    """Return the successors of each state, and the discount."""
    ring = make_ring_successors([-1, 1], state_count)
    leads_to_hub = np.arange(state_count)[:, None] % 500 == 0
    hub_state = 7
    chains = {
        "random": (rng.integers(0, state_count, (state_count, 3)), 0.999),
        "random with low discount": (rng.integers(0, state_count, (state_count, 3)), 0.01),
        "ring": (make_ring_successors([-1, 0, 1], state_count), 0.9999),
        "torus": (make_ring_successors([-1, 1, -40, 40], state_count), 0.9999),
        "ring with hub": (np.where(leads_to_hub, hub_state, ring), 1 - 1e-7),
    }
    return chains[name]


def make_uniform_matrix(successors, discount):
    """Return `discount` times the matrix of a chain that moves to each of `successors` equally often."""
    state_count, successor_count = successors.shape
    indptr = np.arange(state_count + 1) * successor_count
    return CSRMatrix(indptr, successors.ravel(), np.full(successors.size, discount / successor_count))


@pytest.mark.parametrize("column_shape", [(), (1,), (33,)])
@pytest.mark.parametrize("chain_name", CHAIN_NAMES)
@pytest.mark.parametrize("state_count", [50, 1600])
def test_solve_linear_system_recovers_known_solution(state_count, chain_name, column_shape):
    rng = np.random.default_rng(0)
    successors, discount = make_chain(chain_name, state_count, rng)
    expected = rng.normal(size=(state_count, *column_shape)) * 10.0 ** rng.integers(-20, 20, column_shape)
    b = expected - discount * expected[successors].mean(axis=1)

    actual = solve_linear_system(make_uniform_matrix(successors, discount), b)
    assert (abs(actual - expected) <= 1e-13 / (1 - discount) * abs(expected).max(axis=0)).all()


@pytest.mark.parametrize("column_shape", [(), (2,)])
def test_gauss_seidel_extends_active_band(column_shape):
    state_count, discount = 40_000, 0.8
    successors = make_ring_successors([-1, 1, -200, 200], state_count)
    b = np.zeros((state_count, *column_shape))
    b[0] = 1

    x = solve_linear_system(make_uniform_matrix(successors, discount), b)
    residual = b + discount * x[successors].mean(axis=1) - x
    assert abs(residual).max() < 1e-13


def test_solve_linear_system_accepts_empty_rows_and_zero_column():
    state_count = 2000
    single_entry_matrix = CSRMatrix(np.minimum(np.arange(state_count + 1), 1), np.array([5]), np.array([0.5]))
    b = np.column_stack([np.ones(state_count), np.zeros(state_count)])
    expected = [[1.5, 0]] + [[1, 0]] * (state_count - 1)
    assert solve_linear_system(single_entry_matrix, b).tolist() == expected


@pytest.mark.parametrize("state_count", [6, 120])
def test_solve_linear_systems_matches_fixed_point_iteration(state_count):
    rng = np.random.default_rng(0)
    system_count = 40
    successors = rng.integers(0, state_count, (state_count, 2))
    b = rng.normal(size=(system_count, state_count))
    possible_rows = np.array([[1, 0], [0, 1], [0.5, 0.5], [0.5, 0], [0, 0]])
    weights = possible_rows[rng.choice(len(possible_rows), b.shape, p=[0.3, 0.3, 0.2, 0.1, 0.1])]
    expected = b.copy()
    survival_probability = np.ones_like(b)
    for _ in range(3000):
        expected = b + (weights * expected[:, successors]).sum(axis=2)
        survival_probability = (weights * survival_probability[:, successors]).sum(axis=2)
    expected[survival_probability > 1e-12] = np.nan

    indptr = np.arange(state_count + 1) * 2
    actual = solve_linear_systems(indptr, successors.ravel(), weights.reshape(system_count, -1), b)
    assert 0 < np.isnan(actual).mean() < 1
    np.testing.assert_allclose(actual, expected, atol=1e-9)

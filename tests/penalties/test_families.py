"""Tests the properties common to all families, against grid search and skglm."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import skglm.penalties

import jaxreg
from jaxreg import L1, L2, MCP, SCAD, Box, GroupLasso, LogSum, MaxNorm, NonNegative, Orthogonal
from tests.helpers import assert_close, make_cpu_mesh

GROUP = GroupLasso(0.6, axis=0)
FAMILIES = [
    L1(0.7),
    L1(np.array([0.2, 1.5])),
    L2(0.7, center=0.5),
    LogSum(0.7, 0.3),
    LogSum(0.2, 2.0),
    MCP(0.7, 2.5),
    SCAD(0.7, 3.0),
    GROUP,
    GroupLasso(0.6, group_ids=[5, 2], group_weights=[1, 2]),
    NonNegative(),
    Box(-0.5, 1.5),
    MaxNorm(1.2),
    GROUP + L1(0.3) + L2(0.5, center=1.0),
]
SLOW_SUMS = [
    2 * MCP(0.7, 2.5) + L2(0.1),
    SCAD(0.7) + L2(np.array([0.0, 0.3])),
    L1(0.3) + L1(0.2),
    Box(0.25, 2) + L1(0.7) + L2(0.2),
    GROUP + NonNegative() + L1(0.3),
    MaxNorm(1.2) + L1(0.4),
    MaxNorm(1.2) + NonNegative(),
]
FAMILIES += [pytest.param(x, marks=pytest.mark.slow) for x in SLOW_SUMS]


@pytest.mark.parametrize("penalty", FAMILIES, ids=repr)
def test_prox_is_global_minimizer(penalty, x64):
    axis = np.linspace(-4, 4, 321)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    violations, values = jax.jit(jax.vmap(lambda x: (penalty.violation(x), penalty(x))))(grid)
    is_feasible = np.asarray(violations) == 0
    grid, grid_values = grid[is_feasible], np.asarray(values)[is_feasible]
    points = np.random.default_rng(0).uniform(-4, 4, (25, 2))
    points[:3] = [[0, 0], [0, 2], [0.1, -0.1]]
    steps = np.array([0.0, 0.3, 1.0, 2.0, 2.5, 7.0, 1e3])

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def evaluate_prox(point, step):
        x = penalty.prox(point, step)
        return ((x - point) ** 2).sum() / 2 + step * penalty(x), penalty.violation(x)

    scaled_values = steps[:, None] * grid_values
    for point in points:
        objective, violation = map(np.asarray, evaluate_prox(point, steps))
        distances = ((grid[:, 0] - point[0]) ** 2 + (grid[:, 1] - point[1]) ** 2) / 2
        assert np.all(objective <= np.min(distances + scaled_values, 1) + 1e-9)
        assert np.all(violation < 1e-12)


@pytest.mark.parametrize("penalty", FAMILIES, ids=repr)
def test_outputs_finite_at_zero_and_propagate_nan(penalty, strict):
    @jax.jit
    def compute_outputs(w, step):
        jacobians = jax.jacrev(penalty.prox, (0, 1))(w, step)
        return penalty.prox(w, step), penalty(w), jax.grad(penalty)(w), *jacobians

    for step in (0.0, 1.0, 1e6):
        for w in np.float32([[0, 0], [0, 1]]):
            assert all(np.isfinite(x).all() for x in compute_outputs(w, step))
        assert np.isnan(compute_outputs(np.float32([np.nan, 1]), step)[0])[0]


@pytest.mark.parametrize(
    ("penalty", "reference"),
    [
        (LogSum(0.7, 0.3), skglm.penalties.LogSumPenalty(0.7, 0.3)),
        (MCP(0.7, 2.5), skglm.penalties.MCPenalty(0.7, 2.5)),
        (SCAD(0.7, 3.0), skglm.penalties.SCAD(0.7, 3.0)),
    ],
)
def test_values_match_skglm(penalty, reference):
    w = np.linspace(-3, 3, 31)
    assert_close(penalty(w), reference.value(w))
    assert jax.grad(penalty)(jnp.zeros(1)) == 0


def test_norm_gradients_at_origin():
    rows = jnp.array([[0.0, 0], [3, 4]])
    assert_close(jax.value_and_grad(L2(2))(rows), (25, np.array([[0, 0], [6, 8]])))
    norms = GroupLasso(1, axis=1, group_weights=None)
    assert_close(jax.value_and_grad(norms)(rows), (5, np.array([[0, 0], [0.6, 0.8]])))


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (2, 2, 3, 4), (1, 1, 2, 6)])
def test_orthogonal_matches_singular_values(shape, strict):
    kernel = np.random.default_rng(0).normal(size=shape)
    singular_values = np.linalg.svd(kernel.reshape(-1, shape[-1]), compute_uv=False)
    assert_close(
        Orthogonal(0.5, layout="in_out")({"kernel": kernel}),
        0.5 * np.sum((singular_values**2 - 1) ** 2),
    )


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (MCP(1) + L1(1), r"MCP.* and L1.* 'w'|L1.* and MCP.* 'w'"),
        (GROUP + GroupLasso(1, axis=1), "no closed-form"),
        (GROUP + Box(-1, 1), "no closed-form"),
        (GROUP + L2(np.ones((2, 2))), "one scalar strength"),
        (Orthogonal(1), "no proximal map"),
    ],
)
def test_sum_without_closed_form_prox_raises(penalty, message):
    with pytest.raises(ValueError, match=message):
        penalty.prox({"w": jnp.ones((2, 2))}, 1.0)


def test_prox_of_terms_on_disjoint_leaves():
    penalty = MCP(2, where="a") + Box(-1, 0.5, where="b")
    assert_close(penalty.prox({"a": np.ones(1), "b": np.ones(1)}, 1.0), {"a": 0, "b": 0.5})


@pytest.mark.parametrize(
    "consume",
    [jaxreg.penalize, lambda p: jaxreg.decay(p, 0.1), lambda p: jaxreg.objective(sum, p)],
)
def test_gradient_methods_reject_constraints(consume):
    with pytest.raises(ValueError, match="constraint NonNegative"):
        consume(L2(1) + NonNegative())


def test_shrink_projects_onto_constraint():
    tx, w = jaxreg.shrink(Box(0, 1), 0.1), jnp.array([0.5, 0.5])
    updates, _ = tx.update(jnp.array([-2.0, 2.0]), tx.init(w), w)
    np.testing.assert_array_equal(optax.apply_updates(w, updates), [0, 1])


@pytest.mark.parametrize(
    ("make_penalty", "message"),
    [
        (lambda: Box(1, 0), "lo ≤ hi"),
        (lambda: Box({"w": np.array([0, 2])}, 1), "larger at 'w'"),
        (lambda: Box(np.nan, 1), "Box lo"),
        (lambda: MaxNorm(-1), "radius"),
        (lambda: LogSum(1, 0), "eps must be finite and positive"),
        (lambda: SCAD(1, 2), "gamma"),
        (lambda: MCP(1, -1), "gamma"),
    ],
)
def test_invalid_setting_raises(make_penalty, message):
    with pytest.raises(ValueError, match=message):
        make_penalty()


@pytest.mark.parametrize("penalty", [Orthogonal(1.0), MaxNorm(1.0), MCP(0.5)], ids=repr)
def test_updates_unchanged_on_explicit_mesh(penalty):
    def compute_updates(params):
        tx = jaxreg.proximal(optax.sgd(0.1), penalty)
        return tx.update(params, tx.init(params), params)[0]

    params = {"kernel": np.random.default_rng(0).normal(size=(8, 4))}
    expected = compute_updates(params)
    with jax.set_mesh(make_cpu_mesh((4,), ("model",))):
        assert_close(jax.jit(compute_updates)(jax.device_put(params, jax.P("model"))), expected)

"""The tables of docs/migrating.md, against the other libraries' rules written in NumPy.

The rows on crops are in tests/augment.
"""

import jax
import numpy as np
import optax
import pytest
from scipy import ndimage
from scipy.optimize import nnls

import jaxreg
from jaxreg import L1, L2, Box, GroupLasso, MaxNorm, NonNegative, augment
from tests.helpers import assert_close, make_regression, train

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
W, FILTERS = (RNG.normal(size=shape).astype(np.float32) for shape in [(4, 6), (3, 3, 2, 4)])
STRENGTH, STEP_SIZE = 0.8, 0.5


def apply_soft_threshold(w, threshold):
    return np.sign(w) * np.maximum(abs(w) - threshold, 0)


def compute_norms(w, axis):
    return np.sqrt(np.sum(w**2, axis, keepdims=True))


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (L1(STRENGTH), apply_soft_threshold(W, STRENGTH * STEP_SIZE)),
        (L2(STRENGTH), W / (1 + STRENGTH * STEP_SIZE)),
        (
            L1(STRENGTH) + L2(STRENGTH * 3),
            apply_soft_threshold(W, STRENGTH * STEP_SIZE) / (1 + STRENGTH * STEP_SIZE * 3),
        ),
        (L1(STRENGTH) + NonNegative(), np.maximum(W - STRENGTH * STEP_SIZE, 0)),
        (
            GroupLasso(STRENGTH, axis=1, group_weights=None),
            W * np.maximum(1 - STRENGTH * STEP_SIZE / compute_norms(W, 1), 0),
        ),
        (Box(-0.5, 1), np.clip(W, -0.5, 1)),
    ],
)
def test_jaxopt_proximal_maps(penalty, expected):
    assert_close(penalty.prox(W, STEP_SIZE), expected)


def test_jaxopt_projected_gradient():
    x, y = make_regression(30, 5, 5)
    solution = jaxreg.minimize(lambda w: (x @ w - y) ** 2, np.zeros(5), NonNegative())
    assert_close(solution.params, nnls(x, y)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("constraint", "kernel", "axis"),
    [
        (MaxNorm(1.5, axis=0), W, 0),
        (MaxNorm(1.5, axis=0), FILTERS, 0),
        (MaxNorm(1.5), FILTERS, (0, 1, 2)),
    ],
)
def test_keras_max_norm(constraint, kernel, axis):
    tx = jaxreg.proximal(optax.sgd(1.0), constraint)
    result = train(tx, {"kernel": 0 * kernel}, 1, lambda *_: {"kernel": -kernel})
    assert_close(result["kernel"], kernel * np.minimum(1.5 / compute_norms(kernel, axis), 1))


@pytest.mark.parametrize(
    ("penalty", "gradient"),
    [
        (L2(2 * STRENGTH), 2 * STRENGTH * W),
        (L2.from_alpha_squared(STRENGTH), 2 * STRENGTH * W),
        (L2(STRENGTH), STRENGTH * W),
    ],
    ids=["Keras", "Keras by name", "PyTorch"],
)
def test_coupled_decay(penalty, gradient):
    tx = optax.chain(jaxreg.penalize(penalty), optax.sgd(0.1))
    assert_close(train(tx, {"w": W, "b": W[0]}, 1), {"w": W - 0.1 * gradient, "b": W[0]})


def test_keras_patience():
    # Keras stops in the epoch that is the second consecutive one without improvement.
    stopper, stops = jaxreg.EarlyStopping(2), []
    state = stopper.init(W)
    for epoch, metric in enumerate([3.0, 4.0, 2.0, 2.0, 5.0]):
        state = stopper.update(state, metric, W + epoch)
        stops.append(bool(state.stop))
    assert stops == [False] * 4 + [True]
    assert_close(state.best_params, W + 2)


def test_spatial_dropout_drops_channels_per_image():
    kept = np.asarray(jaxreg.dropout(KEY, np.ones((20, 3, 3, 20)), 0.5, broadcast_dims=(1, 2)))
    assert not np.ptp(kept, axis=(1, 2)).any()
    assert np.ptp(kept, axis=0).all() and np.ptp(kept, axis=3).all()


def test_keras_rotation():
    image, fraction = RNG.uniform(size=(9, 12, 1)), 0.1
    pipeline = augment.Pipeline(
        augment.Rotate(360 * fraction, 360 * fraction), border="reflect"
    )
    expected = ndimage.rotate(
        image, np.degrees(2 * np.pi * fraction), reshape=False, order=1, mode="reflect"
    )
    assert_close(pipeline(KEY, image), expected, atol=1e-5)


def test_ln_structured_prunes_per_layer():
    params = {"small": {"kernel": W}, "large": {"kernel": 100 * W[::-1, ::-1]}}
    tx = jaxreg.sparsify(optax.sgd(0), 0.5, 10, structure="units", per_layer=True, where="*")
    for name, layer in train(tx, params, 10).items():
        unit_norms = compute_norms(params[name]["kernel"], 0)[0]
        np.testing.assert_array_equal(
            layer["kernel"].any(0), unit_norms > np.median(unit_norms)
        )


@pytest.mark.parametrize(
    ("weight", "options", "group_axes"),
    [
        (W, {"layout": "out_in"}, 1),
        (FILTERS, {"layout": "out_in"}, (1, 2, 3)),
        (W, {"layout": "in_out"}, 0),
        (FILTERS, {"axis": (0, 2, 3)}, (0, 2, 3)),
    ],
    ids=["Linear", "Conv2d", "Embedding and Conv1D", "ConvTranspose2d"],
)
def test_state_dict_layouts(weight, options, group_axes):
    penalty = GroupLasso(1, group_weights=None, **options)
    assert_close(penalty({"layer.weight": weight}), compute_norms(weight, group_axes).sum())

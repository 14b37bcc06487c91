"""Tests that unusual input to public functions gives the correct result or a specific error."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from sklearn.model_selection import KFold

import jaxreg
from jaxreg import L1, augment, linear
from tests.helpers import apply_step, assert_close, assert_identical, compute_squared_error
from tests.training.problem import (
    DATA,
    START,
    X,
    Y,
    compute_plain_loss,
    run_fit,
    run_grid_search,
)

KEY, SGD, PENALTY = jax.random.key(0), optax.sgd(0.1), L1(0.1)
IMAGES = np.ones((2, 6, 6, 3), np.float32)
FRAME = pd.DataFrame(X, columns=list("abcdefgh"))
STOPPER = jaxreg.EarlyStopping()
MIN_STOPPER = jaxreg.EarlyStopping(mode="min")
INT64_VALUES = np.arange(61) + 2**40


def run_minimize(params=START, args=DATA, loss_fn=compute_squared_error):
    return jaxreg.minimize(loss_fn, params, PENALTY, args)


def update_stopper(metric, params):
    return STOPPER.update(STOPPER.init(START), metric, params)


def compute_loss_and_accuracy(params, batch, key):
    losses = compute_plain_loss(params, batch, key)
    return losses, {"accuracy": losses < 4}


INVALID_CALLS = [
    (lambda: PENALTY("ab"), "must be a numeric array, got str"),
    (lambda: PENALTY({"w": [1.0, 2.0]}), "'w/0' is a number in a list"),
    (lambda: PENALTY({"w1": X, "w2": [[1.0, 2.0]]}), "'w2/0/0' is a number in a list"),
    (lambda: jaxreg.GroupLasso(1.0, axis=0.5), "axis must be an integer"),
    (lambda: jaxreg.Custom(lambda w: None)(X), "Custom fn returns must be a numeric array"),
    (lambda: jaxreg.objective(None, PENALTY), "a function as loss_fn"),
    (lambda: jaxreg.objective(lambda w: None, PENALTY)(X), "loss_fn returns must be a numeric"),
    (lambda: jaxreg.proximal(optax.sgd, PENALTY), "needs an Optax transformation"),
    (lambda: jaxreg.proximal(PENALTY, SGD), r"proximal\(optimizer, penalty\)"),
    (lambda: jaxreg.sparsify(0.5, SGD, 10), "needs an Optax transformation"),
    (lambda: jaxreg.keep_zeros(START), "needs an Optax transformation"),
    (lambda: run_minimize(START | {"b": 0}), "'b' is an integer"),
    (lambda: run_minimize((START["w"], np.zeros(1, int))), "'1' is an integer"),
    (
        lambda: run_minimize(args=(DATA[0], INT64_VALUES)),
        r"args\[1\] has integers .* do not fit int32",
    ),
    (
        lambda: run_minimize(args=(DATA[0], {"y": INT64_VALUES})),
        r"args\[1\] at 'y' has integers",
    ),
    (lambda: run_minimize(START | {"seen": INT64_VALUES}), "params at 'seen' has integers"),
    (lambda: L1(1e39), r"float32, which cannot hold 1e\+39"),
    (lambda: L1({"w": np.array([1, 1e39])}), "strength at 'w' must be .* in float32"),
    (lambda: 1e39 * PENALTY, "factor must be .* in float32"),
    (lambda: 1e30 * (1e30 * PENALTY), "scaled strength must be .* in float32"),
    (lambda: jaxreg.LogSum(1, eps=1e-60), "cannot hold 1e-60"),
    (lambda: linear.path(X, Y, L1, [1e39]), "strengths must be .* in float32"),
    (lambda: linear.path(X, Y, L1, ["1"]), "strengths must be numeric"),
    (lambda: run_minimize(compute_squared_error, loss_fn=START), "a function as loss_fn"),
    (lambda: linear.fit(X, None, PENALTY), "y must be a numeric array, got NoneType"),
    (lambda: linear.fit([[1, 2], [3]], [1, 2], PENALTY), "X has rows of unequal length"),
    (lambda: linear.fit(FRAME.assign(c="x"), Y, PENALTY), "column 'c'.*get_dummies"),
    (
        lambda: linear.fit(FRAME.astype({"c": "category"}), Y, PENALTY),
        "categories in column 'c'",
    ),
    (lambda: linear.fit(X, list("xyz") * 30, PENALTY, family="binomial"), "y has x, y, z"),
    (lambda: linear.fit(X, ["x", None] * 45, PENALTY, family="binomial"), "missing label"),
    (
        lambda: linear.path(X, Y, L1, num_strengths=2.5),
        "num_strengths must be a positive whole",
    ),
    (lambda: linear.cross_validate(X, Y, L1, key=0), "needs one random key"),
    (lambda: linear.cross_validate(X, Y, L1, folds=[0, 1, np.nan] * 30), "missing label"),
    (lambda: jaxreg.dropout(X, KEY, 0.5), "needs one random key"),
    (lambda: jaxreg.dropout(KEY, {"x": X}, 0.5), "must be a numeric array, got dict"),
    (lambda: jaxreg.dropout(KEY, INT64_VALUES, 0.5), "do not fit int32"),
    (
        lambda: jaxreg.dropout(KEY, X, 0.5, deterministic=Y > 0),
        "deterministic must be one bool",
    ),
    (
        lambda: jaxreg.layers.linen.Dropout(None, deterministic=False).apply({}, X),
        "dropout rate",
    ),
    (lambda: augment.Flip()(KEY, None), "images must be a numeric array"),
    (lambda: augment.Crop((4, 4, 3)), r"a side or \(height, width\)"),
    (lambda: augment.Crop(4.5), "Crop size must be a positive whole number"),
    (lambda: augment.Pipeline(mask_fill=[1, 2]), "mask_fill must be one number"),
    (lambda: augment.mixup(KEY, IMAGES, ["cat", "dog"], 2), "labels must be numeric"),
    (lambda: augment.cutmix(KEY, IMAGES, [0, 2**32], 2), "labels has integers"),
    (lambda: update_stopper(START, 1.0), "metric must be a scalar, got dict"),
    (lambda: STOPPER.update(START, 1.0, START), r"update\(state, metric, params\)"),
    (lambda: update_stopper(1.0, {"w": START["w"]}), "only one of them has 'b'"),
    (lambda: update_stopper(1.0, START | {"w": np.ones(1)}), r"'w' had shape \(8,\)"),
    (lambda: run_fit(params=START | {"b": 0}), "'b' is an integer"),
    (lambda: run_fit(params=[nnx.BatchNorm(8, rngs=nnx.Rngs(0))]), "mean' is state.*nnx.Dict"),
    (lambda: run_fit(params=nnx.Dict(w=jnp.ones(8))), "without any nnx.Param"),
    (lambda: run_fit(params=nn.BatchNorm(True).init(KEY, X)), "'batch_stats/mean' is state"),
    (lambda: run_fit(data=(DATA[0], INT64_VALUES)), "data at '1' has integers"),
    (lambda: run_fit(data=[Y, Y]), r"could be \(x, y\) or two batches"),
    (lambda: run_fit(data=(FRAME, Y), validation=(FRAME.iloc[:, ::-1], Y)), "another order"),
    (lambda: run_fit(sample_weight="balanced"), "weights of data must be a numeric array"),
    (lambda: run_fit(validation=None, validation_weight=Y), "needs validation="),
    (lambda: run_fit(lambda *_: None), "loss from loss_fn must be a numeric array"),
    (
        lambda: run_fit(
            compute_loss_and_accuracy,
            has_aux=True,
            monitor="accuracy",
            early_stopping=MIN_STOPPER,
        ),
        "worst",
    ),
    (
        lambda: run_grid_search(
            compute_loss_and_accuracy, has_aux=True, monitor="accuracy", mode="min"
        ),
        "Pass mode='max'",
    ),
    (
        lambda: run_grid_search(mode="max", early_stopping=MIN_STOPPER),
        "early_stopping has mode 'min'",
    ),
    (lambda: run_grid_search(make_tx=SGD), "every run would be the same"),
    (lambda: jaxreg.compact(START, compute_squared_error, X, Y), "a function as apply_fn"),
    (lambda: jaxreg.compact(compute_squared_error, START, X[:0], Y[:0]), "needs an example"),
    (lambda: jaxreg.plot.learning_curves(START), "draws a Run, got dict"),
    (lambda: jaxreg.plot.sparsity_by_layer(START, "w"), "ax must be one Matplotlib Axes"),
]


@pytest.mark.parametrize(
    ("call", "message"), INVALID_CALLS, ids=[message for _, message in INVALID_CALLS]
)
def test_error_message_names_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


TRANSFORMATIONS = {
    "penalize": jaxreg.penalize(PENALTY),
    "decay": jaxreg.decay(PENALTY, 0.1),
    "shrink": jaxreg.shrink(PENALTY, 0.1),
    "proximal": jaxreg.proximal(SGD, PENALTY),
    "sparsify": jaxreg.sparsify(SGD, 0.5, 2),
    "keep_zeros": jaxreg.keep_zeros(SGD),
}


@pytest.mark.parametrize("tx", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
class TestTransformations:
    @pytest.mark.parametrize("params", [{}, {"w": np.zeros((0, 3), np.float32)}])
    def test_empty_trees_pass_through(self, tx, params):
        assert_identical(apply_step(tx, params, tx.init(params), params)[0], params)

    def test_missing_gradient_error_names_leaf(self, tx):
        with pytest.raises(ValueError, match="only one of them has 'b'"):
            tx.update({"w": START["w"]}, tx.init(START), START)

    def test_nan_gradient_propagates_at_zero_weight(self, tx):
        w = jnp.array([0.0, 0.0, 3.0, 4.0])
        state = tx.init(w)
        for gradient in (0.0, 0.0, np.nan):
            w, state = apply_step(tx, w, state, jnp.full(4, gradient))
        assert jnp.isnan(w).all()


def test_nan_propagates_except_to_unmixed_image():
    assert jnp.isnan(jaxreg.dropout(KEY, jnp.full(64, jnp.nan), 0.9)).all()
    assert jnp.isnan(jaxreg.MaxNorm(1.0).prox(jnp.array([jnp.inf, 1.0]), 1.0)).all()
    images = IMAGES * np.array([1, np.nan], np.float32)[:, None, None, None]
    assert_identical(augment.mixup(KEY, images, [0, 1], jnp.array(2), p=0.0)[0][0], images[0])


def test_nan_in_data_is_reported_with_path(caplog):
    nan_data = DATA[0], np.full(61, np.nan)
    assert run_fit(data=nan_data).status == "diverged"
    assert "NaN or inf in 'data/1'" in caplog.text
    with pytest.raises(RuntimeError, match="NaN or inf in 'data/1'"):
        run_grid_search(data=nan_data)


def test_mixed_frames_lists_and_extreme_weights_match_plain_arrays():
    frame = FRAME[:61].assign(a=FRAME.a > 0).astype({"b": "Float64"})
    clean, weights = (frame.to_numpy(float), DATA[1]), np.linspace(1, 2, 61)
    expected = run_fit(data=clean, sample_weight=weights).params
    assert_close(run_fit(data=(frame, DATA[1]), sample_weight=1e60 * weights).params, expected)
    assert_close(
        run_minimize(args=(frame, DATA[1].tolist())).params, run_minimize(args=clean).params
    )
    assert_close(jaxreg.dropout(KEY, frame, 0.5), jaxreg.dropout(KEY, clean[0], 0.5))


def test_integer_settings_are_not_treated_as_weights():
    settings = {"kernel_size": (3, 3), "step": jnp.int32(7)}
    result = run_minimize(START | settings).params
    assert_close(result, run_minimize().params | settings)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_values_beyond_float32_accepted_as_bounds_and_in_x64():
    assert_close(jaxreg.Box(0, 1e300).prox(Y, 1.0), np.maximum(Y, 0))
    with jax.enable_x64(True):
        assert L1(1e39)(np.ones(2)) == 2e39


def test_augment_range_accepts_pair():
    image = jax.random.uniform(KEY, (6, 6, 3))
    assert_identical(augment.Rotate((10, 20))(KEY, image), augment.Rotate(10, 20)(KEY, image))


def test_early_stopping_with_series_and_nnx_mode_change():
    state = STOPPER.init(pd.Series([1.0]))
    for metric, value in ((1.0, 2.0), (5.0, 3.0)):
        state = STOPPER.update(state, metric, pd.Series([value]))
    assert state.best_params.tolist() == [2.0]

    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    state = STOPPER.init(model)
    model.eval()
    for metric, value in ((1.0, 2.0), (5.0, 3.0)):
        model.scale[...] = jnp.full(2, value)
        state = STOPPER.update(state, metric, model)
    assert state.best_params.scale[...].tolist() == [2, 2]


def test_tune_maximizes_score_without_early_stopping():
    result = run_grid_search(
        compute_loss_and_accuracy, has_aux=True, monitor="accuracy", mode="max"
    )
    accuracy = result.metrics["validation_accuracy"]
    assert accuracy[result.best_index] == accuracy.max() > accuracy.min()
    assert (
        jaxreg.plot.validation_curve(result).lines[1].get_ydata().tolist() == accuracy.tolist()
    )
    plt.close("all")


def test_predict_accepts_integers_and_ignores_extra_columns():
    model, integers = linear.fit(FRAME, pd.DataFrame(Y), PENALTY), np.arange(16).reshape(2, 8)
    expected = integers @ np.asarray(model.coef) + model.intercept
    assert_close(model.predict(jnp.asarray(integers)), expected)
    assert_close(jax.jit(lambda x: model.predict(x))(integers), expected)
    assert_close(model.predict(FRAME.assign(id="text")), model.predict(X))


def test_cross_validate_with_named_classes_and_splitter():
    names, options = np.where(Y > 1, "yes", "no"), {"family": "binomial", "num_strengths": 4}
    named = linear.cross_validate(FRAME, pd.Categorical(names), L1, folds=KFold(3), **options)
    numeric = linear.cross_validate(X, Y > 1, L1, folds=KFold(3).split(X), **options)
    assert_close(named.validation_loss, numeric.validation_loss)
    assert named.best.classes == ("no", "yes")
    assert "coef for yes" in repr(named.best)
    assert named.best.selected == FRAME.columns[np.asarray(numeric.best.coef) != 0].tolist()


def test_selector_as_optax_mask():
    tx, params = optax.add_decayed_weights(1.0, jaxreg.weights), {"w": X, "b": Y}
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert_close(updates, {"w": X, "b": 0 * Y})

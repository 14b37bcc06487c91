"""Selection by a metric, and settings that change the definition of the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import log_loss

import jaxreg
from jaxreg import between
from jaxreg.training import infer_mode
from tests.helpers import assert_close
from tests.training.problem import X, Y

LABELS = (Y > 0).astype(int)
DATA, VALIDATION = (X[:60], LABELS[:60]), (X[60:], LABELS[60:])
OPTIONS = {"validation": VALIDATION, "key": jax.random.key(0), "epochs": 30, "has_aux": True}
ADAM = optax.adam(0.1)


def compute_cross_entropy(logits, labels, smoothing=0.0):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 2), smoothing)
    return optax.softmax_cross_entropy(logits, targets), {
        "accuracy": logits.argmax(1) == labels
    }


def tune_classifier(loss_fn, strengths, **options):
    options = OPTIONS | {"strengths": strengths, "with_setting": True} | options
    return jaxreg.tune(loss_fn, jnp.zeros((8, 2)), ADAM, DATA, **options)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "accuracy val_acc top5_accuracy top_5_acc balanced_accuracy recall@10 correct"),
        ("max", "terrain_accuracy negation_acc accuracy_score accuracy_top5 F1"),
        ("min", "loss error word_error_rate mae dice_loss"),
        (None, "one_minus_accuracy inaccuracy not_correct score bias"),
    ],
)
def test_mode_inferred_from_metric_name(mode, names):
    assert {infer_mode(name) for name in names.split()} == {mode}


def test_accuracy_is_maximized_by_default():
    def loss_fn(w, batch, key, shift=0.0):
        return compute_cross_entropy(batch[0] @ w + shift * jnp.array([0, 1]), batch[1])

    options = {"monitor": "accuracy", "early_stopping": jaxreg.EarlyStopping(5)}
    result = tune_classifier(loss_fn, between(0, 30), trials=6, **options)
    accuracies = result.metrics["validation_accuracy"]
    assert accuracies[result.best_index] == accuracies.max() > accuracies.min()
    assert result.diagnosis.corrected_score <= result.diagnosis.best_score == accuracies.max()
    run = jaxreg.fit(loss_fn, jnp.ones((8, 2)).at[:, 0].set(2), ADAM, DATA, **OPTIONS | options)
    assert run.best_index == np.argmax(run.history["validation_accuracy"]) > 0


@pytest.mark.parametrize(
    ("name", "sign", "monitor", "expected"),
    [
        ("accuracy", -1, "loss", {"accuracy": 1}),
        ("accuracy", -1, "accuracy", {"loss": 0}),
        ("hits", -1, "loss", {"hits": 1}),
        ("misses", 1, "loss", {"misses": 1}),
    ],
)
def test_metric_disagreement_is_reported(name, sign, monitor, expected):
    def loss_fn(w, batch, key, s):
        ones = jnp.ones(len(batch[0]))
        return s**2 * ones, {name: sign * (s - 1.2) ** 2 * ones}

    result = tune_classifier(loss_fn, [0.0, 1.0, 5.0], monitor=monitor)
    assert result.disagreements == expected and "disagree" in str(result)
    assert not tune_classifier(loss_fn, [1.0, 5.0], monitor=monitor).disagreements


def compute_smoothed_loss(w, batch, key, s):
    return compute_cross_entropy(batch[0] @ w, batch[1], s)


def compute_mcp_loss(w, batch, key, s):
    losses, metrics = compute_cross_entropy(batch[0] @ w, batch[1])
    return losses + jaxreg.MCP(s)(w), metrics


def compute_l2_loss(w, batch, key, s):
    losses, metrics = compute_cross_entropy(batch[0] @ w, batch[1])
    return losses + jax.jit(jnp.multiply)(s, jnp.sum(w**2)), metrics


def compute_custom_vjp_loss(w, batch, key, s):
    losses, metrics = compute_smoothed_loss(w, batch, key, s)
    return jax.custom_gradient(lambda x: (x, lambda g: g))(losses), metrics


@pytest.mark.parametrize(
    "loss_fn",
    [compute_smoothed_loss, compute_custom_vjp_loss, compute_l2_loss, compute_mcp_loss],
)
@pytest.mark.parametrize(
    "plan", [{"strengths": [0.1, 0.3]}, {"strengths": between(0.1, 0.5), "trials": 3}]
)
def test_loss_term_is_disabled_in_validation(loss_fn, plan):
    result = tune_classifier(loss_fn, **plan)
    assert result.training_only == ("strength",) and "disabled in validation" in str(result)
    expected = log_loss(VALIDATION[1], jax.nn.softmax(VALIDATION[0] @ result.params))
    assert_close(result.validation_loss[result.best_index], expected)
    assert len(set(result.validation_loss)) > 1


@pytest.mark.parametrize(
    ("loss_fn", "bounds"),
    [
        (lambda w, b, key, s: compute_cross_entropy(s * b[0] @ w, b[1]), between(0.5, 2)),
        (lambda w, b, key, s: (abs(s * b[0] @ w[:, 0] - b[1]), {}), between(0.5, 2)),
        (
            lambda w, b, key, s: (compute_cross_entropy(b[0] @ w, b[1])[0] + s, {}),
            between(0.5, 2),
        ),
        (compute_smoothed_loss, between(0.1, 0.5, off=None)),
    ],
)
def test_model_setting_applies_in_validation(loss_fn, bounds):
    result = tune_classifier(loss_fn, bounds, trials=2, diagnose=False)
    expected = loss_fn(result.params, VALIDATION, None, result.best_strength)[0].mean()
    assert not result.training_only
    assert_close(result.validation_loss[result.best_index], expected)


def test_non_differentiable_evaluation_keeps_setting():
    def loss_fn(w, batch, key, temperature):
        logits = temperature * batch[0] @ w
        if key is None:
            logits = jax.pure_callback(np.asarray, logits, logits, vmap_method="sequential")
        return compute_cross_entropy(logits, batch[1])

    assert not tune_classifier(loss_fn, [0.5, 1.0]).training_only


@pytest.mark.parametrize("weights", [lambda y, s: y * s + 1 - y, lambda y, s: s])
def test_reweighted_loss_is_rejected_as_monitor(weights):
    def loss_fn(w, batch, key, s):
        losses, metrics = compute_cross_entropy(batch[0] @ w, batch[1])
        return losses * weights(batch[1], s), metrics

    with pytest.raises(ValueError, match="losses are not comparable"):
        tune_classifier(loss_fn, [0.1, 1.0])
    assert not tune_classifier(loss_fn, [0.1, 1.0], monitor="accuracy").training_only


def test_wrong_metric_direction_is_reported():
    def loss_fn(w, batch, key, s):
        return s**2 + 0 * batch[1], {"hits": -s + 0 * batch[1]}

    assert "change mode=" in " ".join(
        str(tune_classifier(loss_fn, [1.0, 2.0], monitor="hits")).split()
    )
    assert "mode=" not in str(tune_classifier(loss_fn, [1.0, 2.0], monitor="hits", mode="max"))


def compute_language_loss(w, tokens, key, setting, reduce):
    logits, labels = w[tokens[:, :-1]], tokens[:, 1:]
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 5), setting.get("smoothing", 0))
    terms = optax.softmax_cross_entropy(logits, targets), jax.nn.logsumexp(logits, -1) ** 2
    return reduce(*terms, setting["z_loss"], labels != 0)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda ce, z, s, mask: jaxreg.Weighted(ce + s * z, mask),
        lambda ce, z, s, mask: (ce + s * z).mean(where=mask),
        lambda ce, z, s, mask: ce.mean(where=mask) + jnp.sum(s * z * mask) / mask.sum(),
        lambda ce, z, s, mask: ce.mean(where=mask) + s * z.mean(where=mask),
    ],
)
@pytest.mark.parametrize("extra", [{}, {"smoothing": [0.1, 0.2]}])
def test_z_loss_is_disabled_in_validation(reduce, extra):
    tokens, grid = (
        np.random.default_rng(0).integers(5, size=(20, 7)),
        {"z_loss": [0.1, 0.2]} | extra,
    )
    options = {"strengths": grid, "with_setting": True, "validation": tokens, "has_aux": False}
    loss_fn = functools.partial(compute_language_loss, reduce=reduce)
    result = jaxreg.tune(loss_fn, jnp.zeros((5, 5)), ADAM, tokens, **OPTIONS | options)
    mask, probabilities = tokens[:, 1:] != 0, jax.nn.softmax(result.params[tokens[:, :-1]])
    expected = log_loss(tokens[:, 1:][mask], probabilities[mask], labels=range(5))
    assert set(result.training_only) == set(grid)
    assert_close(result.scores[result.best_index], expected, 1e-5)


@pytest.mark.parametrize(
    "reweight",
    [
        lambda losses, y, s: s * y * losses + (1 - y) * losses,
        lambda losses, y, s: s * (y == 1) * losses + (y == 0) * losses,
        lambda losses, y, s: jnp.where(y == 1, s, 1) * losses,
        lambda losses, y, s: jaxreg.Weighted(losses, jnp.where(y == 1, s, 1)),
        lambda losses, y, s: jnp.average(losses, weights=jnp.where(y == 1, s, 1)),
    ],
)
def test_class_weight_is_rejected_unless_it_has_off_value(reweight):
    def loss_fn(w, batch, key, s):
        losses, metrics = compute_cross_entropy(batch[0] @ w, batch[1], s["smoothing"])
        return reweight(losses, batch[1], s["weight"]), metrics

    with pytest.raises(ValueError, match=r"'weight' .* not comparable"):
        tune_classifier(loss_fn, {"smoothing": [0.1, 0.2], "weight": [2.0, 3.0]})
    space = {"smoothing": 0.0, "weight": between(1, 3, off=1)}
    assert tune_classifier(loss_fn, space, trials=1, diagnose=False).training_only == (
        "weight",
    )

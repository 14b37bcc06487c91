"""Per-token losses, padding masks, scalars and metrics of the whole validation set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics

import jaxreg
from jaxreg import DatasetMetric, Weighted
from tests.helpers import assert_close, make_cpu_mesh
from tests.training.problem import BATCHES, VALIDATION, compute_plain_loss, run_fit

RNG = np.random.default_rng(0)
# Rows of 1 to 6 tokens, sorted so that the batches have very unequal token counts.
TOKENS = (
    RNG.normal(size=(21, 6)).astype(np.float32) * np.arange(1, 22, dtype=np.float32)[:, None]
)
MASK = np.arange(6) < np.sort(RNG.integers(1, 7, 21))[:, None]
TOKEN_BATCHES = [(TOKENS[i : i + 8], MASK[i : i + 8]) for i in range(0, 21, 8)]
KEY = jax.random.key(0)

MASKED_MEANS = {
    "weighted": Weighted,
    "float weights": lambda x, mask: Weighted(x, 3.0 * mask),
    "weighted scalar": lambda x, mask: Weighted(x.mean(where=mask), mask.sum()),
    "ratio": lambda x, mask: (x * mask).sum() / mask.sum(),
    "where": lambda x, mask: x.mean(where=mask),
    "average": lambda x, mask: jnp.average(x, weights=mask.astype(float)),
    "maximum": lambda x, mask: (x * mask).sum() / jnp.maximum(mask.sum(), 1),
    "epsilon": lambda x, mask: jnp.vdot(x, mask) / (mask.sum() + 1e-8),
    "guard": lambda x, mask: jnp.where(mask.any(), (x * mask).sum() / mask.sum(), 0),
    "means": lambda x, mask: (x * mask).mean() / mask.mean(),
    "jit": jax.jit(lambda x, mask: (x * mask).sum() / mask.sum()),
}


def fit_tokens(loss_fn, data=(TOKENS, MASK), rate=0.1, **options):
    options = {"validation": data, "epochs": 1, "batch_size": 8, "shuffle": False} | options
    return jaxreg.fit(loss_fn, 0.0, optax.sgd(rate), data, key=KEY, **options)


@pytest.mark.parametrize(
    ("name", "data"),
    [*((name, (TOKENS, MASK)) for name in MASKED_MEANS)]
    + [(name, TOKEN_BATCHES) for name in ("weighted", "ratio")],
)
def test_masked_loss_counts_each_token_once(name, data):
    run = fit_tokens(
        lambda w, batch, key: MASKED_MEANS[name]((w - batch[0]) ** 2, batch[1]), data
    )
    w, errors = 0.0, []
    for x, mask in TOKEN_BATCHES:
        errors += list((w - x[mask]) ** 2)
        w -= 0.1 * 2 * np.mean(w - x[mask])
    assert_close(run.params, w, 1e-5)
    assert_close(run.history["train_loss"][0], np.mean(errors), 1e-5)
    assert_close(run.history["validation_loss"][0], np.mean((w - TOKENS[MASK]) ** 2), 1e-5)


def test_metrics_inherit_mask_of_loss_and_combine_with_sample_weight():
    def loss_fn(w, batch, key):
        x, mask = batch
        values = {"positive": x > 0, "first": x[:, 0], "padding": Weighted(x, ~mask)}
        return Weighted(jnp.where(mask, (w - x) ** 2, jnp.nan), mask), values

    weights = np.arange(21) % 3
    history = fit_tokens(loss_fn, rate=0, has_aux=True, validation_weight=weights).history
    expected = {
        "loss": np.average(TOKENS**2, weights=MASK * weights[:, None]),
        "positive": np.average(TOKENS > 0, weights=MASK * weights[:, None]),
        "first": np.average(TOKENS[:, 0], weights=weights),
        "padding": np.average(TOKENS, weights=~MASK * weights[:, None]),
    }
    for name, value in expected.items():
        assert_close(history[f"validation_{name}"][0], value, 1e-5)


@pytest.mark.parametrize("batch_size", [6, 8])  # 6 is also the number of tokens in a row.
def test_unmasked_token_loss_is_averaged(batch_size):
    run = fit_tokens(lambda w, batch, key: (w - batch[0]) ** 2, rate=0, batch_size=batch_size)
    assert_close(run.history["validation_loss"][0], np.mean(TOKENS**2), 1e-5)


def test_batch_without_tokens_leaves_weights_unchanged():
    data = [TOKEN_BATCHES[0], (TOKENS[:8], np.zeros((8, 6), bool))]
    runs = [
        fit_tokens(lambda w, batch, key: Weighted((w - batch[0]) ** 2, batch[1]), x)
        for x in (data, data[:1])
    ]
    assert runs[0].params == runs[1].params != 0 and repr(runs[0]) == repr(runs[1])


def test_mean_beside_masked_mean_trains_on_batches_without_tokens():
    def loss_fn(w, batch, key):
        errors = (w - batch[0]) ** 2
        return errors.mean() + (errors * batch[1]).sum() / jnp.maximum(batch[1].sum(), 1)

    data, w = [(TOKENS[:8], np.zeros((8, 6), bool)), TOKEN_BATCHES[1]], 0.0
    for batch in data:
        w -= 0.1 * jax.grad(loss_fn)(w, batch, None)
    run = fit_tokens(loss_fn, data)
    assert_close(run.params, w)
    assert_close(
        run.history["validation_loss"][0], np.mean([loss_fn(w, x, None) for x in data])
    )


def test_two_terms_with_one_mask_count_each_token_once():
    def loss_fn(w, batch, key):
        return ((w - batch[0]) ** 2).mean(where=batch[1]) + batch[0].mean(where=batch[1])

    expected = np.mean(TOKENS[MASK] ** 2 + TOKENS[MASK])
    assert_close(fit_tokens(loss_fn, rate=0).history["validation_loss"][0], expected)


def test_metrics_ignore_class_weights_but_not_padding():
    def loss_fn(w, batch, key):
        x, weights = batch[0][:, 0], batch[1].sum(1) - 1
        values = {"mean": x, "median": DatasetMetric(np.median, x)}
        return Weighted((w - x) ** 2, weights), values

    history, x = fit_tokens(loss_fn, has_aux=True).history, TOKENS[MASK.sum(1) > 1, 0]
    assert len(x) < 21
    assert_close(
        [history[f"validation_{k}"][0] for k in ("mean", "median")], [x.mean(), np.median(x)]
    )


def test_dataset_metric_without_mask_receives_whole_rows():
    def loss_fn(w, batch, key):
        return Weighted((w - batch[0]) ** 2, batch[1]), {"rows": DatasetMetric(len, batch[0])}

    assert fit_tokens(loss_fn, has_aux=True).history["validation_rows"] == [21]


def test_negative_weights_are_not_hidden():
    run = fit_tokens(lambda w, batch, key: Weighted((w - batch[0]) ** 2, batch[1] - 0.1))
    assert run.status == "diverged"


def compute_scalar_loss(params, batch, key):
    losses = compute_plain_loss(params, batch, key)
    return losses.mean(), {"close": jnp.mean(losses < 1)}


@pytest.mark.parametrize(
    "options",
    [{}, {"data": BATCHES}, {"batch_size": 60}, {"batch_size": None}, {"mesh": "two devices"}],
)
def test_scalar_loss_matches_per_example_loss(options):
    def compute_row_loss(params, batch, key):
        losses = compute_plain_loss(params, batch, key)
        return losses, {"close": losses < 1}

    options = options | {"has_aux": True, "epochs": 3, "tx": optax.sgd(0.02)}
    if "mesh" in options:
        options["mesh"] = make_cpu_mesh((2,), ("data",))
    actual, expected = (run_fit(x, **options) for x in (compute_scalar_loss, compute_row_loss))
    assert_close((actual.params, actual.history), (expected.params, expected.history), 1e-4)


def test_scalar_ratio_metric_matches_sklearn():
    def loss_fn(params, batch, key):
        predicted, actual = batch[0][:, 0] > 0, batch[1] > 0
        f1 = 2 * jnp.sum(predicted & actual) / (predicted.sum() + actual.sum())
        return compute_plain_loss(params, batch, key), {"f1": f1}

    run = run_fit(loss_fn, has_aux=True, epochs=1, batch_size=8)
    expected = metrics.f1_score(VALIDATION[1] > 0, VALIDATION[0][:, 0] > 0)
    assert_close(run.history["validation_f1"][0], expected)


def compute_auc_loss(params, batch, key):
    logits, labels = batch[0] @ params["w"] + params["b"], batch[1] > 0
    values = {
        "auc": DatasetMetric(metrics.roc_auc_score, labels, logits),
        "f1": DatasetMetric(
            functools.partial(metrics.f1_score, average="macro"), labels, logits > 0
        ),
    }
    return optax.sigmoid_binary_cross_entropy(logits, labels), values


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation_weight": np.arange(29) % 3},
        {"validation": [tuple(a[i : i + 7] for a in VALIDATION) for i in range(0, 29, 7)]},
        {"mesh": "two devices"},
    ],
)
def test_dataset_metric_matches_sklearn(options):
    if "mesh" in options:
        options = {"mesh": make_cpu_mesh((2,), ("data",))}
    stopper = jaxreg.EarlyStopping(3)
    run = run_fit(
        compute_auc_loss, has_aux=True, monitor="auc", early_stopping=stopper, **options
    )
    logits, labels = VALIDATION[0] @ run.params["w"] + run.params["b"], VALIDATION[1] > 0
    weights = {"sample_weight": options.get("validation_weight")}
    auc, f1 = (run.history[f"validation_{name}"] for name in ("auc", "f1"))
    assert run.best_index == auc.argmax() and "train_auc" not in run.history
    assert_close(auc.max(), metrics.roc_auc_score(labels, logits, **weights))
    assert_close(
        f1[run.best_index], metrics.f1_score(labels, logits > 0, average="macro", **weights)
    )


def test_dataset_metric_excludes_masked_tokens_of_unequal_batches():
    def loss_fn(w, batch, key):
        return Weighted((w - batch[0]) ** 2, batch[1]), {
            "median": DatasetMetric(np.median, batch[0], mask=batch[1])
        }

    data = [
        (x[:, : mask.sum(1).max()], mask[:, : mask.sum(1).max()]) for x, mask in TOKEN_BATCHES
    ]
    assert len({x.shape[1] for x, _ in data}) > 1
    run = fit_tokens(loss_fn, data, has_aux=True)
    assert_close(run.history["validation_median"][0], np.median(TOKENS[MASK]))


def test_divergence_does_not_reach_dataset_metric():
    run = run_fit(compute_auc_loss, has_aux=True, tx=optax.sgd(np.inf))
    assert run.status == "diverged" and np.isnan(run.history["validation_auc"]).all()


def add_metric(function):
    return lambda w, batch, key: ((w - batch[0]) ** 2, {"extra": function(w - batch[0])})


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (lambda w, b, key: (w - b[0]) ** 2 * b[1], {}, r"jaxreg.Weighted\(values, mask\)"),
        (lambda w, b, key: jnp.where(b[1], (w - b[0]) ** 2, 0), {}, "padding mask"),
        (lambda w, b, key: ((w - b[0]) ** 2, b[1]), {}, r"jaxreg.Weighted\(losses, mask\)"),
        (lambda w, b, key: w - b[0], {"sample_weight": MASK}, "jaxreg.Weighted"),
        (lambda w, b, key: (w * b[0][:, :1] - b[0][:, 0]) ** 2, {}, "broadcast"),
        (lambda w, b, key: (w - b[0]).T, {}, "one row per example"),
        (lambda w, b, key: Weighted(w - b[0], b[1][:, 1:]), {}, r"weights have shape \(8, 5\)"),
        (lambda w, b, key: (w - b[0]).mean(), {"sample_weight": np.ones(21)}, "is a scalar"),
        (
            lambda w, b, key: w - b[0] if key is None else w,
            {},
            "scalar in one call and an array",
        ),
        (lambda w, b, key: DatasetMetric(np.mean, w - b[0]), {}, "cannot be a DatasetMetric"),
        (add_metric(lambda x: jnp.sqrt(jnp.mean(x**2))), {"has_aux": True}, "DatasetMetric"),
        (lambda w, b, key: 2 * ((w - b[0]) ** 2 * b[1]) / np.log(2), {}, "padding mask"),
        (
            lambda w, b, key: ((w - b[0]).mean(where=b[1]), b[0] > w),
            {"has_aux": True},
            "masked mean",
        ),
        (
            add_metric(lambda x: 1 - jnp.sum(x**2) / jnp.sum((x - x.mean()) ** 2)),
            {"has_aux": True},
            "neither",
        ),
        (add_metric(lambda x: jnp.sum(x > 0)), {"has_aux": True}, "neither"),
        (add_metric(np.median), {"has_aux": True}, "return a jaxreg.DatasetMetric"),
        (add_metric(jnp.max), {"has_aux": True}, "neither a mean"),
        (
            add_metric(lambda x: jnp.mean(x.sum(0) / abs(x).sum(0))),
            {"has_aux": True},
            "neither",
        ),
        (
            add_metric(lambda x: DatasetMetric(abs, x)),
            {"has_aux": True},
            "must give one number",
        ),
    ],
)
def test_output_that_cannot_be_averaged_raises(loss_fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_tokens(loss_fn, **options)


def test_scalar_loss_rejects_stream_that_mesh_would_pad():
    with pytest.raises(ValueError, match="13 rows must be padded"):
        run_fit(
            compute_scalar_loss, data=BATCHES, has_aux=True, mesh=make_cpu_mesh((2,), ("data",))
        )


def test_changed_dataset_metric_is_another_run(tmp_path):
    def run_with(function):
        loss_fn = add_metric(lambda x: DatasetMetric(function, x))
        return fit_tokens(loss_fn, has_aux=True, checkpoint_dir=tmp_path)

    assert repr(run_with(np.median)) == repr(run_with(np.median))
    with pytest.raises(ValueError, match="differs in: dataset metrics"):
        run_with(np.std)


def test_edited_dataset_metric_is_another_run(tmp_path):
    options = {"has_aux": True, "checkpoint_dir": tmp_path}
    for _ in range(2):
        fit_tokens(add_metric(lambda x: DatasetMetric(lambda x: x.max(), x)), **options)
    with pytest.raises(ValueError, match="differs in: loss in evaluation"):
        fit_tokens(add_metric(lambda x: DatasetMetric(lambda x: x.min(), x)), **options)

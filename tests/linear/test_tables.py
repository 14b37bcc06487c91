"""Sparse and large matrices, offsets, class labels, and padding to reuse compiled programs."""

import contextlib
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import scipy
from sklearn import linear_model

import jaxreg
from jaxreg import L1, L2, linear
from jaxreg.linear import _problem
from jaxreg.linear._tables import _host_callback
from jaxreg.linear._tables._host import DenseMatrix
from jaxreg.linear._tables._origin import compute_origin
from jaxreg.linear._tables._padding import round_up_columns, round_up_rows
from scripts.benchmarks.lasso import make_word_count_problem
from tests.helpers import assert_close, assert_identical, make_regression

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 100)) * (RNG.random((120, 100)) < 0.2)
# An empty column, a constant one, and one far from 0.
X[:, 5], X[:, 6], X[:, 7] = 0, 3, 1.7e9 + RNG.normal(size=120)
ETA = X[:, :5] @ [2, -2, 1, 1, -1] + (X[:, 7] - 1.7e9) / 2
Y = ETA + RNG.normal(size=120) / 2
TARGETS = {
    "gaussian": Y,
    "binomial": Y > 0,
    "multinomial": np.digitize(Y, [-0.7, 0.7]),
    "poisson": RNG.poisson(np.exp(ETA / 3)),
}
WEIGHTS = RNG.integers(0, 3, 120)
SPARSE = scipy.sparse.csr_array(X)


@contextlib.contextmanager
def record_compilations():
    events = []

    def record_event(name, *_, **__):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize(
    ("family", "penalty", "options"),
    [
        ("gaussian", L1(0.03), {}),
        pytest.param(
            "gaussian",
            jaxreg.GroupLasso(0.03, group_ids=np.arange(100) // 4),
            {},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "binomial", L1(0.02) + L2(0.01), {"standardize": True}, marks=pytest.mark.slow
        ),
        pytest.param("multinomial", L1(0.01), {}, marks=pytest.mark.slow),
        pytest.param("poisson", L2(0.1), {"standardize": True}, marks=pytest.mark.slow),
    ],
)
def test_host_matrix_matches_device_matrix(family, penalty, options, monkeypatch):
    def fit_model(x):
        return linear.fit(
            x, TARGETS[family], penalty, family=family, sample_weight=WEIGHTS, **options
        )

    # A dense X stays on the host only on the CPU backend.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    expected = fit_model(X)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(_problem, "_MAX_COPIED_SIZE", 0)
    for x in (SPARSE, X, np.asfortranarray(X)):
        model = fit_model(x)
        assert_close((model.coef, model.value), (expected.coef, expected.value), atol=3e-4)
        assert_close(model.predict(x), expected.predict(X), atol=3e-4)
        assert_close(expected.predict(x), expected.predict(X), atol=1e-5)


@pytest.mark.slow
def test_sparse_cross_validation_matches_dense():
    dense, sparse = (
        linear.cross_validate(x, Y, L1, num_strengths=8, min_ratio=0.05, standardize=True)
        for x in (X, SPARSE)
    )
    assert_close((sparse.fold_losses, sparse.coef), (dense.fold_losses, dense.coef), atol=1e-3)
    assert_close(sparse.path.predict(SPARSE), dense.path.predict(X), atol=1e-3)


@pytest.mark.slow
def test_sparse_formats_match_dense_and_are_not_modified():
    entries = scipy.sparse.coo_array(x := np.rint(3 * X.clip(-9, 9)).astype(int))
    # Split each entry into two duplicates, some of them 0, and shuffle each column.
    rows, columns = np.tile(entries.coords, 2)
    order = np.lexsort((RNG.random(len(rows)), columns))
    parts = np.r_[entries.data // 2, entries.data - entries.data // 2][order]
    starts = np.searchsorted(columns[order], np.arange(101))
    non_canonical = scipy.sparse.csc_matrix((parts.astype(float), rows[order], starts), x.shape)
    matrices = [
        scipy.sparse.coo_array((parts, (rows[order], columns[order])), x.shape),
        non_canonical,
    ]
    matrices += [entries.asformat(name) for name in ("csr", "bsr", "lil", "dok")]
    matrices += [scipy.sparse.dia_array((np.ones((1, 100)), [0]), x.shape)]
    matrices += [pd.DataFrame(x).astype(dict.fromkeys(range(9, 100), pd.SparseDtype(int, 0)))]
    for matrix in matrices:
        dense = matrix.toarray() if hasattr(matrix, "toarray") else x
        actual, expected = (
            linear.fit(a, Y, L1(0.1), standardize=True) for a in (matrix, dense)
        )
        assert_close(actual.coef, expected.coef, atol=1e-4)
    assert (
        non_canonical.indices.tolist() == rows[order].tolist()
        and non_canonical.data.tolist() == parts.tolist()
    )


@pytest.mark.slow
def test_wide_sparse_lasso_accuracy_and_memory():
    task = make_word_count_problem(5000, 60_000, 20)
    linear.fit(task.x, task.y, L1(strength := task.max_strength / 30))
    tracemalloc.start()
    model = linear.fit(task.x, task.y, L1(strength))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = linear_model.Lasso(strength, tol=1e-10).fit(task.x, task.y)
    assert_close(model.predict(task.x), expected.predict(task.x), atol=1e-3)
    assert len(model.selected) > 20 and peak < 100 * task.x.nnz


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_large_matrix_is_not_copied_or_retained(dtype, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    x = (10 * RNG.normal(size=(40_000, 200))).astype(dtype)
    y = x[:, 0] - x[:, 1] / 2
    linear.fit(x, y, L1(1.0))
    tracemalloc.start()
    model = linear.fit(x, y, L1(1.0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gc.collect()
    assert model.selected == ["x0", "x1"] and peak < x.nbytes / 2
    assert all(handle.matrix.shape != x.shape for handle in _host_callback._HANDLES.values())


def test_model_keeps_precision_through_jit():
    model = linear.fit(X, Y, L1(0.1))
    assert "x7" in model.selected
    assert_close(jax.jit(lambda x: x)(model).predict(X), model.predict(X), atol=1e-5)


@pytest.mark.parametrize("unit", [1, 1000, 1.0])
def test_traced_model_predicts_from_timestamps(unit):
    x, y = unit * (1_700_000_000 + np.arange(200)[:, None]), np.arange(200) / 100
    model = linear.fit(x, y, L1(1e-4), standardize=True)
    assert_close(jax.jit(lambda model: model.predict(x))(model), y, atol=1e-3)
    if isinstance(unit, int):
        assert_close(jax.jit(linear.Model.predict)(model, x), y, atol=1e-3)


def test_mixed_sparse_dense_frame_keeps_column_order():
    frame = pd.DataFrame(X).astype({j: pd.SparseDtype(float, 0) for j in range(1, 100, 3)})
    actual, expected = (linear.fit(x, Y, L1(0.1)) for x in (frame, X))
    assert_close(actual.coef, expected.coef, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_cached_gram_is_independent_of_earlier_calls(seed):
    rng = np.random.default_rng(seed)
    matrix = DenseMatrix(X, compute_origin(X, WEIGHTS, skip_near_zero=True))
    weights, center = WEIGHTS / 1, np.zeros(100)
    for iteration in range(40):
        weights = rng.random(120) if iteration % 11 == 10 else weights
        center = rng.normal(size=100) if iteration % 7 == 6 else center
        indices = rng.choice(100, rng.integers(1, 12), replace=False)
        x = (X - matrix.origin - center)[:, indices]
        gram = matrix.compute_gram(indices, weights, center[indices])
        assert_close(gram, x.T @ (weights[:, None] * x), atol=1e-9)
        gram[...] = np.nan


@pytest.mark.slow
def test_sparse_matrix_under_jit_and_vmap():
    def fit_coef(strength):
        return linear.fit(SPARSE, Y, L1(strength)).coef

    compiled = jax.jit(jax.vmap(fit_coef))
    for strengths in ([0.1, 0.05], [0.2, 0.1]):
        assert_close(
            compiled(np.array(strengths)), np.stack(list(map(fit_coef, strengths))), atol=1e-4
        )
        gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_similar_shapes_do_not_recompile(convert):
    def fit_and_predict(rows, columns):
        x = convert(RNG.normal(size=(rows, columns)))
        y = x @ np.eye(columns)[0] + RNG.normal(size=rows)
        model = linear.fit(x, y, L1(np.full(columns, 0.1)))
        search = linear.cross_validate(x, y, L1, num_strengths=5, min_ratio=0.1)
        loo = linear.cross_validate(x, y, L1, folds="loo", num_strengths=5, min_ratio=0.1)
        assert model.coef.shape == search.best.coef.shape == loo.best.coef.shape == (columns,)
        assert model.predict(x).shape == search.predict(x).shape == (rows,)

    fit_and_predict(512, 32)
    with record_compilations() as events:
        for shape in ((513, 33), (499, 27), (530, 38)):
            fit_and_predict(*shape)
        assert not events
        fit_and_predict(900, 32)
        assert events


def test_fit_is_independent_of_earlier_shapes():
    x, y = make_regression(500, 30)
    first = linear.fit(x, y, L1(0.01))
    for shape in ((530, 38), (490, 26), (540, 40)):
        linear.fit(*make_regression(*shape), L1(0.01))
    assert_identical(linear.fit(x, y, L1(0.01)), first)


def test_padded_lengths_are_independent_of_call_order():
    lengths = np.random.default_rng(0).permutation(np.arange(1, 20_000))
    for round_up, overhead in ((round_up_rows, 1 / 8), (round_up_columns, 1 / 16)):
        padded = np.array([round_up(int(x)) for x in lengths])
        buckets = np.unique(padded)
        np.testing.assert_array_equal(padded, buckets[np.searchsorted(buckets, lengths)])
        assert len(buckets) < 120 and (padded <= (1 + overhead) * lengths + 96).all()


@pytest.mark.slow
def test_padding_preserves_grid_and_objective():
    x = X[:, :5] / 100
    assert_close(linear.path(x, Y, L2).strengths[0], 10 * x.var(0).max())
    for penalty in (
        jaxreg.Box(1, 2) + L1(0.1),
        jaxreg.LogSum(0.1, 0.5),
        L2(0.1, center=np.ones(5)),
    ):
        model = linear.fit(x, Y, penalty)
        assert_close(
            model.value, np.mean((model.predict(x) - Y) ** 2) / 2 + penalty(model.coef)
        )


@pytest.mark.slow
def test_poisson_offset_equals_weighted_rate():
    rng = np.random.default_rng(1)
    x, exposure = X[:, :5], np.exp(2 * rng.normal(size=120))
    counts = rng.poisson(exposure * np.exp(ETA / 3))
    options = {"family": "poisson", "offset": np.log(exposure)}
    model = linear.fit(x, counts, L2(0.1), **options)
    reference = linear_model.PoissonRegressor(
        alpha=0.1 / exposure.mean(), solver="newton-cholesky", tol=1e-10
    )
    reference.fit(x, counts / exposure, sample_weight=exposure)
    assert_close(model.predict(x), reference.predict(x), 1e-3)
    assert_close(model.predict(x, np.log(exposure)), exposure * reference.predict(x), 1e-3)
    path = linear.path(x, counts, L1, num_strengths=30, **options)
    assert not path[0].selected and path[1].selected


@pytest.mark.parametrize(
    "family",
    ["gaussian", *(pytest.param(x, marks=pytest.mark.slow) for x in list(TARGETS)[1:])],
)
def test_offset_equals_column_with_fixed_coefficient(family):
    y, fixed_coef = (
        TARGETS[family],
        np.array([-0.5, 0, 0.5]) if family == "multinomial" else 0.5,
    )
    offset, x = np.multiply.outer(X[:, 0], fixed_coef), X[:, :5]
    low, high = (np.full((5, *np.shape(fixed_coef)), bound) for bound in (-np.inf, np.inf))
    low[0] = high[0] = fixed_coef
    options = {"strengths": [0.1], "family": family, "folds": 2}
    actual = linear.cross_validate(x[:, 1:], y, L2, offset=offset, **options)
    fixed = linear.cross_validate(x, y, lambda s: L2(s) + jaxreg.Box(low, high), **options)
    assert_close(actual.fold_losses, fixed.fold_losses, 1e-4)
    assert_close(actual.predict(x[:, 1:], offset), fixed.predict(x), atol=1e-4)


@pytest.mark.slow
def test_offset_frame_is_matched_by_class():
    y, offset = (
        np.array(list("abc"))[TARGETS["multinomial"]],
        pd.DataFrame(X[:, :3], columns=list("abc")),
    )
    models = [
        linear.fit(X[:, :5], y, L2(0.1), family="multinomial", offset=actual)
        for actual in (offset.to_numpy(), offset[list("cab")])
    ]
    assert_close(models[0].coef, models[1].coef)
    with pytest.raises(ValueError, match="but the classes are"):
        models[0].predict(X[:, :5], offset.rename(columns={"a": "z"}))


@pytest.mark.slow
def test_concurrent_fits_use_separate_matrices():
    def fit_coef(factor):
        return factor * linear.fit(SPARSE * factor, Y, L1(0.03 * factor)).coef

    with ThreadPoolExecutor(4) as pool:
        results = np.stack(list(pool.map(fit_coef, 2.0 ** np.arange(12))))
    assert_close(results, np.stack([fit_coef(1.0)] * 12), atol=1e-4)


@pytest.mark.slow
def test_class_label_encodings():
    def fit_model(y, family="binomial"):
        return linear.fit(X, y, L1(0.02), family=family)

    expected = fit_model(Y > 0)
    for classes in ((-1, 1), (1, 2), ("no", "yes")):
        model = fit_model(np.where(Y > 0, classes[1], classes[0]))
        assert model.classes == classes and f"coef for {classes[1]}" in repr(model)
        assert_close(model.coef, expected.coef)
    assert_close(fit_model(pd.Series(Y > 0, dtype="boolean")).coef, expected.coef)
    assert_close(jax.jit(fit_model)(np.sign(Y)).coef, expected.coef, atol=1e-4)
    model = fit_model(10 * TARGETS["multinomial"] - 10, "multinomial")
    assert model.classes == (-10, 0, 10) and "-10" in repr(model)
    assert_close(model.coef, fit_model(TARGETS["multinomial"], "multinomial").coef)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": SPARSE * np.where(np.arange(100) == 6, np.inf, 1)}, "inf at row 0 in column 6"),
        ({"X": SPARSE * 1j}, "real numbers"),
        ({"X": scipy.sparse.coo_array(Y)}, "non-empty matrix"),
        ({"offset": Y[1:]}, r"offset must have shape \(120,\), one entry for each row"),
        ({"offset": np.where(Y > 0, 0, -np.inf)}, "offset has NaN or inf at row"),
        ({"offset": pd.Series(Y)[::-1], "y": pd.Series(Y)}, "index of offset"),
        ({"offset": Y, "y": TARGETS["multinomial"], "family": "multinomial"}, r"\(120, 3\)"),
        ({"y": TARGETS["multinomial"] - 1, "family": "binomial"}, "y has -1, 0, 1"),
        ({"y": TARGETS["multinomial"], "family": "binomial"}, "y has 0, 1, 2"),
    ],
)
def test_invalid_sparse_matrix_offset_or_labels(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear.fit(**{"X": SPARSE, "y": Y, "penalty": L1(0.03)} | changes)

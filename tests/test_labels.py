"""Data frame labels are matched or rejected, and text is never parsed as numbers."""

import jax
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest

import jaxreg
from jaxreg import L1, L2, Box, GroupLasso, linear
from jaxreg.estimators import Regressor
from jaxreg.linear._inputs import validate_inputs
from tests.helpers import assert_close, assert_identical, make_regression

NAMES = ["d", "b", "a", "c"]
ROWS, RESPONSES = make_regression(24, 4, 4)
X = pd.DataFrame(ROWS, index=np.arange(24)[::-1] + 100, columns=NAMES)
Y = pd.Series(RESPONSES, X.index)
WEIGHTS = pd.Series(np.linspace(1, 2, 24), X.index)
FOLDS = pd.Series(np.arange(24) % 3, X.index)
VALUES = np.array([0.0, 9.0, 0.1, 0.3])
W, RUN = np.zeros(4), {"key": jax.random.key(0), "epochs": 2}


def make_shuffled_series(values):
    return pd.Series(values, NAMES).iloc[[3, 0, 2, 1]]


def loss_fn(w, x, y, *unused):
    return (x @ w - y) ** 2 / 2


def batch_loss_fn(w, batch, key):
    return loss_fn(w, *batch)


def run_fit(data=(X, Y), params=W, tx=None, **options):
    return jaxreg.fit(batch_loss_fn, params, tx or optax.sgd(0.1), data, **RUN, **options)


def run_tune(data=(X, Y), strengths=(0.1, 0.2), **options):
    return jaxreg.tune(batch_loss_fn, W, optax.sgd, data, strengths=strengths, **RUN, **options)


def run_cv(x=X, y=Y, **options):
    return linear.cross_validate(x, y, L1, [0.1], **options)


def run_minimize(*args, penalty=None, params=W):
    return jaxreg.minimize(loss_fn, params, penalty or L1(0.1), args)


@pytest.mark.parametrize(
    "call",
    [
        lambda: linear.fit(pd.DataFrame({"a": [0.0, 1]}), pd.Series([0.0, 1])[::-1], L1(0)),
        lambda: linear.fit(X, Y.reset_index(drop=True), L1(0)),
        lambda: linear.fit(X, (Y > 1).astype(str)[::-1], L1(0), family="binomial"),
        lambda: linear.path(ROWS, Y.to_frame(), L1, sample_weight=WEIGHTS[::-1]),
        lambda: run_cv(y=Y[::-1]),
        lambda: run_cv(folds=FOLDS[::-1]),
        lambda: run_cv(folds=[((FOLDS > 0)[::-1], (FOLDS == 0)[::-1])]),
        lambda: run_cv(folds=[(X.index[:9], X.index[9:])]),
        lambda: run_fit((X, Y[::-1])),
        lambda: run_fit({"x": X, "more": {"y": Y[::-1]}}),
        lambda: run_fit(sample_weight=WEIGHTS[::-1]),
        lambda: run_fit(validation=(X, Y[::-1])),
        lambda: run_fit(validation=(X, Y), validation_weight=WEIGHTS[::-1]),
        lambda: run_fit([(X, Y), (X, Y[::-1])]),
        lambda: run_fit([(X, Y)], sample_weight=lambda batch: WEIGHTS[::-1]),
        lambda: run_tune((X, Y[::-1])),
        lambda: run_tune(folds=FOLDS[::-1]),
        lambda: run_tune(stratify=FOLDS[::-1]),
        lambda: run_tune((ROWS, RESPONSES), sample_weight=WEIGHTS, folds=FOLDS[::-1]),
        lambda: run_tune(validation=(X, Y[::-1])),
        lambda: run_minimize(X, Y[::-1]),
        lambda: run_minimize(X[:12], Y[12:]),
        lambda: run_minimize(X, Y, {"weights": WEIGHTS[::-1]}),
        lambda: jaxreg.regularization_path(loss_fn, W, L1, (X, Y[::-1])),
        lambda: jaxreg.max_strength(loss_fn, W, L1, (X, Y[::-1])),
    ],
)
def test_mismatched_row_index_error(call):
    with pytest.raises(ValueError, match="index of"):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda other: run_fit([(X, Y), (other, Y)]),
        lambda other: run_fit([(X, Y)], validation=(other, Y)),
        lambda other: run_fit(validation=lambda epoch: [(other, Y)]),
        lambda other: run_fit(params=other.mean()),
        lambda other: run_tune(validation=(other, Y)),
        lambda other: run_tune(strengths=abs(other[:2])),
        lambda other: run_minimize(X, Y, other),
        lambda other: run_minimize(X, Y, other.mean()),
        lambda other: run_minimize(X, Y, params=other.mean()),
    ],
)
def test_mismatched_column_order_error(call):
    with pytest.raises(ValueError, match="another order"):
        call(X[sorted(NAMES)])


def test_matching_labels_equal_plain_arrays():
    unlabeled = {"sample_weight": WEIGHTS.to_numpy(), "folds": FOLDS.to_numpy()}
    labeled = {"sample_weight": WEIGHTS, "folds": FOLDS}
    assert_close(
        run_cv(**labeled).fold_losses, run_cv(ROWS, RESPONSES, **unlabeled).fold_losses
    )
    assert_close(run_tune(**labeled).params, run_tune((ROWS, RESPONSES), **unlabeled).params)
    expected = run_minimize(ROWS[:12], RESPONSES[:12]).params
    assert_close(run_minimize(X[:12], Y[:12], X[12:], Y[12:], X.mean()).params, expected)
    assert run_minimize(X[:4], Y[:4], X.mean()).converged


@pytest.mark.parametrize(
    "make_penalty",
    [
        lambda convert: L1(convert(VALUES)) + 2 * L2(0.3, center=convert(-VALUES)),
        pytest.param(
            lambda convert: L2.from_lambda(convert(VALUES), 3), marks=pytest.mark.slow
        ),
        pytest.param(
            lambda convert: Box(convert(VALUES - 0.01), convert(VALUES)), marks=pytest.mark.slow
        ),
        pytest.param(
            lambda convert: GroupLasso(0.3, group_ids=convert(np.array(["u", "v", "v", "w"]))),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_penalty_arguments_matched_by_column_name(make_penalty):
    assert_close(
        linear.fit(X, Y, make_penalty(make_shuffled_series)).coef,
        linear.fit(X, Y, make_penalty(np.asarray)).coef,
    )


@pytest.mark.slow
def test_box_bounds_with_different_label_orders():
    model = linear.fit(X, Y, Box(make_shuffled_series(VALUES), pd.Series(VALUES, NAMES)))
    assert_close(model.coef, VALUES)


@pytest.mark.slow
def test_box_with_labeled_and_unlabeled_bounds():
    table = pd.DataFrame({"z": [1.0, 0], "a": [0.0, 1]})
    box = Box(pd.Series({"z": 5.0, "a": 0.0}), np.array([6.0, 1.0]))
    assert_close(linear.fit(table, [9, 9], box, intercept=False).coef, np.array([6, 1]))


@pytest.mark.slow
def test_path_and_minimize_match_penalty_by_column_name():
    def make_labeled_l1(strength):
        return strength * L1(make_shuffled_series(VALUES))

    expected = linear.fit(X, Y, L1(VALUES), intercept=False).coef
    assert_close(linear.path(X, Y, make_labeled_l1, [1], intercept=False).coef[0], expected)
    assert_close(
        linear.cross_validate(X, Y, make_labeled_l1, [1], intercept=False).best.coef, expected
    )
    assert_close(run_minimize(X, Y, penalty=make_labeled_l1(1)).params, expected, atol=1e-4)
    path = jaxreg.regularization_path(loss_fn, W, make_labeled_l1, (X, Y), [1])
    assert_close(path.params[0], expected, atol=1e-4)
    with pytest.raises(TypeError, match=r"s \* jaxreg.L1\(series\)"):
        linear.path(X, Y, lambda s: L1(s * make_shuffled_series(VALUES)))


def test_default_index_is_positional_unless_columns_are_numbered():
    expected = linear.fit(X, Y, L1(VALUES)).coef
    assert_identical(linear.fit(X, Y, L1(pd.Series(VALUES))).coef, expected)
    assert_identical(linear.fit(ROWS, Y, L1(pd.Series(VALUES)[::-1])).coef, expected)
    numbered = X.set_axis([3, 2, 1, 0], axis=1)
    assert_identical(linear.fit(numbered, Y, L1(pd.Series(VALUES[::-1]))).coef, expected)


def test_group_weights_matched_by_group_label():
    weights = pd.Series({10: 5.0, 2: 1.0})
    assert (
        GroupLasso(1, group_ids=[2, 2, 10], group_weights=weights)(np.array([3.0, 4, 2])) == 15
    )


@pytest.mark.slow
def test_strength_frame_matched_by_feature_and_class():
    classes = np.array(["low", "mid", "high"])[np.digitize(Y, [0, 2])]
    values = np.outer(VALUES + 0.01, [1, 0.1, 0.5])
    frame = pd.DataFrame(values, NAMES, ["high", "low", "mid"]).iloc[::-1, ::-1]
    for labeled, unlabeled in ((frame, values), (frame["high"], values[:, :1])):
        actual, expected = (
            linear.fit(X, classes, L1(x), family="multinomial").coef
            for x in (labeled, unlabeled)
        )
        assert_identical(actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: linear.fit(X, Y, L1(make_shuffled_series(VALUES).drop("b"))),
            "L1 strength .* has 'b'",
        ),
        (lambda: linear.fit(ROWS, Y, L1(make_shuffled_series(VALUES))), "no names"),
        (lambda: linear.fit(X, Y, L1(pd.Series(1.0, [*NAMES, "a"]))), "occurs twice"),
        (lambda: L2(1, center=make_shuffled_series(VALUES))(W), "L2 center .* no names"),
        (lambda: L1(lambda step: make_shuffled_series(VALUES)).at(0)(W), "no names"),
        (
            lambda: GroupLasso(1, group_ids=make_shuffled_series([0, 0, 1, 1]))(W),
            "group_ids .* no names",
        ),
        (lambda: GroupLasso(1, group_ids=[1, 2], group_weights=pd.Series([1, 2])), "be 1, 2"),
        (lambda: run_minimize(ROWS, Y, penalty=L1(make_shuffled_series(VALUES))), "no names"),
        (
            lambda: run_fit(
                tx=jaxreg.proximal(optax.sgd(0.1), L1(make_shuffled_series(VALUES)))
            ),
            "no names",
        ),
    ],
)
def test_unmatched_labels_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [object, str, "string", "category"])
@pytest.mark.parametrize(
    "call",
    [
        lambda code: linear.fit(X.assign(code=code), Y, L1(0.1)),
        lambda code: linear.fit(X, code, L1(0.1)),
        lambda code: linear.fit(X, Y, L1(0.1), sample_weight=code),
        lambda code: linear.fit(ROWS, Y, L1(0.1)).predict(X.iloc[:, 1:].assign(code=code)),
        lambda code: run_fit((X.assign(code=code), Y)),
        lambda code: run_fit([(X, code)]),
        lambda code: run_tune((X, code)),
        lambda code: run_minimize(X.assign(code=code), Y),
        L1,
    ],
)
def test_numeric_text_error_names_column(call, dtype):
    with pytest.raises((TypeError, ValueError), match="in column 'code'"):
        call(pd.Series(["01", "02"] * 12, X.index, dtype, "code"))


@pytest.mark.parametrize("dtype", [str, bytes, object])
def test_text_array_error(dtype):
    text = ROWS.astype(str).astype(dtype)
    for call in (
        lambda x, y: linear.fit(x, y, L1(0.1)),
        run_minimize,
        lambda *data: run_fit(data),
    ):
        with pytest.raises(ValueError, match=r"has text.* in column 0"):
            call(text, RESPONSES)


@pytest.mark.parametrize("convert", [pa.table, pa.record_batch])
def test_arrow_tables_match_pandas_frames(convert):
    table, y = convert(X.to_dict("list")), pa.chunked_array([RESPONSES[:9], RESPONSES[9:]])
    model, expected = (
        linear.fit(*data, L1(make_shuffled_series(VALUES))) for data in ((table, y), (X, Y))
    )
    assert model.feature_names == tuple(NAMES)
    assert_close(model.coef, expected.coef)
    reordered = table.select(sorted(NAMES)).append_column("note", pa.array(["text"] * 24))
    assert_close(model.predict(reordered), expected.predict(X))
    assert_close(run_cv(table, y).fold_losses, run_cv().fold_losses)
    assert_identical(run_fit((table, y)).params, run_fit().params)
    assert_identical(run_tune((table, y)).params, run_tune().params)
    penalty = L1(make_shuffled_series(VALUES))
    assert_close(
        run_minimize(table, y, penalty=penalty).params,
        run_minimize(X, Y, penalty=penalty).params,
    )
    assert_close(Regressor(penalty).fit(pa.table(table), y).coef_, expected.coef, atol=1e-4)
    with pytest.raises(ValueError, match="another order"):
        run_fit((table, y), validation=(table.select(sorted(NAMES)), y))


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["01", "02"] * 12),
        pa.array([1, 2] * 12).dictionary_encode(),
        pa.array([1, None] * 12),
        pa.array(range(24), pa.timestamp("s")),
    ],
    ids=["text", "dictionary", "null", "timestamp"],
)
def test_invalid_arrow_column_error_names_column(column):
    table = pa.table(X.to_dict("list")).append_column("code", column)
    with pytest.raises((TypeError, ValueError), match="in column 'code'"):
        linear.fit(table, RESPONSES, L1(0.1))


def test_arrow_offsets_are_matched_by_class():
    offset = {name: ROWS[:, index] for index, name in enumerate("cab")}
    inputs = validate_inputs(ROWS, list("abc") * 8, "multinomial", None, pa.table(offset))
    assert_identical(inputs.offset, ROWS[:, [1, 2, 0]])


def test_object_dtype_numbers_are_accepted():
    assert_identical(run_fit((X.astype(object), Y)).params, run_fit().params)

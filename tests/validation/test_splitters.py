"""A scikit-learn splitter passed as `folds` receives the caller's X and y."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.model_selection import KFold, StratifiedKFold

import jaxreg
from jaxreg import L1, linear
from jaxreg.estimators import Classifier, Regressor
from tests.helpers import assert_identical, make_regression

X, Y = make_regression(24, 4, 4)
LABELS = np.arange(24) // 12


class StopSplit(Exception):
    """Carries the arguments of `split`, so that nothing has to be fitted."""


class RecordingSplitter:
    def split(self, X, y):
        raise StopSplit(X, y)


def compute_loss(w, batch, key):
    return (batch[0] @ w - batch[1]) ** 2


def run_tune(data, **options):
    options |= {"strengths": [0.1], "key": jax.random.key(0), "epochs": 1}
    return jaxreg.tune(compute_loss, np.zeros(4), optax.sgd, data, **options)


@pytest.mark.parametrize(
    ("call", "y"),
    [
        (lambda x, y, folds: linear.cross_validate(x, y, L1, folds=folds), Y),
        (
            lambda x, y, folds: linear.cross_validate(x, y, L1, folds=folds, family="binomial"),
            np.where(LABELS, "yes", "no"),
        ),
        (lambda x, y, folds: Regressor(cv=folds).fit(x, y), Y),
        (lambda x, y, folds: Classifier(cv=folds).fit(x, y), 5.0 * LABELS),
        (lambda x, y, folds: run_tune((x, y), folds=folds), Y),
        (lambda x, y, folds: run_tune((x, Y), folds=folds, stratify=y), LABELS),
    ],
)
def test_splitter_receives_x_and_y(call, y):
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(StopSplit) as stop:
        call(frame, y, RecordingSplitter())
    assert stop.value.args[0] is frame
    np.testing.assert_array_equal(stop.value.args[1], y)


def test_tune_accepts_stratified_k_fold():
    splitter = StratifiedKFold(2)
    actual, expected = (
        run_tune((X, LABELS), folds=folds) for folds in (splitter, splitter.split(X, LABELS))
    )
    assert_identical(actual.fold_losses, expected.fold_losses)


def test_splitter_indexes_dict_data_by_key():
    with pytest.raises(StopSplit) as stop:
        run_tune({"x": X, "y": Y}, folds=RecordingSplitter())
    rows, y = stop.value.args
    assert rows["x"] is X and len(rows) == 24 and y is None
    assert [len(held_out) for _, held_out in KFold(2).split(rows)] == [12, 12]
    with pytest.raises(ValueError, match="Pass the labels as stratify="):
        run_tune({"x": X, "y": LABELS}, folds=StratifiedKFold(2))

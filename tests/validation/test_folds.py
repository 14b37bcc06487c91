import jax
import numpy as np
import pytest

from jaxreg.validation._folds import Folds
from jaxreg.validation._settings import choose_strength


def test_stratified_folds_partition_rows():
    labels = np.repeat([0, 1], [18, 5])
    folds = Folds(5, 23, jax.random.key(0), labels)
    assert sorted(np.concatenate([held_out for _, held_out in folds])) == list(range(23))
    for train, held_out in folds:
        assert sorted([*train, *held_out]) == list(range(23))
        assert labels[held_out].sum() == 1


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        (1, "at least 2"),
        (5, r"more folds \(5\) than rows \(4\)"),
        ([0, 1, 0], "shape .3,. for 4 rows"),
        ([([0, 1], [1, 2])], "trains and validates on row 1"),
        ([([0, 1], [4])], "row indices"),
        (iter(()), "empty"),
    ],
)
def test_invalid_folds_raise(folds, message):
    with pytest.raises(ValueError, match=message):
        Folds(folds, 4)


def test_one_standard_error_rule_ignores_failures():
    losses = np.array([[0, np.nan], [3, 3], [1.4, 1.4], [0.5, 1.5]])
    choice = choose_strength(losses, np.ones(2), np.array([8, 4, 2, 1]))
    assert (choice.best, choice.one_se, choice.standard_error[3]) == (3, 2, 0.5)

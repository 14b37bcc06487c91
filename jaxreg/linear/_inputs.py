"""Validation of the arguments X, y, `sample_weight` and `offset`.

`validate_inputs` converts them to arrays without changing their precision, and encodes class
labels as indices. An *output* is a column of the linear predictor: the multinomial family has
one per class, and the other families have a single one.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    NON_NEGATIVE,
    as_rectangular_array,
    check_same_rows,
    contains_text,
    describe_column,
    encode_labels,
    get_column_names,
    is_traced,
    join_truncated,
    make_index_labels,
    select_columns,
)
from jaxreg.linear._families import MULTINOMIAL, ResponseFamily, get_family
from jaxreg.linear._tables._conversion import (
    Array,
    as_matrix,
    as_real_array,
    check_finite,
    check_not_truncated,
    fetch_if_concrete,
)
from jaxreg.linear._tables._scales import check_no_underflow
from jaxreg.penalties import ColumnLabels

# The labels of class 0, 1 and so on, or None if they are those indices.
type Classes = tuple[str | int, ...] | None


@dataclasses.dataclass(frozen=True)
class ValidatedInputs:
    """The user's arrays, unpadded. `y` and `offset` have shape (rows, outputs).

    `x` is a NumPy, JAX or CSC array. Concrete `weights` are scaled to a maximum of 1.
    """

    x: Any
    y: Array
    weights: Array
    offset: Array | None
    family: ResponseFamily
    feature_names: tuple[str, ...] | None
    classes: Classes

    def get_labels(self) -> ColumnLabels:
        """Return the labels that a penalty's pandas arguments are matched with."""
        features = self.feature_names or make_index_labels(self.x.shape[1])
        classes = tuple(map(str, self.classes or range(self.y.shape[1])))
        return ColumnLabels((features,), classes if self.family == MULTINOMIAL else None)


# An array that a jitted function closes over must stay concrete to be checked.
@jax.ensure_compile_time_eval()
def validate_inputs(
    X: object, y: object, family_name: str, sample_weight: object, offset: object
) -> ValidatedInputs:
    """Check and convert the arguments of `fit`.

    It does not scan `X` for NaN, which the solver's first pass detects at no extra cost.
    """
    family, x = get_family(family_name), as_matrix(X)
    responses, classes = _convert_responses(y, family)
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"X must be a non-empty matrix (rows, features), got shape {x.shape}.")
    weights: Array = np.ones(row_count := x.shape[0])
    if sample_weight is not None:
        weights = as_real_array("sample_weight", sample_weight)
    for name, vector in (("y", responses), ("sample_weight", weights)):
        if vector.shape != (row_count,):
            raise ValueError(
                f"{name} must have shape ({row_count},), one entry for each row of X, "
                f"got shape {vector.shape}."
            )
    check_same_rows({"X": X, "y": y, "sample_weight": sample_weight, "offset": offset})
    check_finite("y", responses := fetch_if_concrete(responses))
    NON_NEGATIVE.check("sample_weight", weights)
    if not is_traced(weights):
        if not np.any(weights := np.asarray(weights, float)):
            raise ValueError("sample_weight is zero for every row.")
        weights = weights / weights.max()
    if family.is_classifier and classes is None:
        responses, classes = _encode_integer_labels(responses, weights, family)
    if not (is_traced(weights) or is_traced(responses)):
        family.check_responses(np.asarray(responses, float)[weights > 0])
    check_no_underflow(X, x)
    for name, array in (("X", x), ("sample_weight", weights), ("y", responses)):
        check_not_truncated(name, array)
    targets = family.encode_targets(responses, x.shape)
    offsets = None if offset is None else validate_offset(offset, targets.shape, classes)
    return ValidatedInputs(x, targets, weights, offsets, family, get_column_names(X), classes)


def validate_offset(offset: object, shape: tuple[int, ...], classes: Classes) -> Array:
    """Return `offset` with `shape`, which is (rows, outputs).

    The columns of a frame are matched with `classes` by name, unless they are 0, 1 and so on.
    """
    names, expected = get_column_names(offset), tuple(map(str, classes or range(shape[1])))
    if names and shape[1] > 1 and names != make_index_labels(len(names)):
        if sorted(names) != sorted(expected):
            raise ValueError(f"offset has the columns {names}, but the classes are {expected}.")
        offset = select_columns(offset, list(map(names.index, expected)))
    values = fetch_if_concrete(as_real_array("offset", offset))
    expected_shape = shape[:1] if shape[1] == 1 else shape
    if values.shape not in (shape, expected_shape):
        raise ValueError(
            f"offset must have shape {expected_shape}, one entry for each row of X"
            f"{'' if shape[1] == 1 else ' and each class'}, got {values.shape}."
        )
    check_finite("offset", values)
    check_not_truncated("offset", values)
    return values.reshape(shape)


def _convert_responses(y: object, family: ResponseFamily) -> tuple[Array, Classes]:
    """Return `y` as a numeric vector, and its sorted labels if they are text."""
    classes = None
    if not isinstance(y, jax.Array) and contains_text(as_rectangular_array("y", y)):
        if not family.is_classifier:
            location = "" if getattr(y, "name", None) is None else describe_column(y, 0)
            raise ValueError(
                f"y must be numeric, but has text{location}. If it names classes, pass "
                'family="binomial" or "multinomial". Otherwise, apply pandas.to_numeric.'
            )
        names, y = encode_labels("y", y)
        _check_class_count(classes := tuple(names.astype(str).tolist()), family)
    responses = as_real_array("y", y)
    return responses[:, 0] if responses.shape[1:] == (1,) else responses, classes


def _encode_integer_labels(
    y: Array, weights: Array, family: ResponseFamily
) -> tuple[Array, Classes]:
    """Return the class index of each integer label in `y`, and the sorted labels.

    Traced labels must be 0 and 1, or −1 and 1, and others become NaN. Invalid concrete labels
    are returned unchanged, for `ResponseFamily.check_responses` to report.
    """
    if is_traced(y):
        return jnp.where((y == 0) | (abs(y) == 1), y == 1, jnp.nan), None
    # A row of weight 0 may hold any value, but a multinomial class always keeps its output.
    uses_all_rows = is_traced(weights) or (family == MULTINOMIAL and not (y % 1).any())
    labels = np.unique(y if uses_all_rows else y[weights > 0])
    if len(labels) < 2 or (labels % 1).any():
        return y, None
    _check_class_count(classes := tuple(map(int, labels)), family)
    if classes == tuple(range(len(classes))):
        return y, None
    return np.searchsorted(labels, y).clip(max=len(labels) - 1), classes


def _check_class_count(classes: tuple[str | int, ...], family: ResponseFamily) -> None:
    if family != MULTINOMIAL and len(classes) != 2:
        labels = join_truncated(list(map(str, classes)), ", ")
        raise ValueError(f"The binomial family needs two classes, but y has {labels}.")

"""The range of column scales that the solver dtype supports, and the errors outside it.

The *scale* of a column is its standard deviation.
"""

import numpy as np

from jaxreg._core import describe_column, get_default_float_dtype, is_traced
from jaxreg.linear._tables._conversion import HostArray, as_matrix, is_sparse, to_dense

# The host squares the entries in float64.
_MIN_HOST_SCALE = 1e-150


def get_min_scale(standardize: bool) -> float:
    """Return the smallest supported column scale. Its reciprocal is the largest.

    The limit keeps gradients from underflowing. It is tighter without `standardize`, because
    the step size of the proximal map then contains the inverse variance.
    """
    tiny = float(np.finfo(get_default_float_dtype()).tiny)
    return max(1e10 * tiny if standardize else 10 * tiny**0.5, _MIN_HOST_SCALE)


def check_no_underflow(X: object, x: HostArray) -> None:
    """Raise if a non-zero column of `x = as_matrix(X)` is all zeros in the solver dtype."""
    if is_traced(x) or x.dtype != np.float64:
        return
    limit = max(1e3 * float(np.finfo(get_default_float_dtype()).tiny), _MIN_HOST_SCALE)
    if is_sparse(x):
        if np.abs(x.data).min(initial=np.inf) >= limit:
            return
        magnitudes = to_dense(abs(x).max(0))
    else:
        # One entry above `limit` is enough, so most columns are read for a few rows only.
        magnitudes, start, block_rows = np.zeros(x.shape[1]), 0, 4
        x = np.asarray(x)
        while start < len(x) and (columns := np.flatnonzero(magnitudes < limit)).size:
            block = abs(x[start : start + block_rows, columns])
            magnitudes[columns] = np.maximum(magnitudes[columns], block.max(0))
            start, block_rows = start + block_rows, min(4 * block_rows, 1024)
    for index in np.flatnonzero((magnitudes > 0) & (magnitudes < limit)).tolist():
        raise _make_scale_error(X, index, magnitudes[index], standardize=True)


def check_column_scales(X: object, standardize: bool) -> None:
    """Raise if a column of `X` has an unsupported scale. It runs only after a failed solve."""
    x, limit = as_matrix(X), get_min_scale(standardize)
    x = x if is_sparse(x) else np.asarray(x)
    for index in range(x.shape[1]):
        column = to_dense(x[:, [index]]).astype(float)
        magnitude = abs(column).max() or 1.0
        scale = magnitude * ((column / magnitude).std() or 1.0)
        if not limit <= scale <= 1 / limit:
            raise _make_scale_error(X, index, scale, standardize)


def _make_scale_error(X: object, index: int, scale: float, standardize: bool) -> ValueError:
    """Return the error for column `index` of `X`, with each fix that applies to `scale`."""
    limit, fixes = get_min_scale(standardize), ["Rescale or drop that column"]
    if get_min_scale(True) <= scale <= 1 / get_min_scale(True):
        fixes.append("pass standardize=True")
    if get_default_float_dtype() == np.float32:
        fixes.append("set jax_enable_x64")
    return ValueError(
        f"X has values of scale {scale:.0e}{describe_column(X, index)}, outside the range "
        f"{limit:.0e} to {1 / limit:.0e} that a {get_default_float_dtype()} solve supports. "
        f"{', or '.join(fixes)}."
    )

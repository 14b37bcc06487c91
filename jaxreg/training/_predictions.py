"""Computes each `DatasetMetric` on the host, from the arrays of all validation batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxreg._core import is_low_precision
from jaxreg.training._device_loop import RowScores


@dataclasses.dataclass(frozen=True)
class PooledPredictions:
    """The arguments of one metric's `function`, without the entries of weight 0.

    Attributes:
        weights: The weight of each entry.
        rows: The index of each entry's row, among the rows of all batches.
    """

    name: str
    function: Callable[..., Any]
    arrays: list[np.ndarray]
    weights: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_batches(
        cls, name: str, function: Callable[..., Any], batches: list[RowScores]
    ) -> Self:
        """Concatenate the predictions `name` of `batches`, which are on the host."""
        parts, start = [], 0
        for batch in batches:
            (arrays, mask), weights = batch.predictions[name], np.asarray(batch.weights)
            if mask is not None:
                weights = (np.asarray(mask).T * weights).T
            indices = np.nonzero(weights)
            parts.append([weights[indices], start + indices[0], *(x[indices] for x in arrays)])
            start += len(weights)
        columns = list(zip(*parts, strict=True))
        for column in columns:
            if len(shapes := {x.shape[1:] for x in column}) > 1:
                raise ValueError(
                    f"The rows of DatasetMetric {name!r} have the shapes {sorted(shapes)}. "
                    "Pad them to one shape, or flatten them with mask=."
                )
        weights, rows, *values = map(np.concatenate, columns)
        # Other libraries do not accept bfloat16.
        values = [x.astype(np.float32) if is_low_precision(x) else x for x in values]
        return cls(name, function, values, weights, rows)

    def compute_metric(self, is_kept: np.ndarray | slice = slice(None)) -> float:
        """Call `function` on the entries `is_kept`. The result is NaN if one of them is."""
        arrays, weights = [x[is_kept] for x in self.arrays], self.weights[is_kept]
        if not weights.size or any(np.isnan(x).any() for x in arrays):
            return np.nan
        options = {"sample_weight": weights} if np.ptp(self.weights) else {}
        try:
            value = self.function(*arrays, **options)
        except Exception as error:
            error.add_note(f"This was raised by the function of DatasetMetric {self.name!r}.")
            raise
        if np.shape(value) or value is None:
            actual = "None" if value is None else f"shape {np.shape(value)}"
            raise TypeError(f"DatasetMetric {self.name!r} must give one number, got {actual}.")
        return float(value)

"""Selects the whole units whose removal from a layer's inputs adds the least error.

The selection is greedy, as in Meng et al. (2024), "OSSCAR", arXiv 2403.12983. The next unit is
the one whose removal adds the least squared error after a refit, so a duplicate is removed
first. `inverse` is the inverse Gram matrix, in which each unit has `width` consecutive inputs.
"""

import numpy as np

# The greedy selection is exact among this many inputs, between updates of the whole layer.
_CANDIDATE_INPUT_COUNT = 256

type _Problem = tuple[np.ndarray, np.ndarray]
"""An inverse Gram matrix and the kernel for the same inputs."""


def select_removed_units(
    gram: np.ndarray,
    kernel: np.ndarray,
    unit_inputs: np.ndarray,
    count: int,
    excluded: np.ndarray | None = None,
) -> np.ndarray:
    """Return the mask of the `count` units whose removal adds the least error.

    Args:
        gram: Positive definite, of shape (groups, inputs, inputs).
        kernel: Of shape (groups, inputs, outputs).
        unit_inputs: The input indices of each unit, of shape (units, width).
        excluded: The indices of inputs that are already removed.
    """
    inverse = np.linalg.inv(gram)
    if excluded is not None and excluded.size:
        inverse, kernel = _drop_inputs(inverse, kernel, excluded, np.arange(gram.shape[1]))
    # `inverse` already accounts for the inputs outside these units, which need no updates.
    inputs, (unit_count, width) = unit_inputs.ravel(), unit_inputs.shape
    inverse, kernel = inverse[:, inputs[:, None], inputs], kernel[:, inputs]

    def get_inputs(units: np.ndarray | list[int]) -> np.ndarray:
        return (np.reshape(units, (-1, 1)) * width + np.arange(width)).ravel()

    def drop_units(inverse: np.ndarray, kernel: np.ndarray, units: list[int]) -> _Problem:
        kept = np.delete(np.arange(kernel.shape[1] // width), units)
        return _drop_inputs(inverse, kernel, get_inputs(units), get_inputs(kept))

    remaining, candidate_count = np.arange(unit_count), max(_CANDIDATE_INPUT_COUNT // width, 8)
    while (pending := len(remaining) - unit_count + count) > 0:
        costs = _compute_removal_costs(inverse, kernel, width)
        candidates, selected = np.argsort(costs, stable=True)[:candidate_count], []
        inputs = get_inputs(candidates)
        # Only inner products of the candidates' rows matter, and QR preserves those.
        rows = np.linalg.qr(kernel[:, inputs].mT, mode="r").mT
        subproblem = inverse[:, inputs[:, None], inputs], rows
        for _ in range(min(pending, max(len(candidates) // 4, 1))):
            best = int(np.argmin(_compute_removal_costs(*subproblem, width)))
            selected.append(candidates[best])
            subproblem = drop_units(*subproblem, [best])
            candidates = np.delete(candidates, best)
        inverse, kernel = drop_units(inverse, kernel, selected)
        remaining = np.delete(remaining, selected)
    return ~np.isin(np.arange(unit_count), remaining)


def _compute_removal_costs(inverse: np.ndarray, kernel: np.ndarray, width: int) -> np.ndarray:
    """Return the squared error that removing each unit would add, after a refit."""
    inputs = np.arange(kernel.shape[1]).reshape(-1, width)
    blocks = inverse[:, inputs[:, :, None], inputs[:, None]]
    rows = kernel.reshape(len(kernel), len(inputs), width, -1)
    return np.sum(np.linalg.inv(blocks) * (rows @ rows.mT), (0, 2, 3))


def _drop_inputs(
    inverse: np.ndarray, kernel: np.ndarray, removed: np.ndarray, kept: np.ndarray
) -> _Problem:
    """Return `inverse` and the refitted `kernel` for the `kept` inputs, by Schur complement."""
    columns = inverse[:, :, removed]
    factors = columns[:, kept] @ np.linalg.inv(columns[:, removed])
    inverse = inverse.take(kept, 1).take(kept, 2) - factors @ columns[:, kept].mT
    return inverse, kernel[:, kept] - factors @ kernel[:, removed]

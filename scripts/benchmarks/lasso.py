"""The problems that the solvers are timed on, and the duality gap that all must reach."""

import functools

import numpy as np
import scipy

from examples import fashion_mnist


def make_correlated_problem(rows, columns, correlation=0.6):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows))
    for j in range(1, columns):
        x[j] = correlation * x[j - 1] + np.sqrt(1 - correlation**2) * x[j]
    signal = rng.normal(size=50) @ x[rng.choice(columns, 50, replace=False)]
    y = signal + signal.std() / 3 * rng.normal(size=rows)
    return LassoProblem(x.T, y - y.mean(), "gaussian")


def load_shirts_problem():
    """Load the 2,000 Fashion-MNIST test images of T-shirts and shirts."""
    images, labels = fashion_mnist.load_split("t10k")
    rows = (labels == 0) | (labels == 6)
    return LassoProblem(
        images[rows].reshape(-1, 784) / 255, 1.0 * (labels[rows] == 6), "binomial"
    )


def make_word_count_problem(rows, columns, words_per_row, family="gaussian"):
    """Sample word counts by Zipf's law. 300 of the 2,000 most frequent words determine y."""
    rng = np.random.default_rng(0)
    frequencies = 1 / (3 + np.arange(columns))
    word_ids = rng.choice(columns, rows * words_per_row, p=frequencies / frequencies.sum())
    indices = np.int32(np.arange(len(word_ids)) // words_per_row), np.int32(word_ids)
    x = scipy.sparse.csc_matrix((np.ones(len(word_ids)), indices), (rows, columns))
    signal = x[:, rng.choice(2000, 300, replace=False)] @ rng.normal(size=300)
    y = signal - signal.mean() + signal.std() / 2 * rng.normal(size=rows)
    return LassoProblem(
        x[:, rng.permutation(columns)], y if family == "gaussian" else 1.0 * (y > 0), family
    )


class LassoProblem:
    def __init__(self, x, y, family):
        self.y, self.family, self.is_sparse = y, family, scipy.sparse.issparse(x)
        self.x = x.sorted_indices() if self.is_sparse else np.ascontiguousarray(x - x.mean(0))
        self.x_column_major = self.x if self.is_sparse else np.asfortranarray(self.x)
        self.is_gaussian = family == "gaussian"
        self.max_strength = abs(self.x.T @ (y if self.is_gaussian else y - 0.5)).max() / len(y)

    @functools.cached_property
    def curvature(self):
        """The Lipschitz constant of the loss's gradient."""
        tall = self.x if self.x.shape[0] >= self.x.shape[1] else self.x.T
        return (
            np.linalg.eigvalsh(tall.T @ tall)[-1] / len(self.y) / (1 if self.is_gaussian else 4)
        )

    def compute_max_gap(self, coefs, strengths):
        """Return the largest duality gap over `strengths`, over the objective at zero."""
        w, y = np.reshape(coefs, (len(strengths), -1)), self.y
        eta = w @ self.x.T
        residual = y - (eta if self.is_gaussian else np.exp(-np.logaddexp(0, -eta)))
        residual *= np.minimum(1, strengths * len(y) / abs(residual @ self.x).max(1))[:, None]
        if self.is_gaussian:
            losses, null = (y - eta) ** 2 / 2, np.mean(y**2) / 2
            dual = residual * y - residual**2 / 2
        else:
            losses, null, p = np.logaddexp(0, eta) - y * eta, np.log(2), y - residual
            dual = -sum(q * np.log(np.where(q > 0, q, 1)) for q in (p, 1 - p))
        return np.max((losses - dual).mean(1) + strengths * abs(w).sum(1)) / null

"""Gaussian process regression, the surrogate model of the search.

It uses NumPy, because its data grow with every trial and JAX would compile for each size.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
import scipy

# The hyperparameters have log-normal priors. These are the median of the noise's standard
# deviation, and the standard deviations of log(length scale, signal std, noise std).
_PRIOR_NOISE_STD = 0.1
_PRIOR_LOG_STDS = 0.6, 0.5, 1.0
_CONSTANT_VARIANCE, _DIAGONAL_JITTER = 0.3, 1e-4


@dataclasses.dataclass(frozen=True)
class GaussianProcess:
    """A process conditioned on `targets` at `points`.

    Its covariance is a Matérn 5/2 kernel with one length scale per column of `points`, plus a
    constant and white noise.
    """

    length_scales: np.ndarray
    signal_variance: float
    noise_variance: float
    points: np.ndarray
    targets: np.ndarray

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        targets: np.ndarray,
        prior_scales: list[float],
        prior_signal_std: float = 1.0,
    ) -> "GaussianProcess":
        """Return the process with the maximum a posteriori hyperparameters.

        Args:
            points: The inputs, of shape (trials, columns).
            targets: The outputs, with approximately zero mean and unit variance.
            prior_scales: The prior median of each length scale.
            prior_signal_std: The prior median of the signal's standard deviation.
        """
        column_count = points.shape[1]
        prior_mean = np.log([*prior_scales, prior_signal_std, _PRIOR_NOISE_STD])
        prior_std = np.repeat(_PRIOR_LOG_STDS, (column_count, 1, 1))

        def build_process(log_params: np.ndarray) -> GaussianProcess:
            signal, noise = np.exp(2 * log_params[column_count:])
            return cls(np.exp(log_params[:column_count]), signal, noise, points, targets)

        def compute_loss(log_params: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = build_process(log_params).compute_negative_log_likelihood()
            z = (log_params - prior_mean) / prior_std
            return value + z @ z / 2, gradient + z / prior_std

        bounds = scipy.optimize.Bounds(prior_mean - 4 * prior_std, prior_mean + 4 * prior_std)
        options = {"maxiter": 20, "ftol": 1e-4}
        result = scipy.optimize.minimize(
            compute_loss, prior_mean, jac=True, bounds=bounds, options=options
        )
        return build_process(result.x)

    def compute_negative_log_likelihood(self) -> tuple[float, np.ndarray]:
        """Return the negative log marginal likelihood, up to a constant, and its gradient.

        The gradient is with respect to the logs of the length scales, the signal standard
        deviation and the noise standard deviation.
        """
        kernel, derivative = self._compute_kernel(self.points)
        covariance = self._compute_covariance(kernel)
        precision = np.linalg.inv(covariance)
        weights = precision @ self.targets
        # Twice the gradient with respect to `covariance`.
        cotangent = precision - np.outer(weights, weights)
        x, pairwise = self.points / self.length_scales, cotangent * derivative
        scale_gradient = pairwise.sum(1) @ x**2 - np.sum(x * (pairwise @ x), 0)
        noise_gradient = self.noise_variance * np.trace(cotangent)
        gradient = np.r_[scale_gradient, np.sum(cotangent * kernel), noise_gradient]
        return (self.targets @ weights + np.linalg.slogdet(covariance)[1]) / 2, gradient

    def _compute_kernel(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return k(queries, points) and its derivative in -d²/2, for the scaled distance d."""
        scales = self.length_scales
        r = 5**0.5 * scipy.spatial.distance.cdist(queries / scales, self.points / scales)
        decay = self.signal_variance * np.exp(-r)
        return (1 + r + r * r / 3) * decay, 5 / 3 * (1 + r) * decay

    def _compute_covariance(self, kernel: np.ndarray) -> np.ndarray:
        diagonal = (self.noise_variance + _DIAGONAL_JITTER) * np.eye(len(kernel))
        return kernel + _CONSTANT_VARIANCE + diagonal

    @functools.cached_property
    def _precision(self) -> np.ndarray:
        return np.linalg.inv(self._compute_covariance(self._compute_kernel(self.points)[0]))

    def condition_on_pending_points(self, points: np.ndarray) -> Self:
        """Add `points` with their predicted means as targets, to avoid proposing them again."""
        targets = np.r_[self.targets, self.predict(points)[0]]
        return dataclasses.replace(self, points=np.r_[self.points, points], targets=targets)

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation at `points`, excluding the noise."""
        cross = self._compute_kernel(points)[0] + _CONSTANT_VARIANCE
        weights = cross @ self._precision
        variance = self.signal_variance + _CONSTANT_VARIANCE - np.sum(weights * cross, 1)
        return weights @ self.targets, np.sqrt(np.maximum(variance, 1e-12))

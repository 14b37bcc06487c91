"""The two rules by which `proximal` tracks a subgradient and reaches exact zeros.

Both give the optimizer g + s, where g is the gradient of the loss and s a subgradient of the
penalty at the weights w. Whatever its preconditioner, its fixed points then have g + s = 0, and
are stationary points of loss + penalty. This is the normal-map method (Qiu, Jiang and Milzarek,
arXiv 2305.05828) with any optimizer instead of SGD.

Where w does not determine s, as at a zero, s comes from the *dual*: a running mean of −g in the
state, whose length `_window.py` sets. A rule's `add_subgradient` runs before the optimizer, and
its `adjust_step` afterwards, on the optimizer's step u. Both also return the duals they change.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxreg._core import get_real_dtype, multiply_by_real, promote_dtypes
from jaxreg.penalties import (
    Arrays,
    GroupedPenalty,
    GroupLasso,
    JointProx,
    NonNegative,
    SparsePenalty,
    sum_gradients,
)
from jaxreg.transforms._chains._marks import Trait, get_prox_traits
from jaxreg.transforms._leaf_state import compute_step_to_target
from jaxreg.transforms._window import MeanWindow, decode_dual

# In units of the slope at zero. Clipping at 1 would bias the mean, and without clipping one
# outlier would dominate it for many windows.
_MAX_MEAN = 2
# Without a slope at zero to compare with, this bounds the window to about 1,000 steps.
_MAX_RELATIVE_GRADIENT = 8


@dataclasses.dataclass(frozen=True)
class SignRule:
    """The rule for real, entrywise penalties with a kink at zero.

    A weight stops at zero instead of crossing it, and leaves once the running mean of
    −g reaches the penalty's slope there. The dual is that mean. It is updated first and
    needs no reduction, so XLA can update every array in place.
    """

    joint: JointProx
    window: MeanWindow

    def add_subgradient(self, w: Arrays, g: Arrays, dual: Arrays) -> tuple[Arrays, Arrays]:
        """Return g + s, and the new dual."""
        i, terms = self.joint.leaves[0].index, [x.local for x in self.joint.maps]
        s, tracked = _track_subgradient(terms, self.window, w[i], g[i], dual[i])
        return {i: g[i] + s}, {i: tracked}

    def adjust_step(
        self, w: Arrays, u: Arrays, inner_grads: Arrays, dual: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Return the step that replaces `u`. The dual is unchanged."""
        i, terms = self.joint.leaves[0].index, [x.local for x in self.joint.maps]
        return {i: _clip_step_at_zero(terms, w[i], u[i], dual[i])}, {}


def _compute_slope(terms: list[SparsePenalty], size: jax.Array) -> jax.Array:
    """Return the total derivative of `terms` with respect to |w|, at |w| = `size`."""
    return functools.reduce(jnp.add, (term._apply_factor(term.slope(size)) for term in terms))


# Jitted so that leaves of one shape are traced once.
@jax.jit
def _track_subgradient(
    terms: list[SparsePenalty], window: MeanWindow, w: jax.Array, g: jax.Array, dual: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Update the running mean of −`g`. Return the subgradient at `w`, and the new dual."""
    threshold, mean = _compute_slope(terms, jnp.zeros_like(w)), decode_dual(dual)
    deviation = g + mean
    squared_length = window.update_squared_length(dual, deviation * (1 / threshold))
    mean -= multiply_by_real(jax.lax.rsqrt(squared_length), deviation)
    mean = jnp.clip(mean, -_MAX_MEAN * threshold, _MAX_MEAN * threshold)
    # A non-finite gradient must not persist in the dual after a skipped step. Ending in
    # a select also stops XLA on CPU from recomputing the dual in each of its consumers.
    dual = jnp.where(jnp.isfinite(g), window.encode_dual(mean, squared_length), dual)
    slope = _compute_slope(terms, jnp.abs(w))
    at_zero = jnp.clip(decode_dual(dual), -slope, slope)
    return jnp.where(w == 0, at_zero, jnp.where(w > 0, slope, -slope)), dual


@jax.jit
def _clip_step_at_zero(
    terms: list[SparsePenalty], w: jax.Array, u: jax.Array, dual: jax.Array
) -> jax.Array:
    """Return `u`, but −`w` where it would cross or leave zero against the running mean."""
    threshold, mean = _compute_slope(terms, jnp.zeros_like(w)), decode_dual(dual)
    new_w = w + u
    # Each test is false for NaN, which therefore passes through.
    from_below = (new_w > 0) & (w <= 0) & (mean < threshold)
    from_above = (new_w < 0) & (w >= 0) & (mean > -threshold)
    return jnp.where((from_below | from_above) & jnp.isfinite(new_w), -w, u)


@dataclasses.dataclass(frozen=True)
class ProxRule:
    """The rule for any proximal map: z = w + u + τs, w⁺ = prox(z, τ), s⁺ = (z − w⁺)/τ.

    τ is the window length times the optimizer's effective learning rate. The dual holds s
    minus the penalty's gradient, so that s follows a schedule without delay.
    """

    joint: JointProx
    window: MeanWindow

    def _compute_subgradient(self, w: Arrays, dual: Arrays) -> Arrays:
        """Return s: the penalty's gradient at `w` plus the dual."""
        gradient = sum_gradients(self.joint.maps, w)
        dual = {i: decode_dual(dual[i]) for i in gradient}
        s = {i: x + dual[i] for i, x in gradient.items()}
        if not is_smooth_off_zero(self.joint):
            return s
        # Only zeros have a dual here. An entry that lookahead has moved off zero keeps its s.
        return {i: jnp.where(abs(dual[i]) > 0.01 * abs(gradient[i]), dual[i], s[i]) for i in s}

    def add_subgradient(self, w: Arrays, g: Arrays, dual: Arrays) -> tuple[Arrays, Arrays]:
        """Return g + s. The dual is unchanged."""
        s = self._compute_subgradient(w, dual)
        return {i: g[i] + s[i] for i in s}, {}

    def adjust_step(
        self, w: Arrays, u: Arrays, inner_grads: Arrays, dual: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Return the step that replaces `u`, and the new dual. `inner_grads` is g + s."""
        s = self._compute_subgradient(w, dual)
        # Otherwise XLA on CPU stores u twice: before the learning rate, and after it.
        u = jax.lax.platform_dependent(
            {i: u[i] for i in s}, cpu=jax.lax.optimization_barrier, default=lambda x: x
        )
        # The floor bounds τs, whose rounding error would otherwise exceed u near the optimum.
        floored = {i: jnp.fmax(abs(inner_grads[i]), 1e-3 * abs(s[i])) for i in s}
        step_norm, gradient_norm = self._sum_abs(u), self._sum_abs(floored)
        is_idle = step_norm == 0
        rate = jnp.where(is_idle, 1, step_norm / jnp.fmax(gradient_norm, 1e-20 * step_norm))
        is_entrywise = all(leaf_term.term.entrywise for leaf_term in self.joint.maps)
        if is_entrywise:
            # The stored length, so that XLA need not keep the new one in a temporary array.
            lengths = {i: self.window.decode_length(dual[i]) for i in s}
        else:
            squared_lengths = self._update_squared_lengths(s, floored, dual)
            squared_lengths = self._average_coupled(squared_lengths)
            lengths = {i: jnp.sqrt(x) for i, x in squared_lengths.items()}
        tau = {i: x.astype(rate.dtype) * rate for i, x in lengths.items()}
        is_smooth = is_smooth_off_zero(self.joint)
        only_shrinks = is_smooth and Trait.PROJECTS not in get_prox_traits(self.joint)
        # Project first: the violation of an infeasible w must not enter the multiplier s.
        start = w if only_shrinks else self.joint.prox(w, 0.0)
        z = {i: start[i] + u[i] + multiply_by_real(tau[i], s[i]) for i in s}
        target = self.joint.prox(z, tau[self.joint.leaves[0].index])
        gradient = {} if is_smooth else sum_gradients(self.joint.maps, target)
        if is_entrywise:
            # For a constraint alone, u/rate estimates g + s without reading another array.
            is_constraint = Trait.MAKES_ZEROS not in get_prox_traits(self.joint)
            deviations = {i: abs(u[i]) / rate for i in s} if is_constraint else floored
            squared_lengths = self._update_squared_lengths(s, deviations, dual)
        steps, duals = {}, {}
        for i in s:
            new_s = multiply_by_real(1 / tau[i], z[i] - target[i])
            new_dual = jnp.where(target[i] == 0, new_s, 0) if is_smooth else new_s - gradient[i]
            step = (
                target[i] - w[i]
                if only_shrinks
                else compute_step_to_target(target[i], w[i], u[i])
            )
            steps[i] = jnp.where(is_idle, 0, step)
            is_finite = jnp.isfinite(new_dual)
            new_dual = jnp.where(is_finite, new_dual, 0)
            duals[i] = self.window.encode_dual(new_dual, squared_lengths[i])
            # An idle step maps a group lasso's dual to itself, which saves reading it again.
            if not self._find_group_term():
                duals[i] = jnp.where(is_idle | ~is_finite, dual[i], duals[i])
        return steps, duals

    def _update_squared_lengths(self, s: Arrays, deviations: Arrays, dual: Arrays) -> Arrays:
        """Return each entry's N², from |g + s| relative to the penalty's slope there."""
        thresholds = {i: jnp.zeros((), get_real_dtype(x)) for i, x in s.items()}
        ones = {i: jnp.ones_like(x) for i, x in s.items()}
        for leaf_term in self.joint.maps:
            if isinstance(leaf_term.term, SparsePenalty):
                (i,) = leaf_term.indices
                thresholds[i] += _compute_slope([leaf_term.local], jnp.zeros_like(ones[i].real))
            else:
                # A norm has the same slope at every distance from zero.
                for i, gradient in leaf_term.compute_gradient(ones).items():
                    thresholds[i] += abs(gradient)
        squared_lengths = {}
        for i, threshold in thresholds.items():
            scale = threshold
            if not self._find_group_term():
                fallback = jnp.maximum(abs(s[i]), deviations[i] / _MAX_RELATIVE_GRADIENT)
                scale = jnp.where(
                    threshold > 0, threshold, jnp.where(fallback > 0, fallback, 1)
                )
            relative_deviation = deviations[i] * (1 / scale)
            squared_lengths[i] = self.window.update_squared_length(dual[i], relative_deviation)
        return squared_lengths

    def _find_group_term(self) -> GroupLasso | None:
        """Return the group lasso whose groups may each have their own τ, if there is one."""
        term = self.joint.maps[-1].local
        return term if type(term) is GroupLasso and not term._spans_leaves else None

    def _average_coupled(self, arrays: Arrays) -> Arrays:
        """Average `arrays` over each set of entries that the prox couples, which has one τ."""
        if term := self._find_group_term():
            return {
                i: term._grouping.broadcast_to_entries(term._average_groups(x))
                for i, x in arrays.items()
            }
        entry_count = sum(x.size for x in arrays.values())
        return dict.fromkeys(arrays, self._sum_abs(arrays) / float(entry_count))

    def _sum_abs(self, arrays: Arrays) -> jax.Array:
        """Return Σ|x| over the leaves of `arrays`. Squares would underflow."""
        sums = [jnp.sum(jnp.abs(arrays[leaf.index])) for leaf in self.joint.leaves]
        return jnp.sum(jnp.array(sums, promote_dtypes(*sums)))


def is_smooth_off_zero(joint: JointProx) -> bool:
    """Return whether the terms of `joint` have kinks only where an entry or group is zero."""
    return all(
        isinstance(x.term, NonNegative)
        or (isinstance(x.term, (SparsePenalty, GroupedPenalty)) and not x.term.is_constraint)
        for x in joint.maps
    )


def make_subgradient_rule(joint: JointProx, window: MeanWindow) -> SignRule | ProxRule:
    is_sparse = all(isinstance(x.term, SparsePenalty) for x in joint.maps)
    is_real = not jnp.iscomplexobj(joint.leaves[0].value)
    return SignRule(joint, window) if is_sparse and is_real else ProxRule(joint, window)

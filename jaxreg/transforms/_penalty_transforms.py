"""`penalize`, `decay` and `shrink`: penalties as transformations in an `optax.chain`.

Below, g is the gradient of the loss, u the optimizer's step, w the weights and R the penalty.
Each transformation marks its inputs and outputs with the traits that the chain must satisfy.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core import (
    NON_NEGATIVE,
    PyTree,
    Scalar,
    filter_arrays,
    get_leaf_values,
    is_low_precision,
    mask_preserving_nan,
    replace_leaves,
)
from jaxreg.penalties import (
    Arrays,
    JointProx,
    Penalty,
    apply_joint_proxes,
    build_joint_proxes,
    build_leaf_terms,
    check_no_constraint,
    check_penalty,
    collect_leaves,
    get_leaf_arrays,
    sum_gradients,
)
from jaxreg.transforms._chains._marks import (
    TraceMarker,
    Trait,
    get_gradient_traits,
    get_prox_traits,
    mark_scalar,
)
from jaxreg.transforms._decay_step import compute_decay_steps
from jaxreg.transforms._inputs import (
    LearningRates,
    as_schedule,
    check_no_line_search,
    gather_like,
    get_leaf_rates,
    select_trained_params,
)
from jaxreg.transforms._leaf_state import (
    FullPrecisionWeights,
    LeafState,
    compute_step_to_target,
    init_master_weights,
    round_to_dtype,
    select_low_precision,
)


class PenaltyState(NamedTuple):
    """The state of `penalize`, `decay` and `shrink`.

    Attributes:
        step: The number of updates so far, for schedules.
        wide: The float32 master weights of the selected 16-bit leaves. For `penalize`, the
            rounding error of their last gradient instead.

    Examples:
        >>> tx, w = jaxreg.penalize(jaxreg.L2(0.1)), jnp.ones(2)
        >>> _, state = tx.update(jnp.zeros(2), tx.init(w), w)
        >>> int(state.step)
        1
    """

    step: jax.Array
    wide: PyTree


def penalize(penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    """Add the penalty's gradient, g + ∇R(w), as if it were in the loss.

    Put it first in a chain, or anywhere before the learning rate. With `L2` this is
    coupled weight decay.

    Args:
        penalty: Any penalty but a constraint.

    Returns:
        An Optax transformation. Its `update` needs `params`, and its state is a
        `PenaltyState`.

    Examples:
        >>> tx = optax.chain(penalize(jaxreg.L2.from_lambda(5.0, 10)), optax.sgd(0.5))
        >>> w = jnp.array([2.0])
        >>> updates, _ = tx.update(jnp.array([1.0]), tx.init(w), w)
        >>> optax.apply_updates(w, updates)  # w(1 − αλ/m) − α·backprop
        Array([1.], dtype=float32)
    """
    check_no_constraint(penalty, "penalize")
    return _make_transform("penalize", _add_penalty_gradient, penalty, as_schedule(1.0))


def decay(
    penalty: Penalty, learning_rate: optax.ScalarOrSchedule | PyTree
) -> optax.GradientTransformationExtraArgs:
    """Subtract the penalty's gradient from the optimizer's step: u − lr·∇R(w).

    Put it last in a chain. `decoupled` does the same independently of order. The
    decay never moves a weight past the penalty's center.

    Args:
        penalty: Any penalty but a constraint.
        learning_rate: The optimizer's own rate or schedule, a tree of them as in
            `decoupled`, or 1 for a decay that does not depend on it.

    Returns:
        An Optax transformation. Its `update` needs `params`, and its state is a
        `PenaltyState`.

    References:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization", arXiv 1711.05101.

    Examples:
        >>> tx = optax.chain(optax.adam(0.1), decay(jaxreg.L2(0.1), 0.1))
        >>> w = jnp.array([2.0])
        >>> updates, _ = tx.update(jnp.zeros(1), tx.init(w), w)
        >>> optax.apply_updates(w, updates)
        Array([1.98], dtype=float32)
    """
    check_no_constraint(penalty, "decay")
    return _make_transform(
        "decay", _apply_chained_decay, penalty, LearningRates(learning_rate).evaluate
    )


def shrink(
    penalty: Penalty, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """End each step with the proximal map: w⁺ = prox(w + u, lr).

    Put it last in a chain. It minimises loss + penalty only after plain SGD with the
    same `learning_rate`; for any other optimizer use `proximal`.

    Args:
        penalty: A penalty or constraint that has a proximal map.
        learning_rate: The optimizer's own rate or schedule.

    Returns:
        An Optax transformation. Its `update` needs `params`, and its state is a
        `PenaltyState`.

    Examples:
        >>> tx = optax.chain(optax.sgd(0.1), shrink(jaxreg.L1(0.5), 0.1))
        >>> w = jnp.array([1.0, -0.3, 0.02])
        >>> updates, _ = tx.update(jnp.zeros(3), tx.init(w), w)
        >>> optax.apply_updates(w, updates)
        Array([ 0.95, -0.25,  0.  ], dtype=float32)
    """
    check_penalty(penalty, "shrink")
    return _make_transform("shrink", _apply_prox, penalty, as_schedule(learning_rate))


type _UpdateRule = Callable[[Penalty, PyTree, PyTree, PyTree, PyTree], tuple[Arrays, PyTree]]
"""Maps (penalty, rate, updates, params, wide) to the changed updates and the new `wide`."""


def _make_transform(
    name: str, rule: _UpdateRule, penalty: Penalty, schedule: Callable[[jax.Array], PyTree]
) -> optax.GradientTransformationExtraArgs:
    """Build the transformation that applies `rule` with the current `penalty` and rate."""

    def init(params: PyTree) -> PenaltyState:
        params = filter_arrays(params)
        step = jnp.zeros((), jnp.int32)
        leaf_terms = build_leaf_terms(penalty.at(step), params)
        if rule is _apply_prox:
            build_joint_proxes(leaf_terms)  # Raises early if the sum has no proximal map.
        return PenaltyState(step, init_master_weights(params, collect_leaves(leaf_terms)))

    def update(
        updates: PyTree, state: PenaltyState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PenaltyState]:
        check_no_line_search(name, "value_fn" in extra_args)
        params = select_trained_params(name, updates, params)
        rate = schedule(state.step)
        new, wide = rule(penalty.at(state.step), rate, updates, params, state.wide)
        count = optax.safe_increment(state.step)
        return replace_leaves(updates, new), PenaltyState(count, wide)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _add_penalty_gradient(
    penalty: Penalty, _: Scalar, grads: PyTree, params: PyTree, wide: PyTree
) -> tuple[Arrays, PyTree]:
    """Return g + ∇R(w) on the selected leaves, and the new rounding residuals."""
    leaf_terms = build_leaf_terms(penalty, params)
    weights = get_leaf_arrays(leaf_terms)
    stored = LeafState(wide, select_low_precision(collect_leaves(leaf_terms)))
    residuals, incoming = stored.read(), get_leaf_values(grads)
    requirements = Trait.NEEDS_TRAINING | Trait.NEEDS_EVERY_STEP | Trait.NEEDS_DESCENT
    effects = get_gradient_traits(leaf_terms)
    marker = TraceMarker("penalize", ((x, requirements | effects[x]) for x in effects))
    g = marker.mark_inputs(gather_like(grads, weights))
    totals = {i: g[i] + x for i, x in sum_gradients(leaf_terms, weights).items()}
    new = {}
    for index, total in marker.mark_outputs(totals).items():
        dtype = incoming[index].dtype
        if index in residuals and is_low_precision(incoming[index]):
            # Error feedback: a term below the gradient's precision accumulates over steps.
            exact = total + residuals[index]
            total = round_to_dtype(exact, dtype)
            # A stored NaN would persist after `apply_if_finite` skips this step.
            residuals[index] = jnp.where(jnp.isfinite(total), exact - total, 0)
        new[index] = total.astype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else total
    return new, stored.replace_arrays(residuals)


class DecayOptions(NamedTuple):
    """The static options of `apply_decay`.

    Attributes:
        transform: "decay" or "decoupled".
        requirements: The traits to mark in addition to those of every decay.
        frozen: The paths of leaves to skip.
        cautious: Skip the entries on which the step opposes the decay.
    """

    transform: str
    requirements: Trait
    frozen: frozenset[str] = frozenset()
    cautious: bool = False


def _apply_chained_decay(
    penalty: Penalty, rates: PyTree, updates: PyTree, params: PyTree, wide: PyTree
) -> tuple[Arrays, PyTree]:
    """Run `apply_decay` for `decay`. A single rate must be common to all leaves."""
    requirements = Trait.NEEDS_EVERY_STEP
    if jax.tree_util.all_leaves([rates]):
        rates = mark_scalar("decay", jnp.asarray(rates, float))
        requirements |= Trait.NEEDS_COMMON_RATE
    options = DecayOptions("decay", requirements)
    return apply_decay(options, penalty, rates, {}, updates, params, wide)


@functools.partial(jax.jit, static_argnums=0)
def apply_decay(
    options: DecayOptions,
    penalty: Penalty,
    rates: PyTree,
    rate_factors: Arrays,
    updates: PyTree,
    params: PyTree,
    wide: PyTree,
) -> tuple[Arrays, PyTree]:
    """Return u − rate·∇R(w) on the leaves that decay, and the new master weights.

    `rate_factors` multiply the `rates` of the leaves at their indices.
    """
    leaf_terms = build_leaf_terms(penalty, params)
    leaves = collect_leaves(leaf_terms)
    weights = FullPrecisionWeights(leaves, wide)
    traits = options.requirements | Trait.NEEDS_TRAINING | Trait.NEEDS_FREE_WEIGHTS
    traits |= Trait.NEEDS_DIRECTION
    leaf_traits = {x: traits for x in leaves if x.path not in options.frozen}
    # `decoupled` has no such effects: it preserves inner zeros, and rejects inner constraints.
    if options.transform == "decay":
        quadratic = {i for x in leaf_terms if x.is_quadratic for i in x.indices}
        for leaf, effects in get_gradient_traits(leaf_terms).items():
            effects |= Trait.NEEDS_NO_DECAY if leaf.index in quadratic else Trait(0)
            leaf_traits[leaf] = traits | effects | Trait.SHIFTS_STEP
    leaf_rates = get_leaf_rates(rates, leaf_traits)
    leaf_rates |= {i: leaf_rates[i] * factor for i, factor in rate_factors.items()}
    decay_steps = compute_decay_steps(leaf_terms, weights.arrays, leaf_rates)
    marker = TraceMarker(options.transform, leaf_traits.items())
    steps = marker.mark_inputs(gather_like(updates, decay_steps))
    for i, u in steps.items():
        decay_step = decay_steps[i]
        if options.cautious:
            decay_step = mask_preserving_nan(jnp.real(u * jnp.conj(decay_step)) > 0, decay_step)
        steps[i] = u - decay_step
    return weights.apply_steps(marker.mark_outputs(steps), updates)


@jax.jit
def _apply_prox(
    penalty: Penalty, rate: Scalar, updates: PyTree, params: PyTree, wide: PyTree
) -> tuple[Arrays, PyTree]:
    """Return the updates that lead to prox(w + u, rate), and the new master weights."""
    leaf_terms = build_leaf_terms(penalty, params)
    weights = FullPrecisionWeights(collect_leaves(leaf_terms), wide)
    joints = build_joint_proxes(leaf_terms)
    effects = {x.index: traits for x, traits in get_gradient_traits(leaf_terms).items()}
    # The marked scalar is the gain that the earlier transformations must have.
    rate = -mark_scalar("shrink", -jnp.asarray(rate, float))
    rate = NON_NEGATIVE.replace_invalid_with_nan(rate)
    traits = ((x, _get_shrink_traits(j) | effects[x.index]) for j in joints for x in j.leaves)
    marker = TraceMarker("shrink", traits)
    w, u = weights.arrays, marker.mark_inputs(gather_like(updates, weights.arrays))
    targets = apply_joint_proxes(joints, {i: w[i] + u[i] for i in w}, rate)
    steps = {i: compute_step_to_target(targets[i], w[i], u[i]) for i in w}
    return weights.apply_steps(marker.mark_outputs(steps), updates)


def _get_shrink_traits(joint: JointProx) -> Trait:
    """Return the traits of `shrink` with the proximal map `joint`.

    A projection is valid after any step, and a quadratic term acts as a weight decay. Any other
    map is a step of ISTA, which requires plain gradient descent at the same rate.
    """
    traits = Trait.NEEDS_TRAINING | Trait.NEEDS_DIRECTION | get_prox_traits(joint)
    if joint.quadratics or Trait.MAKES_ZEROS in traits:
        traits |= Trait.NEEDS_EVERY_STEP | Trait.NEEDS_FREE_WEIGHTS
    if joint.quadratics:
        traits |= Trait.NEEDS_COMMON_RATE | Trait.NEEDS_NO_DECAY
    return traits | Trait.NEEDS_GAIN if Trait.MAKES_ZEROS in traits else traits

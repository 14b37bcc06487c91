"""`proximal`: minimise loss + penalty with any optimizer, with exact zeros.

An update has two halves. The first adds the gradient of the smooth terms and a subgradient of
the non-smooth terms to the gradient of the loss, for the inner optimizer. The second adjusts
that optimizer's step, so that it ends exactly on a zero or a bound. `_subgradients.py` has the
rules for both halves, and defines the state field `dual`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core import (
    PyTree,
    Scalar,
    check_scalar,
    flatten_with_paths,
    is_low_precision,
    upcast_to_float32,
)
from jaxreg.penalties import (
    Arrays,
    Custom,
    JointProx,
    Penalty,
    build_joint_proxes,
    build_leaf_terms,
    check_penalty,
    collect_leaves,
    split_smooth,
    sum_gradients,
)
from jaxreg.transforms._chains._marks import (
    TraceMarker,
    Trait,
    get_gradient_traits,
    get_prox_traits,
)
from jaxreg.transforms._chains._validator import SPARSIFY_CONSTRAINT_HINT
from jaxreg.transforms._inputs import check_optimizer, gather_like
from jaxreg.transforms._leaf_state import (
    FullPrecisionWeights,
    LeafState,
    init_leaf_state,
    init_master_weights,
    select_low_precision,
)
from jaxreg.transforms._subgradients import is_smooth_off_zero, make_subgradient_rule
from jaxreg.transforms._window import WINDOW_RANGE, MeanWindow
from jaxreg.transforms._wrapper import InitInner, WrapperUpdate, wrap_optimizer


class ProximalState(NamedTuple):
    """The state of `proximal`.

    Attributes:
        step: The number of updates so far, for schedules and the window.
        dual: For leaves under a non-smooth term, the running mean of −g that gives the
            subgradient at a zero. The low byte of each entry holds its window length.
        wide: The float32 master weights of the 16-bit leaves.
        inner_state: The wrapped optimizer's state.

    Examples:
        >>> tx, w = jaxreg.proximal(optax.sgd(0.1), jaxreg.L1(0.1)), jnp.ones(2)
        >>> _, state = tx.update(jnp.zeros(2), tx.init(w), w)
        >>> int(state.step)
        1
    """

    step: jax.Array
    dual: PyTree
    wide: PyTree
    inner_state: optax.OptState


def proximal(
    optimizer: optax.GradientTransformation,
    penalty: Penalty,
    *,
    window: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Make `optimizer` minimise loss + penalty, with exact zeros.

    Pass it the gradient g of the loss alone. The optimizer is given g + s, where s is a
    subgradient of the penalty at the weights. Its fixed points therefore have g + s = 0,
    and are stationary points of loss + penalty. 16-bit leaves are optimized in float32.

    Args:
        optimizer: The whole chain. Put gradient clipping inside it: outside, it would
            scale the loss but not the penalty.
        penalty: Any penalty or constraint.
        window: A fixed length, in steps, for the running mean of g that releases a zero. By
            default each entry or group has its own, set by the variance of its gradient:
            from 10 steps for a noise-free gradient up to all the steps so far.

    Returns:
        An Optax transformation. Its `update` needs `params`, and its state is a
        `ProximalState`.

    References:
        Qiu, Jiang and Milzarek (2023), "A Normal Map-Based Proximal Stochastic Gradient
        Method", arXiv 2305.05828. Here any optimizer replaces SGD.

    Examples:
        >>> tx = proximal(optax.adam(0.1), jaxreg.L1(1.0))
        >>> w = jnp.array([0.03, 2.0])
        >>> updates, _ = tx.update(jnp.zeros(2), tx.init(w), w)
        >>> optax.apply_updates(w, updates) == 0
        Array([ True, False], dtype=bool)
    """
    check_optimizer("proximal", optimizer)
    check_penalty(penalty, "proximal")
    if not (window is None or callable(window)):
        check_scalar("window", window, WINDOW_RANGE)

    def init_fn(params: PyTree, init_inner: InitInner) -> ProximalState:
        count, leaves = jnp.zeros((), jnp.int32), flatten_with_paths(params)
        _, nonsmooth = split_smooth(build_leaf_terms(penalty.at(count), params))
        build_joint_proxes(nonsmooth)  # Raises early if the sum has no proximal map.
        upcast = {x.index: upcast_to_float32(x.value) for x in select_low_precision(leaves)}
        inner_state, chain = init_inner(upcast)
        pruned = {x.path for x in chain.deadlines}
        for leaf in collect_leaves(x for x in nonsmooth if x.term.is_constraint):
            if leaf.path in pruned:
                raise ValueError(f"Constrain {leaf.label} after {SPARSIFY_CONSTRAINT_HINT}")
        dual = init_leaf_state(params, collect_leaves(nonsmooth))
        return ProximalState(count, dual, init_master_weights(params, leaves), inner_state)

    def update_fn(call: WrapperUpdate) -> tuple[Arrays, ProximalState]:
        state = call.state
        length = window(state.step) if callable(window) else window
        scheduled = penalty.at(state.step)
        inputs = _ProximalInputs(scheduled, state.step, length, call.params, state.wide)
        grads, weights, dual = _compute_inner_inputs(inputs, call.grads, state.dual)
        steps = call.propose_updates(grads, weights)
        frozen = call.chain.frozen
        new, dual, wide = _finalize_steps(frozen, inputs, call.grads, grads, steps, dual)
        call.restart_averages(lambda: _find_zeroed_entries(inputs, dual, new, steps))
        return new, state._replace(step=optax.safe_increment(state.step), dual=dual, wide=wide)

    # Only a proximal map over several leaves can move a leaf that the optimizer freezes.
    spans_leaves = any(isinstance(term, Custom) and term.has_prox for term in penalty.terms)
    return wrap_optimizer("proximal", optimizer, init_fn, update_fn, needs_chain=spans_leaves)


class _ProximalInputs(NamedTuple):
    """The traced arguments that both halves of an update share."""

    penalty: Penalty
    step: jax.Array
    fixed_window: Scalar | None
    params: PyTree
    wide: PyTree


class _ProximalContext:
    """The terms, rules and arrays that each half of an update derives from its inputs."""

    def __init__(self, inputs: _ProximalInputs, dual: PyTree) -> None:
        self.leaf_terms = leaf_terms = build_leaf_terms(inputs.penalty, inputs.params)
        self.smooth, nonsmooth = split_smooth(leaf_terms)
        window = MeanWindow.from_step(inputs.step, inputs.fixed_window)
        self.rules = [make_subgradient_rule(x, window) for x in build_joint_proxes(nonsmooth)]
        self.low_precision = select_low_precision(flatten_with_paths(inputs.params))
        leaves = collect_leaves(leaf_terms) + self.low_precision
        self.weights = FullPrecisionWeights(leaves, inputs.wide)
        self.duals = LeafState(dual, collect_leaves(nonsmooth))


@jax.jit
def _compute_inner_inputs(
    inputs: _ProximalInputs, grads: PyTree, dual: PyTree
) -> tuple[Arrays, Arrays, PyTree]:
    """Return the gradients and float32 weights for the inner optimizer, and the new dual."""
    context = _ProximalContext(inputs, dual)
    w, duals = context.weights.arrays, context.duals.read()
    requirements = Trait.NEEDS_TRAINING | Trait.NEEDS_GAIN | Trait.NEEDS_DESCENT
    # Under a constraint alone, the optimum does not depend on the scale of the loss.
    penalized = get_gradient_traits([x for x in context.leaf_terms if not x.term.is_constraint])
    traits = dict.fromkeys(collect_leaves(context.leaf_terms), Trait(0))
    traits |= {x: requirements | effects for x, effects in penalized.items()}
    marker = TraceMarker("proximal", traits.items())
    inner_grads = marker.mark_inputs(gather_like(grads, w))
    for index, gradient in sum_gradients(context.smooth, w).items():
        inner_grads[index] += gradient
    for rule in context.rules:
        changed, new_dual = rule.add_subgradient(w, inner_grads, duals)
        inner_grads.update(changed)
        duals.update(new_dual)
    upcast_weights = {x.index: w[x.index] for x in context.low_precision}
    return marker.mark_outputs(inner_grads), upcast_weights, context.duals.replace_arrays(duals)


@functools.partial(jax.jit, static_argnums=0)
def _finalize_steps(
    frozen: frozenset[str],
    inputs: _ProximalInputs,
    grads: PyTree,
    inner_grads: Arrays,
    proposed: PyTree,
    dual: PyTree,
) -> tuple[Arrays, PyTree, PyTree]:
    """Return the updates that replace `proposed`, the new dual and the new master weights."""
    context = _ProximalContext(inputs, dual)
    w, duals = context.weights.arrays, context.duals.read()
    traits = {
        x: _get_step_traits(rule.joint)
        for rule in context.rules
        for x in rule.joint.leaves
        if x.path not in frozen
    }
    marker, trained = TraceMarker("proximal", traits.items()), {x.index for x in traits}
    steps = marker.mark_inputs(gather_like(proposed, w))
    for rule in context.rules:
        step, new_dual = rule.adjust_step(w, steps, inner_grads, duals)
        steps.update({i: x for i, x in step.items() if i in trained})
        duals.update(new_dual)
    updates, wide = context.weights.apply_steps(marker.mark_outputs(steps), grads)
    return updates, context.duals.replace_arrays(duals), wide


def _get_step_traits(joint: JointProx) -> Trait:
    traits = get_prox_traits(joint)
    # Lookahead's average would move a weight off such a kink, and invalidate its subgradient.
    has_nonzero_kinks = Trait.MAKES_ZEROS in traits and not is_smooth_off_zero(joint)
    return traits | Trait.NEEDS_NO_LOOKAHEAD if has_nonzero_kinks else traits


@jax.jit
def _find_zeroed_entries(
    inputs: _ProximalInputs, dual: PyTree, updates: Arrays, proposed: PyTree
) -> tuple[Arrays, Arrays]:
    """Return masks of the entries that ended on a zero or a bound, and the new weights."""
    context = _ProximalContext(inputs, dual)
    steps, stopped, weights = gather_like(proposed, context.weights.arrays), {}, {}
    for joint in (rule.joint for rule in context.rules):
        for leaf in joint.leaves:
            i = leaf.index
            weights[i] = upcast_to_float32(leaf.value) + upcast_to_float32(updates[i])
            stopped[i] = weights[i] == 0
            if Trait.PROJECTS in get_prox_traits(joint) and not is_low_precision(leaf.value):
                stopped[i] |= updates[i] != steps[i]
    return stopped, weights

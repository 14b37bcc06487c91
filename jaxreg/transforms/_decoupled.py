"""`decoupled`: AdamW's weight decay, around any optimizer.

The decay must follow the inner optimizer's schedule. A *step control* is the state of an inner
transformation that skips or scales whole steps, and an *injected* rate is one that
`optax.inject_hyperparams` keeps in the state. The decay reads both on every update.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import ReduceLROnPlateauState

from jaxreg._core import NON_NEGATIVE, Leaf, PyTree, Scalar, is_traced
from jaxreg.penalties import (
    Arrays,
    Penalty,
    build_leaf_terms,
    check_no_constraint,
    collect_leaves,
)
from jaxreg.selection import is_function
from jaxreg.transforms._chains._marks import Trait
from jaxreg.transforms._chains._validator import (
    DECAY_INSIDE_HINT,
    DOUBLE_DECAY_HINT,
    ChainProperties,
)
from jaxreg.transforms._chains._values import check_common_rate, is_double_decay
from jaxreg.transforms._checked_optimizer import find_states
from jaxreg.transforms._inputs import LearningRates, check_optimizer
from jaxreg.transforms._leaf_state import init_master_weights
from jaxreg.transforms._penalty_transforms import DecayOptions, apply_decay
from jaxreg.transforms._wrapper import InitInner, WrapperUpdate, wrap_optimizer

_STEP_CONTROL_STATES = (optax.MultiStepsState, optax.ApplyIfFiniteState, ReduceLROnPlateauState)


class DecoupledState(NamedTuple):
    """The state of `decoupled`.

    Attributes:
        step: The number of steps that the optimizer has taken, for schedules.
        wide: The float32 master weights of the selected 16-bit leaves.
        inner_state: The wrapped optimizer's state.

    Examples:
        >>> tx, w = jaxreg.decoupled(optax.sgd(0.1), jaxreg.L2(0.1), 0.1), jnp.ones(2)
        >>> _, state = tx.update(jnp.zeros(2), tx.init(w), w)
        >>> int(state.step)
        1
    """

    step: jax.Array
    wide: PyTree
    inner_state: optax.OptState


def decoupled(
    optimizer: optax.GradientTransformation,
    penalty: Penalty,
    learning_rate: optax.ScalarOrSchedule | PyTree,
    *,
    cautious: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Add a weight decay to the step u of `optimizer`: w + u − lr·∇R(w).

    With `L2` this is AdamW's decay. It skips the leaves that `optimizer` freezes, and the
    calls on which an inner `MultiSteps` or `apply_if_finite` takes no step. It scales with
    `reduce_on_plateau`, and with a rate that `inject_hyperparams` changes. The decay never
    moves a weight past the penalty's center.

    Args:
        optimizer: The whole chain, without a weight decay of its own.
        penalty: Any penalty but a constraint.
        learning_rate: The optimizer's own rate or schedule, or 1 for a decay that does not
            depend on it. If the rate differs between leaves, as under `optax.partition`, a
            tree like the parameters with a number or schedule for each leaf or subtree.
        cautious: Skip the entries on which u opposes the decay.

    Returns:
        An Optax transformation, which takes the gradient of the loss alone. Its `update`
        needs `params`, and its state is a `DecoupledState`.

    References:
        - Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization", arXiv
          1711.05101.
        - Chen et al. (2025), "Cautious Weight Decay", arXiv 2510.12402.

    Examples:
        >>> tx = decoupled(optax.adam(0.1), jaxreg.L2(0.1), 0.1)
        >>> w = jnp.array([2.0])
        >>> updates, _ = tx.update(jnp.zeros(1), tx.init(w), w)
        >>> optax.apply_updates(w, updates)
        Array([1.98], dtype=float32)
    """
    check_optimizer("decoupled", optimizer)
    check_no_constraint(penalty, "decoupled")
    rates = LearningRates(learning_rate)

    # Jitted so that an eager update allocates none of the rest of the state.
    @functools.partial(jax.jit, static_argnums=0)
    def get_initial_leaves(indices: tuple[int, ...], params: PyTree) -> list[jax.Array]:
        state_leaves = jax.tree.leaves(optimizer.init(params))
        return [state_leaves[index] for index in indices]

    def init_fn(params: PyTree, init_inner: InitInner) -> DecoupledState:
        count = jnp.zeros((), jnp.int32)
        leaves = collect_leaves(build_leaf_terms(penalty.at(count), params))
        inner_state, chain = init_inner({})
        _check_inner_chain(leaves, chain, inner_state)
        _check_no_inner_decay(penalty, params, chain)
        _check_rates(rates, leaves, chain)
        return DecoupledState(count, init_master_weights(params, leaves), inner_state)

    def compute_injected_factors(call: WrapperUpdate, current_penalty: Penalty) -> Arrays:
        """Return, by leaf index, the injected learning rate divided by its initial value."""
        if not any(rate.injected for rate in call.chain.rates.values()):
            return {}
        leaves = collect_leaves(build_leaf_terms(current_penalty, call.params))
        dependent = _find_rate_dependent_leaves(rates, leaves, call.chain)
        injected = {x: ids for x in dependent if (ids := call.chain.rates[x.path].injected)}
        state_leaves, factors = jax.tree.leaves(call.inner_state), {}
        for indices in dict.fromkeys(injected.values()):
            initial = jnp.array(get_initial_leaves(indices, call.params), float)
            latest = jnp.array([state_leaves[index] for index in indices], float)
            factors[indices] = NON_NEGATIVE.replace_invalid_with_nan(jnp.prod(latest / initial))
        return {leaf.index: factors[indices] for leaf, indices in injected.items()}

    def update_fn(call: WrapperUpdate) -> tuple[Arrays, DecoupledState]:
        state, chain, params = call.state, call.chain, call.params
        steps = call.propose_updates({}, {}, sparse_paths=chain.zeroed)
        has_stepped, scale = _read_step_controls(state.inner_state, call.inner_state)
        rate, count = rates.evaluate(state.step), optax.safe_increment(state.step)
        if has_stepped is not True:
            count = jnp.where(has_stepped, count, state.step)
            rate = jax.tree.map(lambda x: jnp.where(has_stepped, scale * x, 0), rate)
        requirements = Trait(0) if chain.paused else Trait.NEEDS_EVERY_STEP
        options = DecayOptions("decoupled", requirements, chain.frozen, cautious)
        scheduled = penalty.at(state.step)
        factors = compute_injected_factors(call, scheduled)
        new, wide = apply_decay(options, scheduled, rate, factors, steps, params, state.wide)
        return new, state._replace(step=count, wide=wide)

    return wrap_optimizer("decoupled", optimizer, init_fn, update_fn)


def _find_step_controls(state: optax.OptState) -> list[optax.OptState]:
    """Return the step controls in `state` that apply to all leaves, not to a masked part."""
    parts = find_states(state, optax.MaskedState)
    masked = {id(x) for part in parts for x in find_states(part, _STEP_CONTROL_STATES)}
    return [x for x in find_states(state, _STEP_CONTROL_STATES) if id(x) not in masked]


def _read_step_controls(
    before: optax.OptState, after: optax.OptState
) -> tuple[jax.Array | bool, Scalar]:
    """Return whether the optimizer took a step between two states, and its rate's factor."""
    has_stepped: jax.Array | bool = True
    scale: Scalar = 1.0
    for old, new in zip(_find_step_controls(before), _find_step_controls(after), strict=True):
        has_stepped = jnp.asarray(has_stepped)
        if isinstance(new, optax.MultiStepsState):
            has_stepped &= new.gradient_step != old.gradient_step
        elif isinstance(new, optax.ApplyIfFiniteState):
            has_stepped &= new.last_finite
        else:
            scale *= jnp.asarray(new.scale, float)
    return has_stepped, scale


def _check_inner_chain(
    leaves: list[Leaf], chain: ChainProperties, state: optax.OptState
) -> None:
    """Raise if the inner optimizer is incompatible with decaying `leaves` from outside."""
    controls = _find_step_controls(state)
    accumulates = any(isinstance(x, optax.MultiStepsState) for x in controls)
    plateaus = find_states(state, ReduceLROnPlateauState)
    has_masked_plateau = not set(map(id, plateaus)) <= set(map(id, controls))
    for leaf in (x for x in leaves if x.path not in chain.frozen):
        if leaf.path in chain.reverted:
            cause = (
                "an inner wrapper overwrites it from a stored copy, as sparsify, "
                f"schedule_free and SAM do, which would undo the decay. {DECAY_INSIDE_HINT}"
            )
        elif leaf.path in chain.constrained:
            cause = (
                "the decay could break its constraint. Write jaxreg.proximal("
                "jaxreg.decoupled(optimizer, penalty, learning_rate), constraint)."
            )
        elif has_masked_plateau or (leaf.path in chain.paused and not accumulates):
            cause = (
                "the decay cannot follow the steps that the optimizer skips or scales. Put "
                "decoupled inside that transformation, as in optax.conditionally_mask("
                "jaxreg.decoupled(...), ...). To step every k calls, use optax.MultiSteps."
            )
        else:
            continue
        raise ValueError(f"decoupled cannot decay {leaf.label}: {cause}")


def _check_no_inner_decay(penalty: Penalty, params: PyTree, chain: ChainProperties) -> None:
    """Raise if the inner optimizer already decays a leaf under a quadratic term."""
    rates = {p: x for p, x in chain.rates.items() if x.weight_decay and p not in chain.frozen}
    if not rates:
        return
    with jax.ensure_compile_time_eval():
        terms = build_leaf_terms(penalty.at(0), params)
        strengths = [(x.leaves[0], x.get_quadratic()[0].max()) for x in terms if x.is_quadratic]
    for leaf, strength in strengths:
        bound = np.inf if is_traced(strength) else float(strength)
        if leaf.path in rates and is_double_decay(rates[leaf.path], bound):
            raise ValueError(
                f"decoupled would decay {leaf.label} twice, since the optimizer has a weight "
                f"decay of {rates[leaf.path].weight_decay:g}. {DOUBLE_DECAY_HINT}"
            )


def _find_rate_dependent_leaves(
    rates: LearningRates, leaves: list[Leaf], chain: ChainProperties
) -> list[Leaf]:
    """Return the trained `leaves` whose decay depends on the optimizer's learning rate."""
    trained = [x for x in leaves if x.path in chain.rates and x.path not in chain.frozen]
    independent = rates.select_leaves(trained, lambda x: isinstance(x, int | float) and x == 1)
    # A learning_rate of 1 is the optimizer's own only if that is 1 on all of those leaves.
    if all(chain.rates[x.path].is_constant_one for x in independent):
        return trained
    return [x for x in trained if x not in independent]


def _check_rates(rates: LearningRates, leaves: list[Leaf], chain: ChainProperties) -> None:
    """Raise if the decay of `leaves` cannot follow the optimizer's learning rates."""
    dependent = _find_rate_dependent_leaves(rates, leaves, chain)
    if not rates.is_tree:
        check_common_rate("decoupled", ((x.path, chain.rates[x.path]) for x in dependent))
    scheduled = rates.select_leaves(dependent, is_function)
    for leaf in dependent:
        rate = chain.rates[leaf.path]
        if rate.is_nonlinear:
            cause = "the rate is not proportional to the injected value"
        elif rate.injected and leaf in scheduled and np.ndim(rate.lanes) == 0:
            cause = "learning_rate is a schedule, while the injected rate is a number"
        elif rate.injected and np.all(rate.lanes == 0):
            cause = "the injected rate starts at 0"
        else:
            continue
        raise ValueError(
            f"decoupled cannot follow the rate that inject_hyperparams sets on {leaf.label}: "
            f"{cause}. Inject the rate itself with a positive initial value, and pass that "
            "value as learning_rate. Or write optax.inject_hyperparams(make)(rate), where "
            "make(rate) returns jaxreg.decoupled(optimizer, penalty, rate)."
        )

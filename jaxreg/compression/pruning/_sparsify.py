"""`sparsify`: an optimizer wrapper that trains a model to a target fraction of zeros.

Each update has three parts. `_prepare_inner_inputs` computes the gradients and the dense latent
weights that the inner optimizer sees. The inner optimizer proposes updates. `_finish_update`
applies them to the latent weights, and derives the updates of the model's sparse weights.
`_latent_pruners.py` has the method, `_schedule.py` its timing and `_scope.py` the leaves.
"""

import functools
import logging
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core import (
    Interval,
    PyTree,
    Scalar,
    check_scalar,
    flatten_with_paths,
    get_leaf_values,
    is_absent,
    is_traced,
    join_truncated,
    mask_preserving_nan,
    promote_dtypes,
    upcast_to_float32,
)
from jaxreg.compression.pruning._cutoffs import DENSE_CUTOFF, Cutoffs
from jaxreg.compression.pruning._latent_pruners import SparsifyInputs, create_pruner
from jaxreg.compression.pruning._patterns import TARGET_RANGE, Structure, parse_structure
from jaxreg.compression.pruning._schedule import SchedulePhase, compute_fixing_step
from jaxreg.compression.pruning._scope import SparsifyOptions, SparsifyScope
from jaxreg.penalties import Arrays
from jaxreg.selection import BIAS_NAMES, LayoutSpec, Where, parse_layout, select
from jaxreg.transforms import (
    ChainProperties,
    InitInner,
    LeafState,
    TraceMarker,
    Trait,
    WrapperUpdate,
    build_leaf_state,
    check_optimizer,
    gather_like,
    mark_scalar,
    wrap_optimizer,
)


class SparsifyState(NamedTuple):
    """The state of `sparsify`.

    Attributes:
        step: The number of updates so far.
        latent: The dense weights that the optimizer trains, for the selected leaves.
        cutoffs: The threshold of each selected leaf, or of each set of tied units.
        inner_state: The wrapped optimizer's state.

    Examples:
        >>> tx = jaxreg.sparsify(optax.sgd(0.1), target=0.5, steps=10)
        >>> tx.init({"w": jnp.array([0.5, -3.0])}).latent["w"].tolist()
        [0.5, -3.0]
    """

    step: jax.Array
    latent: PyTree
    cutoffs: Cutoffs
    inner_state: optax.OptState

    def get_progress(self) -> tuple[jax.Array, PyTree]:
        """Implement `GradualState`.

        :meta private:
        """
        return self.step, self.latent


def sparsify(
    optimizer: optax.GradientTransformation,
    target: Scalar,
    steps: int,
    *,
    structure: Structure = None,
    where: Where = None,
    per_layer: bool = False,
    layout: LayoutSpec = None,
) -> optax.GradientTransformationExtraArgs:
    """Wrap `optimizer` to zero a fraction `target` of the weights within `steps` updates.

    The optimizer trains a dense copy of the weights, and the model receives those above a
    rising threshold, so a pruned weight can return. The zeros are fixed after 70% of `steps`,
    and remain fixed in any further updates. No leaf is pruned completely, and leaves that
    `optimizer` freezes are neither pruned nor counted. Weights that you load or edit between
    updates replace those in the copy.

    Args:
        optimizer: The complete chain, including weight decay and clipping.
        target: The fraction of the selected weights to prune, in `[0, 1)`. It may be traced.
        steps: The number of updates in the run.
        structure: None for single weights; `"2:4"` or another N:M along the input axis,
            which leaves embedding tables dense; a block shape such as `(4, 4)`; or `"units"`,
            `"channels"`, `"inputs"` or `"heads"`. Or the result of `find_units`, to remove
            whole tied units. `target` is then a fraction of the units, and `where` selects the
            kernels whose outputs may be removed.
        where: The leaves to prune. With units, the default excludes the output layers, and
            raises `ValueError` if the shapes do not identify them.
        per_layer: Whether to prune each leaf to `target`, instead of ranking all together.
        layout: `"in_out"`, `"out_in"`, a dict or the result of `find_units`. It is required if
            names and shapes do not determine the axes.

    Returns:
        An Optax transformation. Its `update` needs `params`, and its state is a
        `SparsifyState`.

    References:
        Glentis Georgoulakis, Retsinas and Maragos (2023), "Feather: An Elegant Solution to
        Effective DNN Sparsification", arXiv 2310.02448. This is a variant of it.

    Examples:
        >>> tx = sparsify(optax.sgd(0.1), target=0.5, steps=1)
        >>> w = jnp.array([0.1, -3.0, 2.0, 0.2])
        >>> updates, _ = tx.update(jnp.zeros(4), tx.init(w), w)
        >>> optax.apply_updates(w, updates) == 0
        Array([ True, False, False,  True], dtype=bool)
    """
    check_optimizer("sparsify", optimizer)
    check_scalar("target", target, TARGET_RANGE)
    check_scalar("steps", steps, Interval(1, include_low=True))
    layout, selector = parse_layout(layout), None if where is None else select(where)
    pattern, concrete = parse_structure(structure), None if is_traced(target) else float(target)
    options = SparsifyOptions(pattern, selector, layout, per_layer, concrete)
    if concrete is not None:
        pattern.check_target(concrete)

    def init_fn(params: PyTree, init_inner: InitInner) -> SparsifyState:
        leaves, unit_sets = options.select_leaves(params)
        weights = {leaf.index: upcast_to_float32(leaf.value) for leaf in leaves}
        latent = build_leaf_state(params, {i: x.copy() for i, x in weights.items()})
        inner_state, chain = init_inner(weights)
        count = len(unit_sets or leaves)
        cutoffs = Cutoffs(jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32))
        if tables := SparsifyScope(options, chain, params).dense_tables:
            logging.getLogger("jaxreg").warning(
                "A new sparsify run leaves %s dense: N:M does not apply to embedding tables.",
                join_truncated([x.label for x in tables], ", "),
            )
            indices = {x.index for x in tables}
            scores = [DENSE_CUTOFF if x.index in indices else 0.0 for x in leaves]
            cutoffs = cutoffs._replace(scores=jnp.array(scores, jnp.float32))
        return SparsifyState(jnp.zeros((), jnp.int32), latent, cutoffs, inner_state)

    def update_fn(call: WrapperUpdate) -> tuple[Arrays, SparsifyState]:
        state, chain = call.state, call.chain
        inputs = SparsifyInputs(target, steps, call.params, call.grads, *state[:3])
        (grads, params), _ = _prepare_inner_inputs(options, chain, inputs)
        proposed = call.propose_updates(grads, params)
        (updates, latent), cutoffs = _finish_update(options, chain, inputs, params, proposed)
        latent |= {i: jnp.where(x, 0, latent[i]) for i, x in call.zeros.items() if i in latent}

        def find_restarts() -> tuple[Arrays, Arrays]:
            phase = SchedulePhase.from_step(state.step, steps, pattern.is_unstructured)
            return {i: phase.is_fixing | (x == 0) for i, x in latent.items()}, latent

        call.restart_averages(find_restarts)
        leaves = [x for x in flatten_with_paths(call.params) if x.index in latent]
        stored = LeafState(state.latent, leaves).replace_arrays(latent)
        step = optax.safe_increment(state.step)
        return updates, state._replace(step=step, latent=stored, cutoffs=cutoffs)

    return wrap_optimizer("sparsify", optimizer, init_fn, update_fn)


def _jit_with_auto_axes[Extra](
    function: Callable[..., tuple[list[Arrays], Extra]],
) -> Callable[..., tuple[list[dict[int, jax.Array]], Extra]]:
    """Jit `function(options, chain, inputs, ...)`, whose first two arguments are static.

    `function` returns dicts from leaf index to array, which get the shardings of those leaves
    of `inputs.params`, and a second result, which is replicated.

    It runs with Auto mesh axes in place of Explicit ones, so that the compiler chooses the
    intermediate shardings. Reshaping a sharded axis into groups has no Explicit sharding rule.
    """

    @functools.wraps(function)
    def call_function(options: Hashable, chain: Hashable, *arguments: PyTree) -> PyTree:
        leaves = enumerate(get_leaf_values(arguments[0].params))
        shardings = {i: jax.typeof(x).sharding for i, x in leaves if not is_absent(x)}
        mesh = next((x.mesh for x in shardings.values() if x.mesh.explicit_axes), None)
        if mesh is None:
            return function(options, chain, *arguments)
        specs = {i: x.spec for i, x in shardings.items()}, jax.P()

        @jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=specs)
        def group_by_leaf(*arguments: PyTree) -> PyTree:
            """Transpose the list of dicts, so that `specs` is a prefix of the result."""
            dicts, extra = function(options, chain, *arguments)
            return {i: [arrays.get(i) for arrays in dicts] for i in shardings}, extra

        with jax.sharding.use_abstract_mesh(mesh):
            by_leaf, extra = group_by_leaf(*arguments)
        columns = (zip(by_leaf, x, strict=True) for x in zip(*by_leaf.values(), strict=True))
        return [{i: x for i, x in column if x is not None} for column in columns], extra

    return jax.jit(call_function, static_argnums=(0, 1))


@_jit_with_auto_axes
def _prepare_inner_inputs(
    options: SparsifyOptions, chain: ChainProperties, inputs: SparsifyInputs
) -> tuple[list[Arrays], None]:
    """Return the gradients and the parameters to pass to the inner optimizer."""
    pruner = create_pruner(options, chain, inputs)
    scope, weights = pruner.scope, get_leaf_values(inputs.params)
    latent = pruner.adopt_weights(pruner.stored_latent, pruner.stored_cutoffs)
    tables = {i: upcast_to_float32(weights[i]) for i in pruner.is_dense}
    params = {x.index: upcast_to_float32(x.value) for x in scope.spared}
    params |= pruner.restore_dense_tables(latent, tables)
    mark_scalar("sparsify", pruner.target)
    traits = Trait.NEEDS_TRAINING | Trait.COUNTS_ZEROS
    marker = TraceMarker("sparsify", ((x, traits) for x in scope.pruned))
    grads = marker.mark_inputs(gather_like(inputs.grads, params))
    scaled_grads = pruner.restore_dense_tables(pruner.scale_gradients(grads), grads)
    return [grads | marker.mark_outputs(scaled_grads), params], None


@_jit_with_auto_axes
def _finish_update(
    options: SparsifyOptions,
    chain: ChainProperties,
    inputs: SparsifyInputs,
    inner_params: Arrays,
    proposed: PyTree,
) -> tuple[list[Arrays], Cutoffs]:
    """Return the model's updates, the new latent weights and the new cutoffs."""
    pruner = create_pruner(options, chain, inputs)
    scope, indices = pruner.scope, pruner.scope.cutoff_indices
    latent = {i: inner_params[i] for i in pruner.stored_latent}
    cutoffs = pruner.update_cutoffs(latent)
    traits = Trait.NEEDS_EXACT_STEP | Trait.MAKES_ZEROS | Trait.OVERWRITES
    traits |= Trait(0) if options.per_layer else Trait.NEEDS_EVERY_LEAF
    # Checkpoints store this text, and compare it when a run is resumed.
    identity = f"{options.pattern.get_identity_string()} {options.per_layer}"
    mark_scalar("sparsify", compute_fixing_step(inputs.steps) + 1, identity)
    marker = TraceMarker("sparsify", ((x, traits) for x in scope.pruned))
    inner_updates = marker.mark_inputs(gather_like(proposed, latent))
    updates, new_latent = pruner.apply_updates(latent, inner_updates, cutoffs)
    updates = pruner.restore_dense_tables(updates, inner_updates)
    tables = {i: latent[i] + inner_updates[i] for i in pruner.is_dense}
    new_latent = pruner.restore_dense_tables(new_latent, tables)
    updates = marker.mark_outputs(updates)
    grads, unmasked = get_leaf_values(inputs.grads), get_leaf_values(proposed)
    for leaf in scope.pruned + scope.spared:
        dtype = promote_dtypes(grads[leaf.index], leaf.value)
        updates[leaf.index] = updates.get(leaf.index, unmasked[leaf.index]).astype(dtype)
    if options.pattern.removes_outputs:
        updates |= _mask_bias_updates(scope, proposed)
    cutoffs = jax.tree.map(lambda old, new: old.at[indices].set(new), inputs.cutoffs, cutoffs)
    return [updates, new_latent], cutoffs


def _mask_bias_updates(scope: SparsifyScope, updates: PyTree) -> dict[int, jax.Array]:
    """Return the `updates` of the pruned layers' biases, with zeros for all-zero units.

    Before a BatchNorm, the gradient of such a bias is rounding noise, which Adam amplifies. In
    evaluation, the resulting drift is divided by a variance near zero.
    """
    by_keys = {x.keys: x for x in flatten_with_paths(updates)}
    pruned_indices, masked = {x.index for x in scope.pruned}, {}
    for leaf, groups in scope.groups.items():
        for bias in (by_keys.get((*leaf.keys[:-1], name)) for name in BIAS_NAMES):
            if bias and bias.is_float and bias.index not in pruned_indices:
                is_dead = jnp.all(leaf.value == 0, groups.axes)
                if is_dead.size == math.prod(bias.shape):
                    is_dead = is_dead.reshape(bias.shape)
                    masked[bias.index] = mask_preserving_nan(is_dead, bias.value)
    return masked

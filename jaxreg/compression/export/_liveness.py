"""Decides which units are live, and folds the constant ones into the parameters.

A unit is *live* if it contributes to an output and cannot be folded. To *fold* a constant
channel is to add its contribution to a parameter. A *filler* is a dead unit that is kept only
so that no axis becomes empty. Its value may be wrong, because its own inputs can be removed.
"""

import collections
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.graph import (
    BiasTerm,
    ChannelGroup,
    Graph,
    KeptIndices,
    Op,
    ParamView,
    PartialValue,
    Units,
    apply_unsharded,
    compute_bias_update,
    find_bias,
    find_channel_groups,
    find_param_view,
    propagate_constants,
    split_stacks,
)


def _get_other_axes(axes: Collection[int], rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


class _ProductFolder:
    """A dot product or convolution, the only kind of operation that can make a unit dead.

    Constant channels are folded into the `bias` after the product. If there is none, or padding
    changes their contribution at the border, they are folded into the `kernel` entries of one
    constant channel, the `carrier`, which remains live.

    Attributes:
        side: The index of the operand that holds the activations. In Equinox it is 1.
        levels: The first row of that operand, with size 1 along the axes that are not summed.
        is_constant: The mask of the entries of `levels` that all rows and inputs have.
    """

    def __init__(self, op: Op, units: Units, values: dict[int, PartialValue]) -> None:
        graph = units.graph
        contraction = graph.get_contraction(op)
        self.op, self.units, self.summed_axes = op, units, contraction.summed_axes
        self.may_be_nonzero = [values[value].may_be_nonzero for value in op.inputs]
        self.bias: BiasTerm | None = None
        self.kernel: ParamView | None = None
        self.side = int(op.name == "dot_general" and op.inputs[0] not in graph.activations)
        data, weight = values[op.inputs[self.side]], values[op.inputs[1 - self.side]]
        self.weight = weight.value
        row_axes = _get_other_axes(self.summed_axes[self.side], rank := data.value.ndim)
        first = data.value[tuple(slice(1 if a in row_axes else None) for a in range(rank))]
        self.levels = np.asarray(first.real, float)
        is_level = ~data.is_variable & (data.value == first) & np.isfinite(self.levels)
        self.is_constant = np.all(is_level, row_axes, keepdims=True)

        is_real = all(jnp.issubdtype(x.value.dtype, jnp.floating) for x in (data, weight))
        can_fold = is_real and not contraction.batch_axes and not weight.is_variable.any()
        if not (can_fold and np.any(self.is_constant & (self.levels != 0))):
            return
        bias = find_bias(graph, op) if contraction.is_uniform else None
        if bias and self._can_fold_into(bias):
            self.bias = bias
        elif len(self.summed_axes[0]) == 1 and op.params.get("feature_group_count", 1) == 1:
            view = find_param_view(graph, op.inputs[1 - self.side])
            self.kernel = view if view and view.is_writable else None
            self.carrier = int(np.argmax(abs(np.where(self.is_constant, self.levels, 0))))

    def _compute_product(self, levels: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the result of the operation for activations that repeat `levels`."""
        data = np.broadcast_to(levels, self.units.graph.shapes[self.op.inputs[self.side]])
        operands = (weight, data) if self.side else (data, weight)
        arrays = (jnp.asarray(np.asarray(x, float)) for x in operands)
        exact = {"preferred_element_type": None, "precision": (jax.lax.Precision.HIGHEST,) * 2}
        return np.asarray(apply_unsharded(self.op, *arrays, **exact)[0])

    def _can_fold_into(self, bias: BiasTerm) -> bool:
        """Return whether `bias` has enough entries for the offset from a random kernel."""
        weight = np.random.default_rng(0).normal(size=self.weight.shape)
        offset = self._compute_product(np.ones(()), weight)
        return compute_bias_update(self.units.graph, bias, offset) is not None

    def _find_nonzero_units(self, slot: int, axis: int, is_live: np.ndarray) -> np.ndarray:
        """Mask the units along an operand's `axis` that are non-zero for some live output."""
        is_nonzero = self.may_be_nonzero[slot]
        units = self.units.get_value_units(self.op.inputs[slot])
        for free_axis in _get_other_axes(self.summed_axes[slot], is_nonzero.ndim):
            if not (is_kept := is_live[units[free_axis]]).all():
                is_nonzero = is_nonzero.compress(is_kept, free_axis)
        mask = np.zeros_like(is_live)
        mask[units[axis][is_nonzero.any(_get_other_axes([axis], is_nonzero.ndim))]] = True
        return mask

    def mark_live_units(self, is_live: np.ndarray, is_filler: np.ndarray) -> None:
        """Set `is_live` for the units that contribute to a live output and cannot be folded."""
        for axes in zip(*self.summed_axes, strict=True):
            left, right = (self._find_nonzero_units(i, axes[i], is_live) for i in (0, 1))
            contributes = left & right
            if not (self.bias or self.kernel):
                is_live |= contributes
                continue
            # A filler is not folded, so its value must be correct if it contributes.
            is_live |= contributes & is_filler
            axis = axes[self.side]
            units = self.units.get_axis_units((self.op.inputs[self.side], axis))
            is_constant = self.is_constant.all(_get_other_axes([axis], self.is_constant.ndim))
            is_live[units[contributes[units] & ~is_constant]] = True
            if self.kernel and np.any(contributes & ~is_live):
                is_live[units[self.carrier]] = True

    def fold_constants(self, params: list[np.ndarray], is_live: np.ndarray) -> None:
        """Replace the bias or kernel in `params` with one that has the removed constants."""
        if not (target := self.bias.source if self.bias else self.kernel):
            return
        graph, is_removed = self.units.graph, np.zeros(self.levels.shape, bool)
        for axis in self.summed_axes[self.side]:
            is_dead = ~is_live[self.units.get_axis_units((self.op.inputs[self.side], axis))]
            is_removed |= np.expand_dims(is_dead, _get_other_axes([axis], is_removed.ndim))
        levels = np.where(is_removed & self.is_constant, self.levels, 0)
        if not levels.any():
            return
        index = graph.params.index(target.value)
        weight, old = np.asarray(self.weight, float), params[index]
        if self.bias:
            offset = self._compute_product(levels, weight)
            update = compute_bias_update(graph, self.bias, offset)
            assert update is not None
        else:
            (axis,), update = self.summed_axes[1 - self.side], np.zeros(old.size)
            ratios = levels.ravel() / self.levels.ravel()[self.carrier]
            carrier_indices = target.flat_indices.take(self.carrier, axis)
            update[carrier_indices] = np.tensordot(weight, ratios, (axis, 0))
        params[index] = np.asarray(old.astype(float) + update.reshape(old.shape), old.dtype)


def compute_live_units(
    units: Units, params: list[np.ndarray], required: Sequence[KeptIndices] = ()
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the mask of the units to keep, and dense `params` with the others folded in.

    Unpinned units start dead and become live only if a live unit needs them, so that removal
    cascades through the layers. `required` has indices of each parameter that start live.
    """
    graph, is_live = units.graph, units.pinned.copy()
    for value, kept in zip(graph.params, required, strict=False):
        for axis_units, indices in zip(units.get_value_units(value), kept, strict=True):
            # The only unit of an axis may be a filler, which does not need its inputs.
            is_live[axis_units[indices]] |= len(set(axis_units[indices])) > 1
    values = propagate_constants(graph, params)
    products = [_ProductFolder(op, units, values) for op in graph.ops if op.info.contraction]
    axes = [x for v in reversed(range(len(graph.shapes))) for x in units.get_value_units(v)]
    is_filler, count = np.zeros_like(is_live), -1
    while count != (count := is_live.sum() + is_filler.sum()):
        for product in reversed(products):
            product.mark_live_units(is_live, is_filler)
        if count == is_live.sum() + is_filler.sum():
            # Convolutions and checkpoints reject empty axes, so each axis keeps one unit.
            for axis in axes:
                is_filler[axis[:1]] |= not (is_live[axis] | is_filler[axis]).any()
    is_live |= is_filler
    folded = list(params)
    for product in products:
        product.fold_constants(folded, is_live)
    return is_live, folded


def align_stacked_units(stacked_graph: Graph, params: list[np.ndarray]) -> list[np.ndarray]:
    """Return equivalent parameters in which each layer of a stack has its live units first.

    A stack can only lose an index in all of its layers.
    """
    graph, slices = split_stacks(stacked_graph)
    if all(x.layer is None for x in slices.values()):
        return params

    def get_view(arrays: list[np.ndarray], value: int) -> np.ndarray:
        index, layer = slices[value]
        x = arrays[index]
        return x if layer is None else x[layer].reshape(graph.shapes[value])

    units = Units(graph)
    is_live, _ = compute_live_units(units, [get_view(params, value) for value in graph.params])
    # Collect the groups that occupy the same indices of the same stacks, one for each layer.
    groups_by_indices: dict[object, list[ChannelGroup]] = collections.defaultdict(list)
    for group in find_channel_groups(units):
        # A group cannot be reordered if it includes a constant, an input or a shared parameter.
        axes = [(value, axis) for value, axis in group.axes if value not in graph.producer]
        layers = {slices[value].layer if value in slices else None for value, _ in axes}
        if len(layers) == 1 and None not in layers:
            key = ((slices[v].param, a, group.get_indices((v, a)).tobytes()) for v, a in axes)
            groups_by_indices[frozenset(key)].append(group)

    aligned = list(params)
    for groups in groups_by_indices.values():
        live_masks = np.array([is_live[group.members] for group in groups])
        if live_masks.sum(1).max() == live_masks.any(0).sum():
            continue  # Reordering would not remove more units.
        for group, live_mask in zip(groups, live_masks, strict=True):
            order = np.argsort(~live_mask, stable=True)
            for value, axis in (x for x in group.axes if x[0] in slices):
                if aligned[index := slices[value].param] is params[index]:
                    aligned[index] = params[index].copy()
                layer = np.moveaxis(get_view(aligned, value), axis, 0)
                indices = group.get_indices((value, axis))
                layer[indices] = layer[indices[order]]
    return aligned

"""The table of facts about JAX primitives, which every analysis of a `Graph` reads.

A primitive without an entry is safe: all of its axes keep their size, and a saved model that
applies it to a batch accepts only the example's batch size.

To add a primitive, give it one entry in `_TABLE`, and test it in `tests/graph/test_rules.py`:

1. If it is elementwise and has one result, only add its name to the first entry.
2. If channels pass through it, give it a `tie_rule` (see `_rules.py`). Add a `resize_rule`
   if its static parameters contain sizes or indices.
3. If it mixes entries but not the rows of a batch, give it a `row_rule`.
4. Set each flag of `PrimitiveInfo` that applies.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jaxreg._core import Primitive, Shape
from jaxreg.graph import _rules as rules
from jaxreg.graph._rules import Contraction, KeptIndices, OpParams, OpSignature


@dataclasses.dataclass(frozen=True)
class PrimitiveInfo:
    """The facts about one primitive. The defaults describe an unknown primitive.

    Attributes:
        tie_rule: Yields the indices of operands and results that are removed together.
        resize_rule: Returns the static parameters that change when indices are removed. It
            receives the new shapes, and the kept indices of each slot.
        row_rule: Returns whether the rows of a batch are processed independently. By default
            they are if `tie_rule` ties the row axes index by index.
        contraction: For a dot product or convolution, returns its summed axes and FLOPs.
        rearranges: Returns whether the result has exactly the entries of the operand, up to
            their order and float rounding.
        rearrange_array: Repeats that rearrangement in NumPy, given the static parameters, an
            array and the shape of the result.
        find_indexed_axes: Returns the operand axes from which single indices are selected.
        is_elementwise: Each result entry depends on the same entry of each operand.
        is_movement: Each result entry is a copy, sum, maximum or minimum of operand entries.
        is_reshape: It only adds, drops, merges or splits axes.
        is_placement: It only moves its operands between devices.
        is_shift: It adds or subtracts its operands.
        is_scale: It multiplies or divides its operands.
        is_sum: It sums over array axes or over a named axis.
        is_root: It can compute the square root of a variance.
        is_threshold: It is an order comparison, such as turns random numbers into a mask.
        is_lookup: It reads its first operand at indices that are computed at run time.
        is_control_flow: It is a loop or a branch.
        matches_python_int: On int32 scalars of ordinary size it agrees with Python integers.
        is_call: It calls a jaxpr, which `Graph` inlines.
        custom_derivative: The kind of derivative rule that such a call carries.
    """

    tie_rule: rules.TieRule | None = None
    resize_rule: Callable[[OpSignature, list[KeptIndices]], OpParams] | None = None
    row_rule: rules.RowRule | None = None
    contraction: Callable[[OpSignature], Contraction] | None = None
    rearranges: Callable[[OpSignature], bool] = lambda op: False
    rearrange_array: Callable[[OpParams, np.ndarray, Shape], np.ndarray] = lambda _, x, shape: (
        x.reshape(shape)
    )
    find_indexed_axes: Callable[[OpSignature], Collection[int]] = lambda op: ()
    is_elementwise: bool = False
    is_movement: bool = False
    is_reshape: bool = False
    is_placement: bool = False
    is_shift: bool = False
    is_scale: bool = False
    is_sum: bool = False
    is_root: bool = False
    is_threshold: bool = False
    is_lookup: bool = False
    is_control_flow: bool = False
    matches_python_int: bool = False
    is_call: bool = False
    custom_derivative: Literal["jvp", "vjp"] | None = None


def _return_true(*_: object) -> bool:
    return True


def _broadcast_array(params: OpParams, x: np.ndarray, shape: Shape) -> np.ndarray:
    new_axes = set(range(len(shape))) - set(params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


_Elementwise = partial(PrimitiveInfo, rules.tie_equal_axes, is_elementwise=True)
_Movement = partial(PrimitiveInfo, is_movement=True)
_Rowwise = partial(PrimitiveInfo, row_rule=_return_true)
_RowwiseMovement = partial(_Rowwise, is_movement=True)

# A key lists primitives with the same facts. "hijax.X" is the class X of a high-level
# primitive, which JAX records under flags such as jax_remat3.
_TABLE = {
    """abs acos acosh add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp conj cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor igamma igammac integer_pow
    is_finite lgamma log log1p logistic max min neg nextafter not or reduce_precision rem round
    sign sin sinh square stop_gradient tan tanh xor""": _Elementwise(),
    "add sub": _Elementwise(is_shift=True, matches_python_int=True),
    "div mul": _Elementwise(is_scale=True),
    "pow rsqrt sqrt": _Elementwise(is_root=True),
    "eq ne select_n": _Elementwise(matches_python_int=True),
    "ge gt le lt": _Elementwise(is_threshold=True, matches_python_int=True),
    "convert_element_type": _Elementwise(
        rearranges=lambda op: jnp.issubdtype(op.params["new_dtype"], jnp.floating),
        matches_python_int=True,
    ),
    "copy name": _Elementwise(rearranges=_return_true),
    "reshard sharding_constraint": _Elementwise(rearranges=_return_true, is_placement=True),
    # Contractions.
    "dot_general": _Rowwise(rules.tie_dot, contraction=rules.describe_dot),
    "conv_general_dilated": PrimitiveInfo(
        rules.tie_convolution, rules.resize_convolution, contraction=rules.describe_convolution
    ),
    # Data movement and reductions.
    "broadcast_in_dim": _RowwiseMovement(
        rules.tie_broadcast,
        lambda op, _: {"shape": op.shapes[1]},
        rearranges=lambda op: math.prod(op.shapes[0]) == math.prod(op.shapes[-1]),
        rearrange_array=_broadcast_array,
        is_reshape=True,
    ),
    "reshape": _Movement(
        rules.tie_reshape,
        lambda op, _: {"new_sizes": op.shapes[1]},
        row_rule=lambda op, _: op.params["dimensions"] is None,
        rearranges=lambda op: op.params["dimensions"] is None,
        is_reshape=True,
    ),
    "squeeze": _RowwiseMovement(
        rules.make_reduction_rule("dimensions"), rearranges=_return_true, is_reshape=True
    ),
    "transpose": _RowwiseMovement(
        rules.tie_transpose,
        rearranges=_return_true,
        rearrange_array=lambda params, x, _: x.transpose(params["permutation"]),
    ),
    "rev": PrimitiveInfo(
        rules.make_mixing_rule("dimensions"),
        rearranges=_return_true,
        rearrange_array=lambda params, x, _: np.flip(x, params["dimensions"]),
    ),
    "concatenate": _Movement(
        lambda op: rules.tie_concatenation(op, len(op.shapes) - 1, op.params["dimension"]),
        row_rule=rules.make_other_axis_rule("dimension"),
    ),
    "split": _RowwiseMovement(
        lambda op: rules.tie_concatenation(op, 0, op.params["axis"]),
        lambda op, _: {"sizes": tuple(shape[op.params["axis"]] for shape in op.shapes[1:])},
        find_indexed_axes=rules.find_singleton_axes,
    ),
    "slice": _Movement(
        rules.tie_slice,
        rules.resize_slice,
        row_rule=partial(rules.has_all_rows, 0),
        find_indexed_axes=rules.find_singleton_axes,
    ),
    "stack": _RowwiseMovement(lambda op: rules.tie_stack(op, len(op.shapes) - 1)),
    "unstack": _RowwiseMovement(
        lambda op: rules.tie_stack(op, 0), find_indexed_axes=lambda op: [op.params["axis"]]
    ),
    "tile": _Movement(rules.tie_tile, row_rule=rules.is_tile_rowwise),
    "pad": _Movement(rules.tie_pad),
    "reduce_sum": _RowwiseMovement(rules.make_reduction_rule("axes"), is_sum=True),
    "reduce_max reduce_min": _RowwiseMovement(rules.make_reduction_rule("axes")),
    "reduce_window_max reduce_window_min reduce_window_sum": _Movement(rules.tie_reduce_window),
    "cumsum": PrimitiveInfo(rules.make_mixing_rule("axis")),
    # Primitives without a tie rule, whose axes keep their sizes.
    """argmax argmin bitcast_convert_type complex fft imag real reduce_and reduce_or reduce_prod
    shift_left shift_right_arithmetic shift_right_logical top_k""": _Rowwise(),
    "device_put": _Rowwise(is_placement=True),
    "psum": PrimitiveInfo(is_sum=True),
    "cumlogsumexp cummax cummin cumprod": PrimitiveInfo(
        row_rule=rules.make_other_axis_rule("axis")
    ),
    "iota sort": PrimitiveInfo(row_rule=rules.make_other_axis_rule("dimension")),
    "dynamic_slice": PrimitiveInfo(row_rule=partial(rules.has_all_rows, 0), is_lookup=True),
    "dynamic_update_slice": PrimitiveInfo(row_rule=partial(rules.has_all_rows, 1)),
    "gather": PrimitiveInfo(row_rule=rules.is_gather_rowwise, is_lookup=True),
    "scatter scatter-add scatter-max scatter-min scatter-mul": PrimitiveInfo(
        row_rule=rules.is_scatter_rowwise
    ),
    "cholesky eigh lu qr svd": PrimitiveInfo(row_rule=rules.is_decomposition_rowwise),
    # Primitives with a body.
    "cond scan while": PrimitiveInfo(is_control_flow=True),
    "closed_call eval_jaxpr jit remat2 hijax.CheckpointName hijax.RematTraced": PrimitiveInfo(
        is_call=True
    ),
    "custom_jvp_call hijax.CustomJVPTraced": PrimitiveInfo(
        is_call=True, custom_derivative="jvp"
    ),
    "custom_vjp_call hijax.CustomVJPTraced": PrimitiveInfo(
        is_call=True, custom_derivative="vjp"
    ),
}
PRIMITIVES = {name: info for names, info in _TABLE.items() for name in names.split()}
_UNKNOWN = PrimitiveInfo()


def get_table_key(primitive: Primitive, params: OpParams) -> str:
    """Return the name under which an equation with these `params` appears in `PRIMITIVES`."""
    high_level = params.get("_prim")
    return primitive.name if high_level is None else f"hijax.{type(high_level).__name__}"


def get_primitive_info(primitive: Primitive, params: OpParams) -> PrimitiveInfo:
    return PRIMITIVES.get(get_table_key(primitive, params), _UNKNOWN)

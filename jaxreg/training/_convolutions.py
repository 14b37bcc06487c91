"""Keeps convolutions fast inside a compiled loop on CPU.

XLA's fast CPU kernels need the channels-last layout NHWC. XLA transposes other convolutions,
which include those of every backward pass, only outside loops; inside, they run many times
slower. This module adds the transposes by rewriting the jaxpr.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg._core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    PyTree,
    apply_primitive,
    conv_general_dilated_p,
    jaxpr_as_fun,
)


def rewrite_convolutions(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wrap `function` of pytrees of arrays so that, on CPU, its convolutions use NHWC."""

    def call_rewritten(*args: PyTree) -> PyTree:
        if jax.default_backend() != "cpu":
            return function(*args)
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = jaxpr_as_fun(_rewrite_jaxpr(jaxpr))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call_rewritten


def _rewrite_jaxpr(x: Any) -> Any:
    """Rewrite `x` if it is a jaxpr that contains a convolution, or else return `x` itself."""
    if isinstance(x, Jaxpr):
        equations = list(map(_rewrite_equation, x.eqns))
        is_unchanged = all(new is old for new, old in zip(equations, x.eqns, strict=True))
        return x if is_unchanged else x.replace(eqns=equations)
    if isinstance(x, ClosedJaxpr):
        return x if (inner := _rewrite_jaxpr(x.jaxpr)) is x.jaxpr else x.replace(jaxpr=inner)
    return x


def _rewrite_equation(eqn: JaxprEqn) -> JaxprEqn:
    """Replace a convolution by a call of its NHWC form, or rewrite the nested jaxprs."""
    if eqn.primitive is conv_general_dilated_p:
        operands = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)  # type: ignore[attr-defined]
        convolve = jax.jit(functools.partial(_convolve_channels_last, eqn.params))
        (call,) = jax.make_jaxpr(convolve)(*operands).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)
    params = {name: _rewrite_jaxpr(value) for name, value in eqn.params.items()}
    is_unchanged = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_unchanged else eqn.replace(params=params)


def _convolve_channels_last(
    params: dict[str, Any], image: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Compute the convolution with `params` in NHWC, and transpose the result back."""
    # Each spec lists the batch or output axis, the channel axis, and the spatial axes.
    lhs, rhs, out = params["dimension_numbers"]
    last = image.ndim - 1
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    layout = jax.lax.ConvDimensionNumbers(nhwc, hwio, nhwc)
    (result,) = apply_primitive(
        conv_general_dilated_p,
        params | {"dimension_numbers": layout, "out_sharding": None},
        image.transpose(lhs[0], *lhs[2:], lhs[1]),
        kernel.transpose(*rhs[2:], rhs[1], rhs[0]),
    )
    return result.transpose(*np.argsort((out[0], *out[2:], out[1])))

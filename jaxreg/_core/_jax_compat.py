"""Every JAX API without a stability guarantee: `jax.core`, `jax.extend`, `jax.experimental`.

Other modules import these names from `jaxreg._core`. Check this file first after a JAX upgrade.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import eval_context
from jax.experimental import multihost_utils
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.extend.core.primitives import conv_general_dilated_p, copy_p, name_p


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_ref_type(aval: object) -> bool:
    """Return whether the abstract value `aval` describes a mutable `jax.Ref`."""
    return isinstance(aval, jax.ref.AbstractRef)


def is_tracing_error(error: Exception) -> bool:
    """Return whether `error` has a type that JAX raises for an operation that it rejects."""
    # JAX does not export this class, which derives directly from Exception.
    is_sharding_error = type(error).__name__ == "ShardingTypeError"
    return is_sharding_error or isinstance(error, (RuntimeError, TypeError, ValueError))


def apply_primitive(
    primitive: Primitive, params: dict[str, Any], *operands: object
) -> list[Any]:
    """Bind `primitive` with an equation's `params`, and return its results as a list."""
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def split_closed_jaxpr(jaxpr: ClosedJaxpr | Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Return the open jaxpr and the constants of a `ClosedJaxpr` or a `Jaxpr`."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def get_name_stack(equation: JaxprEqn) -> str:
    """Return the module and `jax.named_scope` names around `equation`, joined by slashes."""
    return str(equation.source_info.name_stack)

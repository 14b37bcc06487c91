"""Hashes what a jaxpr computes, and Python code.

Each value is hashed from its operation and from the hashes of its operands. Names, unused code,
the order of independent statements, `jit` boundaries and sharding do not affect the result.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import jax

from jaxreg._core import ClosedJaxpr, Jaxpr, Literal, is_ref_type, split_closed_jaxpr

# These return their operands, on other devices or under a name.
_IDENTITY_PRIMITIVES = {"device_put", "name", "reshard", "sharding_constraint"}
# The precision of a product, like the hardware, affects only its rounding.
_IGNORED_PARAMS = {"debug_info", "mesh", "name", "out_sharding", "precision", "sharding"}

type DescribeConstant = Callable[[Any], str]
"""Maps a literal or a captured array to the text that is hashed for it."""


def hash_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def list_code_objects(code: CodeType) -> list[CodeType]:
    """Return `code` and the code of the functions that it defines."""
    nested = (x for x in code.co_consts if isinstance(x, CodeType))
    return [code, *(x for inner in nested for x in list_code_objects(inner))]


def hash_code(code: CodeType) -> str:
    """Hash Python code without its line numbers. The result depends on Python's version."""
    parts: list[object] = []
    for x in list_code_objects(code):
        constants = [c for c in x.co_consts if not isinstance(c, CodeType)]
        parts += x.co_code, x.co_names, _describe_param(constants, repr)
    return hash_text(*parts)


def hash_jaxpr(jaxpr: Jaxpr | ClosedJaxpr, describe: DescribeConstant) -> str:
    """Return one hash of all outputs of `jaxpr`, whose inputs are identified by position."""
    input_count = len(split_closed_jaxpr(jaxpr)[0].invars)
    inputs = [hash_text("input", index) for index in range(input_count)]
    return hash_text(*_hash_outputs(jaxpr, inputs, describe))


def _hash_outputs(
    closed: Jaxpr | ClosedJaxpr, inputs: Sequence[str], describe: DescribeConstant
) -> list[str]:
    """Return a hash of each output and of each mutable input, given the hashes `inputs`."""
    jaxpr, constants = split_closed_jaxpr(closed)
    hashes = dict(zip(jaxpr.constvars, map(describe, constants), strict=True))
    hashes.update(zip(jaxpr.invars, inputs, strict=True))

    def get_hash(atom: Any) -> str:
        return describe(atom.val) if isinstance(atom, Literal) else hashes[atom]

    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, list(map(get_hash, equation.invars))
        refs: list[Any] = [x for x in equation.invars if is_ref_type(x.aval)]
        if name == "jit" and not refs:
            values = _hash_outputs(equation.params["jaxpr"], values, describe)
        elif name not in _IDENTITY_PRIMITIVES:
            params = {k: x for k, x in equation.params.items() if k not in _IGNORED_PARAMS}
            operation = hash_text(name, _describe_param(params, describe), values)
            values = [hash_text(operation, index) for index in range(len(equation.outvars))]
            # The operation may have written to its refs.
            hashes.update({x: hash_text(operation, hashes[x]) for x in refs})
        hashes.update(zip(equation.outvars, values, strict=True))
    mutable_inputs = (x for x in jaxpr.invars if is_ref_type(x.aval))
    return list(map(get_hash, [*jaxpr.outvars, *mutable_inputs]))


def _describe_param(value: object, describe: DescribeConstant) -> object:
    """Convert an equation's parameter to an object whose `repr` is equal in every process."""
    if isinstance(value, (Jaxpr, ClosedJaxpr)):
        return hash_jaxpr(value, describe)
    if isinstance(value, Mapping):
        return [(key, _describe_param(value[key], describe)) for key in sorted(value)]
    if isinstance(value, (tuple, list)):
        return [_describe_param(x, describe) for x in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, jax.Array) or hasattr(value, "__array__"):
        return describe(value)
    # These are callbacks and derivative rules. The traced gradient covers the latter.
    if callable(value) or hasattr(value, "call_wrapped"):
        return "function"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))

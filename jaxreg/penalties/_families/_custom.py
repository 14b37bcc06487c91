"""Defines `Custom`, which turns any scalar function of the parameters into a penalty.

The function may couple leaves, so one leaf term covers all selected leaves.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreg._core import (
    STATIC,
    PyTree,
    Scalar,
    as_array,
    as_float,
    flatten_with_paths,
    is_absent,
    replace_leaves,
    upcast_to_float32,
)
from jaxreg.penalties._leaf_terms import Arrays, LeafTerm, MultiLeafTerm
from jaxreg.penalties._penalty import Penalty
from jaxreg.penalties._settings import Setting, check_no_schedule
from jaxreg.selection import Where, select_leaves

type ProxFunction = Callable[[PyTree, jax.Array], PyTree]


class Custom(Penalty):
    """The penalty strength · fn(selected parameters), for any function `fn`.

    Args:
        fn: Takes the parameter tree, with None at the leaves that are not selected, and
            returns a scalar.
        strength: A scalar or a schedule.
        prox: Optionally `prox(selected, t)`, the x that minimizes ½‖x − selected‖² +
            t · fn(x).
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    Examples:
        >>> roughness = Custom(lambda w: jnp.sum(jnp.diff(w) ** 2), 0.5)
        >>> float(roughness(jnp.array([1.0, 3.0, 3.0])))
        2.0
    """

    fn: Callable[[PyTree], Scalar] = dataclasses.field(metadata=STATIC, repr=False)
    strength: Setting
    prox_fn: ProxFunction | None = dataclasses.field(metadata=STATIC, repr=False)

    # Explicit, because a dataclass field named `prox` would hide the method.
    def __init__(
        self,
        fn: Callable[[PyTree], Scalar],
        strength: Setting = 1.0,
        prox: ProxFunction | None = None,
        *,
        where: Where = None,
        allow_empty: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Custom needs a function as its first argument fn, got {fn!r}.")
        vars(self).update(
            fn=fn, strength=strength, prox_fn=prox, where=where, allow_empty=allow_empty
        )
        self.__post_init__()

    @property
    def has_prox(self) -> bool:
        return self.prox_fn is not None

    def _build_leaf_terms(self, params: PyTree) -> list[LeafTerm]:
        check_no_schedule("Custom strength", self.strength)
        if not jnp.isscalar(self.strength):
            raise ValueError("Custom strength must be a scalar, because fn returns one value.")
        leaves = select_leaves(params, self.where, allow_empty=self.allow_empty)
        template = jax.tree.map(lambda _: None, params, is_leaf=is_absent)
        return [_CustomLeafTerm(self, self, tuple(leaves), template)] if leaves else []


@dataclasses.dataclass(frozen=True, eq=False)
class _CustomLeafTerm(MultiLeafTerm):
    """A `Custom` on all its leaves. `template` is the parameter tree with None at each leaf."""

    local: Custom
    template: PyTree

    def _build_tree(self, arrays: Arrays) -> PyTree:
        return replace_leaves(self.template, {index: arrays[index] for index in self.indices})

    def compute_value(self, arrays: Arrays) -> jax.Array:
        result = self.local.fn(self._build_tree(arrays))
        value = as_array("The value that Custom fn returns", result)
        if value.shape:
            raise ValueError(f"Custom fn must return a scalar, got shape {value.shape}.")
        return self._apply_strength(upcast_to_float32(as_float(value)))

    def prox(self, arrays: Arrays, step_size: jax.Array) -> Arrays:
        assert self.local.prox_fn is not None
        tree = self.local.prox_fn(self._build_tree(arrays), self._apply_strength(step_size))
        outputs = {leaf.keys: leaf for leaf in flatten_with_paths(tree) if leaf.is_float}
        results = {}
        for leaf in self.leaves:
            if (output := outputs.get(leaf.keys)) is None or output.shape != leaf.shape:
                raise ValueError(
                    "Custom prox must return a tree like its argument, but the result has no "
                    f"float array of shape {leaf.shape} for {leaf.label}."
                )
            results[leaf.index] = jnp.asarray(output.value, arrays[leaf.index].dtype)
        return results

"""A base class that makes each subclass a frozen dataclass and a registered pytree.

Unlike `jax.tree_util.register_dataclass`, it skips `__post_init__` when JAX unflattens, and
decides by value whether a field is static, so one field can hold an array or a string.
"""

import copy
from collections.abc import Iterable
from dataclasses import Field, dataclass, field, fields
from typing import ClassVar, Self, dataclass_transform

from jax.tree_util import GetAttrKey, register_pytree_with_keys

STATIC = {"static": True}
# The names of the children, and the (name, value) pairs of the static fields.
type _AuxData = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class PyTreeDataclass:
    """Fields are pytree children, except strings and fields with `metadata=STATIC`."""

    _declared_fields: ClassVar[tuple[Field[object], ...]]

    def __init_subclass__(cls) -> None:
        init = "__init__" not in vars(cls)
        dataclass(init=init, frozen=True, eq=False, repr=False)(cls)
        cls._declared_fields = fields(cls)  # type: ignore[arg-type]
        register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def _get_fields(self) -> tuple[Field[object], ...]:
        return self._declared_fields

    def _replace(self, **changes: object) -> Self:
        """Return a copy with `changes` applied, without running `__post_init__`."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _flatten(self) -> tuple[list[object], _AuxData]:
        children, static = {}, []
        for declared in self._declared_fields:
            value = getattr(self, declared.name)
            if declared.metadata.get("static") or isinstance(value, str):
                static.append((declared.name, value))
            else:
                children[declared.name] = value
        return list(children.values()), (tuple(children), tuple(static))

    def _flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, object]], _AuxData]:
        children, aux_data = self._flatten()
        return list(zip(map(GetAttrKey, aux_data[0]), children, strict=True)), aux_data

    @classmethod
    def _unflatten(cls, aux_data: _AuxData, children: Iterable[object]) -> Self:
        # JAX unflattens with placeholders, which `__post_init__` would reject.
        instance = object.__new__(cls)
        names, static = aux_data
        vars(instance).update(zip(names, children, strict=True), **dict(static))
        return instance

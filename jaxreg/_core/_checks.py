"""Argument checks.

A concrete value that is invalid raises immediately. A traced one cannot, so the caller either
replaces it with NaN, or raises at run time with `raise_if`.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core._arrays import PyTree
from jaxreg._core._jax_compat import is_traced


@dataclasses.dataclass(frozen=True)
class Interval:
    """The valid values of a numeric argument. No interval contains NaN."""

    low: float = -np.inf
    high: float = np.inf
    include_low: bool = False
    include_high: bool = False

    def contains(self, x: Any) -> Any:
        above = x >= self.low if self.include_low else x > self.low
        below = x <= self.high if self.include_high else x < self.high
        return above & below

    def check(self, name: str, value: object) -> None:
        """Raise if `value` is concrete and outside the interval."""
        # Plain numbers skip NumPy, whose checks take longer than a small call.
        if is_traced(value) or (type(value) in (int, float) and self.contains(value)):
            return
        values = np.asarray(value)
        if not jnp.issubdtype(values.dtype, jnp.number) and values.dtype != bool:
            raise TypeError(f"{name} must be a number in {self}, got {value!r}.")
        if np.iscomplexobj(values):
            raise TypeError(f"{name} must be real, got dtype {values.dtype}.")
        invalid = values[~self.contains(values)]
        if invalid.size:
            raise ValueError(f"{name} must be {self._requirement}, got {invalid.flat[0]}.")

    def check_as_float(self, name: str, value: Any, dtype: DTypeLike = float) -> None:
        """Check `value` both as given and after rounding to `dtype`."""
        self.check(name, value)
        if type(value) in (int, float):
            is_representable = value == 0 or 1e-37 < abs(value) < 1e38
        else:
            is_representable = is_traced(value) or getattr(value, "itemsize", 8) <= 4
        if is_representable:
            return
        values, dtype = np.asarray(value, float), jnp.result_type(dtype)
        with np.errstate(over="ignore"):
            invalid = values[~self.contains(values.astype(dtype))]
        if invalid.size:
            raise ValueError(
                f"{name} must be {self._requirement} in {dtype}, which cannot hold "
                f"{invalid.flat[0]:g}. Rescale it, or work in float64 with jax_enable_x64."
            )

    def replace_invalid_with_nan(self, x: jax.Array) -> jax.Array:
        """Return `x` with NaN where it is outside the interval."""
        return jnp.where(self.contains(x), x, jnp.nan)

    @property
    def _requirement(self) -> str:
        if self.low == 0 and self.high == np.inf:
            return f"finite and {'non-negative' if self.include_low else 'positive'}"
        return f"in {self}"

    def __str__(self) -> str:
        left, right = "(["[self.include_low], ")]"[self.include_high]
        return f"{left}{self.low:g}, {self.high:g}{right}"


FINITE = Interval()
POSITIVE = Interval(0)
NON_NEGATIVE = Interval(0, include_low=True)
PROBABILITY = Interval(0, 1, include_low=True, include_high=True)


def check_scalar(name: str, value: Any, allowed: Interval) -> None:
    """Raise unless `value` is a scalar and, if it is concrete, inside `allowed`."""
    allowed.check(name, value)
    if type(value) not in (int, float) and np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be a scalar, got shape {np.shape(value)}. "
            "To sweep several values, use jax.vmap."
        )


def check_key(caller: str, key: object) -> None:
    """Raise unless `key` is one JAX random key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((is_typed and not shape) or (dtype == np.uint32 and len(shape) == 1)):
        actual = repr(key) if dtype is None else f"an array of {dtype}, shape {shape}"
        raise ValueError(
            f"{caller} needs one random key, such as jax.random.key(0), got {actual}."
        )


def check_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive whole number, got {value!r}.")


def check_function(caller: str, name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{caller} needs a function as {name}, got {type(value).__name__}.")


def raise_if(
    condition: ArrayLike, create_error: Callable[..., Exception], *values: ArrayLike
) -> None:
    """Raise `create_error(*values)` if the scalar `condition` is true.

    A traced `condition` raises at run time, from a host callback that runs only on failure.
    `values` are non-negative scalars. Under `vmap`, each is its maximum over the failures.
    """
    if not is_traced(condition):
        if condition:
            raise create_error(*values)
        return

    def raise_error(arguments: PyTree) -> None:
        raise create_error(*arguments)

    @jax.custom_batching.custom_vmap
    def check_condition(condition: jax.Array, values: PyTree) -> None:
        jax.lax.cond(condition, lambda: jax.debug.callback(raise_error, values), lambda: None)

    # vmap would turn the conditional into one unconditional callback for each element.
    @check_condition.def_vmap
    def check_batch(_size: int, _: object, condition: jax.Array, values: PyTree) -> PyTree:
        failing_values = tuple(jnp.max(jnp.where(condition, x, 0), initial=0) for x in values)
        return check_condition(jnp.any(condition), failing_values), None

    check_condition(condition, values)

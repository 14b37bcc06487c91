"""Caches of compiled programs that are released together with the user's functions.

A static argument of `jax.jit` stays in JAX's caches, and so do the arrays that it closes
over. Here the static argument holds `WeakFunction`s, and each set of them has its own `jit`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxreg._core._arrays import PyTree

type CacheKey = tuple[Hashable, ...]
type _Function = Callable[..., PyTree]

_CACHES: dict[CacheKey, dict[Hashable, Any]] = {}


class WeakFunction:
    """Calls `function`, which the caller must keep alive. Compared by identity."""

    def __init__(self, function: _Function) -> None:
        # A bound method is a new object on each access, so its instance is what is tracked.
        owner = function.__self__ if inspect.ismethod(function) else function
        self._method = function.__func__ if inspect.ismethod(function) else None
        self._identity = id(owner), self._method
        self._is_weak = type(owner).__weakrefoffset__ != 0
        self._get_owner: Any = weakref.ref(owner) if self._is_weak else lambda: owner

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        if self._method is None:
            return self._get_owner()(*args, **kwargs)
        return self._method(self._get_owner(), *args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeakFunction) and self._identity == other._identity

    @property
    def cache_key(self) -> CacheKey:
        return (self,)


def get_cache(key: CacheKey) -> dict[Hashable, Any]:
    """Return a dict that is dropped once any `WeakFunction` in `key` is released."""
    if key not in _CACHES:
        evict = functools.partial(_CACHES.pop, key)
        owners = (x._get_owner() for x in key if isinstance(x, WeakFunction) and x._is_weak)
        # A weak reference runs its callback only while it is alive, so the cache holds them.
        _CACHES[key] = {WeakFunction: [weakref.ref(owner, evict) for owner in owners]}
    return _CACHES[key]


class WeakJit:
    """`jax.jit` of a function whose first arguments are static. The first has a `cache_key`."""

    def __init__(
        self, function: _Function, static_count: int = 1, donate_index: int | None = None
    ) -> None:
        self.__wrapped__, self._static_count = function, static_count
        self._donated = () if donate_index is None else (donate_index - static_count,)

    def get_jitted(self, *args: Any) -> jax.stages.Wrapped:
        """Return the compiled function of the other arguments, given the static `args`."""
        static, cache = args[: self._static_count], get_cache(args[0].cache_key)
        if (jitted := cache.get((self, static))) is None:
            # JAX keys its caches weakly on this partial, and never sees the static arguments.
            bound = functools.partial(self.__wrapped__, *static)
            jitted = cache[self, static] = jax.jit(bound, donate_argnums=self._donated)
        return jitted

    def __call__(self, *args: object) -> PyTree:
        return self.get_jitted(*args)(*args[self._static_count :])

    def lower(self, *args: object) -> jax.stages.Lowered:
        return self.get_jitted(*args).lower(*args[self._static_count :])


def jit_weakly(**options: Any) -> Callable[[_Function], WeakJit]:
    """The decorator form of `WeakJit`."""
    return functools.partial(WeakJit, **options)

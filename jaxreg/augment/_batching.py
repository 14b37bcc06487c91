"""Per-image mapping, branching and indexing, in the forms that XLA compiles efficiently."""

import functools
from collections.abc import Callable, Sequence

import jax

from jaxreg._core import PyTree


def switch_per_example(
    branches: Sequence[Callable[..., PyTree]], indices: jax.Array, *batches: PyTree
) -> PyTree:
    """Apply `branches[indices[i]]` to example i of `batches`, and stack the results.

    Each branch takes and returns batches of one example. On a CPU, a loop over the examples
    runs only the selected branch. An accelerator would synchronize with the host at each
    branch, so it runs all branches on all examples, fused, and selects the results. A batch on
    several devices does the same, because a loop would have to gather it.
    """

    def run_branch(operands: PyTree) -> PyTree:
        index, example = operands
        results = jax.lax.switch(index, branches, *jax.tree.map(lambda x: x[None], example))
        return jax.tree.map(lambda x: x[0], results)

    vectorized, sequential = jax.vmap(run_branch), functools.partial(jax.lax.map, run_branch)
    if any(jax.typeof(x).sharding.mesh.size > 1 for x in jax.tree.leaves(batches)):
        return vectorized((indices, batches))
    return jax.lax.platform_dependent((indices, batches), cpu=sequential, default=vectorized)


def map_examples(function: Callable[..., PyTree], *batches: jax.Array) -> PyTree:
    """Apply `vmap(function)`, but keep the batch index out of a single example's gathers."""
    if len(batches[0]) != 1:
        return jax.vmap(function)(*batches)
    return jax.tree.map(lambda x: x[None], function(*(x[0] for x in batches)))


def materialize_on_cpu[Tree](x: Tree) -> Tree:
    """Prevent fusion of `x` on a CPU, where XLA does not vectorize code fused into a gather."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def gather_in_bounds(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `table[indices]` without bounds checks. All `indices` must be in range."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

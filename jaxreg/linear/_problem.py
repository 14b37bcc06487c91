"""Construction of the solver's input from validated arrays.

`build_problem` pads the arrays to a bucket shape, subtracts an origin from X and from a
Gaussian y, and decides whether X is copied to the device or stays on the host.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import STATIC, get_default_float_dtype, is_traced
from jaxreg.linear._families import GAUSSIAN, ResponseFamily
from jaxreg.linear._inputs import ValidatedInputs
from jaxreg.linear._sharding import is_eager_call
from jaxreg.linear._tables._conversion import Array, is_on_host, is_sparse, shift_and_pad
from jaxreg.linear._tables._device import SUM_BLOCK_ROWS, DeviceMatrix
from jaxreg.linear._tables._host import DenseMatrix, SparseMatrix
from jaxreg.linear._tables._host_callback import CallbackMatrix, HostMatrixHandle
from jaxreg.linear._tables._origin import compute_origin
from jaxreg.linear._tables._padding import can_pad_term, round_up_columns, round_up_rows
from jaxreg.penalties import Penalty

# On a CPU, a dense X with more entries stays on the host.
_MAX_COPIED_SIZE = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SolverData:
    """The operands of a compiled solve, padded with zero columns and rows of weight 0.

    `x_origin` has been subtracted from `x`, and `y_origin` from `y`. The Gaussian family also
    subtracts the offset from `y`, so its `offset` is None.
    """

    x: DeviceMatrix | CallbackMatrix
    y: jax.Array
    weights: jax.Array
    offset: jax.Array | None
    x_origin: jax.Array
    y_origin: jax.Array
    family: ResponseFamily = dataclasses.field(metadata=STATIC)
    intercept: bool = dataclasses.field(metadata=STATIC)
    standardize: bool = dataclasses.field(metadata=STATIC)

    def add_offset(self, eta: jax.Array) -> jax.Array:
        return eta if self.offset is None else eta + self.offset


@dataclasses.dataclass(frozen=True)
class LinearProblem:
    """The solver's `data`, with what the host needs during and after the solve.

    Attributes:
        origin: The origin of X, unpadded and in the dtype of X.
        handle: Keeps the host matrix of `data.x` registered. None if X was copied.
    """

    inputs: ValidatedInputs
    data: SolverData
    origin: Array
    handle: HostMatrixHandle | None


def build_problem(
    inputs: ValidatedInputs, intercept: bool, standardize: bool, penalty: Penalty, *rest: object
) -> LinearProblem:
    """Build the problem for `inputs`. `rest` are the other operands of the solve.

    If no operand is traced, the call is *eager*. Only an eager call is padded to a bucket, and
    is known to finish before the returned problem, and with it the handle, is released.
    """
    x, y, weights, offset = inputs.x, inputs.y, inputs.weights, inputs.offset
    is_eager = is_eager_call((x, y, weights, offset, penalty, rest))
    (row_count, width), is_gaussian = x.shape, inputs.family == GAUSSIAN
    if is_eager:
        can_pad = all(can_pad_term(term, width) for term in penalty.terms)
        shape = round_up_rows(row_count), round_up_columns(width) if can_pad else width
    else:
        shape = row_count + -row_count % SUM_BLOCK_ROWS, width
    # Least squares on a tall X needs few products, and BLAS computes a Gram matrix faster.
    prefers_host = (is_gaussian and shape[0] >= shape[1]) or math.prod(shape) > _MAX_COPIED_SIZE
    use_host = is_eager and prefers_host and is_on_host(x) and jax.default_backend() == "cpu"
    handle: HostMatrixHandle | None
    with jax.ensure_compile_time_eval():
        if is_sparse(x):
            known_weights = np.ones(row_count) if is_traced(weights) else np.asarray(weights)
            handle = HostMatrixHandle(SparseMatrix.from_csc(x, known_weights, intercept))
            origin = handle.matrix.origin
        else:
            x = np.asarray(x) if is_on_host(x) else x
            origin = np.zeros(width, x.dtype)
            origin = compute_origin(x, weights, use_host) if intercept else origin
            handle = HostMatrixHandle(DenseMatrix(x, origin)) if use_host else None
        if is_gaussian and offset is not None:
            y, offset = 1.0 * y - offset, None
        y_origin = compute_origin(y[:, 0], weights) if intercept and is_gaussian else 0
        y_shape, numpy = (shape[0], y.shape[1]), jnp if is_traced(y_origin) else np
        callback_matrix = handle and handle.make_callback_matrix(shape, keep_alive=not is_eager)
        data = SolverData(
            x=callback_matrix or DeviceMatrix(shift_and_pad(x, origin, shape)),
            y=shift_and_pad(y, y_origin, y_shape),
            weights=shift_and_pad(weights, 0, shape[:1]),
            offset=None if offset is None else shift_and_pad(offset, 0, y_shape),
            x_origin=shift_and_pad(origin, 0, shape[1:]),
            y_origin=numpy.asarray(y_origin, get_default_float_dtype()),
            family=inputs.family,
            intercept=bool(intercept),
            standardize=bool(standardize),
        )
    return LinearProblem(inputs, data, origin, handle)

"""Optax transformations that apply a penalty, and the base of all optimizer wrappers."""

from jaxreg.transforms._adapter import (
    OptimizerAdapter,
    get_slow_params,
    is_hyperparameter_path,
    weaken_optimizer,
)
from jaxreg.transforms._chains._marks import TraceMarker, Trait, mark_scalar
from jaxreg.transforms._chains._validator import SPARSIFY_CONSTRAINT_HINT, ChainProperties
from jaxreg.transforms._decoupled import DecoupledState, decoupled
from jaxreg.transforms._inputs import as_schedule, check_optimizer, gather_like
from jaxreg.transforms._leaf_state import LeafState, build_leaf_state, round_to_dtype
from jaxreg.transforms._penalty_transforms import PenaltyState, decay, penalize, shrink
from jaxreg.transforms._proximal import ProximalState, proximal
from jaxreg.transforms._wrapper import InitInner, WrapperUpdate, wrap_optimizer

"""Defines penalties, and evaluates their values, gradients and proximal maps on a tree.

- A *family* (`_families/`) is a subclass of `Penalty`, such as `L1`. A *term* is an instance.
- A *setting* (`_settings.py`) is a numeric field of a term, such as its strength.
- A `LeafTerm` (`_leaf_terms.py`) is a term applied to one selected leaf.
- A `JointProx` (`_prox.py`) is the proximal map of the sum of all terms on a leaf.

Transformations and solvers use only `LeafTerm` and `JointProx`, so a new family needs no change
to them.
"""

from jaxreg.penalties._column_matching import ColumnLabels, align_penalty, align_penalty_factory
from jaxreg.penalties._explain import explain
from jaxreg.penalties._families._constraints import Box, NonNegative
from jaxreg.penalties._families._custom import Custom
from jaxreg.penalties._families._group_lasso import GroupLasso
from jaxreg.penalties._families._grouped import GroupedPenalty, MaxNorm
from jaxreg.penalties._families._l2 import L2
from jaxreg.penalties._families._nonconvex import MCP, SCAD, LogSum
from jaxreg.penalties._families._orthogonal import Orthogonal
from jaxreg.penalties._families._sparse import L1, SparsePenalty
from jaxreg.penalties._leaf_terms import (
    Arrays,
    LeafTerm,
    build_leaf_terms,
    collect_leaves,
    get_leaf_arrays,
    sum_gradients,
    sum_values,
)
from jaxreg.penalties._objective import check_plain_loss, compute_mean_loss, objective
from jaxreg.penalties._penalty import Penalty, Sum, check_no_constraint, check_penalty
from jaxreg.penalties._prox import (
    JointProx,
    apply_joint_proxes,
    build_joint_proxes,
    split_smooth,
)

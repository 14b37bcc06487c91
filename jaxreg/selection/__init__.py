"""Selects the leaves of a parameter tree, and infers their roles and the meaning of their axes.

- A *selector* (`_selectors.py`) evaluates `where=` to a set of leaves.
- A *role* (`_roles.py`) classifies a leaf as a weight, a bias, a scale and so on.
- A *layout* (`_layout_inference.py`) says which axes of a weight are inputs and outputs.
- *Tied units* (`_tied_units.py`) are the channels and heads that `find_units` returns.
"""

from jaxreg.selection._layout_inference import (
    AmbiguousLayoutError,
    drop_singleton_axes,
    find_candidate_layouts,
    get_reduction_axes,
    is_embedding_table,
    resolve_layout,
)
from jaxreg.selection._layout_spec import (
    Axes,
    Layout,
    LayoutSpec,
    LayoutTable,
    NamedAxes,
    parse_layout,
)
from jaxreg.selection._names import BIAS_NAMES
from jaxreg.selection._roles import (
    LeafRole,
    check_no_integer_weight,
    describe_role,
    has_weight_name,
    infer_roles,
    is_model_state,
)
from jaxreg.selection._selectors import (
    Selector,
    Where,
    biases,
    everything,
    is_function,
    mask,
    select,
    select_leaves,
    weights,
)
from jaxreg.selection._tied_units import Slices, TiedUnits, UnitIndexer, UnitSet

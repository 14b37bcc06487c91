"""What every layer uses: dtypes, checks, optional imports, records, statuses and tables."""

from jaxreg._core._arrays import (
    PyTree,
    Scalar,
    as_float,
    compute_flat_index,
    compute_modulus,
    compute_squared_modulus,
    compute_weighted_sum,
    get_abstract_array,
    get_compute_dtype,
    get_default_float_dtype,
    get_real_dtype,
    is_float,
    is_key,
    is_low_precision,
    mask_preserving_nan,
    multiply_by_real,
    promote_dtypes,
    upcast_to_float32,
)
from jaxreg._core._checks import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Interval,
    check_count,
    check_function,
    check_key,
    check_scalar,
)
from jaxreg._core._conversion import (
    Labels,
    as_array,
    as_host_array,
    as_rectangular_array,
    check_integers_fit,
    contains_text,
    describe_column,
    encode_labels,
    get_axis_labels,
    get_column_dtypes,
    get_column_names,
    is_pandas,
    make_index_labels,
    select_columns,
)
from jaxreg._core._extras import create_progress_bar, make_submodule_loader, require_extra
from jaxreg._core._formatting import escape_control_characters, format_table, join_truncated
from jaxreg._core._frames import (
    ColumnOrderChecker,
    Frames,
    check_column_order,
    check_frames_aligned,
    check_same_rows,
    find_frames,
)
from jaxreg._core._jax_compat import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    apply_primitive,
    buffer_callback,
    conv_general_dilated_p,
    copy_p,
    eval_context,
    get_name_stack,
    is_ref_type,
    is_traced,
    jaxpr_as_fun,
    jaxprs_in_params,
    multihost_utils,
    name_p,
    split_closed_jaxpr,
)
from jaxreg._core._partition import (
    Partition,
    StaticLeaves,
    convert_host_arrays,
    convert_lists_to_arrays,
    filter_arrays,
    has_only_arrays,
)
from jaxreg._core._paths import (
    Keys,
    Leaf,
    PrefixTable,
    Shape,
    TreeIndex,
    describe_path_difference,
    find_non_finite_leaf,
    flatten_with_paths,
    get_leaf_values,
    is_absent,
    matches_glob,
    replace_leaves,
)
from jaxreg._core._pytree_dataclass import STATIC, PyTreeDataclass
from jaxreg._core._runtime_errors import raise_if
from jaxreg._core._status import Status
from jaxreg._core._weak_cache import CacheKey, WeakFunction, WeakJit, get_cache, jit_weakly

"""`minimize`, regularization paths, and the solver components that `jaxreg.linear` reuses."""

from jaxreg.solvers._convergence import (
    StallCounter,
    check_stopping_criteria,
    get_default_tolerance,
)
from jaxreg.solvers._grid import (
    STRENGTH_UPPER_BOUND,
    MakePenalty,
    check_grid,
    find_max_strength,
    find_zeroable_entries,
    get_grid_start,
    make_relative_grid,
    sort_strengths,
)
from jaxreg.solvers._minimize import max_strength, minimize, regularization_path
from jaxreg.solvers._proximal_gradient import (
    CompositeProblem,
    Iterate,
    compute_max_norm,
    compute_violation_at_zero,
    init_iterate,
    take_step,
)
from jaxreg.solvers._solution import (
    RUNNING,
    ConvergenceError,
    ConvergenceWarning,
    Path,
    Solution,
    SolverOutcome,
    describe_status,
    fill_nan_on_failure,
    select_status,
)

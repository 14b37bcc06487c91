"""Hyperparameter tuning: `tune` and `tune_function`, their grids and ranges, and the diagnosis.

A *setting* is one choice of hyperparameters, a *trial* is the evaluation of one setting, and a
*run* is one training on one fold. Both functions combine these parts:

1. A plan (`_plans`) yields the next settings, from a grid or a search (`_search`).
2. A `TrialRunner` (`_runner`) scores them. For `tune`, `TrialScheduler` (`_scheduler`) trains
   on each split of the data (`_splits`), through programs that are compiled once
   (`_compiled_sweep`). For `tune_function`, `FunctionRunner` calls the user's function.
3. `Study` (`_study`) repeats these two steps, saves the outcomes, and builds a `Tuning`
   (`_result`) from them.
4. `_ablation` retrains the best setting with regularizers switched off. `_gain_estimator`
   computes the statistics of the `Diagnosis` (`_diagnosis`).
"""

from jaxreg.tuning._between import Between, between
from jaxreg.tuning._diagnosis import Diagnosis, Effect
from jaxreg.tuning._plans import grid
from jaxreg.tuning._result import Tuning
from jaxreg.tuning._search._proposals import propose_initial_point, propose_point
from jaxreg.tuning._tune import tune
from jaxreg.tuning._tune_function import tune_function

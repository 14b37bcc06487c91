"""Cross-validation folds and the choice of a setting, shared by `tune` and `linear`."""

from jaxreg.validation._folds import Folds, is_splitter
from jaxreg.validation._settings import (
    TableColumn,
    ValidationResult,
    average_over_folds,
    choose_strength,
    count_settings,
    get_setting,
    get_setting_columns,
    rank_strengths,
)

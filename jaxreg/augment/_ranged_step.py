"""`RangedStep`: the base class of the steps that sample a magnitude from a range."""

from typing import Any

import jax

from jaxreg._core import FINITE, NON_NEGATIVE, Scalar, is_traced
from jaxreg.augment._pipeline import Step
from jaxreg.augment._random import Bounds, StepSampler


class RangedStep(Step):
    """A step whose magnitude is sampled uniformly between `low` and `high`.

    `_identity` is the magnitude that changes nothing, and both bounds must lie in
    `_valid_range`. Errors call them `_range_name`. After construction, both are scalars.
    """

    low: Any
    high: Any = None

    _identity = 0.0
    _valid_range = FINITE
    _range_name = "range"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high is None:
            is_pair = isinstance(self.low, (tuple, list)) and len(self.low) == 2
            low, high = self.low if is_pair else self._expand_to_bounds(self.low)
            vars(self).update(low=low, high=high)
        self._check_bounds(self._range_name, (self.low, self.high), self._valid_range)

    def _expand_to_bounds(self, value: Scalar) -> Bounds:
        """Return the bounds that a single argument stands for: `_identity ± value`."""
        self._check_setting("magnitude", value, NON_NEGATIVE)
        if not is_traced(value) and not self._valid_range.contains(self._identity - value):
            raise ValueError(
                f"{type(self).__name__}({value}) means {self._identity:g} ± {value}, which "
                f"is not in {self._valid_range}. Pass both low and high."
            )
        return self._identity - value, self._identity + value

    def _sample_magnitude(self, sampler: StepSampler) -> jax.Array:
        """Sample a magnitude per image. It is `_identity` where the step is inactive."""
        magnitude = sampler.sample_uniform(self.low, self.high)
        return sampler.select_if_active(magnitude, self._identity)

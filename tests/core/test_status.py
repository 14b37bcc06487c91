import json

import jax.numpy as jnp
import pytest

import jaxreg
from jaxreg import Status
from tests.training.problem import run_fit


def test_solver_and_fit_share_status_enum():
    solved = jaxreg.minimize(lambda w: (w - 1) ** 2, jnp.zeros(1), jaxreg.L1(0.1))
    trained = run_fit(epochs=1)
    assert solved.status == Status.CONVERGED and solved.status != Status.COMPLETED
    assert trained.status == Status.COMPLETED and trained.status != Status.DIVERGED
    assert (solved.message, trained.message) == ("converged", "completed")
    assert json.dumps(trained.status) == '"completed"'


@pytest.mark.parametrize("status", Status)
def test_equal_values_have_equal_hashes(status):
    candidates = [*Status, *map(int, Status), *(x.label for x in Status)]
    equal = [x for x in candidates if x == status]
    result_value = status.label if status >= Status.COMPLETED else int(status)
    assert list(map(repr, equal)) == [repr(status), repr(result_value)]
    for x in candidates:
        assert (x in {status}) == (status in {x}) == (x == status)
        assert (status != x) == (x not in equal)

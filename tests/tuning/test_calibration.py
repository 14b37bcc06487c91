"""The false positive rate of the diagnosis, on ranges that have no effect."""

import pytest

from scripts.diagnosis_calibration import TASKS, count_false_reports
from tests.marks import mark_slow_except


@pytest.mark.parametrize("task", mark_slow_except(TASKS, ["reseeded-dropout"]))
def test_diagnosis_false_positive_rate(task):
    assert count_false_reports(task, range(20)) <= 1

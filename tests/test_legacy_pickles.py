"""Objects that were pickled with 0.2.0 load, and behave like new ones."""

import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreg
from tests.helpers import assert_close
from tests.stored import pickles
from tests.stored.pickles import PARAMS, X

ARCHIVE = Path(__file__).parent / "stored/pickles-0.2.0.zip"


def load_pickle(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return pickle.loads(archive.read(name))


def test_penalties_equal_new_ones():
    for old, new in zip(load_pickle("penalties"), pickles.build_penalties(), strict=True):
        assert old(PARAMS) == new(PARAMS)
        assert (
            repr(pickle.loads(pickle.dumps(old))).split(" at ")[0] == repr(new).split(" at ")[0]
        )


def test_pipeline_equals_new_one():
    key, images = jax.random.key(0), np.linspace(0, 1, 384, dtype="float32").reshape(2, 8, 8, 3)
    assert_close(load_pickle("pipeline")(key, images), pickles.build_pipeline()(key, images))


def test_estimator_predicts_and_refits():
    regressor = load_pickle("regressor")
    predictions = regressor.predict(X)
    assert_close(predictions, regressor.fit(X, pickles.Y).predict(X), atol=1e-3)
    assert np.mean(load_pickle("classifier").predict(X) == (pickles.Y > 0)) > 0.9


def test_results_print():
    assert repr(load_pickle("report")) == repr(jaxreg.sparsity_report(PARAMS))
    assert "strength" in repr(load_pickle("cross_validation"))
    search = load_pickle("search")
    assert "decay" in repr(search) and "decay" in repr(search.diagnosis)


@pytest.mark.parametrize("name", ["pipeline", "report"])
def test_pickle_loads_before_jaxreg_is_imported(name):
    program = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    with zipfile.ZipFile(ARCHIVE) as archive:
        subprocess.run([sys.executable, "-c", program], input=archive.read(name), check=True)

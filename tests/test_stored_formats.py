"""Pins the stored formats. A change that fails here needs a new version and a migration.

Packed weights and compact models are pinned in tests/compression/export.
"""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jaxreg
from tests.helpers import assert_close, assert_identical
from tests.marks import mark_slow_except
from tests.stored import checkpoints, programs
from tests.training.problem import run_fit, run_grid_search

SGD, L1 = optax.sgd(0.1), jaxreg.L1(0.1)
STATES = [
    (jaxreg.penalize(L1), "step wide/w"),
    (jaxreg.decay(L1, 0.1), "step wide/w"),
    (jaxreg.shrink(L1, 0.1), "step wide/w"),
    (jaxreg.decoupled(SGD, L1, 0.1), "step wide/w"),
    (jaxreg.proximal(SGD, L1), "step dual/w wide/b wide/w"),
    (jaxreg.sparsify(SGD, 0.5, 9), "step latent/w cutoffs/scores cutoffs/ties"),
    (jaxreg.keep_zeros(SGD), "is_zero/w"),
    (
        jaxreg.EarlyStopping(),
        "stop best_params/b best_params/w best_metric best_index evaluations",
    ),
]


@pytest.mark.parametrize(("transformation", "paths"), STATES)
def test_state_leaf_paths(transformation, paths):
    state = transformation.init(
        {"w": jnp.ones((2, 2), jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16)}
    )
    leaves = jax.tree.leaves_with_path(state)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
    assert names == paths.split()


def test_checkpoint_array_names(tmp_path):
    run_fit(checkpoint_dir=tmp_path, epochs=1)
    with ocp.StandardCheckpointer() as checkpointer:
        names = set(checkpointer.restore(tmp_path / "1/arrays"))
    counts = {"model": 2, "opt_state": 7, "means": 2, "epoch": 1, "diverged": 1}
    assert names == {f"{field}_{i}" for field, count in counts.items() for i in range(count)}


def extract_archive(version, directory):
    shutil.unpack_archive(Path(programs.__file__).with_name(f"{version}.zip"), directory)
    return directory


@pytest.fixture
def release_0_1_0(tmp_path):
    return extract_archive("0.1.0", tmp_path)


def read_stored_state(directory, name):
    tx, params = programs.RUNS[name]
    params = jax.tree.map(jnp.asarray, params)
    like = {"params": params, "state": tx.init(params), "next": params, "end": params}
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(directory / "states" / name, like)


def assert_matches_release(name, params, expected):
    """Compare with 0.1.0. For structures compare only zeros, since it shrank kept weights."""
    if name in ("sparsify-2-of-4", "sparsify-units"):
        assert_identical(*jax.tree.map(lambda x: x == 0, (params, expected)))
    elif name != "sparsify-early-stopping":
        assert_close(params, expected, atol=0.01 if "bfloat16" in name else 1e-5)


def assert_final_params_close(name, params, expected, compare):
    """Allow a few different zeros, since both releases had another window in `proximal`."""
    if name not in ("proximal", "proximal-groups", "early-stopping", "stream"):
        return compare(params, expected)
    assert_close(params, expected, atol=0.025)
    losses = (programs.loss_fn(x, (programs.X, programs.Y), None) for x in (params, expected))
    assert_close(*(x.mean() for x in losses), rtol=0.02)


@pytest.mark.parametrize("name", mark_slow_except(programs.RUNS, ["penalize", "stream"]))
def test_release_0_1_0_run_resumes(name, release_0_1_0):
    stored, directory = (
        read_stored_state(release_0_1_0, name),
        release_0_1_0 / "checkpoints" / name,
    )
    updated = programs.apply_update(name, stored["params"], stored["state"])
    # Units are now pruned earlier than in 0.1.0, and reach the same final pattern.
    assert_matches_release(name, updated, stored["end" if name == "sparsify-units" else "next"])

    restored = programs.run_fit(name, programs.SAVED_EPOCHS, directory)
    assert_identical(
        (restored.last_params, restored.opt_state), (stored["params"], stored["state"])
    )
    finished = programs.run_fit(name, programs.ALL_EPOCHS, directory)
    assert finished.status == "completed"
    assert_identical(finished.history["train_loss"][:2], restored.history["train_loss"])
    assert_final_params_close(
        name, finished.params, stored["end"], partial(assert_matches_release, name)
    )
    if name == "sparsify-early-stopping":
        assert jaxreg.sparsity_report(finished.params).fraction == 0.5


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize(
    ("name", "changes", "label"),
    [
        ("decay", {"tx": optax.sgd(0.1)}, "optimizer structure"),
        ("decay", {"data": (programs.X, -programs.Y)}, "data"),
        ("decay", {"params": programs.SPARSE}, "initial parameters"),
        ("stream", {"data": [(programs.X, programs.Y)]}, "data"),
    ],
)
def test_old_checkpoint_rejects_different_run(version, name, changes, label, tmp_path):
    options = {"directory": extract_archive(version, tmp_path) / "checkpoints" / name} | changes
    with pytest.raises(ValueError, match=rf"differs in: {label}.*allow_changes"):
        programs.run_fit(name, 5, **options)
    assert programs.run_fit(name, 5, allow_changes=True, **options).status == "completed"


def test_old_checkpoint_warns_once_that_traces_are_not_compared(release_0_1_0, caplog):
    for epochs in (3, 4):
        programs.run_fit("decay", epochs, release_0_1_0 / "checkpoints/decay")
    assert caplog.text.count("without a comparison of: optimizer, loss") == 1


def test_release_0_1_0_pickled_states_load(release_0_1_0):
    states = pickle.loads((release_0_1_0 / "states.pickle").read_bytes())
    assert_identical(states.pop("EarlyStopping"), jaxreg.EarlyStopping().init(programs.START))
    expected = {name: tx.init(x) for name, (tx, x) in programs.RUNS.items()}
    # keep_zeros now reads its pattern in the first update, and 0.1.0 did in `init`.
    tx, params = programs.RUNS["keep_zeros"]
    pattern = tx.update(params, expected["keep_zeros"], params)[1].is_zero
    expected["keep_zeros"] = expected["keep_zeros"]._replace(is_zero=pattern)
    assert_identical(states, expected)


@pytest.fixture
def release_0_2_0(tmp_path):
    return extract_archive("0.2.0", tmp_path)


@pytest.mark.parametrize(
    "name", mark_slow_except(programs.RUNS, ["decay-bfloat16", "sparsify-2-of-4", "stream"])
)
def test_release_0_2_0_run_resumes(name, release_0_2_0):
    stored, directory = (
        read_stored_state(release_0_2_0, name),
        release_0_2_0 / "checkpoints" / name,
    )
    restored = programs.run_fit(name, programs.SAVED_EPOCHS, directory)
    assert_identical(
        (restored.last_params, restored.opt_state), (stored["params"], stored["state"])
    )
    finished = programs.run_fit(name, programs.ALL_EPOCHS, directory)
    compare = partial(assert_close, atol=0.01 if "bfloat16" in name else 1e-5)
    assert_final_params_close(name, finished.params, stored["end"], compare)


@pytest.mark.parametrize("name", ["proximal", "proximal-groups", "decay-bfloat16"])
def test_release_0_2_0_state_resumes_in_custom_loop(name, release_0_2_0):
    stored = read_stored_state(release_0_2_0, name)
    assert_matches_release(
        name, programs.apply_update(name, stored["params"], stored["state"]), stored["next"]
    )


def test_release_0_2_0_search_and_compact_model_load(release_0_2_0):
    best = pickle.loads((release_0_2_0 / "search.pickle").read_bytes())
    assert_identical(programs.run_search(3, release_0_2_0 / "search").params, best)
    assert len(programs.run_search(4, release_0_2_0 / "search").strengths) >= 4
    rebuilt = jaxreg.load_compact(release_0_2_0 / "compact", programs.apply_network)
    expected = programs.apply_network(programs.SPARSE, programs.X[:2])
    assert_close(rebuilt.apply(rebuilt.params, programs.X[:2]), expected)


def test_checkpoint_3_and_search_2_resume(tmp_path):
    shutil.unpack_archive(checkpoints.ARCHIVE, tmp_path)
    expected = pickle.loads((tmp_path / "expected.pickle").read_bytes())
    restored = checkpoints.fit_steps(checkpoints.SAVED_STEPS, tmp_path / "steps")
    assert_identical(restored.last_params, expected["saved"])
    finished = checkpoints.fit_steps(checkpoints.ALL_STEPS, tmp_path / "steps")
    assert_close(finished.last_params, expected["finished"], rtol=2**-7)
    assert_identical(programs.run_search(3, tmp_path / "search").params, expected["search"])


def test_saved_search_record_keys(tmp_path):
    run_grid_search(strengths=jaxreg.between(0, 1), trials=1, checkpoint_dir=tmp_path)
    assert json.loads((tmp_path / "jaxreg-search.json").read_text()) == {"format": 2}
    record = json.loads((tmp_path / "7/record/metadata").read_text())
    assert set(record) == {"identity", "points", "outcomes", "checks", "has model"}
    (outcome,) = record["outcomes"]
    assert set(outcome) == {"means", "epochs", "by_group"} and len(outcome["by_group"]) == 128
    assert set(outcome["means"]) == {"train_loss", "validation_loss", "fitted_loss"}
    with ocp.StandardCheckpointer() as checkpointer:
        assert set(checkpointer.restore(tmp_path / "7/arrays")) == {"model_0", "model_1"}

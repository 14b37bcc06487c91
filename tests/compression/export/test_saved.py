"""Saving, loading and rebuilding compact models."""

import shutil
import zipfile
from pathlib import Path
from unittest import mock

import equinox as eqx
import filelock
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax import nnx

from jaxreg import compact, load_compact, unpack
from jaxreg._storage import _model_directory
from tests.compression.export.networks import (
    REJECTION_ADVICE,
    assert_matches,
    assert_matches_or_rejects,
    draw_normal,
    make_mlp,
    make_sparse_params,
    save_and_load,
)
from tests.helpers import assert_close, assert_identical
from tests.marks import mark_slow
from tests.stored import programs

NET, X = make_mlp(jnp.tanh), draw_normal(5, 3)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    compact(NET, make_sparse_params(), X[:1]).save(
        directory := tmp_path_factory.mktemp("model")
    )
    return directory


@pytest.fixture(scope="module")
def release_0_1_0(tmp_path_factory):
    with zipfile.ZipFile(Path(programs.__file__).with_name("0.1.0.zip")) as archive:
        names = [x for x in archive.namelist() if x.startswith(("compact/", "packed/"))]
        archive.extractall(directory := tmp_path_factory.mktemp("old"), names)
    return directory


@pytest.fixture
def expired_program():
    with mock.patch("jax.export.deserialize", side_effect=NotImplementedError("too old")):
        yield


@pytest.mark.parametrize(
    ("apply_fn", "example", "x"),
    [
        (lambda w, x: jax.nn.softmax(x @ w, 0), [[1.0]], [[1.0], [1]]),
        (lambda w, x: (x - x.mean(0)) @ w, [[1.0], [1]], [[1.0], [3]]),
        (lambda w, x: x @ w * (1 + (len(x) > 5000)), [[1.0]], np.ones((5001, 1))),
        (lambda w, x: x @ w * (1 + (x.shape[0] == 1)), [[1.0], [1]], [[1.0]]),
    ],
)
def test_dependent_rows_restrict_batch_size(apply_fn, example, x, tmp_path):
    w, x = jnp.ones((1, 1)), jnp.array(x)
    small = compact(apply_fn, w, example)
    assert_matches(small, apply_fn, w, x)
    loaded = save_and_load(small, tmp_path)
    assert_matches(loaded, apply_fn, w, 2 * jnp.array(example))
    assert assert_matches_or_rejects(loaded, apply_fn, w, x) == (len(x) <= len(example))


def test_inputs_cast_only_if_function_casts(tmp_path):
    w = jnp.ones((1, 1))
    loaded = save_and_load(
        compact(lambda w, x: x @ w, w, w.astype(jnp.bfloat16)), tmp_path / "a"
    )
    with pytest.raises(
        ValueError, match=rf"bfloat16\[1,1\].*float32\[1,1\].*{REJECTION_ADVICE}"
    ):
        loaded.apply(loaded.params, 257 * w)
    for name, apply_fn, is_accepted in (
        ("b", lambda w, x: (x / 255) @ w, True),
        ("c", lambda w, x: (x - 128) @ w, False),
    ):
        loaded = save_and_load(compact(apply_fn, w, w), tmp_path / name)
        assert (
            assert_matches_or_rejects(loaded, apply_fn, w, np.ones((2, 1), np.uint8))
            == is_accepted
        )


@pytest.mark.parametrize("batch_size", [mark_slow(1), 2])
def test_shared_input_distinguished_from_batch(batch_size, tmp_path):
    def apply_fn(p, shift, x, scale):
        return NET(p, x) * scale + shift

    small = compact(apply_fn, make_sparse_params(), draw_normal(2), X[:batch_size], 2.0)
    for model in (
        small,
        save_and_load(small, tmp_path),
        load_compact(tmp_path / "model", apply_fn),
    ):
        assert_matches(model, apply_fn, make_sparse_params(), draw_normal(2, seed=1), X, 3.0)
    assert_matches(small, apply_fn, make_sparse_params(), draw_normal(2), X[:0], 3.0)


class SequenceModel(nn.Module):
    @nn.compact
    def __call__(self, tokens, lengths, temperature):
        x = nn.Embed(7, 4)(tokens) + self.param("at", nn.initializers.normal(), (9, 4))[:3]
        mask = nn.make_causal_mask(tokens) * (jnp.arange(3) < lengths[:, None, None, None])
        x += nn.SelfAttention(2)(nn.LayerNorm()(x), mask)
        x = nn.RNN(nn.GRUCell(4))(x.at[:, 0].set(0))
        x = jnp.take_along_axis(x, lengths[:, None, None] - 1, 1)[:, 0]
        return {"logits": nn.log_softmax(nn.Dense(3)(x) / temperature), "best": x.argmax(1)}


@pytest.mark.slow
def test_sequence_model_accepts_any_batch_size(tmp_path):
    tokens, lengths = np.arange(15).reshape(5, 3) % 7, np.array([3, 1, 2, 3, 2])
    params = jax.jit(SequenceModel().init)(jax.random.key(0), tokens, lengths, 1.0)
    small = compact(SequenceModel().apply, params, tokens[:1], lengths[:1], 1.0)
    assert_matches(
        save_and_load(small, tmp_path), SequenceModel().apply, params, tokens, lengths, 0.5
    )


def test_expired_program_loads_weights_and_rebuilds(directory, expired_program):
    loaded = load_compact(directory)
    assert loaded.paths == ["W1", "W2", "b1", "b2"]
    assert_identical(loaded.params[0], make_sparse_params()["W1"][:, [1, 2, 5]])
    with pytest.raises(ValueError, match=r"too old.*load_compact\(directory, apply_fn\)"):
        loaded.apply(loaded.params, X)
    rebuilt = load_compact(directory, NET)
    for batch_size in (1, 2, 5):
        assert_matches(rebuilt, NET, make_sparse_params(), X[:batch_size])
    assert_close(rebuilt.apply(loaded.params, X), NET(make_sparse_params(), X))
    assert rebuilt.params.keys() == make_sparse_params().keys()


@pytest.mark.parametrize(
    "apply_fn", [make_mlp(jnp.sin), make_mlp(jnp.sort), lambda p, x: x @ p["w"]]
)
def test_rebuild_rejects_other_function(directory, apply_fn):
    with pytest.raises(ValueError, match="not the function that was saved"):
        load_compact(directory, apply_fn)


def test_rebuild_equinox_and_nnx_modules(tmp_path):
    model = eqx.nn.MLP(3, 2, 6, 1, jnp.tanh, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, model, make_sparse_params()["W1"].T)

    def apply_batched(model, x):
        return jax.vmap(model)(x)

    loaded = save_and_load(compact(apply_batched, model, X[:1]), tmp_path / "a")
    with pytest.raises(ValueError, match="Pass like="):
        load_compact(tmp_path / "a/model", apply_batched)
    like = eqx.filter_eval_shape(lambda: model)
    for small in (loaded, load_compact(tmp_path / "a/model", apply_batched, like=like)):
        assert_close(small.apply(small.params, X), apply_batched(model, X))

    rngs = nnx.Rngs(0)
    drop = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
    layers = nnx.Linear(3, 6, rngs=rngs), drop, nnx.sigmoid, nnx.Linear(6, 2, rngs=rngs)
    layers[0].kernel[...] = make_sparse_params()["W1"]
    graph, state = nnx.split(nnx.Sequential(*layers))

    def apply_merged(state, x):
        return nnx.merge(graph, state)(x)

    assert_matches(
        save_and_load(compact(apply_merged, state, X[:1]), tmp_path / "b"),
        apply_merged,
        state,
        X,
    )
    assert_matches(load_compact(tmp_path / "b/model", apply_merged), apply_merged, state, X)


@pytest.mark.parametrize("apply_fn", [None, NET])
def test_loaded_model_saves_fine_tuned_params(directory, apply_fn, tmp_path):
    loaded = load_compact(directory, apply_fn)
    tuned = jax.tree.map(lambda w: w + 1, loaded.params)
    loaded.save(tmp_path, tuned)
    for restored in (load_compact(tmp_path), load_compact(tmp_path, NET)):
        assert_close(restored.apply(restored.params, X), loaded.apply(tuned, X))


def test_callback_saves_without_program(tmp_path):
    def apply_fn(p, x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((len(x), 2), x.dtype), NET(p, x))

    small = compact(apply_fn, make_sparse_params(), X)
    with pytest.raises(ValueError, match="program=False"):
        small.save(tmp_path)
    small.save(tmp_path, program=False)
    assert_matches(load_compact(tmp_path, apply_fn), apply_fn, make_sparse_params(), X)
    with pytest.raises(ValueError, match="saved with program=False"):
        (loaded := load_compact(tmp_path)).apply(loaded.params, X)


def test_load_flipped_bit_raises(tmp_path):
    compact(jnp.multiply, draw_normal(300), draw_normal(300)).save(tmp_path)
    file = max(filter(Path.is_file, tmp_path.rglob("*")), key=lambda f: f.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        load_compact(tmp_path)


@pytest.mark.parametrize("name", ["params/0/W1", "files/pairs", "files/description"])
def test_checksum_covers_weights_and_programs(directory, name, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        arrays = checkpointer.restore(directory / "model-v2")
        arrays[name].view(np.uint8).flat[9] ^= 1
        checkpointer.save(tmp_path / "model-v2", arrays)
    shutil.copy(directory / "model-v2/checksums.json", tmp_path / "model-v2")
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        load_compact(tmp_path)


def test_load_empty_or_newer_directory_raises(directory, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no compact model"):
        load_compact(tmp_path)
    shutil.copytree(directory / "model-v2", tmp_path / "model-v3")
    with pytest.raises(ValueError, match="newer jaxreg"):
        load_compact(tmp_path)


def test_url_passed_to_orbax(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = load_compact(directory)
    with (
        mock.patch.multiple(
            type(epath.Path("gs://bucket")),
            exists=mock.Mock(return_value=False),
            write_text=mock.DEFAULT,
            unlink=mock.DEFAULT,
        ),
        mock.patch.object(ocp.StandardCheckpointer, "save") as save,
    ):
        loaded.save("gs://bucket/x")
        with pytest.raises(ValueError, match="knows no ftp://"):
            loaded.save("ftp://bucket/x")
    path, arrays = save.call_args.args
    assert str(path) == "gs://bucket/x/model-v2" and not any(tmp_path.iterdir())
    with (
        mock.patch.object(type(path), "exists", return_value=True),
        mock.patch.object(_model_directory, "find_checksum_error", return_value=None),
        mock.patch.object(ocp.StandardCheckpointer, "restore", return_value=arrays) as restore,
    ):
        assert_identical(load_compact("gs://bucket/x").params, loaded.params)
    restore.assert_called_once_with(path)


def test_release_0_1_0_model_runs_and_saves(release_0_1_0, tmp_path):
    first = load_compact(release_0_1_0 / "compact")
    for loaded in (first, save_and_load(first, tmp_path)):
        assert isinstance(loaded.params, list)
        assert_matches(loaded, programs.apply_network, programs.SPARSE, programs.X)
    assert_close(
        first.apply(first.params, [[1, 2, 3, 4]]), first.apply(first.params, [[1.0, 2, 3, 4]])
    )
    with jax.enable_x64(True), pytest.raises(ValueError, match="takes float32, got float64"):
        first.apply(first.params, programs.X.astype(float))
    with pytest.raises(ValueError, match="did not record which units"):
        load_compact(release_0_1_0 / "compact", programs.apply_network)


def test_release_0_1_0_weights_load_with_expired_program(release_0_1_0, expired_program):
    loaded = load_compact(release_0_1_0 / "compact")
    assert_identical(
        loaded.params[1], np.delete(programs.SPARSE["hidden"]["kernel"], [1, 5], 1)
    )
    with pytest.raises(ValueError, match=r"The weights are in \.params"):
        loaded.apply(loaded.params, programs.X)


def test_release_0_1_0_packed_weights_load(release_0_1_0):
    with ocp.StandardCheckpointer() as checkpointer:
        assert_identical(
            unpack(checkpointer.restore(release_0_1_0 / "packed")),
            programs.make_sparse_params(),
        )


def test_tiled_class_token_accepts_any_batch_size(tmp_path):
    def apply_fn(p, x):
        return jnp.concatenate([jnp.tile(p["token"], (len(x), 1, 1)), x], 1) @ p["w"]

    params = {"token": jnp.ones((1, 1, 2)), "w": jnp.array([[1.0], [2.0]])}
    compact(apply_fn, params, jnp.ones((1, 3, 2))).save(tmp_path)
    loaded, x = load_compact(tmp_path), jnp.arange(30.0).reshape(5, 3, 2)
    assert_identical(loaded.apply(loaded.params, x), apply_fn(params, x))


@pytest.mark.parametrize(
    "factor", [lambda n: 2**n, mark_slow(lambda n: 1 / n**2), mark_slow(lambda n: n * n * 1.0)]
)
def test_integer_arithmetic_flag_remains_static(factor, tmp_path):
    x = jnp.ones((1, 1))
    compact(lambda w, x, n: x @ w * factor(n), x, x, 1).save(tmp_path)
    loaded = load_compact(tmp_path)
    assert loaded.apply(loaded.params, x, 1) == factor(1)
    with pytest.raises(ValueError, match="takes inputs like"):
        loaded.apply(loaded.params, x, -1)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def interrupt_save(model, directory):
    """Fail after the arrays are written and before the commit, which a kill also skips."""
    with (
        mock.patch.object(
            _model_directory, "write_checksums", side_effect=OSError("disk full")
        ),
        pytest.raises(OSError, match="disk full"),
    ):
        model.save(directory)
    assert len(read_files(directory)) > 3


def test_save_succeeds_after_interrupted_save(directory, tmp_path):
    loaded = load_compact(directory)
    interrupt_save(loaded, tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no compact model"):
        load_compact(tmp_path)
    compact(NET, make_sparse_params(), X[:1]).save(tmp_path, program=False)
    assert [path.name for path in tmp_path.iterdir()] == ["model-v2"]
    assert_identical(load_compact(tmp_path).params, loaded.params)


@pytest.mark.parametrize(
    "name", ["notes", "model-v2/notes", "model-v2.orbax-checkpoint-tmp-backup/notes"]
)
def test_save_deletes_no_user_file(name, directory, tmp_path):
    loaded = load_compact(directory)
    interrupt_save(loaded, tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user data")
    expected = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="not empty"):
        loaded.save(tmp_path)
    assert read_files(tmp_path) == expected


def test_save_preserves_concurrent_save(directory, tmp_path):
    loaded = load_compact(directory)
    interrupt_save(loaded, tmp_path)
    with filelock.FileLock(tmp_path / "jaxreg-save.lock"):
        expected = read_files(tmp_path / "model-v2.orbax-checkpoint-tmp")
        with pytest.raises(FileExistsError, match="Another save is writing"):
            loaded.save(tmp_path)
    assert read_files(tmp_path / "model-v2.orbax-checkpoint-tmp") == expected


def test_bucket_save_overwrites_only_interrupted_save(directory, tmp_path, monkeypatch):
    loaded = load_compact(directory)
    # A local directory simulates a bucket and its commit protocol.
    monkeypatch.setattr(
        _model_directory, "resolve_path", lambda path: (epath.Path(path), False)
    )
    monkeypatch.setattr(
        ocp.path.atomicity_defaults,
        "get_default_temporary_path_class",
        lambda *_, **__: ocp.path.atomicity.CommitFileTemporaryPath,
    )
    (tmp_path / "user/model-v2").mkdir(parents=True)
    (tmp_path / "ours").mkdir()
    interrupt_save(loaded, tmp_path / "ours")
    assert (tmp_path / "ours/model-v2").exists()
    loaded.save(tmp_path / "ours")
    assert_identical(load_compact(tmp_path / "ours").params, loaded.params)
    (tmp_path / "ours/jaxreg-save.lock").touch()  # As if killed just after the commit.
    for name in ("user", "ours"):
        with pytest.raises(FileExistsError, match="not empty"):
            loaded.save(tmp_path / name)


def test_save_empty_leaves(tmp_path):
    def apply_fn(p, x):
        return NET(p, x) + x @ p["down"] @ p["up"]

    params = make_sparse_params() | {
        "down": draw_normal(3, 0),
        "up": draw_normal(0, 2).astype(jnp.bfloat16),
    }
    params |= {"weak": jnp.full(0, 1.0), "keys": jax.random.split(jax.random.key(0), 0)}
    small = compact(apply_fn, params, X[:1])
    loaded = save_and_load(small, tmp_path)
    for model in (
        save_and_load(loaded, tmp_path / "copy"),
        load_compact(tmp_path / "model", apply_fn),
    ):
        types = [list(map(jax.typeof, jax.tree.leaves(x.params))) for x in (model, small)]
        assert types[0] == types[1]
        assert_matches(model, apply_fn, params, X)


def test_save_with_key_input(tmp_path):
    def apply_fn(p, x, key):
        return NET(p, x) + jax.random.uniform(key)

    small = compact(apply_fn, make_sparse_params(), X, jax.random.key(0))
    assert_matches(
        save_and_load(small, tmp_path), apply_fn, make_sparse_params(), X, jax.random.key(1)
    )


@pytest.mark.parametrize(
    ("apply_fn", "flag"),
    [
        (lambda w, x, seed: x @ w + jax.random.uniform(jax.random.key(seed)), 1),
        (lambda w, x, limit: x @ w + limit, 2**31 - 1),
    ],
)
def test_seed_and_maximum_integer_flags_remain_static(apply_fn, flag, tmp_path):
    x = jnp.ones((1, 1))
    loaded = save_and_load(compact(apply_fn, x, x, flag), tmp_path)
    assert_close(loaded.apply(loaded.params, x, flag), apply_fn(x, x, flag))
    assert not assert_matches_or_rejects(loaded, apply_fn, x, x, flag - 1)


def test_save_without_derivative_if_rule_raises(tmp_path):
    def apply_fn(w, x):
        return eqx.internal.nondifferentiable_backward(x @ w)

    x = jnp.ones((1, 1))
    assert_matches(save_and_load(compact(apply_fn, x, x), tmp_path), apply_fn, x, x)


def test_save_propagates_analysis_error(tmp_path):
    small = compact(NET, make_sparse_params(), X[:1])
    with (
        mock.patch(
            "jaxreg.compression.export._input_signature.is_rowwise", side_effect=KeyError
        ),
        pytest.raises(KeyError),
    ):
        small.save(tmp_path)

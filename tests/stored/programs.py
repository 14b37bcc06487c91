"""The programs whose output is stored in this directory, in one archive per release.

To add an archive, install that release and run `python tests/stored/programs.py VERSION`.
0.1.0.zip was written by 084da43 with Python 3.11 and jax 0.10.2, and 0.2.0.zip with Python
3.14 and jax 0.12.1. Only 0.2.0.zip has a saved search.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxreg

_rng = np.random.default_rng(0)


def _draw_normal(*shape):
    return _rng.normal(size=shape).astype(np.float32)


X = _draw_normal(24, 4)
Y = X[:, :2] + 0.1 * _draw_normal(24, 2)
START = {
    "hidden": {"kernel": 0.5 * _draw_normal(4, 8), "bias": np.zeros(8, np.float32)},
    "out": {"kernel": 0.5 * _draw_normal(8, 2), "bias": np.zeros(2, np.float32)},
}
SPARSE = jax.tree.map(lambda x: np.where(np.arange(x.shape[-1]) % 4 == 1, 0, x), START)
BFLOAT16_START = jax.tree.map(lambda x: x.astype(jnp.bfloat16), START)
SAVED_EPOCHS, ALL_EPOCHS = 2, 5

_adam, _l1, _l2 = optax.adam(0.01), jaxreg.L1(0.05), jaxreg.L2(0.1)
# The optimizer and the initial parameters of each stored run, by name.
RUNS = {
    "penalize": (optax.chain(jaxreg.penalize(_l2), _adam), START),
    "decay": (optax.chain(_adam, jaxreg.decay(_l2, 0.01)), START),
    "decay-bfloat16": (optax.chain(_adam, jaxreg.decay(_l2, 0.01)), BFLOAT16_START),
    "shrink": (optax.chain(optax.sgd(0.1), jaxreg.shrink(_l1, 0.1)), START),
    "proximal": (jaxreg.proximal(_adam, _l1), START),
    "proximal-groups": (jaxreg.proximal(_adam, jaxreg.GroupLasso(0.01)), START),
    "sparsify": (jaxreg.sparsify(_adam, 0.5, 15), START),
    "sparsify-2-of-4": (jaxreg.sparsify(_adam, 0.5, 15, structure="2:4"), START),
    "sparsify-units": (
        jaxreg.sparsify(_adam, 0.5, 15, structure="units", where="hidden/kernel"),
        START,
    ),
    "keep_zeros": (jaxreg.keep_zeros(_adam), SPARSE),
    "early-stopping": (jaxreg.proximal(_adam, _l1), START),
    "sparsify-early-stopping": (jaxreg.sparsify(_adam, 0.5, 15), START),
    "stream": (jaxreg.proximal(_adam, _l1), START),
}


def apply_network(params, x):
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["out"]["kernel"] + params["out"]["bias"]


def loss_fn(params, batch, key):
    x = jaxreg.dropout(key, batch[0], 0.1, deterministic=key is None)
    return jnp.sum((apply_network(params, x) - batch[1]) ** 2, 1)


def run_fit(name, epochs, directory=None, **options):
    tx, params = RUNS[name]
    data, defaults = (X, Y), {"batch_size": 8}
    if name == "stream":
        data, defaults = [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8, 16)], {}
    if name.endswith("early-stopping"):
        defaults |= {"validation": (X[:9], Y[:9]), "early_stopping": jaxreg.EarlyStopping(9)}
    defaults |= {"key": jax.random.key(0), "checkpoint_dir": directory, "checkpoint_every": 2}
    arguments = {"loss_fn": loss_fn, "params": params, "tx": tx, "data": data}
    return jaxreg.fit(**arguments | defaults | options, epochs=epochs)


def run_search(trials, directory):
    return jaxreg.tune(
        loss_fn,
        START,
        _make_lasso,
        (X, Y),
        validation=(X[:9], Y[:9]),
        strengths=jaxreg.between(0, 0.1),
        trials=trials,
        key=jax.random.key(0),
        epochs=SAVED_EPOCHS,
        checkpoint_dir=directory,
    )


def _make_lasso(strength):
    return jaxreg.proximal(_adam, jaxreg.L1(strength))


def apply_update(name, params, state):
    """Return the parameters after one more update in a custom training loop."""
    grads = jax.grad(lambda p: loss_fn(p, (X, Y), None).mean())(params)
    return optax.apply_updates(params, RUNS[name][0].update(grads, state, params)[0])


def make_sparse_params():
    sparse = np.where(np.arange(600).reshape(20, 30) % 7, 0, np.arange(600).reshape(20, 30))
    return {
        "plain": jnp.asarray(sparse, jnp.float32),
        "narrow": jnp.asarray(sparse, jnp.bfloat16),
        "masked": jnp.asarray(-1.0 * sparse, jnp.float32),
        "dense": jnp.arange(1.0, 5),
    }


def write_files(directory):
    with ocp.StandardCheckpointer() as checkpointer:
        for name in RUNS:
            run = run_fit(name, SAVED_EPOCHS, directory / "checkpoints" / name)
            stored = {
                "params": run.last_params,
                "state": run.opt_state,
                "next": apply_update(name, run.last_params, run.opt_state),
                "end": run_fit(name, ALL_EPOCHS).params,
            }
            checkpointer.save(directory / "states" / name, stored)
        checkpointer.save(directory / "packed", jaxreg.pack(make_sparse_params()))
    states = {name: tx.init(params) for name, (tx, params) in RUNS.items()}
    states["EarlyStopping"] = jaxreg.EarlyStopping().init(START)
    (directory / "states.pickle").write_bytes(pickle.dumps(jax.device_get(states)))
    jaxreg.compact(apply_network, SPARSE, X[:2]).save(directory / "compact")
    result = run_search(3, directory / "search")
    (directory / "search.pickle").write_bytes(pickle.dumps(jax.device_get(result.params)))


if __name__ == "__main__":
    # Keeps the paths of source files out of the exported program.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    with tempfile.TemporaryDirectory() as temporary:
        write_files(Path(temporary))
        shutil.make_archive(str(Path(__file__).with_name(sys.argv[1])), "zip", temporary)

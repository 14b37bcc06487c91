"""Run `tune` and `fit` on the devices of several hosts. Start the same command on each:

    python examples/multi_host.py --coordinator HOST:PORT --processes 2 --process-id 0

Without arguments it runs on this host alone. Every host loads the same data.
"""

import argparse
import json

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxreg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", help="the address of process 0")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)
parser.add_argument("--checkpoint-dir", help="a directory that all hosts can access")
args = parser.parse_args()
if args.coordinator:
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )
mesh = jax.make_mesh((jax.device_count(),), ("data",))

x, y = load_digits(return_X_y=True)
x = x / 16 - 0.3
data, validation = (x[:300], y[:300]), (x[300:], y[300:])
params = {"w": np.zeros((64, 10)), "b": np.zeros(10)}


def loss_fn(params, batch, key):
    logits = batch[0] @ params["w"] + params["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])


def make_tx(strength):
    return jaxreg.proximal(optax.sgd(1.0, momentum=0.9), jaxreg.L2(strength))


options = {"key": jax.random.key(0), "batch_size": 64, "validation": validation, "mesh": mesh}
# tune distributes whole training runs across the devices.
result = jaxreg.tune(
    loss_fn, params, make_tx, data, strengths=[1e-4, 1e-3, 1e-2], epochs=5, **options
)
# fit shards every batch across the devices.
tx = make_tx(result.best_strength)
run = jaxreg.fit(
    loss_fn, params, tx, data, epochs=10, checkpoint_dir=args.checkpoint_dir, **options
)

losses = {
    "tune": result.validation_loss.tolist(),
    "fit": run.history["validation_loss"].tolist(),
}
print(json.dumps({"devices": jax.device_count()} | losses))

"""Use proximal L1, dropout and early stopping in a custom training loop, without `fit`."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import jaxreg

x, x_val, y, y_val = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
scaler = StandardScaler().fit(x)
x, x_val = scaler.transform(x), scaler.transform(x_val)


def loss_fn(params, x, y):
    return optax.sigmoid_binary_cross_entropy(x @ params["w"] + params["b"], y).mean()


tx = jaxreg.proximal(optax.adam(0.02), jaxreg.L1(0.01))
stopper = jaxreg.EarlyStopping(patience=30, min_delta=1e-4)


@jax.jit
def train_step(params, opt_state, stop_state, key):
    grads = jax.grad(loss_fn)(params, jaxreg.dropout(key, x, 0.05), y)
    updates, opt_state = tx.update(grads, opt_state, params)
    params = optax.apply_updates(params, updates)
    return params, opt_state, stopper.update(stop_state, loss_fn(params, x_val, y_val), params)


params = {"w": jnp.zeros(30), "b": jnp.zeros(())}
opt_state, stop_state = tx.init(params), stopper.init(params)
for key in jax.random.split(jax.random.key(0), 5000):
    params, opt_state, stop_state = train_step(params, opt_state, stop_state, key)
    if stop_state.stop:
        break

print(f"best held-out loss {stop_state.best_metric:.4f} at step {stop_state.best_index + 1}")
print(f"{jnp.count_nonzero(stop_state.best_params['w'])} of 30 features are used")

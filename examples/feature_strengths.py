"""Tune one ridge strength per feature by the gradient of the validation loss.

The diabetes data (Efron et al., 2004) are extended with 30 noise features, which should
receive much larger strengths than the 10 real ones.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxreg

X, y = load_diabetes(return_X_y=True)
X, y = scale(np.c_[X, np.random.default_rng(0).normal(size=(len(X), 30))]), scale(y)
train, validation, test = zip(np.split(X, [120, 320]), np.split(y, [120, 320]), strict=True)


def loss_fn(params, x, y):
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2) / 2


def fit_ridge(log_strengths):
    params, penalty = {"w": jnp.zeros(40), "b": 0.0}, jaxreg.L2({"w": jnp.exp(log_strengths)})
    return jaxreg.minimize(loss_fn, params, penalty, train).params


tx = optax.adam(0.2)


@jax.jit
def update_strengths(log_strengths, opt_state):
    grads = jax.grad(lambda s: loss_fn(fit_ridge(s), *validation))(log_strengths)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(log_strengths, updates), opt_state


log_strengths = jnp.full(40, -2.0)
opt_state = tx.init(log_strengths)
for step in range(31):
    if step % 10 == 0:
        params = fit_ridge(log_strengths)
        validation_loss, test_loss = loss_fn(params, *validation), loss_fn(params, *test)
        print(
            f"step {step:2}: validation loss {validation_loss:.4f}, test loss {test_loss:.4f}"
        )
    log_strengths, opt_state = update_strengths(log_strengths, opt_state)
real_strength, noise_strength = (
    jnp.exp(jnp.median(part)) for part in jnp.split(log_strengths, [10])
)
print(f"median strength: {real_strength:.2f} on real features, {noise_strength:.2f} on noise")

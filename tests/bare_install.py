"""Run by scripts/check-install where only the hard dependencies are installed."""

import importlib.metadata
import importlib.resources
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (200, 4))
DATA, INITIAL_PARAMS = (X, 2 * X[:, 0]), {"w": jnp.ones(4), "b": jnp.zeros(())}
SUPPORT = [True, False, False, False]


def loss_fn(params, batch, key=None):
    return (batch[0] @ params["w"] + params["b"] - batch[1]) ** 2 / 2


def train_params(tx, **options):
    return jaxreg.fit(loss_fn, INITIAL_PARAMS, tx, DATA, key=KEY, epochs=300, **options).params


def compact_identity_network():
    params = {"in": jnp.eye(4, 8), "out": jnp.eye(8, 4)}
    return jaxreg.compact(lambda p, x: jnp.tanh(x @ p["in"]) @ p["out"], params, X)


class BareInstall(unittest.TestCase):
    def test_package_includes_type_marker(self):
        self.assertIn("site-packages", jaxreg.__file__)
        self.assertTrue((importlib.resources.files(jaxreg) / "py.typed").is_file())

    def test_version_matches_distribution(self):
        self.assertEqual(jaxreg.__version__, importlib.metadata.version("jaxreg"))

    def test_all_methods_recover_support(self):
        def make_tx(strength):
            return jaxreg.proximal(optax.adam(0.05), jaxreg.L1(strength))

        options = {"strengths": [0.1, 10.0], "key": KEY, "epochs": 300}
        for w in (
            train_params(make_tx(0.1))["w"],
            train_params(jaxreg.sparsify(optax.adam(0.05), 0.75, 300))["w"],
            jaxreg.tune(loss_fn, INITIAL_PARAMS, make_tx, DATA, **options).params["w"],
            jaxreg.minimize(loss_fn, INITIAL_PARAMS, jaxreg.L1(0.1), (DATA,)).params["w"],
            jaxreg.linear.cross_validate(*DATA, jaxreg.L1).best.coef,
        ):
            self.assertEqual((w != 0).tolist(), SUPPORT)

    def test_solution_is_differentiable(self):
        def solve_lasso(strength):
            return jaxreg.minimize(
                lambda w: (w - 3) ** 2 / 2, jnp.zeros(1), jaxreg.L1(strength)
            )

        self.assertAlmostEqual(jax.grad(lambda s: solve_lasso(s).params[0])(1.0).item(), -1, 4)

    def test_noise(self):
        self.assertEqual(np.unique(jaxreg.dropout(KEY, jnp.ones(99), 0.5)).tolist(), [0, 2])
        image = jax.random.uniform(KEY, (5, 5, 3))
        rotated = jaxreg.augment.Rotate(90, 90)(KEY, image)
        np.testing.assert_allclose(rotated, np.rot90(image), atol=1e-5)

    def test_compression(self):
        np.testing.assert_array_equal(jaxreg.unpack(jaxreg.pack(jnp.eye(64))), np.eye(64))
        self.assertEqual(compact_identity_network().params["in"].shape, (4, 4))

    def test_missing_extra_error_has_install_command(self):
        uses = [
            ("optuna", "optuna", lambda: jaxreg.optuna),
            ("plot", "matplotlib", lambda: jaxreg.plot),
            ("flax", "flax", lambda: jaxreg.layers.nnx),
            ("flax", "flax", lambda: jaxreg.layers.linen),
            ("progress", "tqdm", lambda: train_params(optax.sgd(0.1), progress=True)),
            ("checkpoint", "orbax", lambda: train_params(optax.sgd(0.1), checkpoint_dir="run")),
            ("checkpoint", "orbax", lambda: compact_identity_network().save("model")),
            ("checkpoint", "orbax", lambda: jaxreg.load_compact("model")),
        ]
        for extra, package, use in uses:
            with self.assertRaisesRegex(
                ImportError, f"'{extra}' extra.*pip install .*{package}"
            ):
                use()


if __name__ == "__main__":
    print("jax", jax.__version__)
    unittest.main()

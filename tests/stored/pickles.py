"""Builds the objects of `pickles-0.2.0.zip`. Run as a script under 0.2.0 to write that file."""

import pickle
import zipfile

import jax
import numpy as np
import optax

import jaxreg
from jaxreg import augment
from jaxreg.estimators import Classifier, Regressor

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
Y = X[:, 0] - X[:, 1]
PARAMS = {"w1": X[:4], "b1": X[4], "w2": X[5:9]}


def apply_mlp(params, x):
    return jax.nn.relu(x @ params["w1"] + params["b1"]) @ params["w2"]


def build_penalties():
    units = jaxreg.find_units(apply_mlp, PARAMS, X)
    return [
        jaxreg.L1(0.1) + 2 * jaxreg.L2(0.1, where=jaxreg.everything),
        jaxreg.L1(0.1, where=jaxreg.weights & ~jaxreg.select("w1") | jaxreg.biases),
        jaxreg.L2(0.1, where={"w1": True, "b1": False, "w2": False}),
        jaxreg.MCP(0.1) + jaxreg.SCAD(0.1) + jaxreg.LogSum(0.1, 0.5),
        jaxreg.GroupLasso(0.1, layout={"*": {"inputs": 0, "outputs": 1}}),
        jaxreg.GroupLasso(0.1, groups=units),
        jaxreg.Orthogonal(0.1, layout=units),
        jaxreg.MaxNorm(100.0, layout="in_out") + jaxreg.Box(-100, 100),
        jaxreg.Custom(optax.tree.norm, 0.1),
    ]


def build_pipeline():
    return augment.Pipeline(
        augment.Flip(),
        augment.Crop(padding=1),
        augment.OneOf(augment.Noise(0.1), augment.Solarize(0.5)),
        augment.RandAugment(),
    )


def build_results():
    search = jaxreg.tune(
        lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2,
        np.ones(4),
        lambda s: jaxreg.decoupled(optax.sgd(0.1), jaxreg.L2(s["decay"]), 0.1),
        (X, Y),
        strengths={"decay": jaxreg.between(0, 1)},
        trials=3,
        key=jax.random.key(0),
        epochs=2,
    )
    return {
        "regressor": Regressor(jaxreg.L1(0.1)).fit(X, Y),
        "classifier": Classifier(jaxreg.L1).fit(X, Y > 0),
        "cross_validation": jaxreg.linear.cross_validate(X, Y, jaxreg.L1),
        "search": search,
        "report": jaxreg.sparsity_report(PARAMS),
    }


if __name__ == "__main__":
    objects = build_results() | {"penalties": build_penalties(), "pipeline": build_pipeline()}
    with zipfile.ZipFile("pickles-0.2.0.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in objects.items():
            archive.writestr(name, pickle.dumps(value))

"""The chain check rejects each misplaced transformation, and accepts each valid chain."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import MultiSteps, adam, chain, contrib, scale, sgd

import jaxreg
from jaxreg import L1, L2, decay, decoupled, keep_zeros, penalize, proximal, shrink, sparsify
from jaxreg.transforms import OptimizerAdapter
from tests.helpers import assert_close

PARAMS = {"w": jnp.array([[1.0, 0.0], [2.0, 3.0]]), "v": jnp.ones((2, 2)), "b": jnp.ones(2)}
KEY = jax.random.key(0)
RIDGE, LASSO, RATE = L2(0.1), L1(0.1), optax.scale_by_learning_rate(0.1)
COSINE = optax.cosine_decay_schedule(0.1, 500)
WARM_UP = optax.warmup_cosine_decay_schedule(0, 0.1, 10, 500)
CYCLE = optax.cosine_onecycle_schedule(600, 0.1)
CLIP, PLATEAU = optax.clip_by_global_norm(0.5), contrib.reduce_on_plateau()
FREEZE = optax.freeze({"w": False, "v": True, "b": False})
DECAY, PROXIMAL, SPARSIFY = (
    decay(RIDGE, 0.1),
    proximal(sgd(0.1), LASSO),
    sparsify(sgd(0.1), 0.5, 2),
)


def interpolate_rate(step):
    return jnp.interp(step, jnp.array([0.0, 100, 900]), jnp.array([0.01, 0.1, 0.02]))


def look_up_rate(step):
    return jnp.linspace(0.1, 0.01, 50)[step]


def partition_v(trained, frozen=None):
    parts = {"on": trained, "off": frozen or optax.set_to_zero()}
    return optax.partition(parts, {"w": "on", "v": "off", "b": "on"})


def make_sam(inner, **options):
    return contrib.sam(inner, chain(contrib.normalize(), sgd(0.05)), **options)


def mask_odd_steps(inner):
    return optax.conditionally_mask(inner, lambda step: step % 2 == 0)


INVALID_CHAINS = {
    "before the learning rate, which reverses": [
        chain(DECAY, adam(0.1)),
        chain(optax.scale_by_adam(), DECAY, RATE),
        chain(DECAY, optax.lion(WARM_UP)),
        chain(DECAY, contrib.muon(0.1)),
        chain(DECAY, MultiSteps(sgd(0.1), 1000)),
        chain(DECAY, PROXIMAL),
        chain(decay(RIDGE, CYCLE), adam(CYCLE)),
        chain(DECAY, sgd(0.1), DECAY),
        chain(shrink(LASSO, 0.1), sgd(0.1)),
        chain(shrink(jaxreg.NonNegative(), 0.1), adam(0.1)),
        chain(decoupled(optax.identity(), RIDGE, 0.1), adam(0.1)),
        partition_v(chain(DECAY, adam(0.1))),
    ],
    "after the learning rate": [
        chain(sgd(0.1), penalize(RIDGE)),
        chain(adam(WARM_UP), penalize(LASSO)),
        chain(sgd(0.1), proximal(optax.identity(), LASSO)),
    ],
    "an earlier transformation has frozen": [
        chain(partition_v(sgd(0.1)), DECAY),
        chain(partition_v(sgd(0.1), sgd(0.0)), DECAY),
        chain(optax.set_to_zero(), DECAY),
        chain(FREEZE, CLIP, adam(0.1), DECAY),
        chain(FREEZE, penalize(RIDGE), adam(0.1)),
        chain(FREEZE, PROXIMAL),
        chain(FREEZE, SPARSIFY),
        chain(FREEZE, decoupled(adam(0.1), RIDGE, 0.1)),
        chain(partition_v(adam(0.1)), shrink(jaxreg.MaxNorm(1.0, axis=0), 0.1)),
    ],
    "only every few calls": [
        chain(MultiSteps(sgd(0.1), 4), DECAY),
        chain(MultiSteps(adam(WARM_UP), 1000), DECAY),
        chain(sgd(0.1), optax.apply_every(3), DECAY),
        chain(MultiSteps(sgd(CYCLE), 4), DECAY),
        chain(
            partition_v(sgd(0.1), optax.conditionally_mask(sgd(0.1), lambda n: n > 99)), DECAY
        ),
        chain(mask_odd_steps(sgd(0.1)), DECAY),
        chain(MultiSteps(sgd(0.1), 4), shrink(LASSO, 0.1)),
    ],
    "from a stored copy": [
        chain(contrib.schedule_free_sgd(0.1), DECAY),
        chain(make_sam(sgd(0.1)), DECAY),
        chain(contrib.schedule_free(sgd(CYCLE), CYCLE), DECAY),
    ],
    "the wrong optimum": [
        chain(adam(COSINE), shrink(L1(1.5), COSINE)),
        chain(sgd(0.1, momentum=0.9), shrink(LASSO, 0.1)),
        MultiSteps(chain(sgd(0.1, momentum=0.9), shrink(LASSO, 0.1)), 2),
        chain(sgd(0.1), shrink(LASSO, 0.01)),
        chain(sgd(COSINE), shrink(jaxreg.MCP(1e-4), 0.1)),
        chain(CLIP, sgd(0.1), shrink(LASSO, 0.1)),
        chain(CLIP, PROXIMAL),
        chain(contrib.muon(COSINE), shrink(LASSO, COSINE)),
        *(chain(adam(x), shrink(LASSO, x)) for x in (CYCLE, interpolate_rate, look_up_rate)),
        chain(optax.clip(100.0), proximal(adam(0.1), jaxreg.GroupLasso(0.1, axis=0))),
        chain(optax.scale_by_adam(), PROXIMAL),
    ],
    "changed by a later transformation": [
        chain(SPARSIFY, scale(0.5)),
        chain(SPARSIFY, DECAY),
        chain(PROXIMAL, DECAY),
        chain(PROXIMAL, PLATEAU),
        chain(PROXIMAL, optax.scale_by_schedule(optax.cosine_decay_schedule(1, 500))),
        chain(PROXIMAL, optax.ema(0.9)),
        chain(PROXIMAL, optax.add_noise(0.1, 0.5, 0)),
        chain(sgd(0.1), shrink(LASSO, 0.1), optax.add_decayed_weights(-1e-3)),
        contrib.schedule_free(PROXIMAL, 0.1),
    ],
    "discarded by a later transformation": [
        chain(penalize(RIDGE), make_sam(sgd(0.1), opaque_mode=True))
    ],
    "averaging breaks": [
        optax.lookahead(proximal(sgd(0.1), LASSO + jaxreg.Box(-1, 1)), 5, 0.5)
    ],
    "a later transformation freezes": [chain(SPARSIFY, FREEZE)],
    "zeros made non-zero": [
        chain(keep_zeros(sgd(0.1)), decay(L2(0.1, center=PARAMS), 0.1)),
        chain(keep_zeros(sgd(0.1)), decay(jaxreg.Orthogonal(0.1), 0.1)),
        chain(keep_zeros(sgd(0.1)), shrink(jaxreg.Box(0.5, 5), 0.1)),
        chain(keep_zeros(sgd(0.1)), optax.add_noise(0.1, 0.5, 0)),
    ],
}
VALID_CHAINS = [
    chain(optax.scale_by_adam(), penalize(RIDGE), RATE),
    chain(CLIP, penalize(RIDGE), adam(WARM_UP)),
    chain(penalize(RIDGE), MultiSteps(sgd(0.1), 4)),
    chain(penalize(RIDGE), partition_v(adam(0.1))),
    chain(penalize(RIDGE), PROXIMAL),
    chain(penalize(RIDGE), SPARSIFY),
    chain(penalize(RIDGE), make_sam(sgd(0.1))),
    chain(penalize(RIDGE), contrib.schedule_free_adamw(0.1)),
    chain(penalize(RIDGE), sgd(0.0)),
    chain(CLIP, adam(WARM_UP), decay(RIDGE, 1)),
    chain(sgd(0.0), DECAY),
    chain(adam(0.1), DECAY, PLATEAU),
    chain(adam(0.1), DECAY, FREEZE),
    chain(adam(1.0), decay(RIDGE, 1), optax.scale_by_schedule(WARM_UP)),
    chain(MultiSteps(sgd(0.1), 1), DECAY),
    chain(optax.apply_if_finite(adam(0.1), 3), DECAY),
    chain(optax.inject_hyperparams(adam)(0.0), DECAY),
    chain(make_sam(sgd(0.1), opaque_mode=True), DECAY),
    chain(partition_v(sgd(0.1)), decay(L2(0.1, where="w"), 0.1)),
    chain(partition_v(sgd(0.1)), decay(L2({"w": 0.1, "v": 0.0}), 0.1)),
    partition_v(chain(adam(0.1), DECAY)),
    MultiSteps(chain(adam(0.1), DECAY), 4),
    MultiSteps(chain(sgd(COSINE), shrink(LASSO, COSINE)), 4),
    optax.lookahead(chain(adam(0.1), DECAY), 5, 0.5),
    optax.inject_hyperparams(lambda r: chain(sgd(r), shrink(LASSO, r)))(r=0.3),
    chain(sgd(WARM_UP), decay(RIDGE, WARM_UP), shrink(LASSO, WARM_UP)),
    chain(adam(0.1), shrink(jaxreg.MaxNorm(1.0, axis=0), 0.1)),
    chain(adam(0.1), shrink(RIDGE + jaxreg.NonNegative(), 0.1)),
    chain(optax.zero_nans(), PROXIMAL, optax.zero_nans()),
    chain(PROXIMAL, shrink(jaxreg.Box(-0.1, 0.1), 0.1)),
    chain(PROXIMAL, optax.keep_params_nonnegative()),
    chain(PROXIMAL, FREEZE),
    chain(proximal(adam(0.1), L1(0.1, where="w")), decay(L2(0.1, where="v"), 0.1)),
    chain(CLIP, proximal(adam(0.1), jaxreg.NonNegative())),
    chain(CLIP, SPARSIFY),
    chain(keep_zeros(adam(0.1)), DECAY, scale(0.5)),
    chain(keep_zeros(adam(0.1)), decay(L2(jax.tree.map(jnp.ones_like, PARAMS)), 0.1)),
    optax.apply_if_finite(MultiSteps(PROXIMAL, 3), 2),
    optax.lookahead(PROXIMAL, 5, 0.5),
    make_sam(PROXIMAL),
    proximal(make_sam(partition_v(sgd(0.1))), LASSO),
    proximal(PROXIMAL, jaxreg.Box(-1, 1)),
    chain(optax.ema(0.9), PROXIMAL),
    chain(sgd(0.01, momentum=0.9), shrink(LASSO, 0.1)),
    chain(SPARSIFY, shrink(jaxreg.Box(-1, 1), 1)),
    *(
        chain(sgd(x), decay(RIDGE, x), shrink(LASSO, x))
        for x in (CYCLE, interpolate_rate, look_up_rate)
    ),
    *(chain(penalize(RIDGE), adam(x)) for x in (CYCLE, interpolate_rate, look_up_rate)),
    proximal(chain(CLIP, adam(0.1), DECAY, PLATEAU), LASSO),
    sparsify(decoupled(chain(CLIP, adam(0.1)), RIDGE, 0.1), 0.5, 2),
    contrib.schedule_free(decoupled(sgd(0.1), RIDGE, 0.1), 0.1),
    optax.flatten(chain(adam(0.1), DECAY)),
]


def compute_zero_loss(params, batch, key):
    return 0 * batch


def run_fit(tx, params=PARAMS, epochs=2, **options):
    return jaxreg.fit(
        compute_zero_loss, params, tx, jnp.ones(4), key=KEY, epochs=epochs, **options
    )


@pytest.mark.parametrize(
    ("message", "tx"),
    [(message, tx) for message, chains in INVALID_CHAINS.items() for tx in chains],
)
def test_fit_rejects_invalid_chain_with_suggestion(message, tx):
    pattern = rf"fit refuses .* on '\w', .*{message}.* jaxreg\.\w+\("
    with pytest.raises(ValueError, match=pattern):
        run_fit(tx)


@pytest.mark.parametrize("message", [x for x in INVALID_CHAINS if "averaging" not in x])
def test_tune_and_wrappers_reject_invalid_chain(message):
    tx = INVALID_CHAINS[message][0]
    with pytest.raises(ValueError, match=f"tune refuses.*{message}"):
        jaxreg.tune(
            compute_zero_loss,
            PARAMS,
            lambda _: tx,
            jnp.ones(8),
            strengths=[1],
            key=KEY,
            epochs=2,
        )
    for wrapped in (
        decoupled(tx, RIDGE, 0.1),
        proximal(tx, LASSO),
        sparsify(tx, 0.5, 10),
        keep_zeros(tx),
    ):
        with pytest.raises(ValueError, match=message):
            jax.jit(wrapped.init)(PARAMS)


def test_tune_checks_chain_with_tuned_rate():
    def make_tx(rate):
        return chain(sgd(rate), shrink(LASSO, rate / 2))

    with pytest.raises(ValueError, match="the wrong optimum"):
        jaxreg.tune(
            compute_zero_loss, PARAMS, make_tx, jnp.ones(8), strengths=[0, 1], key=KEY, epochs=1
        )


@pytest.mark.parametrize("tx", VALID_CHAINS)
def test_valid_chain_is_accepted(tx):
    for dtype in (jnp.float32, jnp.bfloat16):
        properties = (
            OptimizerAdapter(tx).check_chain("fit", optax.tree.cast(PARAMS, dtype)).chain
        )
        assert "w" not in properties.frozen


OPTIMIZERS = """adabelief adadelta adafactor adagrad adam adamax adamw adan amsgrad fromage lamb
lars lion nadam novograd radam rmsprop sgd sign_sgd sm3 yogi acprop ademamix adopt muon"""


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_check_supports_optax_optimizer(name):
    make_optimizer = getattr(optax, name, None) or getattr(contrib, name)
    valid = OptimizerAdapter(
        chain(penalize(RIDGE), partition_v(make_optimizer(0.1)), decay(L2(0.1, where="w"), 0.1))
    )
    assert valid.check_chain("fit", PARAMS).chain.frozen == {"v"}
    with pytest.raises(ValueError, match="reverses"):
        OptimizerAdapter(chain(DECAY, make_optimizer(0.1))).check_chain("fit", PARAMS)


def test_penalize_between_adam_and_rate_matches_adamw():
    assert_close(run_fit(VALID_CHAINS[0], jnp.ones(1), epochs=1).params, 0.99)


def test_custom_extra_args_defer_check_to_first_update():
    def update(grads, state, params=None, *, gain, **_):
        return optax.tree.scale(gain, grads), state

    custom = optax.GradientTransformationExtraArgs(lambda _: (), update)
    tx, w = decoupled(custom, RIDGE, 0.1), jnp.ones(1)
    assert_close(tx.update(w, tx.init(w), w, gain=-1.0)[0], -1.01)
    tx = keep_zeros(chain(DECAY, custom))
    with pytest.raises(ValueError, match="reverses"):
        tx.update(w, tx.init(w), w, gain=-1.0)


def test_check_adds_no_memory_traffic():
    def count_bytes(tx):
        program = jax.jit(tx.update).lower(w, tx.init(w), w).compile()
        return program.cost_analysis()["bytes accessed"]

    w = np.ones((64, 64), np.float32)
    tx, reference = decoupled(adam(0.1), RIDGE, 0.1), optax.adamw(0.1, weight_decay=0.1)
    assert count_bytes(tx) < 1.001 * count_bytes(reference)

"""`tune_function`: the search, the diagnosis and resuming around the user's own training."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge, RidgeCV

import jaxreg
from jaxreg import between
from jaxreg.tuning._function_runner import FunctionRunner
from tests.training.problem import DATA, VALIDATION

KEY = jax.random.key(0)
SPACE = {"decay": between(1e-3, 10, log=True), "rate": between(0, 0.8), "width": 3}


def draw_noise(key, scale=0.002):
    return scale * np.random.default_rng(jax.random.key_data(key).tolist()).normal()


def compute_score(setting, key):
    return 1 + (setting["rate"] - 0.3) ** 2 + draw_noise(key)


def run_search(train_fn=compute_score, space=SPACE, **options):
    return jaxreg.tune_function(train_fn, space, **{"key": KEY, "trials": 8} | options)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_ridge_search_matches_sklearn(mode, sign):
    def train_ridge(alpha, key):
        assert type(alpha) is float
        model = Ridge(alpha).fit(*DATA)
        return sign * np.mean((model.predict(VALIDATION[0]) - VALIDATION[1]) ** 2), model

    result = run_search(train_ridge, between(1e-2, 1e4, log=True), trials=12, mode=mode)
    x, y = map(np.concatenate, zip(DATA, VALIDATION, strict=True))
    split = [(np.arange(61), np.arange(61, 90))]
    exact = RidgeCV(
        np.geomspace(1e-2, 1e4, 100), cv=split, scoring="neg_mean_squared_error"
    ).fit(x, y)
    assert sign * result.scores[result.best_index] <= -exact.best_score_ * 1.005
    assert result.params.alpha == result.best_strength and not result.disagreements
    # Ridge ignores the key, so nothing measures the noise of the selection.
    assert result.diagnosis.verdict == "unclear" and "Seed the training" in " ".join(
        str(result).split()
    )


def test_diagnosis_finds_useful_and_unused_settings():
    keys = []

    def train_fn(setting, key):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        assert type(setting["width"]) is int
        return jnp.float32(compute_score(setting, key))

    result = run_search(train_fn)
    report = result.diagnosis
    assert len(set(keys[:8])) == 1 and len(set(keys)) == 1 + report.key_count
    assert (report.verdict, report.fit, result.params) == ("helps", "unknown", None)
    assert {k: x.verdict for k, x in report.effects.items()}["rate"] == "helps"
    assert report.effects["decay"].verdict == "no effect"
    assert report.gain == pytest.approx(0.09, abs=0.01)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_gain_is_paired_if_key_shifts_all_settings_alike():
    report = run_search(lambda x, key: compute_score(x, key) + draw_noise(key, 0.2)).diagnosis
    assert report.verdict == "helps" and report.gain_error < 1e-6


def test_noise_is_rarely_reported_as_gain():
    def reseed(setting, key):
        seed = [*jax.random.key_data(key).tolist(), int(1e9 * setting["rate"])]
        return 1 + 0.1 * np.random.default_rng(seed).normal()

    space = {"rate": between(0.1, 1)}
    reports = [
        run_search(reseed, space, key=jax.random.key(i), trials=4).diagnosis for i in range(40)
    ]
    assert sum(x.verdict != "unclear" for x in reports) <= 2


def test_train_score_shows_overfitting_and_plots():
    def train_fn(setting, key):
        return {"score": compute_score(setting, key), "train_score": setting["rate"]}

    result = run_search(train_fn)
    assert result.diagnosis.fit == "overfits" and "train score" in str(result)
    for x in (result, run_search()):
        assert len(jaxreg.plot.diagnosis(x, Figure()).axes) == 4
        ax = jaxreg.plot.validation_curve(x, Figure().subplots(), setting="rate")
        (line,) = (line for line in ax.lines if line.get_label() == "validation")
        assert sorted(line.get_ydata()) == sorted(x.scores)


@pytest.mark.parametrize(
    "untrained",
    [
        lambda score: 5.0,
        lambda score: 1 / 0,
        lambda score: {"score": 5 + score, "train_score": 5},
    ],
)
def test_learning_rate_is_not_reported_as_regularizer(untrained):
    def train_fn(setting, key):
        score = compute_score(setting, key)
        return score if setting["lr"] else untrained(score)

    report = run_search(
        train_fn, {"lr": between(1e-4, 1, log=True), "rate": between(0, 0.8)}
    ).diagnosis
    assert report.effects["lr"].verdict == "no regularizer" and report.gain < 0.1


def test_failed_trials_are_recorded_and_never_chosen(caplog):
    def train_fn(rate, key):
        if rate == 0.1:
            raise MemoryError("out of memory\nwith details")
        return {0.2: np.nan, 0.3: -np.inf}.get(rate, rate), rate

    result = run_search(train_fn, [0.1, 0.1, 0.2, 0.3, 0.5, 0.4], trials=None, progress=True)
    assert result.params == result.best_strength == 0.4
    assert result.errors == dict.fromkeys((0, 1), "MemoryError: out of memory")
    assert result.diverged.tolist() == 4 * [True] + 2 * [False]
    assert "row 0, 1: MemoryError" in str(result) and "out of memory" in caplog.text


def test_search_avoids_region_that_raises():
    def train_fn(rate, key):
        assert rate < 0.45
        return (rate - 0.35) ** 2

    result = run_search(train_fn, between(0, 1), trials=16)
    assert 0 < len(result.errors) <= 6 and abs(result.best_strength - 0.35) < 0.03


@pytest.mark.parametrize(("trials", "call_count"), [(20, 3), (2, 2)])
def test_first_error_is_raised_if_first_trials_all_raise(trials, call_count, tmp_path):
    def train_fn(setting, key):
        calls.append(setting)
        raise KeyError(len(calls))

    calls = []
    with pytest.raises(KeyError) as raised:
        run_search(train_fn, trials=trials, checkpoint_dir=tmp_path)
    assert len(calls) == call_count and raised.value.args == (1,)
    assert raised.traceback[-1].name == "train_fn"
    assert not run_search(checkpoint_dir=tmp_path).errors


def test_only_best_model_is_kept():
    def train_fn(setting, key):
        gc.collect(0)
        counts.append(len(models))
        models.add(model := Ridge())
        return compute_score(setting, key), model

    models, counts = weakref.WeakSet(), []
    run_search(train_fn)
    assert max(counts[:8]) == 1 and max(counts) <= 2


@pytest.mark.parametrize("interrupt_index", [1, 5, 10])
def test_interrupted_search_resumes_without_repeating_trials(interrupt_index, tmp_path):
    def train_fn(setting, key):
        calls.append(setting)
        if len(calls) == interrupt_index + 1:
            raise KeyboardInterrupt
        return compute_score(setting, key)

    calls = []
    with pytest.raises(KeyboardInterrupt):
        run_search(train_fn, checkpoint_dir=tmp_path)
    resumed, count = run_search(train_fn, checkpoint_dir=tmp_path), len(calls)
    assert str(resumed) == str(run_search(train_fn)) and len(calls) == 2 * count - 1


def test_resumed_search_returns_best_model_and_errors(tmp_path):
    def train_fn(rate, key):
        assert rate > 0.1
        return rate, {"rate": rate}

    options = {"space": [0.3, 0.1, 0.2], "trials": None, "checkpoint_dir": tmp_path}
    first, second = (run_search(train_fn, **options) for _ in range(2))
    assert second.params == {"rate": 0.2} and second.errors == first.errors != {}


def test_changed_function_resumes_only_if_it_reproduces_scores(tmp_path):
    def make_train_fn(data, label):
        def train_fn(setting, key):
            return compute_score(setting, key) + data["offset"].sum() + 0 * len(label)

        return train_fn

    options, zeros = {"checkpoint_dir": tmp_path, "diagnose": False}, {"offset": np.zeros(2)}
    first = run_search(make_train_fn(zeros, "a"), **options)
    assert str(run_search(make_train_fn(zeros, "b"), **options)) == str(first)
    for changed in (make_train_fn({"offset": np.ones(2)}, "a"), lambda *args: 2.0):
        with pytest.raises(ValueError, match=r"different search.*now gives"):
            run_search(changed, **options)
    result = run_search(lambda *args: 2.0, allow_changes=True, trials=9, **options)
    assert result.scores.tolist() == [*first.scores, 2]
    for name, value in {
        "space": between(0, 1),
        "key": jax.random.key(1),
        "mode": "max",
    }.items():
        with pytest.raises(ValueError, match=f"differs in: {name}"):
            run_search(**options | {name: value})


EDITABLE_PROGRAMS = {
    "module": """
model = types.ModuleType("model")
exec("def get_offset(): return OFFSET", vars(model))
train_fn = lambda setting, key: setting["rate"] + model.get_offset()
""",
    "method": """
class Trainer:
    def __init__(self):
        self.history = []
    def train(self, setting, key):
        self.history.append(setting)
        return setting["rate"] + OFFSET
train_fn = Trainer().train
""",
    "dict": """
config = {"offset": OFFSET, "rate": 0}
train_fn = lambda setting, key: config.update(setting) or config["rate"] + config["offset"]
""",
    "slots": """
config = dataclasses.make_dataclass("Config", ["offset"], slots=True)(OFFSET)
train_fn = lambda setting, key: setting["rate"] + config.offset
""",
    "jit": """
schedule = optax.linear_schedule(OFFSET, 0, 10)
get_offset = jax.jit(lambda: schedule(0))
train_fn = lambda setting, key: setting["rate"] + get_offset()
""",
}


@pytest.mark.parametrize("name", EDITABLE_PROGRAMS)
def test_edit_of_captured_code_or_value_is_detected(name, tmp_path, monkeypatch):
    def run_program(offset):
        namespace = {"__name__": "__main__"}
        source = EDITABLE_PROGRAMS[name].replace("OFFSET", offset)
        exec(f"import dataclasses, types, jax, optax\n{source}", namespace)
        return run_search(
            namespace["train_fn"], trials=2, diagnose=False, checkpoint_dir=tmp_path
        )

    first = run_program("1.0")
    with pytest.raises(ValueError, match="different search"):
        run_program("2.0")
    monkeypatch.delattr(FunctionRunner, "_repeat_best_trial")
    assert str(run_program("1.0")) == str(first)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"train_fn": lambda *args: None}, TypeError, "score of NoneType"),
        ({"train_fn": lambda *args: np.ones(3)}, TypeError, r"shape \(3,\)"),
        ({"train_fn": lambda *args: (1.0, 2.0, 3.0)}, TypeError, "score of tuple"),
        ({"train_fn": lambda *args: {"loss": 1.0}}, TypeError, "must have the key 'score'"),
        ({"train_fn": lambda *args: np.nan}, RuntimeError, "NaN or inf.*for every trial"),
        ({"train_fn": 3}, TypeError, "needs a function"),
        ({"mode": "best"}, ValueError, "mode must be"),
        ({"trials": None}, ValueError, "Ranges in space require trials"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        run_search(**options)

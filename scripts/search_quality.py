"""Measures the test gain of `tune`, its trial count against Optuna's, and its cost.

    python -m scripts.search_quality gain digits fashion_cnn
    python -m scripts.search_quality trials digits fashion_mlp diabetes breast_cancer
    python -m scripts.search_quality cost

No setting is selected on test rows. All searches get the same ranges, runs and data.
`trials` includes Optuna's `GPSampler` if PyTorch is installed.
"""

import argparse
import functools
import importlib.util
import resource
import time

import numpy as np
import optuna
import scipy

import jaxreg
from jaxreg.tuning import propose_point
from scripts import search_tasks

TRIALS, PEER_TRIALS = 25, 50
COUNTS = 12, TRIALS, PEER_TRIALS
SAMPLERS = {
    "Sampler": jaxreg.optuna.Sampler,
    "Sampler with train_score": jaxreg.optuna.Sampler,
    "TPE": optuna.samplers.TPESampler,
    "GP": optuna.samplers.GPSampler,
}


def run_setting(task, setting):
    return jaxreg.tune(**task.arguments | {"strengths": [setting]})


def get_validation_scores(result):
    if result.monitor == "loss":
        return result.validation_loss
    return result.metrics[f"validation_{result.monitor}"]


def measure_gain(name, seeds):
    """Print the test score of task `name` without regularization and after a search."""
    rows = []
    print(f"\n{name}: test score with no regularization and after {TRIALS} trials")
    for seed in seeds:
        task, start = search_tasks.TASKS[name](seed), time.perf_counter()
        result = jaxreg.tune(**task.arguments, trials=TRIALS, diagnose=False)
        seconds = time.perf_counter() - start
        baseline = run_setting(task, dict.fromkeys(result.ranges, 0.0))
        rows.append([task.compute_test_score(baseline), task.compute_test_score(result)])
        best = ", ".join(f"{name} {x:.2g}" for name, x in result.best_strength.items())
        print(
            f"seed {seed}: {rows[-1][0]:.4f} to {rows[-1][1]:.4f} in {seconds:.0f} s; {best}",
            flush=True,
        )
    before, after = np.mean(rows, 0)
    print(f"mean: {before:.4f} to {after:.4f}, {1 - after / before:.0%} less")


def compute_test_scores(task, settings, scores):
    """Return the test score of the best trial so far, after each of `COUNTS` trials."""
    best = (settings[np.nanargmin(scores[:count])] for count in COUNTS)
    return [task.compute_test_score(run_setting(task, setting)) for setting in best]


def run_search(method, task, seed):
    """Return the setting and the validation score of each trial of `method`."""
    if method == "tune":
        result = jaxreg.tune(**task.arguments, trials=PEER_TRIALS, diagnose=False, refit=False)
        settings = [{k: x[i] for k, x in result.strengths.items()} for i in range(PEER_TRIALS)]
        return settings, get_validation_scores(result)

    def evaluate_trial(trial):
        ranges = task.arguments["strengths"].items()
        setting = {k: trial.suggest_float(k, x.low, x.high, log=x.log) for k, x in ranges}
        result = run_setting(task, setting)
        if method == "Sampler with train_score":
            trial.set_user_attr("train_score", task.compute_training_loss(result))
        return get_validation_scores(result)[0]

    study = optuna.create_study(sampler=SAMPLERS[method](seed=seed))
    study.optimize(evaluate_trial, PEER_TRIALS)
    return [x.params for x in study.trials], [x.value for x in study.trials]


def count_trials_to_reach(curve, target):
    return int(np.argmax(curve <= target)) + 1 if curve[-1] <= target else np.inf


def compare_searches(name, seeds):
    """Print each search's scores, and the trials it needs to match Optuna's samplers."""
    options = {"validation_rows": 900} if name == "digits" else {}
    tasks = [search_tasks.TASKS[name](seed, **options) for seed in seeds]
    methods = ["tune", *SAMPLERS]
    if not importlib.util.find_spec("torch"):
        methods.remove("GP")
    curves, test_scores = {}, {}
    for method in methods:
        settings, scores = zip(
            *map(functools.partial(run_search, method), tasks, seeds), strict=True
        )
        scores = np.array(scores, float)
        curves[method] = np.fmin.accumulate(scores, 1)
        test_scores[method] = np.array(list(map(compute_test_scores, tasks, settings, scores)))

    print(f"\n{name}: means over {len(seeds)} seeds, after {COUNTS} trials")
    for method, curve in curves.items():
        differences = test_scores[method] - test_scores["TPE"][:, -1:]
        print(method)
        print("  validation", *(f"{curve[:, n - 1].mean():.4f}" for n in COUNTS))
        print("  test", *(f"{x:.4f}" for x in test_scores[method].mean(0)))
        errors = scipy.stats.sem(differences)
        print(f"  standard error of the difference from TPE's {PEER_TRIALS}:", errors.round(4))
        for peer in (x for x in methods if x in ("TPE", "GP")):
            targets = curves[peer][:, -1]
            count = count_trials_to_reach(curve.mean(0), targets.mean())
            by_seed = list(map(count_trials_to_reach, curve, targets))
            print(
                f"  trials to match {peer}'s {PEER_TRIALS}: {count}; "
                f"by seed {by_seed}, median {np.median(by_seed):g}"
            )


def measure_cost():
    """Print the time to propose a trial, and the peak memory of a search."""
    rng = np.random.default_rng(0)
    print("milliseconds to choose a trial")
    for range_count in (1, 7, 50):
        for count in (25, 250, 2500):
            points = rng.random((count, range_count))
            scores = np.sum((points - 0.4) ** 2, 1) + 0.01 * rng.normal(size=count)
            times = []
            for _ in range(7):
                start = time.perf_counter()
                propose_point(
                    list(points), np.c_[scores, points.sum(1)], np.ones(range_count, bool), rng
                )
                times.append(1000 * (time.perf_counter() - start))
            print(f"{range_count} ranges, after {count} trials: {np.median(times):.0f}")
    task = search_tasks.make_diabetes_task(0)
    task = search_tasks.SearchTask(task.arguments | {"epochs": 1}, task.test)
    # Only the parameters' size matters here: 40 MB that the loss does not use.
    task.arguments["params"] |= {"unused": {"kernel": np.ones((1000, 10_000), np.float32)}}
    print("peak memory of the process, with a model of 40 MB")
    for count in (10, 100):
        jaxreg.tune(**task.arguments, trials=count)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{count} trials: {peak / 1000:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["gain", "trials", "cost"])
    parser.add_argument("tasks", nargs="*", choices=search_tasks.TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if arguments.measure == "cost":
        measure_cost()
        return
    measure_task = measure_gain if arguments.measure == "gain" else compare_searches
    for name in arguments.tasks:
        measure_task(name, arguments.seeds)


if __name__ == "__main__":
    main()

import signal
import threading

import pytest

from jaxreg.training import CallPacer
from tests.training.problem import run_fit, run_grid_search


@pytest.mark.parametrize("options", [{}, {"validation": None, "folds": 3}])
def test_interrupt_ends_running_and_queued_trials(options, monkeypatch):
    record_call, threads, signal_lock = CallPacer.record_call, set(), threading.Lock()

    def record_and_interrupt(*args):
        record_call(*args)
        threads.add(threading.current_thread())
        if signal_lock.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(CallPacer, "record_call", record_and_interrupt)
    # A background job inherits SIG_IGN.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # Each run would take hours.
        with pytest.raises(KeyboardInterrupt):
            run_grid_search(epochs=10**9, **options)
    finally:
        signal.signal(signal.SIGINT, previous)
    for thread in list(threads):
        thread.join(timeout=120)
        assert not thread.is_alive()


def test_results_do_not_depend_on_call_length(monkeypatch):
    expected = run_grid_search().fold_losses.tolist(), run_fit().history["train_loss"].tolist()
    monkeypatch.setattr(CallPacer, "record_call", lambda *args: None)
    assert (
        run_grid_search().fold_losses.tolist(),
        run_fit().history["train_loss"].tolist(),
    ) == expected

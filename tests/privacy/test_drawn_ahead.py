"""Noise that is drawn before its release is as fresh and as secret as any other."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_noise_level

from lightning_wgt import BudgetExceededError
from lightning_wgt.privacy import noise
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource

SIZE, GAUSSIAN = 20_500, GaussianEvent(5.0)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(noise, "_BLOCK", 1000)


def prepared(seed=None, threads=2, epsilon=100.0, event=GAUSSIAN):
    ledger = Ledger(Budget(epsilon, 1e-5), secure=seed is None)
    mechanism = Mechanism(event, 3.0, ledger, NoiseSource(seed))
    mechanism.draw_ahead(SIZE, threads)
    return mechanism, ledger


def noise_of(mechanism, size=SIZE):
    return mechanism.release("step", torch.arange(size) % 7).numpy() - np.arange(size) % 7


def assert_independent(draws):
    """No block of any draw is like another."""
    blocks = np.concatenate([draw[:20_000].reshape(20, 1000) for draw in draws])
    assert np.abs(np.corrcoef(blocks) - np.eye(len(blocks))).max() < 0.3


@pytest.mark.parametrize(("event", "law"), [(GAUSSIAN, stats.norm), (LaplaceEvent(5.0), stats.laplace)])
def test_it_is_the_noise_that_the_ledger_records_at_the_release(event, law):
    mechanism, ledger = prepared(event=event)
    assert ledger.entries == []
    noise = noise_of(mechanism)
    assert ledger.entries == [("step", event)]
    assert_noise_level(noise[-1000:], law(scale=15).std())
    assert stats.kstest(noise, law(scale=15).cdf).pvalue > 1e-9


def test_other_threads_draw_it_before_the_release(monkeypatch):
    drawn, normal = threading.Semaphore(0), NoiseSource.normal

    def counted(*args):
        assert threading.current_thread() is not threading.main_thread()
        drawn.release()
        return normal(*args)

    monkeypatch.setattr(NoiseSource, "normal", counted)
    mechanism, _ = prepared()
    assert all(drawn.acquire(timeout=60) for _ in range(21))
    mechanism.draw_ahead(SIZE, 2)  # Each piece of an accumulated batch asks again.
    noise_of(mechanism)
    assert not drawn.acquire(blocking=False)


@pytest.mark.parametrize("seed", [None, 3])
def test_no_value_is_used_twice(seed):
    mechanism, _ = prepared(seed)
    spent = mechanism._ahead
    draws = [noise_of(mechanism), noise_of(mechanism)]
    for size in (SIZE, SIZE + 1):
        mechanism.draw_ahead(SIZE, 2)
        draws.append(noise_of(mechanism, size))
    assert_independent(draws)
    with pytest.raises(RuntimeError, match="has been used"):
        spent.take()


@pytest.mark.system_entropy
def test_no_copy_pickle_or_fork_holds_it():
    mechanism, _ = prepared(threads=1)
    mechanism._ahead._blocks[-1]()  # All blocks are drawn now, so the child inherits their values.
    assert copy.deepcopy(mechanism._ahead) is pickle.loads(pickle.dumps(mechanism._ahead)) is None
    if not (child := os.fork()):
        try:
            np.save("of the child", noise_of(mechanism))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert_independent([np.load("of the child.npy"), noise_of(mechanism), noise_of(prepared()[0])])


def test_a_seeded_run_repeats_whatever_the_threads():
    first, *others = (noise_of(prepared(3, threads)[0]) for threads in (0, 1, 4))
    assert all(np.array_equal(first, other) for other in others)
    assert_independent([first, noise_of(prepared(4)[0])])


def test_it_is_not_released_past_the_budget():
    mechanism, ledger = prepared(epsilon=0.1)
    with pytest.raises(BudgetExceededError):
        noise_of(mechanism)
    assert ledger.entries == []

import copy
import os
import pickle

import lightning as L
import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_noise_level, one_value

from lightning_wgt import BudgetExceededError
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource


def test_the_noise_test_itself_rejects_a_wrong_level():
    samples = np.random.default_rng(0).normal(size=1000)
    assert_noise_level(samples, 1.0)
    for factor in (2 / 3, 1.5):
        with pytest.raises(AssertionError):
            assert_noise_level(factor * samples, 1.0)


@pytest.mark.parametrize(("event", "law"), [(GaussianEvent(5.0), stats.norm), (LaplaceEvent(5.0), stats.laplace)])
def test_the_noise_drawn_is_the_noise_recorded(event, law):
    ledger = Ledger(Budget(1, 1e-5))
    noise = Mechanism(event, 3.0, ledger, NoiseSource()).release("query", torch.full([50_000], 7.0)).numpy() - 7
    assert ledger.entries == [("query", event)]
    assert_noise_level(noise, law(scale=15).std())
    assert stats.kstest(noise, law(scale=15).cdf).pvalue > 1e-9


@pytest.mark.system_entropy
def test_no_global_seed_copy_or_fork_repeats_the_noise():
    draws = []
    for _ in range(2):
        L.seed_everything(0)
        source = NoiseSource()
        draws.append(one_value(source))
    draws += [one_value(twin) for twin in (copy.deepcopy(source), pickle.loads(pickle.dumps(source)))]
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.write(writing, np.float64(one_value(source)).tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    draws += [np.frombuffer(os.read(reading, 8))[0], one_value(source)]
    assert len(set(draws)) == 6


def test_a_seeded_source_repeats_and_cannot_serve_a_private_ledger():
    assert one_value(NoiseSource(3)) == one_value(NoiseSource(3))
    with pytest.raises(ValueError, match="seeded"):
        Mechanism(GaussianEvent(5.0), 1, Ledger(Budget(1, 1e-5)), NoiseSource(3))


def test_poisson_samples_have_binomial_sizes_in_every_piece():
    source = NoiseSource(0)
    samples = [source.poisson_sample(200, 0.2, pieces=2) for _ in range(3000)]
    assert all(not set(first) & set(second) for first, second in samples)
    sizes = np.array([[len(piece) for piece in sample] for sample in samples])
    assert sizes.sum(axis=1).mean() == pytest.approx(40, rel=0.02)
    assert sizes.sum(axis=1).var() == pytest.approx(200 * 0.2 * 0.8, rel=0.1)
    assert sizes[:, 0].var() == pytest.approx(200 * 0.1 * 0.9, rel=0.1)


def test_nothing_is_released_past_the_budget():
    ledger = Ledger(Budget(1, 1e-5))
    mechanism = Mechanism(GaussianEvent(4.0), 1, ledger, NoiseSource())
    mechanism.release("first", torch.zeros(1))
    with pytest.raises(BudgetExceededError):
        mechanism.release("second", torch.zeros(1))
    assert len(ledger.entries) == 1


def test_a_stored_result_is_reused_without_asking_again(tmp_path):
    def release(query):
        ledger = Ledger(Budget(1, 1e-5), tmp_path / "ledger")
        return Mechanism(GaussianEvent(4.0), 1, ledger, NoiseSource()).release_once("round", query), ledger

    first, _ = release(lambda: torch.zeros(2, 3))
    second, ledger = release(lambda: pytest.fail("the private data was read again"))
    assert np.array_equal(first, second)
    assert len(ledger.entries) == 1


def test_a_result_near_zero_keeps_no_low_bits_of_the_exact_value():
    """Floats are finest around zero. There, the last bits of a sum would show which value the noise was added to."""
    mechanism = Mechanism(GaussianEvent(4.0), 1, Ledger(Budget(1, 1e-5)), NoiseSource())
    steps = mechanism.release("query", torch.full([100_000], 0.1)).double() * 2**22
    assert steps.equal(steps.round())
    assert (steps % 2 == 1).any()


def test_no_noise_is_added_in_place_before_the_ledger_has_the_entry():
    mechanism, value = Mechanism(GaussianEvent(0.1), 1, Ledger(Budget(1, 1e-5)), NoiseSource()), torch.zeros(3)
    with pytest.raises(BudgetExceededError):
        mechanism.release("step", value, reuses_memory=True)
    assert not value.any()

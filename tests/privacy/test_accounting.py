import math

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy import integrate, stats

from lightning_wgt import UsageError
from lightning_wgt.privacy import loss_distributions
from lightning_wgt.privacy.accounting import (
    calibrate,
    calibrate_sampled_gaussian,
    epsilon_of,
    gaussian_delta,
    gaussian_mu,
)
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent


def reference(delta, *events):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for event, count in events:
        accountant.compose(event, count)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("epsilon", [0.1, 1, 10, 50])
@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-9])
def test_gaussian_calibration_agrees_with_dp_accounting(epsilon, delta):
    assert 1 / gaussian_mu(Budget(epsilon, delta)) == pytest.approx(
        dp_accounting.get_sigma_gaussian(epsilon, delta), rel=1e-6
    )


@pytest.mark.parametrize(("mu", "epsilon"), [(0.3, 1.0), (2.0, 3.0), (1.0, 0.0)])
def test_delta_is_the_integral_of_the_excess_density(mu, epsilon):
    def excess(x):
        return stats.norm.pdf(x, mu) - math.exp(epsilon) * stats.norm.pdf(x)

    assert gaussian_delta(mu, epsilon) == pytest.approx(integrate.quad(excess, epsilon / mu + mu / 2, 40)[0], rel=1e-6)


def test_gaussian_releases_compose_exactly():
    expected = reference(1e-5, (dp_accounting.GaussianDpEvent(7.0), 3), (dp_accounting.GaussianDpEvent(20.0), 11))
    assert epsilon_of({GaussianEvent(7.0): 3, GaussianEvent(20.0): 11}, Budget(1, 1e-5)) == pytest.approx(
        expected, rel=1e-3
    )


def test_a_mixed_ledger_agrees_with_dp_accounting():
    sampled = dp_accounting.PoissonSampledDpEvent(0.01, dp_accounting.GaussianDpEvent(1.1))
    expected = reference(
        1e-5, (dp_accounting.LaplaceDpEvent(9.0), 4), (dp_accounting.GaussianDpEvent(5.0), 2), (sampled, 300)
    )
    tally = {LaplaceEvent(9.0): 4, GaussianEvent(5.0): 2, GaussianEvent(1.1, 0.01): 300}
    assert epsilon_of(tally, Budget(2, 1e-5)) == pytest.approx(expected, rel=2e-3)


def test_one_laplace_release_has_its_closed_form():
    assert epsilon_of({LaplaceEvent(2.0): 1}, Budget(1, 1e-2)) == pytest.approx(0.5 + 2 * math.log(1 - 1e-2), abs=3e-4)


def test_sampled_gaussian_lies_within_the_bounds_of_opacus():
    accountant = PRVAccountant()
    accountant.history = [(1.377, 32 / 512, 64)]
    ours = epsilon_of({GaussianEvent(1.377, 32 / 512): 64}, Budget(2, 1e-5))
    assert accountant.get_epsilon(1e-5) - 0.021 < ours <= accountant.get_epsilon(1e-5)


@pytest.mark.parametrize("epsilon", [0.1, 2, 50])
def test_calibration_uses_the_budget_and_no_more(epsilon):
    budget = Budget(epsilon, 1e-5)
    assert 0.99 * epsilon < epsilon_of({calibrate_sampled_gaussian(1 / 16, 64, budget): 64}, budget) <= epsilon
    assert 0.99 * epsilon < epsilon_of({calibrate(LaplaceEvent, 20, budget, 20 / epsilon): 20}, budget) <= epsilon


@given(st.floats(0.01, 1000), st.floats(1e-12, 0.1), st.lists(st.floats(0.001, 1), min_size=1, max_size=30))
def test_any_shares_of_mu_add_up_to_the_budget(epsilon, delta, weights):
    budget, tally = Budget(epsilon, delta), {}
    for weight in weights:
        event = GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(weight / sum(weights))))
        tally[event] = tally.get(event, 0) + 1
    assert epsilon * (1 - 1e-6) < epsilon_of(tally, budget) <= epsilon


@pytest.mark.parametrize(
    ("epsilon", "delta", "name"),
    [
        *((bad, 1e-5, "epsilon") for bad in (0, -1, math.nan, math.inf, "1", None, True)),
        *((1, bad, "delta") for bad in (0, 1, -0.1, math.nan, "x")),
    ],
)
def test_a_bad_budget_is_refused_by_name(epsilon, delta, name):
    with pytest.raises(UsageError, match=name):
        Budget(epsilon, delta)


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "share"), [(1, 0.01), (4, 0.2)])
def test_a_plan_that_is_chosen_by_a_count_keeps_to_the_budget_whatever_the_choice(epsilon, share):
    """For each result of the count, an adversary picks the plan that gives away most. δ is summed by its definition."""
    budget = Budget(epsilon, 1e-5)
    mu = gaussian_mu(budget) * share**0.5
    scores = np.linspace(-9, 9, 3601)
    rests = (epsilon - mu**2 / 2 - mu * scores)[::-1]

    def worst_delta(count):
        curves = []
        for rate, steps in ((1.0, 1), (0.01, 5)):
            noise = calibrate_sampled_gaussian(rate, steps, budget, [count]).noise_multiplier
            losses = privacy_loss_distribution.from_gaussian_mechanism(
                noise, sampling_prob=rate, value_discretization_interval=epsilon / 2000
            )
            curves.append(losses.self_compose(steps).get_delta_for_epsilon(rests)[::-1])
        return np.trapezoid(np.max(curves, axis=0) * stats.norm.pdf(scores), scores)

    assert 0.85e-5 < worst_delta(GaussianEvent(1 / mu, sets_plan=True)) <= 1.005e-5
    assert worst_delta(GaussianEvent(1 / mu)) > 1.05e-5, "the usual composition is too small"


@pytest.mark.parametrize("noise", [0.05, 0.6, 3, 200])
@pytest.mark.parametrize("rate", [1e-4, 0.1, 0.999, 1])
def test_the_losses_of_a_sampled_gaussian_are_those_of_dp_accounting(noise, rate):
    grid = 0.01 / noise
    ours = loss_distributions.of_event(GaussianEvent(noise, rate), grid)
    theirs = privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=grid
    )
    for side in ("_pmf_remove", "_pmf_add"):
        deltas = [getattr(own, side).get_delta_for_epsilon(grid * np.arange(-300, 900)) for own in (ours, theirs)]
        np.testing.assert_allclose(*deltas, rtol=1e-6, atol=1e-13)
    epsilons = np.linspace(-3, 9, 50)
    np.testing.assert_allclose(
        loss_distributions.deltas_of(theirs, epsilons), theirs.get_delta_for_epsilon(epsilons), atol=1e-13
    )

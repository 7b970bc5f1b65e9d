import numpy as np
import pytest
from scipy import special, stats

from lightning_wgt.audit import canaries
from lightning_wgt.audit.canaries import bound_from_guesses, lower_bound
from lightning_wgt.cli.main import main
from lightning_wgt.dpsgd import sampling, step
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis.private import terms


def bound(mechanism):
    return canaries.bound_for(mechanism, Budget(1.0, 1e-5), 0.95, insecure_seed=0)


def quarter_the_noise(monkeypatch):
    normal = NoiseSource.normal
    monkeypatch.setattr(NoiseSource, "normal", lambda source, sigma, *others: normal(source, sigma / 4, *others))


def test_without_delta_the_bound_is_clopper_and_pearson_s():
    assert bound_from_guesses(80, 100, 100, 0.0, 0.05) == pytest.approx(
        special.logit(stats.beta.ppf(0.05, 80, 21)), abs=1e-3
    )
    assert 0 < bound_from_guesses(80, 100, 10_000, 1e-5, 0.05) < bound_from_guesses(80, 100, 100, 0.0, 0.05)
    assert bound_from_guesses(0, 100, 100, 1e-5, 0.05) == bound_from_guesses(50, 100, 100, 1e-5, 0.05) == 0


@pytest.mark.slow
def test_the_bound_is_tight_for_randomised_response_and_rarely_too_high():
    generator = np.random.default_rng(0)

    def respond(included):
        return (included ^ (generator.random(len(included)) > special.expit(1.0))).astype(float)

    bounds = np.array([lower_bound(respond, 2000, 0.0, 0.9, generator) for _ in range(40)])
    assert np.mean(bounds > 1) <= 0.15
    assert np.median(bounds) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", canaries.MECHANISMS)
def test_the_real_code_stays_under_its_claim_and_a_quarter_of_the_noise_does_not(mechanism, monkeypatch):
    assert 0.1 < bound(mechanism) < 1
    quarter_the_noise(monkeypatch)
    assert bound(mechanism) > 1


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", ["guided votes", "second moments", "error votes", "DP-SGD", "DP-SGD, patients"])
def test_missing_clipping_is_caught(mechanism, monkeypatch):
    add_clipped = step.add_clipped
    monkeypatch.setattr(
        step, "add_clipped", lambda sums, gradients, _, weights: add_clipped(sums, gradients, 1e9, weights)
    )
    monkeypatch.setattr(terms, "_within_unit_ball", lambda vectors: vectors)
    assert bound(mechanism) > 1


@pytest.mark.slow
def test_clipping_each_image_of_a_patient_alone_is_caught(monkeypatch):
    """Patients are still sampled whole, and the noise is as planned."""
    collated = sampling.collated
    monkeypatch.setattr(sampling, "collated", lambda units, collate: collated([[r] for u in units for r in u], collate))
    assert bound("DP-SGD, patients") > 1
    assert bound("DP-SGD") < 1


@pytest.mark.slow
def test_the_command_fails_when_a_bound_passes_the_claim(monkeypatch, capsys):
    assert main(["audit", "--epsilon", "8"]) == 2, "a claim that no result could refute"
    assert main(["audit", "--confidence", "0.9999", "--delta", "1e-8"]) == 0
    assert capsys.readouterr().out.count("within the claim") == 10
    quarter_the_noise(monkeypatch)
    monkeypatch.setattr(canaries, "MECHANISMS", {"count votes": canaries.MECHANISMS["count votes"]})
    assert main(["audit"]) == 1
    assert "ABOVE" in capsys.readouterr().out

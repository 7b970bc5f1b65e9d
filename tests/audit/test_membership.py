import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from lightning_wgt import synthesize
from lightning_wgt.audit import membership_audit
from lightning_wgt.audit.copies import audit_release
from lightning_wgt.data.images import ImageSet


@pytest.mark.parametrize("leak", [1.0, 0.3, 0.0])
def test_reference_models_come_near_the_true_likelihood_ratio(leak):
    """Each image has a difficulty and a gain of its own. The target is on another scale than the references."""
    generator = np.random.default_rng(0)
    difficulty, gain = generator.normal(0, 4, 4000), generator.gamma(2, 1, 4000)
    member = generator.random(4000) < 0.5
    target = difficulty + leak * gain * member + generator.normal(0, 1, 4000)
    images = torch.arange(4000)

    def train(data):
        scores = difficulty + gain * np.isin(images, data[0]) + generator.normal(0, 1, 4000)
        return lambda batch: torch.stack([torch.from_numpy(scores)[batch], torch.zeros(len(batch))], dim=1)

    found = roc_auc_score(member, membership_audit.likelihood_ratios(5 + 2 * target, (images, images * 0), train, 16))
    best = stats.norm.logpdf(target, difficulty + leak * gain) - stats.norm.logpdf(target, difficulty)
    assert found == pytest.approx(roc_auc_score(member, best), abs=0.04)
    assert not leak or found > roc_auc_score(member, target) + 0.07


@pytest.fixture(scope="module")
def parts(digits):
    private, held_out = digits.subset(range(3500)), digits.subset(range(3500, 5000))
    return synthesize(private, 4.0, images=1500, insecure_seed=0), private, held_out


@pytest.mark.slow
def test_a_private_release_is_no_closer_to_its_sources_than_to_others(parts):
    findings, rows = audit_release(*parts)
    assert not findings["copied"]
    assert abs(findings["membership"]["auc"] - 0.5) < 0.03
    assert rows.shape == (4, 8, 1, 28, 28)


@pytest.mark.slow
@pytest.mark.parametrize(("copies", "noise"), [(1, 0.0), (5, 0.02), (1500, 0.02)])
def test_a_release_that_copies_is_caught(parts, copies, noise):
    release, private, held_out = parts
    pixels = release.take(range(len(release)))
    pixels[:copies] = (private.take(range(-copies, 0)) + noise * torch.randn(copies, 1, 28, 28)).clamp(0, 1)
    findings, rows = audit_release(ImageSet(pixels.numpy(), release.labels, release.classes), private, held_out)
    assert findings["copied"]
    assert copies <= findings["near_copies"] <= 1.01 * copies
    assert (rows[0, 0] - rows[1, 0]).abs().max() <= 5 * noise


@pytest.mark.parametrize("copies", [0, 25])
def test_blank_images_neither_hide_copies_nor_pass_for_them(parts, copies):
    release, private, held_out = (images.take(range(len(images))) for images in parts)
    release[0] = private[:70] = held_out[: 30 if copies else 0] = 0
    release[1 : copies + 1] = private[100 : 100 + copies]
    findings, _ = audit_release(*(ImageSet(x.numpy(), np.zeros(len(x)), ["a"]) for x in (release, private, held_out)))
    assert (findings["copied"], findings["near_copies"]) == (bool(copies), copies)

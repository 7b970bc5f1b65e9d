"""The three outcomes, and the statistics behind them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import verdicts as benchmark
from scipy import stats
from support import bars

from lightning_wgt import ImageDataModule, UsageError
from lightning_wgt.audit import membership, verdicts
from lightning_wgt.audit.copies import audit_release
from lightning_wgt.audit.real_images import drawn_like_the_members
from lightning_wgt.audit.verdicts import COULD_NOT_TELL, LEAKS, NO_LEAK_FOUND
from lightning_wgt.callbacks import Leakage
from lightning_wgt.comparison.preparation import prepare
from lightning_wgt.comparison.report.attacker import most_true_accusations
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import with_outsiders, with_val_in_training
from lightning_wgt.data.images import ImageSet, fingerprints_of, independent
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.splits import Splits
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "verdict"), list(zip(benchmark.CASES, [NO_LEAK_FOUND, COULD_NOT_TELL, LEAKS, LEAKS], strict=True))
)
def test_a_shift_is_named_and_only_an_overfitted_model_leaks(digits, monkeypatch, case, verdict):
    monkeypatch.setattr(benchmark, "Leakage", lambda seconds, **rest: Leakage(seconds=4, **rest))
    found = benchmark.audit(digits, case, 9)
    assert found["membership"]["verdict"] == verdict
    assert verdicts.has_shifted_test_images(found) == benchmark.CASES[case][1]


def audited(target, null, positive, alike):
    """Each is how far the first group's scores lie above the second's."""
    generator = np.random.default_rng(0)

    def scores(gap):
        return generator.normal(gap, 1, 400), generator.normal(0, 1, 400)

    controls = {"null_control": null, "positive_control": positive}
    controls = {name: None if gap is None else membership.as_control(*scores(gap)) for name, gap in controls.items()}
    return {"membership": membership.summarize(*scores(target)) | controls | {"outsiders_like_members": alike}}


@pytest.mark.parametrize(
    ("target", "null", "positive", "alike", "verdict"),
    [
        (0, 0, 1, True, NO_LEAK_FOUND),
        (0, 0, 1, False, NO_LEAK_FOUND),
        (0, 0, 0, True, COULD_NOT_TELL),
        (0, None, None, True, COULD_NOT_TELL),
        (1, None, None, True, LEAKS),
        (1, None, None, False, COULD_NOT_TELL),
        (1, 0, 0, False, LEAKS),
        (2, 1, 1, False, COULD_NOT_TELL),
        (0, -1, 1, False, COULD_NOT_TELL),
        (0.4, 0.15, 1, False, COULD_NOT_TELL),
    ],
)
def test_a_verdict_needs_its_controls(target, null, positive, alike, verdict):
    assert verdicts.of_membership([audited(target, null, positive, alike)]) == verdict


@pytest.mark.parametrize(("members", "outsiders", "levels"), [(3, 3, 1000), (300, 12, 1000), (200, 200, 3), (9, 9, 1)])
def test_groups_that_are_alike_seldom_get_a_small_p_value(members, outsiders, levels):
    draws = np.random.default_rng(0).integers(levels, size=(400, members + outsiders)).astype(float)
    assert np.mean([membership.p_value(row[:members], row[members:]) < 0.05 for row in draws]) < 0.06


def test_a_few_members_that_stand_out_are_a_leak_though_the_auc_is_chance():
    members, outsiders = np.random.default_rng(0).normal(size=(2, 2000))
    members[:20] += 10
    assert (
        stats.mannwhitneyu(members, outsiders, alternative="greater").pvalue
        > 0.05
        > 100 * membership.p_value(members, outsiders)
    )


@pytest.mark.parametrize(
    ("copies", "noise", "shift", "verdict"),
    [(0, 0, 0, NO_LEAK_FOUND), (1, 0, 0.2, LEAKS), (1, 0.01, 0, COULD_NOT_TELL), (100, 0.01, 0, LEAKS)],
)
def test_a_shift_hides_no_exact_copy_and_one_near_copy_may_be_chance(copies, noise, shift, verdict):
    generator = np.random.default_rng(0)
    release, private, held_out = (0.8 * generator.random((count, 1, 8, 8), "f4") for count in (200, 450, 50))
    release[:copies] = private[:copies] + noise
    sets = (ImageSet(pixels, np.zeros(len(pixels)), "a") for pixels in (release, private, held_out + shift))
    assert verdicts.of_copies({"release": audit_release(*sets)[0]}) == verdict


def test_a_site_with_its_own_mix_of_classes_gets_outsiders_with_that_mix():
    data = ImageDataModule(bars((2000, 2000), side=8), partition="dirichlet", alpha=3)
    data.trainer = SimpleNamespace(datamodule=data, world_size=2, global_rank=0)
    members, outsiders = data.private_images_for_audit("train"), drawn_like_the_members(data.trainer)
    assert abs(members.labels.mean() - outsiders.labels.mean()) < 0.04 < abs(members.labels.mean() - 0.5) / 2


def test_a_comparison_refuses_a_test_split_whose_size_would_decide_on_the_outsiders():
    train, test = hold_out(bars(), 0.2, "test")[0], bars((2, 1), seed=1)
    np.savez("scans.npz", train_images=train.take(range(len(train))), train_labels=train.labels,
             test_images=test._pixels, test_labels=test.labels)  # fmt: skip
    with pytest.raises(UsageError, match="would decide"):
        prepare(Settings(Path("out"), [1], data="scans.npz"))


def test_equal_images_are_tested_once():
    assert independent(ImageSet(np.array([0, 0, 1, 0], "u1").reshape(4, 1, 1, 1), [0] * 4, "a")).tolist() == [0, 2]


@pytest.mark.parametrize("own_splits", [("train",), ("train", "val"), ("train", "test"), ("train", "val", "test")])
def test_outsiders_come_from_every_split_that_trains_and_one_image_moves_no_other(own_splits):
    parts = {split: bars((150, 150), seed=seed) for seed, split in enumerate(own_splits)}

    def placed(first):
        arrays = {f"{split}_images": images._pixels[first:] for split, images in parts.items()}
        np.savez("scans.npz", **arrays, **{f"{split}_labels": own.labels[first:] for split, own in parts.items()})
        splits = with_outsiders(with_val_in_training(Splits.read("scans.npz", ReadOptions(), 0, 0.2)), 0.1, 0.2)
        return (set(fingerprints_of(images).tolist()) for images in (splits.train, splits.outsiders))

    (members, outsiders), (fewer, _) = placed(0), placed(1)
    assert not members & outsiders
    assert (fewer <= members, len(members - fewer) <= len(parts)) == (True, True)
    for split, images in parts.items():
        share = np.isin(fingerprints_of(images), np.array(list(outsiders), "u8")).mean()
        assert share == pytest.approx(0 if split == "test" else 0.1 if "test" in parts else 0.2, abs=0.06)


@pytest.mark.parametrize("epsilon", [0.1, 1, 8, 1000])
def test_the_bound_on_accusations_is_just_met_by_the_gaussian_mechanism(epsilon):
    rates = np.geomspace(1e-300, 0.5, 30000)
    reached = stats.norm.sf(stats.norm.isf(rates) - gaussian_mu(Budget(epsilon, 1e-5)))
    bounds = np.array([most_true_accusations(epsilon, 1e-5, rate) for rate in rates])
    assert 0.999 < (reached / bounds).max() <= 1

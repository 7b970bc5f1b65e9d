"""One release from those of several hospitals."""

import re

import numpy as np
import pytest
from support import bars
from test_release import contents
from test_synthesis import independent_epsilon

from lightning_wgt import Notice, Pool, Release, UsageError, synthesize
from lightning_wgt.synthesis.release.release import files_of, ledger_of


def made(epsilon=1.0, delta=1e-5, classes="ab", side=8, **options):
    images = bars((20,) * len(classes), side=side)
    images.classes = list(classes)
    return synthesize(images, epsilon, delta, votes="counts", rounds=2, population=4, images=9, **options)


def records(*releases):
    return sorted((one[n][0].numpy().tobytes(), one.classes[one[n][1]]) for one in releases for n in range(len(one)))


def test_classes_are_matched_by_name_and_every_image_is_kept(tmp_path):
    parts = [made(classes="bc"), made(classes="ab")]
    with pytest.warns(Notice, match=r"\['a', 'c'\]"):
        release = Release.combine(parts)
    assert (release.classes, records(release)) == (["a", "b", "c"], records(*parts))
    release.save(tmp_path / "all")
    loaded = Release.load(tmp_path / "all")
    assert (contents(loaded), loaded.statement) == (contents(release), release.statement)


@pytest.mark.parametrize("budgets", [[(1, 1e-5)] * 2, [(0.5, 1e-6), (3, 1e-5), (1, 1e-7)]])
def test_for_the_same_patients_epsilon_is_that_of_all_events_together(budgets):
    release = Release.combine([made(*budget) for budget in budgets])
    assert release.epsilon == pytest.approx(independent_epsilon(ledger_of(release), release.delta), rel=2e-3)
    assert max(budgets)[0] < release.epsilon < sum(epsilon for epsilon, _ in budgets)
    assert "even if those share their patients" in release.statement


def test_with_laplace_noise_the_budgets_are_added():
    release = Release.combine([made(1.0), made(2.0, noise="laplace")])
    assert (release.epsilon, release.delta) == pytest.approx((3, 2e-5), rel=1e-3)
    assert independent_epsilon(ledger_of(release), release.delta) < release.epsilon


def test_for_disjoint_patients_the_weakest_guarantee_holds_and_the_assumption_is_stated():
    parts = [made(1.0, 1e-5), made(2.0, 1e-6)]
    release = Release.combine(parts, disjoint=True)
    assert (release.epsilon, release.delta) == (2, 1e-5)
    assert "declared to share no patient" in release.statement
    assert f"in all of them, ε = {Release.combine(parts).epsilon:g}" in release.statement


def test_hospitals_that_join_one_by_one_get_the_guarantee_of_joining_at_once():
    parts = [made() for _ in range(4)]
    pool, in_all = parts[0], Release.combine(parts).epsilon
    for part in parts[1:3]:
        pool = Release.combine([pool, part], disjoint=True)
    assert Release.combine([pool, parts[3]]).epsilon == pytest.approx(in_all, abs=0.005)
    release = Release.combine([pool, parts[3]], disjoint=True)
    assert (release.epsilon, "combine 4 releases" in release.statement) == (1, True)
    assert in_all <= float(re.search(r"all of them, ε = ([\d.]+)", release.statement)[1]) < in_all + 0.005


def test_the_card_says_when_a_part_holds_images_of_a_pool():
    plain, pooled = made(), made(generator=Pool(bars(seed=5)))
    assert b"public pool" not in files_of(plain)["DATACARD.md"]
    assert b"public pool" in files_of(Release.combine([plain, pooled]))["DATACARD.md"]


def test_the_unit_and_the_privacy_are_those_of_the_weakest_part():
    patients = [made(groups=np.arange(40) // 2) for _ in range(2)]
    assert "one patient" in Release.combine(patients).statement
    assert "one image" in Release.combine([*patients, made()]).statement
    assert not Release.combine([made(), made(insecure_seed=0)]).private


def test_a_part_from_several_sites_keeps_its_caveat():
    joint = made()
    alone = joint.statement
    joint._facts["sites"] = 3
    caveat = joint.statement.removeprefix(alone)
    assert "3 sites" in caveat
    assert caveat in Release.combine([made(), joint]).statement


def test_mistakes_are_named():
    one, other = made(), made()
    for releases, message in [
        ([], "list of releases"),
        (one, "list of releases"),
        (["release/"], "Release.load"),
        ([one, one], "twice"),
        ([Release.combine([one, other]), one], "twice"),
        ([one, made(side=10)], "same size="),
        ([one, made(noise="laplace", groups=np.arange(40))], "no one guarantee"),
    ]:
        with pytest.raises(UsageError, match=message):
            Release.combine(releases)
    with pytest.raises(UsageError, match="True or False"):
        Release.combine([one, other], disjoint="no")

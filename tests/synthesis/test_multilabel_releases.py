"""Private Evolution on images with any number of findings."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support import assert_all_refused, bars, bars_for_findings, on_ranks, trainer, weights_of
from test_synthesis import independent_epsilon
from test_voting import every_query, voters

from lightning_wgt import PEDataModule, Release, UsageError, read_images, synthesize
from lightning_wgt.data.images import ImageSet
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis import queries
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.release.release import ledger_of

pytestmark = pytest.mark.slow
QUICK = {"rounds": 2, "population": 4, "images": 90}


def with_two_findings(pixels, has, groups=None):
    images = ImageSet(pixels.reshape(-1, 1, 1, 6).astype("f4"), has, "ab", patients=groups)
    return Voters(images, lambda name: lambda batch: batch.flatten(1), Ledger(Budget(1e3, 1e-5)), NoiseSource())


@given(st.integers(0, 1000), st.sampled_from([1.0, 1e4]), st.sampled_from([1, 4]), st.booleans())
def test_one_image_or_patient_with_every_finding_moves_no_answer_past_its_sensitivity(seed, scale, added, pooled):
    generator = np.random.default_rng(seed)
    pixels, has = generator.random((20 + added, 6)), generator.random((20 + added, 2)) < 0.5
    pixels[20:], has[20] = scale * pixels[20], True
    groups = np.minimum(np.arange(len(has)) // 2, 10).astype("u8") if added > 1 else None
    smaller, larger = (
        with_two_findings(pixels[own], has[own], None if groups is None else groups[own])
        for own in (np.arange(20), generator.permutation(len(has)))
    )
    of_labels = queries.GuidedVotes(queries.FINDINGS, [torch.zeros(1, 3)] * 3, pooled, [0.5, 2.0, 9.0])
    for query in [*every_query(4, pooled), of_labels]:
        for l1 in (False, True) if isinstance(query, queries.Votes) else (False,):
            change = larger._exact_sums(query, l1=l1) - smaller._exact_sums(query, l1=l1)
            assert change.norm(p=1 if l1 else 2) <= query.sensitivity(l1=l1) + 1e-6


@pytest.mark.parametrize(("has", "classes"), [([0, 0], [2]), ([0, 1], [1]), ([1, 1], [0, 1])])
def test_an_image_votes_in_each_of_its_classes_and_is_clipped_as_a_whole(has, classes):
    pixels = np.random.rand(1, 6)
    for query in every_query(4):
        terms = sum(voters(pixels, [label])._exact_sums(query) for label in classes)
        expected = terms * min(1, query.sensitivity(l1=False) / terms.norm())
        torch.testing.assert_close(with_two_findings(pixels, np.array([has], bool))._exact_sums(query), expected)


def test_which_label_sets_occur_changes_nothing_that_is_asked(monkeypatch):
    """Both runs hear the same answers, so any difference would have gone past the noise."""
    images, heard, answer = bars_for_findings(60), {}, Voters.answer
    monkeypatch.setattr(Voters, "answer", lambda own, name, *rest: heard.setdefault(name, answer(own, name, *rest)))
    others = ImageSet(images._pixels, np.ones_like(images.labels), images.classes)
    first, second = (synthesize(own, 8, insecure_seed=0, **QUICK) for own in (images, others))
    assert first.take(range(len(first))).equal(second.take(range(len(second))))
    assert np.array_equal(first.labels, second.labels)
    assert first._facts == second._facts


@pytest.mark.parametrize("grouped", [False, True])
def test_a_release_teaches_each_finding(grouped):
    test = bars_for_findings(300, seed=1)
    release = synthesize(bars_for_findings(1200), 4, groups=np.arange(1200) // 2 if grouped else None, images=400)
    assert release.classes == test.classes
    for finding in range(3):
        learner = LogisticRegression().fit(release.take(range(400)).flatten(1), release.labels[:, finding])
        assert (
            roc_auc_score(test.labels[:, finding], learner.decision_function(test.take(range(300)).flatten(1))) > 0.95
        )


@pytest.mark.parametrize("engine", ["guided", "counts", "pretrained"])
def test_findings_occur_together_as_they_do_in_the_private_images(engine):
    images = bars_for_findings(1500)
    images = images.subset(images.labels[:, 0] * images.labels[:, 2] == 0)
    network = f"test_resnet={weights_of('test_resnet', '.')}"
    options = {"pretrained": network, "steps": 2, "population": 2} if engine == "pretrained" else {"votes": engine}
    release = synthesize(images, 8, images=400, rounds=2, **options)
    assert independent_epsilon(ledger_of(release)) == pytest.approx(8, rel=2e-3)
    (first, second, third), bar = release.labels.T > 0, release.take(range(400))[:, 0, 5:7].mean(dim=(1, 2)).numpy()
    assert not (first & third & ~second).any(), "no private image has that pair"
    assert 0.25 < second[first].mean() < 0.6
    assert bar[first & second].mean() > bar[first & ~second].mean(), "the second finding shows in its images"
    assert np.array_equal(release.probabilities > 0.5, release.labels)


def test_no_image_without_a_finding_is_made_up():
    images = bars_for_findings(400)
    assert synthesize(images.subset(images.labels.any(axis=1)), 8, **QUICK).labels.any(axis=1).all()


def test_it_is_stored_exported_and_read_back_with_awkward_names():
    images = bars_for_findings(200)
    images.classes = ["=cmd", "path", "a/b|c"]
    release = synthesize(images, 8, cache_dir="cache", **QUICK)
    release.save("saved")
    for form in ("png", "npz"):
        release.export(form, form)
    stored = [read_images(folder, multilabel=True) for folder in ("saved", "png", "npz")]
    for found in (synthesize(images, 8, cache_dir="cache", **QUICK), *stored):
        assert found.classes == images.classes
        assert np.array_equal(found.labels, release.labels)
        assert found.take(range(90)).equal(release.take(range(90)))
    assert "none has more than one finding" not in Path("saved/DATACARD.md").read_text()
    changed = ImageSet(images._pixels, images.labels[:, ::-1], images.classes)
    with pytest.raises(UsageError, match="other images"):
        synthesize(changed, 8, cache_dir="cache", **QUICK)


def test_releases_combine_by_name_and_only_with_the_same_findings():
    images = bars_for_findings(200)
    turned, fewer = (
        ImageSet(images._pixels, images.labels[:, own], [images.classes[n] for n in own]) for own in ([2, 1, 0], [0, 1])
    )
    first, second, third = (synthesize(own, 8, **QUICK) for own in (images, turned, fewer))
    assert (
        Release.combine([first, second]).labels.sum(0).tolist()
        == (first.labels + second.labels[:, ::-1]).sum(0).tolist()
    )
    with pytest.raises(UsageError, match="not known to be absent"):
        Release.combine([first, third])
    with pytest.raises(UsageError, match="Only some"):
        Release.combine([first, synthesize(bars(), 8, **QUICK)])
    with pytest.raises(UsageError, match="no one guarantee"):
        Release.combine([first, synthesize(images, 8, groups=np.arange(200) // 2, **QUICK)])


def fit_at_sites(rank, are_multilabel):
    images = bars_for_findings(200, seed=rank) if are_multilabel[rank] else bars((9, 9, 9))
    data, model = PEDataModule(images, 8, sites="local", cache_dir=f"cache{rank}", method=QUICK), Classifier()
    trainer(devices=2, strategy="wgt", max_steps=1).fit(model, data)
    return data.release.labels, model.hparams.multilabel


def test_sites_make_one_release_and_must_agree_that_it_is_multi_label():
    assert_all_refused(on_ranks(2, fit_at_sites, [True, False], may_fail=True), "same multilabel=")
    (one, is_multilabel), (other, _) = on_ranks(2, fit_at_sites, [True, True])
    assert is_multilabel
    assert one.shape == (90, 3)
    assert np.array_equal(one, other)


def fit_with_patients_at_one_site(rank):
    groups = np.arange(200) // 2 if rank else None
    data = PEDataModule(
        bars_for_findings(200, seed=rank),
        8,
        sites=True,
        groups=groups,
        test_fraction=0,
        cache_dir="cache",
        method=QUICK,
    )
    trainer(devices=2, strategy="wgt", max_steps=1).fit(Classifier(), data)


def test_sites_must_all_name_their_patients_or_none():
    assert_all_refused(on_ranks(2, fit_with_patients_at_one_site, may_fail=True), "no one guarantee")
    assert [len(file.read_text().splitlines()) for file in Path("cache").rglob("ledger.jsonl")] == [1, 1]

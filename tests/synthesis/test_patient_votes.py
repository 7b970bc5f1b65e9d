"""A patient's sum is clipped, and the estimates that are made from such sums."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from test_voting import every_query, voters

from lightning_wgt import read_images, synthesize
from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis import queries
from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.private import sums
from lightning_wgt.synthesis.private.voters import Voters

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.slow
@pytest.mark.parametrize("all_classes", [False, True])
def test_the_answer_is_the_sum_of_each_patient_s_clipped_sum(monkeypatch, all_classes):
    groups = np.random.permutation(np.repeat(np.arange(9), [1, 1, 2, 2, 3, 5, 6, 7, 20])).astype("u8")
    pixels, labels = np.random.rand(len(groups), 6), np.random.randint(3, size=len(groups))
    for query in every_query(4, all_classes):
        terms = torch.stack([voters(pixels[[n]], labels[[n]])._exact_sums(query) for n in range(len(groups))])
        own = torch.stack([terms[groups == patient].sum(dim=0) for patient in range(9)])
        for l1 in (False, True) if isinstance(query, queries.Votes) else (False,):
            factors = (query.sensitivity(l1=l1) / own.norm(p=1 if l1 else 2, dim=1)).clamp_max(1)
            for few, rows in ((128, 8192), (6, 7), (0, 3)):
                monkeypatch.setattr(sums, "_FEW_IMAGES", few)
                monkeypatch.setattr(sums, "_ROWS_AT_A_TIME", rows)
                torch.testing.assert_close(voters(pixels, labels, groups)._exact_sums(query, l1=l1), factors @ own)


@pytest.mark.parametrize(("event", "each"), [(GaussianEvent(0.03), 20**-0.5), (LaplaceEvent(0.002), 1 / 20)])
def test_a_patient_with_20_unlike_images_uses_the_whole_bound(event, each):
    pixels = np.random.rand(20, 6)
    patient = voters(pixels, [0] * 20, np.zeros(20, "u8"))
    patient._noise.normal = patient._noise.laplace = lambda scale, size, device: [
        torch.zeros(size, dtype=torch.float64)
    ]
    answer = patient.answer("votes", queries.Votes("pixels", [torch.tensor(pixels).float()] * 3, False), event)
    torch.testing.assert_close(answer, torch.tensor([each] * 20 + [0.0] * 40))


def test_a_site_without_images_answers_zeros():
    for query in every_query(4):
        assert not voters(np.zeros((0, 6)), [], np.zeros(0, "u8"))._exact_sums(query).any()


@pytest.mark.parametrize("alike", [False, True])
def test_estimates_are_right_whether_a_patient_s_images_agree_or_differ(alike):
    groups = np.repeat(np.arange(2000), np.random.randint(1, 21, 2000))
    labels, columns = groups % 2, 60
    pixels = np.random.randn(len(groups), columns)[groups if alike else slice(None)] + 0.3 * labels[:, None]
    images = ImageSet(pixels.reshape(-1, 1, 1, columns).astype("f4"), labels, "ab", patients=groups.astype("u8"))
    budget = Budget(200.0, 1e-5)
    private = Voters(images, lambda _: torch.nn.Flatten(), Ledger(budget), NoiseSource())
    polls = NoisyQueries(private.answer, budget, "gaussian", 2, clips_patients=True)
    sizes, origin, length = polls.class_counts(), [torch.zeros(1, columns)] * 2, columns**0.5
    assert sizes.tolist() == pytest.approx([1000, 1000], abs=3)

    found = estimates.mean_offsets(
        polls, "means", 0.3, queries.GuidedVotes("", origin, False, [1.3 * length] * 2), sizes
    )
    assert [float(own.offsets.mean()) for own in found] == pytest.approx([0, 0.3], abs=0.015)
    assert [float(own.counts.sum()) for own in found] == pytest.approx(sizes.tolist())
    query = queries.LogDistances("", origin, False, 0.7 * length)
    assert estimates.distances(polls, "distances", 0.2, query, sizes) == pytest.approx(
        [length, 1.044 * length], rel=0.03
    )
    query = queries.SecondMoments("", [origin[0], origin[0] + 0.3], False, [torch.eye(columns) / 1.4 / length] * 2)
    for name, asked, counts in (
        ("own", query, sizes[:, None]),
        ("all", replace(query, all_classes=True), sizes.sum()[None, None]),
    ):
        for own in estimates.covariances(polls, name, 0.2, asked, list(counts)):
            assert float(own.matrices[0].trace()) == pytest.approx(1 / 1.4**2, rel=0.12)


@pytest.mark.parametrize("folder", ["version1-patients", "version2/patients"])
@pytest.mark.parametrize("answers", [4, 9])
def test_an_unfinished_run_with_patients_goes_on_as_it_began(tmp_path, folder, answers):
    """The stored run is whole, and its noise is small. A resumed one must ask the same, and hear nearly the same."""
    cache = shutil.copytree(FORMATS / folder, tmp_path / "cache")
    ledger, settings = cache / "ledger.jsonl", (cache / "run.json").read_text()
    planned = Ledger.copy_of(ledger)
    ledger.write_text("".join(ledger.read_text().splitlines(keepends=True)[: 1 + answers]))
    images = read_images(FORMATS / "version1/scans.npz")
    release = synthesize(
        images, 1e4, groups=np.arange(len(images)) // 5, rounds=2, population=2, images=40, cache_dir=cache
    )
    assert "one patient" in release.statement
    resumed = Ledger.copy_of(ledger)
    assert resumed.entries == planned.entries
    name, event = planned.entries[answers]
    assert np.abs(resumed.result(name) - planned.result(name)).max() < 8 * event.noise_multiplier
    before, after = json.loads(settings), json.loads((cache / "run.json").read_text())
    assert after | {"run": {name: after["run"][name] for name in before["run"]}} == before

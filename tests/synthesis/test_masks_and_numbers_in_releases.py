"""Releases for segmentation and regression, in the features of a tiny network with random weights."""

from pathlib import Path

import numpy as np
import pytest
import shapes
import torch
from support import trainer, weights_of
from test_synthesis import independent_epsilon

import lightning_wgt as lw
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import ImageSet, with_masks
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.models import Regressor, Segmenter
from lightning_wgt.models.patch_features import PatchHead
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.queries import SlopeVotes
from lightning_wgt.synthesis.release.release import ledger_of
from lightning_wgt.tasks import REGRESSION


def balls(seeds, task="segmentation", **more):
    images, masks, radii = map(np.array, zip(*(shapes.ball((24, 24), seed) for seed in seeds), strict=True))
    pixels = (255 * images[:, None]).astype(np.uint8)
    if task == "segmentation":
        return with_masks(pixels, masks, ["background", "ball"], **more)
    return ImageSet(pixels, 1000 + 10 * radii, ["size"], task=REGRESSION)


def options(pool):
    return {"generator": lw.Pool(pool), "pretrained": f"test_resnet={weights_of('test_resnet', '.')}"}


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_a_pool_is_labelled_within_the_budget_and_the_release_keeps_its_targets(task):
    pool, private = balls(range(1000, 1030), task), balls(range(120), task)
    data = lw.PEDataModule(private, 30.0, 1e-5, 16, rounds=25, test_fraction=0, **options(pool))
    release, everything = data.release, range(240)
    assert independent_epsilon(ledger_of(release)) == pytest.approx(30.0, rel=2e-3)
    targets = release.targets(everything)
    if task == "segmentation":
        grey = release.take(everything)[:, 0]
        truth = grey > (grey.amax(dim=(1, 2), keepdim=True) + grey.amin(dim=(1, 2), keepdim=True)) / 2
        assert 2 * (truth & targets.bool()).sum() / (truth.sum() + targets.sum()) > 0.8
    else:
        true = dict(zip(family_numbers(pool.take(range(30)).numpy()), pool.labels, strict=True))
        assert np.abs(targets.numpy() - [true[own] for own in release.families]).mean() < 0.6 * pool.labels.std()
    release.save("saved")
    release.export("kit", val_fraction=0.0)
    for again in (
        lw.Release.load("saved"),
        lw.read_images("saved", task=task),
        lw.read_images("kit/labels.csv", task=task),
    ):
        assert torch.equal(again.targets(everything), targets)
    with pytest.raises(lw.UsageError, match=f"a release for {task}"):
        lw.read_images("saved")
    trainer(max_steps=2).fit((Segmenter if task == "segmentation" else Regressor)(), data)


def test_without_a_pool_it_is_refused_before_anything_is_spent(capsys):
    with pytest.raises(lw.UsageError, match="pool of public images"):
        lw.synthesize(balls(range(20)), 1.0, cache_dir="cache")
    assert not list(Path().rglob("*.jsonl"))
    flags = ["--task", "segmentation", "--epsilon", "1", "--out", "out", "--dry-run"]
    assert main(["compare", "--data", shapes.pictures("data", 80), *flags]) == 0
    assert main(["synthesize", "--data", "data", *flags]) != 0
    assert main(["synthesize", "--data", shapes.decathlon("volumes", 8), *flags]) != 0
    assert "are volumes" in capsys.readouterr().err


def test_one_more_patient_moves_the_votes_for_a_mask_by_at_most_one():
    def voters(count):
        images = balls(range(count), patients=np.minimum(np.arange(count), 8).astype(np.uint64))
        return Voters(images, lambda _: torch.nn.Flatten(), Ledger(Budget(1, 1e-5)), NoiseSource())

    weights = sum(own.numel() for own in PatchHead(4, 2).parameters())
    for size in (0.1, 1e30):
        query = SlopeVotes("", [torch.zeros(1, weights)], True, [1e-3], head=size * torch.randn(1, weights), features=4)
        assert 0 < (voters(14)._exact_sums(query) - voters(8)._exact_sums(query)).norm() <= 1 + 1e-9
    with pytest.raises(lw.UsageError, match="does not fit this task"):
        voters(8).answer("", SlopeVotes("", [torch.zeros(1, 9)], True, [1.0], features=4), GaussianEvent(9.0))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_comparison_trains_on_such_a_release_and_searches_it_for_copies():
    flags = {
        "generator": f"pool:{shapes.pictures('pool', 20, (26, 34))}",
        "rounds": 12,
        "attack_seconds": 1,
        "devices": 1,
    }
    outcome = lw.compare(
        "test_resnet", shapes.pictures("data", 120, (32, 32)), task="segmentation", arms=["pe_wgt"], epsilon=30,
        pretrained=str(weights_of("test_resnet", ".")), recipes={"pe_wgt": {"epochs": 3}}, fid_features="none",
        out="out", **flags,
    )  # fmt: skip
    (run,) = outcome["runs"]
    assert (run["dice"] > outcome["constant"]["dice"], run["leakage"]["release"] is not None) == (True, True)

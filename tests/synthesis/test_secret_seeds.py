"""Users' code that draws random numbers while it handles private images."""

import random
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from support import bars
from torch.utils.data import Dataset

from lightning_wgt import Notice, PEDataModule, Pool, UsageError, synthesize
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.queries import Votes
from lightning_wgt.synthesis.spaces.embedders import build_embedder

QUICK = {"votes": "counts", "rounds": 1}


class Flipped(Dataset):
    def __init__(self, images, coin=lambda: float(torch.rand(()))):
        self.images, self.coin, self.flips = images, coin, []

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        self.flips.append(self.coin() < 0.5)
        return image.flip(2) if self.flips[-1] else image, label


class Unseedable(Flipped):
    def __getitem__(self, index):
        image, label = self.images[index]
        return image * np.random.default_rng().random(), label


def pixels(release):
    return release.take(range(len(release))).numpy().tobytes()


def through_synthesize(source, **options):
    return synthesize(source, 1.0, **QUICK, images=8, **options)


def through_the_data_module(source, **options):
    return PEDataModule(source, 1.0, **QUICK, method={"images": 8}, **options).release


@pytest.mark.parametrize("draw", [through_synthesize, through_the_data_module])
def test_a_random_flip_ignores_the_global_seed_and_follows_an_insecure_one(draw):
    def flips(name, seed, **options):
        L.seed_everything(seed, verbose=False)
        release = draw(source := Flipped(bars()), cache_dir=name, **options)
        return source.flips, pixels(release)

    assert flips("a", 0)[0] != flips("b", 0)[0]
    assert flips("c", 0, insecure_seed=5) == flips("d", 1, insecure_seed=5)


@pytest.mark.parametrize("draw", [partial(through_synthesize, cache_dir="cache"), through_the_data_module])
def test_a_dataset_with_a_random_flip_spends_one_budget(draw):
    assert pixels(draw(Flipped(bars()))) == pixels(draw(Flipped(bars())))
    assert len(list(Path().rglob("run.json"))) == 1


def test_other_images_under_the_same_flip_are_refused():
    through_synthesize(Flipped(bars()), cache_dir="cache")
    with pytest.raises(UsageError, match="other images"):
        through_synthesize(Flipped(bars(seed=1)), cache_dir="cache")


@pytest.mark.parametrize("draw", [partial(through_synthesize, cache_dir="cache"), through_the_data_module])
def test_a_dataset_that_no_seed_repeats_gets_no_second_budget(draw):
    source = Unseedable(bars())
    with pytest.warns(Notice, match="no lasting identity"):
        draw(source)
    with pytest.raises(UsageError, match="no lasting identity"):
        draw(source)
    assert len(list(Path().rglob("run.json"))) == 1


def test_a_pool_with_a_random_flip_is_read_the_same_each_time():
    first, second = (through_synthesize(bars(), generator=Pool(Flipped(bars(seed=1))), cache_dir="cache") for _ in "ab")
    assert pixels(first) == pixels(second)


@pytest.mark.parametrize("coin", [lambda: random.random(), lambda: 1 - random.random()])
@pytest.mark.parametrize("pool_flips", [False, True])
def test_a_random_flip_does_not_hide_private_images_in_a_pool(coin, pool_flips):
    with pytest.raises(UsageError, match="of the private images"):
        through_synthesize(Flipped(bars(), coin), generator=Pool(Flipped(bars(), coin) if pool_flips else bars()))


def embedded(images, function, noise=None):
    embedder = build_embedder(function, images.image_shape, torch.device("cpu"))
    private = Voters(images, lambda _: embedder, Ledger(Budget(1, 1e-5), secure=False), noise or NoiseSource())
    return private._rows("embedder"), private


@pytest.mark.parametrize("source", ["torch", "numpy", "python", "its own"])
def test_an_embedder_s_draws_on_private_images_are_secret_and_leave_no_trace(source):
    def run(count, noise=None):
        L.seed_everything(0, verbose=False)
        own = np.random.default_rng(0)
        draw = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}
        draw = draw.get(source, lambda: own.random())
        rows, _ = embedded(bars((count, count)), lambda images: images.flatten(1) + 1e-4 * draw(), noise)
        return rows.tolist(), draw()

    assert run(5)[0] != run(5)[0]
    assert run(5)[1] == run(50)[1]
    assert run(5, NoiseSource(3)) == run(5, NoiseSource(3))


def test_no_private_image_can_change_another_s_embedding():
    def brightened_by_a_white_image(images):  # No trial on random images would find this.
        return images.flatten(1) + (images.flatten(1).min(dim=1).values == 1).any()

    images = bars()
    images._pixels[0] = 255
    rows, private = embedded(images, brightened_by_a_white_image)
    assert rows[1:].equal(images.take(range(1, 80)).flatten(1))
    query = Votes("embedder", [torch.stack([torch.zeros(144), torch.ones(144)])] * 2, False)
    assert private._exact_sums(query).tolist() == [39, 1, 40, 0]


def test_an_embedder_that_fails_on_a_batch_of_one_still_sees_one_image_at_a_time():
    seen = []

    def squeezing(images):
        seen.append(len(images.unique(dim=0)))
        return torch.nn.functional.normalize(images.mean(dim=3).squeeze(), dim=1)

    rows, _ = embedded(bars(), squeezing)
    assert seen[-80:] == [1] * 80
    torch.testing.assert_close(rows, squeezing(bars().take(range(80))))

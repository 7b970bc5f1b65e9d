"""A Dataset's random draws are secret, and its records can still be told again."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from support import Net, assert_all_refused, bars, on_ranks, trainer
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from lightning_wgt import ImageDataModule, Notice, read_images
from lightning_wgt.data.images import fingerprints_of

SOURCES = ["torch", "numpy", "python", "its own"]


class Noisy(Dataset):
    """The first pixel names the record, and the second is drawn at random."""

    def __init__(self, numbers=range(200), source="torch"):
        self.numbers, self.source, self.generator = list(numbers), source, np.random.default_rng(0)

    def __len__(self):
        return len(self.numbers)

    def draw(self):
        return {
            "torch": lambda: torch.rand(()).item(),
            "numpy": np.random.rand,
            "python": random.random,
            "its own": self.generator.random,
            "the system": random.SystemRandom().random,
        }[self.source]()

    def __getitem__(self, index):
        return torch.tensor([[[self.numbers[index] / 255, self.draw()]]]), self.numbers[index] % 2


def columns(images):
    numbers, draws = images.take(range(len(images))).flatten(1).T
    return (255 * numbers).round().long().tolist(), draws.tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_draws_ignore_a_known_seed_and_leave_the_generators_as_they_were(source):
    def read(count):
        L.seed_everything(0, verbose=False)
        images = read_images(dataset := Noisy(range(count), source))
        return columns(images)[1], dataset.draw()

    (first, after_first), (second, _), (_, after_more) = read(20), read(20), read(30)
    assert len({*first, *second}) == 40
    assert after_first == after_more


@pytest.mark.parametrize("source", SOURCES)
def test_a_record_s_fingerprint_depends_on_no_read_and_no_other_record(source):
    whole = fingerprints_of(read_images(Noisy(range(30), source))).tolist()
    assert len(set(whole)) == 30
    assert fingerprints_of(read_images(Noisy(range(29, 0, -1), source))).tolist() == whole[:0:-1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        read_images,
        lambda dataset: Subset(read_images(dataset), range(150)),
        lambda dataset: ConcatDataset([read_images(read_images(dataset), channels=1)]),
    ],
)
def test_hold_outs_are_the_same_at_each_read(wrap):
    first, second = (columns(ImageDataModule(wrap(Noisy())).private_images_for_audit("test")) for _ in range(2))
    assert first[0] == second[0]
    assert 15 < len(first[0]) < 60
    assert first[1] != second[1]


def test_a_dataset_that_draws_nothing_is_not_read_twice():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    images = bars((100, 100))
    dataset = Counting(images[index] for index in range(200))
    assert np.array_equal(fingerprints_of(read_images(dataset)), fingerprints_of(images))
    assert dataset.reads <= 216


def test_a_dataset_that_makes_its_images_up_is_still_split():
    with pytest.warns(Notice, match="no lasting identity"):
        assert 15 < len(ImageDataModule(Noisy([0, 1] * 100)).private_images_for_audit("test")) < 70


class Stream(IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        return (self.records[index] for index in torch.randperm(len(self.records)).tolist())


def test_a_shuffled_stream_has_one_order_and_a_randomly_changed_one_is_named():
    assert np.array_equal(*(fingerprints_of(read_images(Stream(bars()))) for _ in range(2)))
    with pytest.warns(Notice, match="no lasting identity"):
        first, second = (columns(read_images(Stream(Noisy())))[1] for _ in range(2))
    assert sorted(first) != sorted(second)


def places(rank, source):
    data = ImageDataModule(Noisy(source=source), partition="shuffled")
    trainer(strategy="ddp", devices=2, max_steps=1).fit(Net(nn.Sequential(nn.Flatten(), nn.Linear(2, 2))), data)
    return [
        columns(loader.dataset)[0]
        for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    ]


@pytest.mark.slow
def test_ranks_that_each_read_the_dataset_put_a_record_in_one_place():
    first, second = on_ranks(2, places, "torch")
    assert first[1:] == second[1:]
    assert sorted(first[0] + second[0] + first[1] + first[2]) == list(range(200))


@pytest.mark.slow
def test_ranks_that_cannot_agree_are_refused():
    assert_all_refused(on_ranks(2, places, "the system", may_fail=True), "would not agree", "train_transform")

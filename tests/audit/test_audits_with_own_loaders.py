"""The audits with the many ways in which users split, load and train."""

import csv
import threading
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import timm
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from support import Net, bars, loader, trainer
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
    random_split,
)

from lightning_wgt import Notice, UsageError, synthesize
from lightning_wgt.callbacks import FID, Leakage

PIXELS = torch.randint(256, (400, 1, 12, 12), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
LABELS = torch.randint(4, (400,), generator=torch.Generator().manual_seed(1))
HALVES = (range(200), range(200, 400))


def centred(pixels):
    return (pixels / 255 - 0.5) * 4


def halves(images=None):
    return [TensorDataset((centred(PIXELS) if images is None else images)[half], LABELS[half]) for half in HALVES]


class Memorising(Net):
    def __init__(self, network=None):
        layers = nn.Sequential(nn.Flatten(), nn.Linear(144, 128), nn.ReLU(), nn.Linear(128, 4))
        super().__init__(network or layers, lambda parameters: torch.optim.Adam(parameters, 0.01))

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0], batch[1].flatten()), batch_idx)

    def validation_step(self, batch, batch_idx):
        pass


class Hooked(L.LightningDataModule):
    test = None

    def setup(self, stage):
        self.test = halves(PIXELS)[1] if stage == "test" else None

    def train_dataloader(self):
        return loader(halves(PIXELS)[0], 100)

    def test_dataloader(self):
        return DataLoader(self.test)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return centred(batch[0]), batch[1]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.records = dataset

    def __iter__(self):
        return iter(self.records)


def from_pictures(records):
    pixels = torch.stack([torch.tensor(np.array(picture))[None] for picture, _ in records])
    return centred(pixels), torch.tensor([label for _, label in records])


def loaders(case):
    if case == "samplers":
        whole = TensorDataset(centred(PIXELS), LABELS)
        return [loader(whole, 100, sampler=SubsetRandomSampler(half)) for half in HALVES]
    if case == "pictures":
        pictures = [
            [(Image.fromarray(image[0].numpy()), int(label)) for image, label in half] for half in halves(PIXELS)
        ]
        return [loader(half, 100, collate_fn=from_pictures) for half in pictures]
    if case == "labels in arrays":
        return [loader([(image, np.array([label])) for image, label in half], 100) for half in halves()]
    if case == "batch hooks":
        return [Hooked()]
    return [loader(Stream(half) if case == "streams" else half, 100) for half in halves()]


def audited(module, *data, epochs=2, **options):
    leakage = Leakage(1, 0.2, max_images=1, **{"reference_models": 0, **options})
    trainer(max_epochs=epochs, callbacks=[leakage]).fit(module, *data)
    return leakage.results


@pytest.mark.slow
@pytest.mark.parametrize("case", ["samplers", "pictures", "labels in arrays", "batch hooks", "streams"])
def test_an_overfitted_model_is_caught_however_its_images_are_loaded(case):
    results = audited(Memorising(), *loaders(case), epochs=25)
    assert (results["membership"]["members"], results["inversion"]["batch_size"]) == (200, 100)
    assert results["membership"]["auc"] > 0.93


def test_fid_compares_the_two_sides_of_a_split_by_samplers():
    whole, fid = TensorDataset(PIXELS / 255, LABELS), FID(nn.AdaptiveAvgPool2d(2))
    data = [loader(whole, sampler=SubsetRandomSampler(part)) for part in (range(300), range(300, 400))]
    trainer(max_steps=1, callbacks=[fid]).fit(Memorising(), *data)
    assert (fid.result["synthetic_images"], fid.result["real_images"]) == (300, 100)


def test_a_split_that_cannot_be_seen_is_not_scored_as_no_leak():
    whole = TensorDataset(centred(PIXELS), LABELS)
    with pytest.warns(Notice, match="leaves out membership"):
        assert audited(Memorising(), *(loader(whole, 100, sampler=half) for half in HALVES))["membership"] is None


@pytest.mark.slow
def test_parts_of_a_release_are_not_taken_for_real_images():
    release = synthesize(bars(), 5.0, votes="counts", rounds=1, images=40)
    for parts in (random_split(release, [30, 10]), [release.subset(range(30)), release.subset(range(30, 40))]):
        with pytest.warns(Notice, match="leaves out membership"):
            assert audited(Memorising(), *map(loader, parts))["membership"] is None
        with pytest.raises(UsageError, match="no real images"):
            trainer(max_steps=1, callbacks=[FID(nn.AdaptiveAvgPool2d(2))]).fit(Memorising(), *map(loader, parts))


class Clearing(Memorising):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.optimizers().zero_grad()


MODULES = {
    "hard sigmoid": lambda: Memorising(
        nn.Sequential(nn.Flatten(), nn.Linear(144, 8), nn.Hardsigmoid(), nn.Linear(8, 4))
    ),
    "attention": lambda: Memorising(
        timm.create_model("vit_tiny_patch16_224", img_size=12, patch_size=6, in_chans=1, depth=1, num_classes=4)
    ),
    "lazy": lambda: Memorising(nn.Sequential(nn.Flatten(), nn.LazyLinear(4))),
    "cleared gradients": Clearing,
}


@pytest.mark.parametrize("name", MODULES)
def test_other_kinds_of_module_are_attacked(name):
    assert audited(MODULES[name](), *loaders("plain"))["inversion"]["gradient_cosine"] > 0.999


def test_an_attack_that_fails_is_left_out_and_costs_no_model():
    class ThroughNumPy(Memorising):
        def forward(self, images):
            return super().forward(torch.tensor(images.numpy()))

    with pytest.warns(Notice, match="leaves out gradient inversion, which failed"):
        results = audited(ThroughNumPy(), *loaders("plain"))
    assert (results["inversion"], results["membership"]["members"]) == (None, 200)


def test_held_out_images_of_another_form_are_refused_at_the_first_batch():
    module = Memorising()
    with pytest.raises(UsageError, match=r"shape \(1, 16, 16\)"):
        audited(module, *loaders("plain"), held_out=bars(side=16))
    assert module.trainer.global_step == 0


def normalising(records):
    images, labels = default_collate(records)
    return centred(255 * images), labels


def test_a_collate_function_reaches_held_out_images_and_not_fid():
    members, the_same = (halves(PIXELS / 255)[0] for _ in range(2))
    results = audited(Memorising(), loader(members, 200, collate_fn=normalising), held_out=the_same)
    assert results["membership"]["auc"] == pytest.approx(0.5, abs=0.001)
    fid = FID(nn.AdaptiveAvgPool2d(2), real=members)
    trainer(max_steps=1, callbacks=[fid]).fit(Memorising(), loader(members, collate_fn=normalising))
    assert fid.result["value"] == pytest.approx(0, abs=1e-4)
    with pytest.warns(Notice, match="one data set"):
        trainer(max_steps=1, callbacks=[FID(nn.AdaptiveAvgPool2d(2))]).fit(Memorising(), *[loader(members)] * 2)


def test_a_hook_that_learns_is_shown_no_real_image_of_the_audit():
    class Counting(Memorising):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.seen += len(batch[0])
            return batch

    module = Counting()
    module.register_buffer("seen", torch.zeros(()))
    assert audited(module, loaders("plain")[0], held_out=halves()[1])["membership"]["members"] == 200
    assert module.seen == 2 * 200


@pytest.mark.slow
def test_a_forward_through_a_closure_is_attacked_and_learns_nothing_of_the_audit():
    class Closed(Memorising):
        def __init__(self):
            super().__init__(nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(144, 4)))
            sizes = self.sizes = []
            self.run = lambda images: sizes.append(len(images)) or self.network(images)

        def forward(self, images):
            return self.run(images)

    module, leakage = Closed(), Leakage(1, 4, max_images=1, reference_models=2)
    trainer(max_epochs=2, callbacks=[leakage]).fit(module, *loaders("plain"))
    assert leakage.results["inversion"]["gradient_cosine"] > 0.999
    assert leakage.results["membership"]["likelihood_ratio"]["reference_models"] == 2
    assert (sum(module.sizes), module.network[0].num_batches_tracked) == (2 * 200, len(module.sizes))


@pytest.mark.slow
def test_a_data_module_s_hook_learns_and_logs_nothing_of_the_audit():
    class Counting(Hooked):
        def __init__(self):
            super().__init__()
            self.state, self.uncopyable = {"seen": torch.zeros(())}, threading.Lock()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            with self.uncopyable:
                self.state["seen"] += len(batch[0])
            self.trainer.logger.log_metrics({"records": len(batch[0])})
            return super().on_after_batch_transfer(batch, dataloader_idx)

    data, leakage = Counting(), Leakage(1, 0.2, max_images=1, reference_models=0)
    trainer(max_epochs=2, callbacks=[leakage], logger=CSVLogger("logs")).fit(Memorising(), data)
    assert leakage.results["membership"]["members"] == 200
    logged = csv.DictReader(next(Path("logs").rglob("metrics.csv")).read_text().splitlines())
    assert data.state["seen"] == sum(float(row["records"] or 0) for row in logged) == 2 * 200


@pytest.mark.parametrize(
    ("indices", "members"), [(list(range(50)), 50), ([[0, 1], [2]], 200), ([[0], [1]], 200), ({0: [0], 1: [1]}, 200)]
)
def test_a_sampler_s_indices_count_only_if_they_list_records(indices, members):
    class Own(list):
        pass

    sampler, (train, test) = Own(range(50)), halves()
    sampler.indices = indices
    assert audited(Memorising(), loader(train, sampler=sampler), held_out=test)["membership"]["members"] == members


def test_fid_takes_images_that_only_the_collate_function_brings_to_one_size():
    records, fid = [(torch.rand(1, 12, 12 + n % 3), 0) for n in range(20)], FID(nn.AdaptiveAvgPool2d(2), real=bars())
    cropped = loader(records, collate_fn=lambda some: default_collate([(x[..., :12], y) for x, y in some]))
    trainer(max_steps=1, callbacks=[fid]).fit(Memorising(), cropped)
    assert fid.result["synthetic_images"] == 20

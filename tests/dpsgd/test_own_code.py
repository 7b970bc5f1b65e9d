"""A user's own module, transforms and data module, with each part of the package by itself."""

import csv
import os
from pathlib import Path

import lightning as L
import pytest
import timm
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from support import accuracy, bars, on_ranks, trainer, write_folders
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Accuracy
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import lightning_wgt as lw
from lightning_wgt.callbacks import DPSGD, FID, Leakage
from lightning_wgt.models import Classifier

pytestmark = pytest.mark.slow


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(400, 2))
        self.accuracy = Accuracy("multiclass", num_classes=2)

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        self.logits = self(batch[0])
        self.log("train_accuracy", self.accuracy(self.logits, batch[1]))
        return {"loss": nn.functional.cross_entropy(self.logits, batch[1])}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


class Scans(L.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def setup(self, stage):
        plain = [v2.Grayscale(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        self.train = ImageFolder(self.root / "train", v2.Compose([v2.RandomHorizontalFlip(), *plain]))
        self.val = ImageFolder(self.root / "val", v2.Compose(plain))

    def train_dataloader(self):
        return DataLoader(self.train, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    write_folders(folder / "train", bars((150, 150)))
    write_folders(folder / "val", bars(seed=1))
    return folder


def fit(data, **options):
    model = Model()
    trainer(max_epochs=3, **options).fit(model, data)
    return accuracy(model, bars(seed=2))


def fit_by_tracking(rank, root):
    return fit(Scans(root), strategy="wgt", devices=2)


def test_wgt(root):
    assert min(on_ranks(2, fit_by_tracking, root)) > 0.9


def test_dpsgd(root):
    assert fit(Scans(root), callbacks=[DPSGD(8.0)]) > 0.9


def test_synthetic_images_from_the_user_s_data_set_with_the_user_s_transform(root):
    private = ImageFolder(root / "train", v2.Grayscale())
    assert fit(lw.PEDataModule(private, 8.0, train_transform=v2.RandomHorizontalFlip())) > 0.9


def test_audits_log_scalars_and_pictures_to_tensorboard_and_csv(root):
    loggers = [TensorBoardLogger("board"), CSVLogger("table")]
    assert fit(Scans(root), callbacks=[FID(nn.AdaptiveAvgPool2d(2)), Leakage(3, 2)], logger=loggers) > 0.9
    tags = EventAccumulator(loggers[0].log_dir).Reload().Tags()
    with Path(loggers[1].log_dir, "metrics.csv").open() as file:
        columns = next(csv.reader(file))
    for name in ("fid/adaptiveavgpool2d", "leakage/inversion/dlg/psnr", "leakage/membership/likelihood_ratio/auc"):
        assert name in tags["scalars"]
        assert name in columns
    assert sorted(tags["images"]) == [
        "PRIVATE/dlg",
        "PRIVATE/real_above_training",
        "PRIVATE/scale_free",
        "PRIVATE/soft_dlg",
    ]


def without_internet(rank, root, folder):
    def refuse(*args, **kwargs):
        os._exit(1)  # An exception could be caught and passed over.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.socket.connect", refuse)
        patch.setattr("socket.getaddrinfo", refuse)
        fid = FID("test_resnet", folder / "model.safetensors", images=50, rounds=False)
        data = lw.PEDataModule(
            root,
            8.0,
            cache_dir=folder / "cache",
            votes="counts",
            rounds=1,
            embedder=str(folder),
            method={"population": 4, "images": 60},
        )
        fit(data, callbacks=[fid])
    return fid.result


def test_local_weights_need_no_network(root, tmp_path):
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    (result,) = on_ranks(1, without_internet, root, tmp_path)
    assert (result["features"], result["value"] > 0) == ("test_resnet", True)


def test_a_classifier_s_checkpoint_knows_its_classes_and_its_shape(tmp_path):
    images, fitting = bars((20, 20, 20)), trainer(max_epochs=8)
    fitting.fit(Classifier(), lw.ImageDataModule(images, 8))
    fitting.save_checkpoint(path := tmp_path / "model.ckpt")
    fewer = write_folders(tmp_path / "fewer", images.subset(images.labels > 0))
    with pytest.raises(lw.UsageError, match="same classes="):
        trainer().test(Classifier.load_from_checkpoint(path), lw.ImageDataModule(fewer))
    with pytest.raises(lw.UsageError, match="same classes="):
        trainer().test(Classifier(), lw.ImageDataModule(fewer), ckpt_path=path)
    for data in (lw.ImageDataModule(fewer, classes=images.classes), DataLoader(images, 60)):
        assert trainer().test(Classifier(), data, ckpt_path=path, verbose=False)[0]["test_accuracy"] == 1

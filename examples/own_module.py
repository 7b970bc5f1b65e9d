"""A timm model on dict batches. Only the last lines know of lightning-wgt.

python own_module.py scans/ runs/own     # scans/ has the folders train/ and test/, with a folder for each class
"""

import sys
from pathlib import Path
from typing import Any

import lightning as L
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder


class Net(L.LightningModule):
    def __init__(self, name: str = "resnet10t", classes: int = 2, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = timm.create_model(name, num_classes=classes, norm_layer="groupnorm1")

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.model(batch["image"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"])


class Scans(ImageFolder):
    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(zip(("image", "label"), super().__getitem__(index), strict=True))


class Data(L.LightningDataModule):
    def __init__(self, folder: str, size: int = 32, batch_size: int = 64) -> None:
        super().__init__()
        self.folder, self.batch_size = Path(folder), batch_size
        self.steps = [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize([0.5], [0.25])]

    def train_dataloader(self) -> DataLoader[Any]:
        augmented = transforms.Compose([transforms.RandomHorizontalFlip(), *self.steps])
        return DataLoader(Scans(self.folder / "train", augmented), self.batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(Scans(self.folder / "test", transforms.Compose(self.steps)), self.batch_size)


if __name__ == "__main__":
    import lightning_wgt as lw

    scans, out = sys.argv[1:]
    results = lw.compare(Net, Data(scans), epsilon=8, out=out, trainer={"max_epochs": 8})
    for run in results["runs"]:
        print(f"{run['arm']}: {run['balanced_accuracy']:.0%}")

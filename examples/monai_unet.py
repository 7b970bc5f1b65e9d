"""A MONAI U-Net on a Decathlon folder, trained with DP-SGD and published. The module knows nothing of privacy."""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import torch
from monai import data, losses, transforms
from monai.networks.nets import UNet

import lightning_wgt as lw
from lightning_wgt.callbacks import DPSGD


class Net(L.LightningModule):
    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        self.unet = UNet(3, 1, classes, channels=(8, 8, 16), strides=(2, 2), num_res_units=0)
        self.loss = losses.DiceCELoss(to_onehot_y=True, softmax=True)

    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        return self.unet(volumes)

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.loss(self(batch["image"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.02)


class Data(L.LightningDataModule):
    def __init__(self, folder: str, side: int = 32, batch_size: int = 32) -> None:
        super().__init__()
        self.folder, self.side, self.batch_size = Path(folder), side, batch_size

    def train_dataloader(self) -> data.DataLoader:
        files = sorted(self.folder.glob("imagesTr/[!.]*.nii*"))
        cases = [{"image": file, "label": self.folder / "labelsTr" / file.name} for file in files]
        both = ["image", "label"]
        steps = [
            transforms.LoadImaged(both, ensure_channel_first=True),
            transforms.Orientationd(both, "RAS"),
            transforms.ScaleIntensityd("image"),
            transforms.Resized(both, [self.side] * 3, mode=["trilinear", "nearest-exact"]),
        ]
        volumes = data.CacheDataset(cases, transforms.Compose(steps), progress=False)
        return data.ThreadDataLoader(volumes, batch_size=self.batch_size, shuffle=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="it holds imagesTr and labelsTr")
    parser.add_argument("--epochs", type=int, default=20)
    flags = parser.parse_args()
    trainer = L.Trainer(max_epochs=flags.epochs, callbacks=[DPSGD(epsilon=8)])
    trainer.fit(Net(), Data(flags.folder))
    lw.publish(trainer, "published")

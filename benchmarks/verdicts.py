"""How often the verdict on membership is wrong, over seeded runs with a shifted test split or an overfitted model."""

import argparse
import copy
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn

from lightning_wgt import ImageDataModule, console, read_images
from lightning_wgt.audit.membership_audit import train_reference
from lightning_wgt.audit.verdicts import has_shifted_test_images
from lightning_wgt.callbacks import Leakage
from lightning_wgt.data.images import ImageSet

CASES = {
    "no leak, shifted test split": (False, True, False),
    "no leak, shifted test split as held_out=": (False, True, True),
    "overfitted, shifted test split": (True, True, False),
    "overfitted, unshifted test split as held_out=": (True, False, True),
}
"""Whether the model is overfitted, whether the test images are shifted, and whether they are the only outsiders."""


class Module(L.LightningModule):
    def __init__(self, network: nn.Module, rate: float) -> None:
        super().__init__()
        self.network, self.rate = network, rate

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.rate)


def audit(digits: ImageSet, case: str, seed: int) -> dict[str, Any]:
    """A model without a leak has learnt from other images of the same kind, and learns nothing from the members."""
    is_overfitted, is_shifted, as_held_out = CASES[case]
    L.seed_everything(seed, verbose=False)
    order = np.random.default_rng(seed).permutation(len(digits))
    images, labels = nn.functional.avg_pool2d(digits.take(order[:3000]), 2), torch.tensor(digits.labels[order[:3000]])
    if is_overfitted:  # Some wrong labels give the model something to memorise, as the hard cases among scans do.
        labels = torch.where(torch.rand(3000) < 0.3, torch.randint(10, (3000,)), labels)
    train, test = images[:1000], images[1000:1500]
    if is_shifted:  # Another scanner, with less contrast and more noise. Its strength varies with the seed.
        strength = (seed % 10 + 1) / 20
        test = ((1 - strength) * test + strength / 4 * torch.rand_like(test)).clamp(0, 1)
    network = nn.Sequential(nn.Flatten(), nn.Linear(196, 256), nn.ReLU(), nn.Linear(256, 10))
    if not is_overfitted:
        train_reference(network, (images[1500:], labels[1500:]), 10, 60)
    with tempfile.TemporaryDirectory() as folder:
        arrays = {"train_labels": labels[:1000], "test_labels": labels[1000:1500]}
        np.savez(Path(folder, "scans.npz"), train_images=train, test_images=test, **arrays)
        data = ImageDataModule(Path(folder, "scans.npz"), 100)
        held_out = data.private_images_for_audit("test") if as_held_out else None
        leakage = Leakage(seconds=2, max_images=1, held_out=held_out)
        options: dict[str, Any] = {"max_epochs": 60 if is_overfitted else 1, "limit_val_batches": 0}
        trainer = L.Trainer(accelerator="cpu", devices=1, callbacks=[leakage], barebones=True, **options)
        trainer.fit(Module(copy.deepcopy(network), 0.01 if is_overfitted else 0.0), data)
    return leakage.results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs, digits = parser.parse_args().runs, read_images("embedded:digits")
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    for case in CASES:
        found = [audit(digits, case, seed) for seed in range(runs)]
        verdicts = Counter(one["membership"]["verdict"] for one in found)
        auc, shifts = fmean(one["membership"]["auc"] for one in found), sum(map(has_shifted_test_images, found))
        print(f"{case}: mean AUC {auc:.2f}, a shift named {shifts} times, {dict(verdicts)}", flush=True)


if __name__ == "__main__":
    main()

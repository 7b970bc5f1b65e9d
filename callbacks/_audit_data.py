"""Where the audits find real images, with our data modules or a user's own."""

from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_wgt._randomness import seeded
from lightning_wgt.data.datasets import image_and_label
from lightning_wgt.data.images import ImageSet, sites_of
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.release import Release


def training_dataset(trainer: L.Trainer) -> Any:
    return getattr(trainer.train_dataloader, "dataset", None)


def synthetic_images(trainer: L.Trainer) -> Release | None:
    """The release that is being trained on, if any."""
    found = getattr(trainer.datamodule, "release", None) or training_dataset(trainer)  # type: ignore[attr-defined]
    return found if isinstance(found, Release) else None


def real_images(trainer: L.Trainer, split: str) -> Any:
    """A `Dataset` of the real `"train"` or `"test"` images at this site, or None."""
    module = trainer.datamodule  # type: ignore[attr-defined]
    if hasattr(module, "private_images_for_audit"):
        try:
            return _of_the_same_sites(module.private_images_for_audit(split), module.private_images_for_audit("train"))
        except UsageError:  # No test images, or a rank that has the release but not its source.
            return None
    if split == "train":
        return None if synthetic_images(trainer) else training_dataset(trainer)
    if module is not None and is_overridden("test_dataloader", module):
        with seeded(0):
            try:
                return getattr(module.test_dataloader(), "dataset", None)
            except AttributeError:  # Only if need be: a second setup may split the data anew.
                module.setup("test")
                return getattr(module.test_dataloader(), "dataset", None)
    return getattr(trainer.val_dataloaders, "dataset", None)


def _of_the_same_sites(images: ImageSet, trained_on: ImageSet) -> ImageSet:
    """Another site's scanner would pass for a leak."""
    own, wanted = sites_of(images), sites_of(trained_on)
    same = None if own is None or wanted is None else np.isin(own, wanted)
    return images.subset(same) if same is not None and same.sum() > 1 else images


def sample(dataset: Any, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Up to `count` images and labels, the same each time."""
    if isinstance(dataset, ImageSet):
        return dataset.some(count)
    chosen = np.random.default_rng(0).permutation(len(dataset))[:count]
    with seeded(0):
        pairs = [image_and_label(dataset[int(index)]) for index in chosen]
    return torch.stack([torch.as_tensor(image) for image, _ in pairs]), torch.tensor([int(label) for _, label in pairs])

"""The images of a comparison, and the data module that serves them to one arm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_wgt.comparison.recipes import has_a_short_end
from lightning_wgt.data.datamodule import ImageDataModule
from lightning_wgt.data.families import held_out_families
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.own_data import OwnData
from lightning_wgt.data.records import mask_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.peers.sites import Sites
from lightning_wgt.synthesis.release.release import Release

_SYNTHETIC_VALIDATION = 0.05


class Images(NamedTuple):
    """All that an arm may train on. Every arm gets the same splits, and so is tested on the same images."""

    splits: Splits
    partition: str = "shuffled"
    """How the training images are dealt out to sites."""
    sites: Sites | None = None
    """In a process that stands for one site of a roster. `splits` then holds that site's part."""
    release: Release | None = None
    networks: Sequence[str] = ()
    """Those that made the release."""
    own_data: OwnData | None = None
    is_for_own_module: bool = False
    validates: bool = False


class ArmData(ImageDataModule):
    """Serves a release if there is one, and otherwise the real training images.

    A user's own module gets the records of their own data module. A `Classifier` gets those as pairs in [0, 1].
    """

    def __init__(self, images: Images, partition: str | None = None) -> None:
        self._makes_pairs = images.own_data is not None and not images.is_for_own_module
        super().__init__(images.splits.train, partition=partition, as_item=self._pair if self._makes_pairs else None)
        self.release, self.public_networks, self._images = images.release, images.networks, images
        self._serve_like(images.own_data, with_hooks=not self._makes_pairs)
        self._training, self._validation = images.splits.train, images.splits.val
        if (release := images.release) is not None:
            is_val = held_out_families(release, _SYNTHETIC_VALIDATION * images.validates)
            self._training, self._validation = release.subset(~is_val), release.subset(is_val)

    def real_splits(self) -> Splits:
        return self._images.splits

    def training_images(self) -> ImageSet:
        return self._training

    def batch_of(self, records: list[Any]) -> Any:
        return default_collate(records) if self._makes_pairs else super().batch_of(records)

    def _validation_images(self) -> ImageSet:
        return self._validation

    def _require_ranks_to_agree(self, images: ImageSet) -> None:
        """They were all handed the same images."""

    def _drops_the_last_batch(self, length: int) -> bool:
        is_alone = length > self.batch_size and length % self.batch_size == 1
        is_short = is_alone if self._images.is_for_own_module else has_a_short_end(length, self.batch_size)
        return is_short or super()._drops_the_last_batch(length)

    def _loader(self, dataset: Dataset[Any], like: Any = None, **order: Any) -> DataLoader[Any]:
        loader = super()._loader(dataset, like, **order)
        loader.collate_fn = default_collate if self._makes_pairs else loader.collate_fn
        return loader

    def _pair(self, image: Any, label: Any) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.own_data is not None
        labels, task = torch.as_tensor(label).flatten(), self.training_images().task
        if task.has_masks:
            image = self.own_data.form.unit_image((image, label))
            return image, mask_of(label, image.ndim).long()
        image = self.own_data.form.unit_image((image, label), self.image_shape)
        return image, labels.float() if self.multilabel else task.as_targets(labels[:1])[0]

"""`ImageDataModule`: the real images of a private source, as Lightning's loaders."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_wgt.data.images import ImageSet, Shape, is_repeatable, probabilities_of, sites_of
from lightning_wgt.data.options import ColumnNames, ReadOptions
from lightning_wgt.data.partition import SiteSampler, check_partition, split_across_sites
from lightning_wgt.data.readers.random_datasets import UNREPEATABLE
from lightning_wgt.data.reading import PatientNames, Source
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError, check_fraction, require_count

Transform = Callable[[torch.Tensor], torch.Tensor]
AsItem = Callable[[torch.Tensor, Any], Any]


class _Transformed(Dataset[Any]):
    def __init__(
        self, images: ImageSet, transform: Transform | None, as_item: AsItem | None, labels: torch.Tensor | None = None
    ) -> None:
        self.dataset = images
        self._transform, self._as_item, self._labels = transform, as_item, labels

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        image, label = self.dataset[index]
        image = image if self._transform is None else self._transform(image)
        label = label if self._labels is None else self._labels[index]
        return (image, label) if self._as_item is None else self._as_item(image, label)


class ImageDataModule(L.LightningDataModule):
    """Real images for training, validation and test.

    Args:
        source: Anything that `read_images` reads. `size` to `pixel_cache` are its options.
        batch_size: Images in a batch on each rank.
        val_fraction: The share held out for validation if the source has no such split.
        test_fraction: The share held out for testing if the source has no such split.
        partition: Assign the training images to the ranks as if they were sites: `"shuffled"`, `"sorted"` by label,
            `"dirichlet"`, or by the source's `"site"` column. By default Lightning shards them anew in each epoch.
        alpha: The Dirichlet concentration. Smaller is more uneven.
        train_transform: Applied to each training image, for augmentation.
        num_workers: As in `DataLoader`.
        eval_transform: Applied to each image for validation, test and prediction.
        as_item: Makes a batch item of an image and its label, for a module that takes other batches than pairs.
        soft_labels: For a release: a training label is a vector with the probability of each class. Validation and
            test labels stay as they are.
    """

    _soft_labels = False

    def __init__(
        self,
        source: Source,
        batch_size: int = 64,
        *,
        size: int | Sequence[int] | None = None,
        channels: int | None = None,
        classes: Sequence[str | int] | None = None,
        intensity_range: Sequence[float] | None = None,
        columns: ColumnNames | None = None,
        image_root: str | os.PathLike[str] | None = None,
        multilabel: bool = False,
        uncertain: str | None = None,
        patients: str | Literal[False] | None = None,
        drop_overlaps: bool = False,
        pixel_cache: bool | str | os.PathLike[str] | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        partition: str | None = None,
        alpha: float = 0.5,
        train_transform: Transform | None = None,
        num_workers: int = 0,
        eval_transform: Transform | None = None,
        as_item: AsItem | None = None,
        soft_labels: bool = False,
    ) -> None:
        super().__init__()
        require_count("batch_size", batch_size)
        require_count("num_workers", num_workers, minimum=0)
        check_fraction("val_fraction", val_fraction)
        check_fraction("test_fraction", test_fraction)
        check_partition(partition or "shuffled", alpha)
        self.batch_size = batch_size
        self._source = source
        self._options = ReadOptions.among(locals())
        self._fractions = (val_fraction, test_fraction)
        self._partition = partition
        self._alpha = alpha
        self._train_transform, self._eval_transform, self._as_item = train_transform, eval_transform, as_item
        self._num_workers, self._soft_labels = num_workers, soft_labels
        self._groups: PatientNames | None = None
        self._insecure_seed: int | None = None
        self._splits: Splits | None = None

    @property
    def classes(self) -> list[str]:
        return self.training_images().classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def multilabel(self) -> bool:
        return self.training_images().multilabel

    @property
    def image_shape(self) -> Shape:
        return self.training_images().image_shape

    def setup(self, stage: str | None = None) -> None:
        self.training_images()

    def train_dataloader(self) -> DataLoader[Any]:
        images = self.training_images()
        self._require_ranks_to_agree(images)
        sites, rank = self._sites(images)
        dataset = self._items(sites[rank], self._train_transform)
        if self._soft_labels:
            labels = torch.tensor(probabilities_of(sites[rank]))
            dataset = _Transformed(sites[rank], self._train_transform, self._as_item, labels)
        if len(sites) == 1:
            return self._loader(dataset, shuffle=True)
        return self._loader(dataset, sampler=SiteSampler(dataset, max(map(len, sites)), torch.initial_seed() % 2**32))

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        images = self._validation_images()
        return self._loader(self.as_evaluated(images)) if len(images) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.as_evaluated(self.private_images_for_audit("test")))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def private_images_for_audit(self, split: str) -> ImageSet:
        """This site's real `"train"` or `"test"` images. Whatever is computed from them is outside any ε."""
        if split not in ("train", "test"):
            raise UsageError(f"split must be 'train' or 'test', not {split!r}.")
        if split == "train":
            sites, rank = self._sites(self.real_splits().train)
            return sites[rank]
        if not len(self.real_splits().test):
            raise UsageError("There are no test images. Add a test split to the source, or raise test_fraction.")
        return self.real_splits().test

    def outsider_images(self) -> ImageSet | None:
        is_as_read = all(
            getattr(type(self), name) is getattr(ImageDataModule, name)
            for name in ("train_dataloader", "private_images_for_audit")
        )
        if not is_as_read or (images := self.real_splits().outsiders) is None:  # A subclass may train on any images.
            return None
        if self._partition in ("sorted", "dirichlet") and self.trainer:  # A site then has a mix of classes of its own.
            sites = split_across_sites(images, self.trainer.world_size, self._partition, self._alpha)
            images = sites[self.trainer.global_rank]
        if (own := sites_of(images)) is not None:
            images = images.subset(np.isin(own, sites_of(self.private_images_for_audit("train"))))  # type: ignore[arg-type]
        return images

    def has_own_test_split(self) -> bool:
        return not self.real_splits().test_is_held_out

    def as_evaluated(self, images: ImageSet) -> Dataset[Any]:
        return self._items(images, self._eval_transform)

    def real_splits(self) -> Splits:
        if self._splits is None:
            splits = Splits.read(self._source, self._options, *self._fractions, self._groups, self._insecure_seed)
            self._splits = splits.without_overlaps() if self._options.drop_overlaps else splits
        return self._splits

    def training_images(self) -> ImageSet:
        return self.real_splits().train

    def _validation_images(self) -> ImageSet:
        return self.real_splits().val

    def _require_ranks_to_agree(self, images: ImageSet) -> None:
        """Each rank reads the source and places its records by itself, so a record must look the same to all."""
        places_records = self._partition is not None or any(self._fractions)
        if places_records and self.trainer is not None and self.trainer.world_size > 1 and not is_repeatable(images):
            raise UsageError(
                f"The ranks would not agree on which records are held out or at which site. {UNREPEATABLE}"
            )

    def _sites(self, images: ImageSet) -> tuple[list[ImageSet], int]:
        if self._partition is None or self.trainer is None:
            return [images], 0
        sites = split_across_sites(images, self.trainer.world_size, self._partition, self._alpha)
        if not all(map(len, sites)):
            raise UsageError(
                f"partition={self._partition!r} leaves a site with no images. Use fewer ranks, or raise alpha."
            )
        return sites, self.trainer.global_rank

    def _items(self, images: ImageSet, transform: Transform | None) -> Dataset[Any]:
        return images if transform is None and self._as_item is None else _Transformed(images, transform, self._as_item)

    def _loader(self, dataset: Dataset[Any], **order: Any) -> DataLoader[Any]:
        # Lightning rebuilds a loader for prediction, which fails if the batch size was not given by name.
        workers: Any = {"num_workers": self._num_workers, "persistent_workers": self._num_workers > 0}
        return DataLoader(dataset, batch_size=self.batch_size, **workers, **order)

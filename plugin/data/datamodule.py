"""`ImageDataModule`: the real images of a private source, as Lightning's loaders."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler, default_collate

from lightning_wgt.data.images import (
    ImageSet,
    Shape,
    annotations_of,
    is_repeatable,
    places_of,
    probabilities_of,
    sites_of,
)
from lightning_wgt.data.options import ColumnNames, ReadOptions
from lightning_wgt.data.own_data import OwnData, is_ready_for_a_module
from lightning_wgt.data.partition import SiteSampler, check_partition, split_across_sites
from lightning_wgt.data.patches import patch_of, random_patch
from lightning_wgt.data.readers.own_records import OwnLoader
from lightning_wgt.data.readers.random_datasets import UNREPEATABLE
from lightning_wgt.data.reading import PatientNames, Source
from lightning_wgt.data.records import RecordForm, Scale, blank, first_of, image_and_label, places_in, with_fields
from lightning_wgt.data.release_files import MANIFEST
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError, check_fraction, require_count
from lightning_wgt.randomness import seeded
from lightning_wgt.user_objects import copy_of
from lightning_wgt.weights import EndOfAFit, checksum_of_weights, forget_earlier_batches, note_the_end, was_trained

Transform = Callable[[torch.Tensor], torch.Tensor]
AsItem = Callable[[torch.Tensor, Any], Any]
_BATCH_SIZE, _PIXELS_EVALUATED = 64, 2**20


BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
EARLIER_TRAINING = "earlier training"


class _Transformed(Dataset[Any]):
    """`records` are a user's own, if `images` were read from those. A `form` makes other images look like them."""

    def __init__(
        self,
        images: ImageSet,
        transform: Transform | None,
        as_item: AsItem | None,
        labels: torch.Tensor | None = None,
        form: RecordForm | None = None,
        records: Dataset[Any] | None = None,
        patch: Sequence[int] | None = None,
    ) -> None:
        self.dataset, self._patch = images, patch
        self._transform, self._as_item, self._labels = transform, as_item, labels
        self._form, self._records = form, None if places_of(images) is None else records

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if self._records is not None:
            record = self._records[int(places_of(self.dataset)[index])]  # type: ignore[index]
        else:
            image, label = self.dataset[index]
            label = label if self._labels is None else self._labels[index]
            image, label = (image, label) if self._patch is None else random_patch(image, label, self._patch)
            record = (image, label) if self._form is None else self._form.record(image, label)
        if self._transform is not None and self.dataset.task.has_masks:
            record = with_fields(
                record,
                dict(zip(places_in(record), _with_its_mask(self._transform, *image_and_label(record)), strict=True)),
            )
        elif self._transform is not None:
            record = with_fields(record, {(place := places_in(record)[0]): self._transform(record[place])})
        return record if self._as_item is None else self._as_item(*image_and_label(first_of(record)))


def _with_its_mask(transform: Any, image: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A flip of the image alone would leave the mask in the wrong place. torchvision's v2 transforms move both."""
    from torchvision import tv_tensors

    try:
        image, mask = transform(image, tv_tensors.Mask(mask))
    except TypeError as error:
        raise UsageError(
            f"For segmentation, a transform takes the image and its mask, and gives both. Yours failed with {error!r}."
        ) from error
    return image, mask.as_subclass(torch.Tensor)


def loaders_of(module: Any, trainer: Any = None) -> tuple[dict[str, Any], Any]:
    """The loaders of a user's data module, and the copy of it that was set up for them.

    A random split within `setup` must be the same in every process and every run, so it has a fixed seed.
    """
    module, loaders = copy.copy(module), {}
    module.trainer = trainer
    splits = [split for split in ("train", "val", "test") if is_overridden(f"{split}_dataloader", module)]
    if "train" not in splits:
        raise UsageError(f"The data module {type(module).__name__} has no train_dataloader. Give it one.")
    try:
        if trainer is None:
            module.prepare_data()
        for split in splits:
            with seeded(0):
                if split != "val":
                    module.setup("fit" if split == "train" else "test")
                loaders[split] = getattr(module, f"{split}_dataloader")()
    except Exception as error:
        raise UsageError(f"The data module {type(module).__name__} failed to give its loaders: {error!r}.") from error
    loaders = {
        split: own[0] if isinstance(own, list | tuple) and len(own) == 1 else own for split, own in loaders.items()
    }
    return {split: own for split, own in loaders.items() if split == "train" or own not in (None, [], ())}, module


class ImageDataModule(L.LightningDataModule):
    """Real images for training, validation and test.

    Args:
        source: Anything that `read_images` reads. Or your own `LightningDataModule`, whose records, collation and batch
            hooks are then used.
        batch_size: Images in a batch on each rank. A data module of your own keeps its own, unless you change this.
        val_fraction: The share of the remaining images that is held out for validation if the source has no such split.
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
        task: As in `read_images`. With masks, a transform takes the image and its mask, and gives both. An image of
            over a million pixels is then trained on in patches, with one from each image in an epoch.

    Attributes:
        batch_size: The images in a batch on each rank.

    The other arguments are those of `read_images`.

    A record goes to a hold-out or a site by a hash of its own pixels or patient, so that adding one record moves no
    other. For the same reason, one record must not switch a hold-out off. A source's own split of one or two units is
    therefore joined by a hold-out, and one of exactly three is refused unless its fraction is 0. On under 40 training
    records, these sizes are smaller.
    """

    _soft_labels = _is_own_data_known = _keeps_a_dataset_s_form = False
    _has_learnt_elsewhere = _knows_the_checkpoint = False
    _own: OwnData | None = None
    _own_module: Any = None
    end_of_the_fit: EndOfAFit | None = None
    """Of a fit on a release, so that `publish` can tell whether the weights are still those."""

    def __init__(
        self,
        source: Source | L.LightningDataModule,
        batch_size: int = _BATCH_SIZE,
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
        task: str | None = None,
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
        if isinstance(source, L.LightningDataModule):
            self.prepare_data = source.prepare_data  # type: ignore[method-assign]
        if annotations_of(source) or (isinstance(source, str | os.PathLike) and os.path.isfile(Path(source, MANIFEST))):  # noqa: PTH113
            self.end_of_the_fit = EndOfAFit()

    def __getattr__(self, name: str) -> Any:
        """A module may ask `trainer.datamodule` for what the user's own data module holds."""
        if name.startswith("_") or self._own_module is None or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self._own_module, name)

    @property
    def source(self) -> Any:
        return self._source

    @property
    def own_data(self) -> OwnData | None:
        """If the module is to get records in the form of the source's own."""
        if not self._is_own_data_known:
            if isinstance(self._source, L.LightningDataModule):
                loaders, module = loaders_of(self._source, self.trainer)
                self._serve_like(OwnData(loaders, self._options, self._groups, module))
                if self.batch_size == _BATCH_SIZE:
                    self.batch_size = loaders["train"].batch_sampler.batch_size
            elif self._keeps_a_dataset_s_form and is_ready_for_a_module(self._source):
                self._serve_like(OwnData({"train": DataLoader(self._source)}, self._options, self._groups))  # type: ignore[arg-type]
            self._is_own_data_known = True
        return self._own

    def _serve_like(self, own: OwnData | None, *, with_hooks: bool = True) -> None:
        """Lightning prefers a data module's batch hook to the module's, so only those that the user has are set."""
        self._own, self._is_own_data_known = own, True
        if own is not None and own.module is not None and with_hooks:
            # Other fits may share `own`, and a hook may remember what it has seen of real images.
            hooks = [hook for hook in BATCH_HOOKS if is_overridden(hook, own.module)]
            module = self._own_module = copy_of(own.module) if hooks else copy.copy(own.module)
            self._set_hparams(module.hparams)
            for hook in hooks:
                setattr(self, hook, getattr(module, hook))

    @property
    def classes(self) -> list[str]:
        """The class names, in label order."""
        return self.training_images().classes

    @property
    def num_classes(self) -> int:
        """How many classes there are."""
        return len(self.classes)

    @property
    def multilabel(self) -> bool:
        """Whether an image may have several classes."""
        return self.training_images().multilabel

    @property
    def image_shape(self) -> Shape:
        """The channels, and then the sides."""
        return self.training_images().image_shape

    def setup(self, stage: str | None = None) -> None:
        self._begin(stage)
        self.training_images()

    def _begin(self, stage: str | None) -> None:
        if self.trainer is None:
            return
        if self.own_data is not None and self._own_module is not None:
            self._own_module.trainer = self.trainer
        if stage == "fit" and (end := self.end_of_the_fit) is not None:
            module = self.trainer.lightning_module
            is_other = checksum_of_weights(module) != end.checksum
            self._has_learnt_elsewhere = is_other and (was_trained(module) or not forget_earlier_batches(module))
            self._knows_the_checkpoint, end.checksum = False, ""

    def teardown(self, stage: str | None = None) -> None:
        trainer, end = self.trainer, self.end_of_the_fit
        if stage == "fit" and end and trainer and not trainer.local_rank:
            is_clean = self._has_seen_only_this_data
            end.checksum = note_the_end(trainer.lightning_module) if is_clean else EARLIER_TRAINING

    @property
    def _has_seen_only_this_data(self) -> bool:
        is_resumed = self.trainer is not None and self.trainer.ckpt_path
        return not self._has_learnt_elsewhere and (self._knows_the_checkpoint or not is_resumed)

    def train_dataloader(self) -> DataLoader[Any]:
        images = self.training_images()
        self._require_ranks_to_agree(images)
        sites, rank = self._sites(images)
        own, images = self.own_data, sites[rank]
        labels = torch.tensor(probabilities_of(images)) if self._soft_labels else None
        dataset, length = self._items(images, self._train_transform, labels, patch_of(images)), max(map(len, sites))
        chances = own.chances(images, places_of(images)) if own else None
        order: dict[str, Any] = {"shuffle": True}
        if len(sites) > 1:
            order = {"sampler": SiteSampler(dataset, length, torch.initial_seed() % 2**32, chances)}
        else:
            length = math.ceil(length / (self.trainer.world_size if self.trainer else 1))
            order = order if chances is None else {"sampler": WeightedRandomSampler(chances.tolist(), len(images))}
        return self._loader(dataset, own.train if own else None, drop_last=self._drops_the_last_batch(length), **order)

    def _drops_the_last_batch(self, length: int) -> bool:
        """BatchNorm cannot train on a single image, and the user has not chosen this number of them."""
        own = self.own_data
        return own is not None and length > self.batch_size and (own.train.drop_last or length % self.batch_size == 1)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        images = self._validation_images()
        return self._evaluation_loader(images) if len(images) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.private_images_for_audit("test"))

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

    def batch_of(self, records: list[Any]) -> Any:
        return default_collate(records) if self.own_data is None else self.own_data.batch_of(records)

    def evaluation_batches(self, images: ImageSet) -> Iterator[Any]:
        """In their order, and before the batch hooks."""
        return iter(self._evaluation_loader(images, generator=torch.Generator()))

    def form_of_a_batch(self) -> Any:
        """A blank one of one record, as training has it. Where images are segmented in patches, that is a patch."""
        images = self.training_images()
        with seeded(0):
            return blank(self.batch_of([self._items(images, self._train_transform, None, patch_of(images))[0]]), 0)

    def _evaluation_loader(self, images: ImageSet, **order: Any) -> DataLoader[Any]:
        """Whole volumes may be far larger than the patches of a training batch, and a user's may differ in size."""
        if images.task.has_masks or len(images.image_shape) > 3:
            most = 1 if self.own_data else max(_PIXELS_EVALUATED // math.prod(images.image_shape), 1)
            order["batch_size"] = min(self.batch_size, most)
        return self._loader(self.as_evaluated(images), **order)

    def real_splits(self) -> Splits:
        if self._splits is None:
            own, source, seed = self.own_data, self._source, self._insecure_seed
            # A Dataset in a known range is read like any other source, and stored caches know its images that way.
            is_plain = own and own.module is None and (self._options.intensity_range or own.form.scale == Scale())
            if own is None or (is_plain and not own.skips_a_label and not own.task.has_masks):
                splits = Splits.read(source, self._options, *self._fractions, self._groups, seed)  # type: ignore[arg-type]
            else:
                splits = own.splits(*self._fractions, seed)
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

    def _items(
        self,
        images: ImageSet,
        transform: Transform | None,
        labels: torch.Tensor | None = None,
        patch: Sequence[int] | None = None,
    ) -> Dataset[Any]:
        if (own := self.own_data) is not None:
            return _Transformed(images, transform, self._as_item, labels, own.form, own.records)
        is_plain = transform is None and self._as_item is None and labels is None and patch is None
        return images if is_plain else _Transformed(images, transform, self._as_item, labels, patch=patch)

    def _loader(self, dataset: Dataset[Any], like: OwnLoader | None = None, **order: Any) -> DataLoader[Any]:
        options: Any = {"num_workers": self._num_workers, "persistent_workers": self._num_workers > 0}
        if (own := self.own_data) is not None:
            options = (like or own.evaluated).options | (options if self._num_workers else {})
        # Lightning rebuilds a loader for prediction, which fails if the batch size was not given by name.
        return DataLoader(dataset, **{"batch_size": self.batch_size} | options | order)

"""The labelled image set that every reader returns."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset

from lightning_wgt.console import progress
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks import MULTILABEL, SEGMENTATION, Task, task_for

Shape = tuple[int, ...]
"""The channels, and then the two sides of a picture or the three of a volume."""
Pixels = NDArray[np.uint8] | NDArray[np.uint16] | NDArray[np.float32]
"""Channels first. Integers run over the whole range of their type, and floats from 0 to 1."""

_VALUES_IN_A_BATCH = 2**22

# A Dataset that is being read may wrap an `ImageSet` in any way. Context variables let the reader pass a request to
# that inner set, and hear back from it, without knowing the wrappers.
_identifying: ContextVar[bool] = ContextVar("identifying", default=False)
_unrounded: ContextVar[bool] = ContextVar("unrounded", default=False)
_random_sets: ContextVar[set["ImageSet"] | None] = ContextVar("random_sets", default=None)

Claim = tuple[str, str]
"""Something that was read off the files: the option that would give it instead, and the thing in words."""


@dataclass(frozen=True)
class Provenance:
    """What reading found out about a whole source. Every part of it keeps this."""

    objections: Mapping[str, str] = field(default_factory=dict)
    """Why no budget may be spent on it."""
    witnesses: Mapping[Claim, NDArray[np.uint64]] = field(default_factory=dict)
    """The keys of the records that bear out each claim, for patients who are named later."""
    old_reading: bool = False
    as_read_before: "Callable[[], ImageSet] | None" = None
    """Reads the same files as earlier versions did."""


class Annotations(NamedTuple):
    """What a release knows of each of its images, beside the label."""

    families: NDArray[np.int64]
    """Images with one number are variations of one ancestor, so a split must keep them together."""
    probabilities: NDArray[np.float32] | None = None
    """A column for each class."""

    def of(self, indices: NDArray[np.int64]) -> "Annotations":
        return Annotations(self.families[indices], None if self.probabilities is None else self.probabilities[indices])


class MaskSource(ABC):
    """Gives masks as tensors of bytes, with a class's number at each pixel."""

    written: Sequence[int] = ()
    """The value that stands for each class in the source's files, if that is not its number."""

    @abstractmethod
    def at(self, index: int) -> torch.Tensor:
        """At the size of the images."""

    def as_saved(self, index: int) -> torch.Tensor:
        """At the size of its file."""
        return self.at(index)


class MaskArray(MaskSource):
    def __init__(self, masks: NDArray[np.uint8]) -> None:
        self._masks = masks

    def at(self, index: int) -> torch.Tensor:
        return torch.tensor(self._masks[index])


@dataclass(frozen=True)
class Mask:
    source: MaskSource
    index: int
    key: int
    """A hash of its content."""


def fingerprint(content: Pixels | str) -> int:
    raw = content.encode(errors="surrogatepass") if isinstance(content, str) else content.tobytes()
    return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest(), "little")


class LazyPixels:
    """Images that are not held in memory. Each is loaded when it is used."""

    def __init__(self, load: Callable[[int], Pixels], count: int, shape: Shape) -> None:
        self._load = load
        self.shape = (count, *shape)

    def __getitem__(self, rows: NDArray[np.int64]) -> Pixels:
        return np.stack([as_floats(self._load(int(row))) for row in rows])


class RoundedPixels(LazyPixels):
    """Images that are held as integers. Those that `was_rounded` marks can be had from `load` as they were before."""

    def __init__(
        self, held: Pixels | LazyPixels, was_rounded: NDArray[np.bool_], load: Callable[[int], Pixels]
    ) -> None:
        super().__init__(load, held.shape[0], tuple(held.shape[1:]))
        self._held, self._was_rounded = held, was_rounded

    def __getitem__(self, rows: NDArray[np.int64]) -> Pixels:
        return super().__getitem__(rows) if _unrounded.get() and self._was_rounded[rows].any() else self._held[rows]


def as_floats(pixels: Pixels) -> NDArray[np.float32]:
    if pixels.dtype.kind != "u":
        return pixels.astype(np.float32)
    return np.divide(pixels, np.float32(256**pixels.itemsize - 1), dtype=np.float32)


class ImageSet(Dataset[tuple[torch.Tensor, Any]]):
    """Pairs of a float32 image (channels, height, width) in [0, 1] and an index into `classes`.

    If the set is `multilabel`, a label is instead a float32 vector with a 0 or a 1 for each class. For regression it
    is a float32 number, and for segmentation an int64 mask of the image's sides. A volume has a third side.

    A source with a random transform gives other pixels at each read. `twins` then holds each record as it is under a
    fixed seed, and serves only to recognise the record in a later read. `repeatable` is False if nothing can.

    Attributes:
        classes: The class names, in label order.
        labels: The label of each image, as an array.
        image_shape: The channels, and then the sides.
    """

    _annotations: Annotations | None = None
    _places: NDArray[np.int64] | None = None
    _masks: NDArray[np.object_] | None = None

    def __init__(
        self,
        pixels: Pixels | LazyPixels,
        labels: ArrayLike,
        classes: Sequence[str],
        *,
        task: Task | None = None,
        inferred: Sequence[str] = (),
        intensity_range: tuple[float, float] | None = None,
        fingerprints: NDArray[np.uint64] | None = None,
        patients: NDArray[np.uint64] | None = None,
        sites: NDArray[np.str_] | None = None,
        rows: NDArray[np.int64] | None = None,
        whole: "ImageSet | None" = None,
        twins: Pixels | LazyPixels | None = None,
        repeatable: bool = True,
        provenance: Provenance | None = None,
        annotations: Annotations | None = None,
        places: NDArray[np.int64] | None = None,
        masks: Sequence[Mask] | NDArray[np.object_] | None = None,
    ) -> None:
        self.task = task or task_for(np.ndim(labels) == 2)
        self.labels: NDArray[Any] = np.asarray(labels, dtype=self.task.dtype)
        self.classes = list(classes)
        self.image_shape: Shape = tuple(pixels.shape[1:])
        self._inferred = tuple(inferred)
        self._intensity_range = intensity_range
        self._pixels = pixels
        self._fingerprints = fingerprints
        self._patients = patients
        self._sites = sites
        self._rows = np.arange(len(self.labels)) if rows is None else rows
        self._whole = whole
        self._twins = twins
        self._repeatable = repeatable
        self._provenance = provenance or Provenance()
        self._annotations = annotations
        self._places = places
        self._masks = None if masks is None else np.array(masks, object)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate a set, such as a release, that an earlier version stored among a checkpoint's hyper-parameters."""
        vars(self).update({"_twins": None, "_repeatable": True} | state)
        if "task" not in state:
            self.task, self._patients = task_for(vars(self).pop("multilabel", False)), vars(self).pop("_groups", None)
            self._provenance = Provenance(old_reading=True)

    @property
    def multilabel(self) -> bool:
        """Whether an image may have several classes."""
        return self.task == MULTILABEL

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, Any]]:
        targets = self.targets(indices)
        items = targets if self.task.has_masks else self.task.as_items(targets.numpy())
        return list(zip(self.take(indices), items, strict=True))

    def targets(self, indices: ArrayLike) -> torch.Tensor:
        """The labels at `indices`, or their masks, as one tensor."""
        chosen = np.asarray(indices, dtype=np.int64)
        if self._masks is None:
            return torch.from_numpy(self.labels[chosen])
        masks = [mask.source.at(mask.index).long() for mask in self._masks[chosen]]
        return torch.stack(masks) if masks else torch.empty(0, *self.image_shape[1:], dtype=torch.int64)

    def take(self, indices: ArrayLike) -> torch.Tensor:
        """The images at `indices`, as one tensor."""
        rows = self._rows[np.asarray(indices, dtype=np.int64)]
        if is_random(self) and (watched := _random_sets.get()) is not None:
            watched.add(self)
        pixels = self._twins if self._twins is not None and _identifying.get() else self._pixels
        return torch.from_numpy(as_floats(pixels[rows])) if len(rows) else torch.empty(0, *self.image_shape)

    def some(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Up to `count` images from all over the set, the same each time, and their labels."""
        chosen = np.random.default_rng(0).permutation(len(self))[:count]
        return self.take(chosen), self.targets(chosen)

    def batches(self) -> Iterator[torch.Tensor]:
        """All images in order, a few megabytes at a time."""
        return map(self.take, self._batch_indices())

    def _batch_indices(self) -> list[NDArray[np.int64]]:
        step = max(1, _VALUES_IN_A_BATCH // int(np.prod(self.image_shape)))
        return [np.arange(start, min(start + step, len(self))) for start in range(0, len(self), step)]

    def subset(self, indices: ArrayLike) -> "ImageSet":
        """A view of the records at `indices`, or where a mask is true."""
        chosen = np.asarray(indices)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        return ImageSet(
            self._pixels,
            self.labels[chosen],
            self.classes,
            task=self.task,
            inferred=self._inferred,
            intensity_range=self._intensity_range,
            fingerprints=None if self._fingerprints is None else self._fingerprints[chosen],
            patients=None if self._patients is None else self._patients[chosen],
            sites=None if self._sites is None else self._sites[chosen],
            rows=self._rows[chosen],
            whole=whole_of(self),
            twins=self._twins,
            repeatable=self._repeatable,
            provenance=self._provenance,
            annotations=self._annotations and self._annotations.of(chosen),
            places=None if self._places is None else self._places[chosen],
            masks=None if self._masks is None else self._masks[chosen],
        )


@runtime_checkable
class ImageProvider(Protocol):
    """What the attacks, the comparison and WGT ask of a data module. Without it, the attacks read its loaders."""

    def training_images(self) -> ImageSet:
        """What the training loader draws from, over all ranks. They may be synthetic."""

    def private_images_for_audit(self, split: str) -> ImageSet:
        """This site's real `"train"` or `"test"` images."""

    def outsider_images(self) -> ImageSet | None:
        """Real images that only chance kept out of this site's training."""

    def has_own_test_split(self) -> bool:
        """Whether the test images came as such, and so may differ from the training images."""

    def as_evaluated(self, images: ImageSet) -> Dataset[Any]:
        """In the form that the module is given outside training."""

    def batch_of(self, records: list[Any]) -> Any:
        """Collates such records."""


@contextmanager
def identifying() -> Iterator[None]:
    """In the body, an `ImageSet` with random pixels gives the fixed-seed ones instead, which identify its records."""
    token = _identifying.set(True)
    try:
        yield
    finally:
        _identifying.reset(token)


@contextmanager
def unrounded() -> Iterator[None]:
    """In the body, an `ImageSet` of files gives its pixels as they were before they were rounded to integers.

    Hold-outs and stored caches know an image by a hash of those, also when a `Dataset` wraps its set.
    """
    token = _unrounded.set(True)
    try:
        yield
    finally:
        _unrounded.reset(token)


@contextmanager
def watching_for_random_sets() -> Iterator[set[ImageSet]]:
    """Collects each `ImageSet` that the body takes randomly drawn pixels from."""
    found: set[ImageSet] = set()
    token = _random_sets.set(found)
    try:
        yield found
    finally:
        _random_sets.reset(token)


def is_random(images: ImageSet) -> bool:
    """Whether another read of the source would give other pixels."""
    return images._twins is not None or not images._repeatable


def is_repeatable(images: ImageSet) -> bool:
    """Whether another read of the source would give the same fingerprints."""
    return images._repeatable


def joined(first: ImageSet, second: ImageSet) -> ImageSet:
    """The records of two sets of one source and one shape."""

    def both(own: NDArray[Any] | None, other: NDArray[Any] | None) -> NDArray[Any] | None:
        return None if own is None or other is None else np.concatenate([own, other])

    objections = {**second._provenance.objections, **first._provenance.objections}
    return ImageSet(
        LazyPixels(partial(_from_either, first, second), len(first) + len(second), first.image_shape),
        np.concatenate([first.labels, second.labels]),
        first.classes,
        task=first.task,
        inferred=first._inferred,
        intensity_range=first._intensity_range,
        fingerprints=both(fingerprints_of(first), fingerprints_of(second)),
        patients=both(first._patients, second._patients),
        sites=both(first._sites, second._sites),
        provenance=replace(first._provenance, objections=objections),
        places=both(first._places, second._places),
        masks=both(first._masks, second._masks),
    )


def _from_either(first: ImageSet, second: ImageSet, row: int) -> Pixels:
    return (first.take([row]) if row < len(first) else second.take([row - len(first)]))[0].numpy()


def batches_with_progress(images: ImageSet, title: str) -> Iterator[torch.Tensor]:
    return map(images.take, progress(images._batch_indices(), title))


def stored_pixels(images: ImageSet) -> Pixels:
    """Of a whole set that is held in memory, such as a release."""
    return np.asarray(images._pixels)


def origins_of(images: ImageSet) -> tuple[NDArray[np.int64], int]:
    """Each record's row among the stored pixels, and the id of those. Subsets of one set share that id."""
    return images._rows, id(images._pixels)


def with_provenance(images: ImageSet, provenance: Provenance, patients: NDArray[np.uint64] | None = None) -> ImageSet:
    """The same records, of which more is known. `patients` replaces their own, if given."""
    changed = copy.copy(images)
    changed._provenance, changed._patients = provenance, images._patients if patients is None else patients
    return changed


def whole_of(images: ImageSet) -> ImageSet:
    """The set that a subset was taken from."""
    return images if images._whole is None else images._whole


def fingerprints_of(images: ImageSet) -> NDArray[np.uint64]:
    """A hash of each image's pixels, under the fixed seed if they are random. It is as private as the images."""
    if images._fingerprints is None:
        with identifying():
            images._fingerprints = pixel_hashes(images)
    return images._fingerprints


def pixel_hashes(images: ImageSet) -> NDArray[np.uint64]:
    return np.array([fingerprint(image) for batch in images.batches() for image in batch.numpy()], dtype=np.uint64)


def label_keys(images: ImageSet) -> NDArray[np.uint64]:
    """A number for each image that is equal where their labels are."""
    if images._masks is not None:
        return np.array([mask.key for mask in images._masks], dtype=np.uint64)
    if images.labels.dtype.kind == "i":
        return images.labels.astype(np.uint64)
    return np.array([fingerprint(row) for row in images.labels], dtype=np.uint64)


def in_class(images: ImageSet, label: int) -> NDArray[np.bool_]:
    return images.task.in_class(images.labels, label)


def class_sizes(images: ImageSet) -> NDArray[np.int64]:
    return np.array([in_class(images, label).sum() for label in range(len(images.classes))], np.int64)


def is_multilabel(dataset: Any) -> bool:
    """Whether a data set says that it is multi-label, or wraps one that does."""
    if hasattr(dataset, "multilabel"):
        return dataset.multilabel is True
    return any(map(is_multilabel, wrapped_by(dataset)))


def wrapped_by(dataset: Any) -> Sequence[Any]:
    return [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", ())


def patients_of(images: ImageSet) -> NDArray[np.uint64] | None:
    """A hash of each image's patient, if patients were given."""
    return images._patients


def unit_of(images: ImageSet) -> str:
    """What one ε covers."""
    return "image" if images._patients is None else "patient"


def one_for_each_patient(images: ImageSet) -> NDArray[np.int64]:
    """The index of one image for each patient, or of all images if there are no patients. These are independent."""
    return np.arange(len(images)) if images._patients is None else np.unique(images._patients, return_index=True)[1]


def independent(images: ImageSet) -> NDArray[np.int64]:
    """Like `one_for_each_patient`, and with one of each set of equal images, which always fall into one split."""
    chosen = one_for_each_patient(images)
    return chosen[np.sort(np.unique(fingerprints_of(images)[chosen], return_index=True)[1])]


def sites_of(images: ImageSet) -> NDArray[np.str_] | None:
    """The name of each image's site, if the source names sites."""
    return images._sites


def places_of(images: ImageSet) -> NDArray[np.int64] | None:
    """Of images that were read from a user's data module: each one's index among all of its records."""
    return images._places


def masks_of(images: ImageSet) -> Sequence[Mask]:
    return () if images._masks is None else images._masks.tolist()


def with_masks(pixels: Pixels, masks: NDArray[np.uint8], classes: Sequence[str], **more: Any) -> ImageSet:
    """A set for segmentation that is held in memory."""
    labels, source = SEGMENTATION.encoded([np.unique(mask).tolist() for mask in masks], len(classes)), MaskArray(masks)
    own = [Mask(source, index, fingerprint(mask)) for index, mask in enumerate(masks)]
    return ImageSet(pixels, labels, classes, task=SEGMENTATION, masks=own, **more)


def task_in(data: Any) -> Task | None:
    """That of an `ImageSet` or of one of this package's data modules, also inside a loader or a wrapper."""
    if isinstance(data, ImageSet | ImageProvider):
        return data.task if isinstance(data, ImageSet) else data.training_images().task
    return next(filter(None, map(task_in, wrapped_by(data))), None)


def has_patients(dataset: Any) -> bool:
    """Whether patients were given for an `ImageSet`, or for one inside torch's or our own wrappers."""
    if isinstance(dataset, ImageSet):
        return dataset._patients is not None
    return any(map(has_patients, wrapped_by(dataset)))


def annotations_of(dataset: Any) -> Annotations | None:
    """Of synthetic images. Other data has none."""
    return dataset._annotations if isinstance(dataset, ImageSet) else None


def probabilities_of(images: ImageSet) -> NDArray[np.float32]:
    if images._annotations is None or images._annotations.probabilities is None:
        raise UsageError(
            "soft_labels=True needs a release, or the folder that it was saved to, with its own classes. This source "
            "has no probabilities."
        )
    return images._annotations.probabilities


def families_of(images: ImageSet) -> NDArray[np.int64]:
    """Of a release."""
    assert images._annotations is not None
    return images._annotations.families


def provenance_of(images: ImageSet) -> Provenance:
    return images._provenance


def inferred_settings(images: ImageSet) -> tuple[str, ...]:
    """The settings that a guarantee treats as public, but that were read off the files."""
    return images._inferred


def intensity_range_of(dataset: Any) -> tuple[float, float] | None:
    """The range under which an `ImageSet`'s files were read, if one was given."""
    return dataset._intensity_range if isinstance(dataset, ImageSet) else None


def made_up_like(images: ImageSet, count: int) -> ImageSet:
    """Noise of the same shape, with each class in turn."""
    pixels = np.random.default_rng(0).integers(256, size=(count, *images.image_shape), dtype=np.uint8)
    pixels[..., 0, 0], pixels[..., -1, -1], classes = 0, 255, np.arange(len(images.classes))
    if images.task.has_masks:
        return with_masks(pixels, (pixels[:, 0].astype(int) * len(classes) // 256).astype(np.uint8), images.classes)
    labels = images.task.encoded(np.resize(classes[::-1], (count, 1)).tolist(), len(classes))
    return ImageSet(pixels, labels, images.classes, task=images.task)

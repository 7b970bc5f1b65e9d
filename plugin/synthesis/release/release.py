"""A release: synthetic images, and the record of what they cost. Safe to publish."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from lightning_wgt.data.families import held_out_families
from lightning_wgt.data.images import (
    ImageSet,
    annotations_of,
    families_of,
    made_up_like,
    masks_of,
    probabilities_of,
    stored_pixels,
    with_masks,
)
from lightning_wgt.data.pictures import as_png, contact_sheet, examples_by_class
from lightning_wgt.data.release_files import (
    FORMAT,
    IMAGES,
    LEDGER,
    MANIFEST,
    content_of,
    damage_explained,
    files_in,
    unrelated_and_certain,
)
from lightning_wgt.errors import UsageError, check_fraction, notify
from lightning_wgt.files import make_folder, write_file, write_folder
from lightning_wgt.privacy import statements
from lightning_wgt.synthesis.release import card, export
from lightning_wgt.synthesis.release.combine import Part, combined, single_parts
from lightning_wgt.tasks import CLASSIFICATION, MULTILABEL

_CARD = "DATACARD.md"
_SAMPLES_SHOWN = 8


class Release(ImageSet):
    """A `Dataset` of synthetic (image, label) pairs that is (`epsilon`, `delta`)-differentially private.

    Attributes:
        private: False if it was made with `insecure_seed`. Then `epsilon` means nothing.
        probabilities: For each image, the probability of each class. `labels` holds the most likely ones.
        families: For each image, a number that it shares with the variations of the same ancestor.
        rounds: A few images from each round of the evolution.
        epsilon: The ε of its guarantee.
        delta: The δ at which that is stated.

    It has the members of what `read_images` returns, too.
    """

    def __init__(self, images: ImageSet, rounds: Sequence[ImageSet], facts: Mapping[str, Any], ledger: str) -> None:
        super().__init__(
            stored_pixels(images),
            images.labels,
            images.classes,
            task=images.task,
            annotations=annotations_of(images),
            masks=masks_of(images) or None,
        )
        self._annotations = self._annotations or unrelated_and_certain(
            stored_pixels(self), self.labels, len(self.classes)
        )
        self.epsilon, self.delta, self.private = float(facts["epsilon"]), float(facts["delta"]), bool(facts["private"])
        self.rounds = list(rounds)
        self._facts, self._ledger = dict(facts), ledger

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._annotations is None:
            self._annotations = unrelated_and_certain(stored_pixels(self), self.labels, len(self.classes))
            self._facts["unknown_families"] = True

    @property
    def probabilities(self) -> NDArray[np.float32]:
        return probabilities_of(self)

    @property
    def families(self) -> NDArray[np.int64]:
        return families_of(self)

    @property
    def statement(self) -> str:
        """The guarantee, in words."""
        return statements.of_a_release(self._facts)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the release to `folder`, whole or not at all. Nothing is overwritten."""
        _write_new(Path(folder), files_of(self))

    def export(self, folder: str | os.PathLike[str], format: str = "png", *, val_fraction: float = 0.0) -> None:
        """Write the images in a form that needs no code of ours, with the ledger and the data card.

        `read_images` reads the folder back.

        Args:
            folder: A new or empty one.
            format: `"png"` for `train/<class>/` and `labels.csv`, or `"npz"` for one file of arrays.
            val_fraction: About this share of the PNG files goes to `val/<class>/`, in whole families.
        """
        if format not in ("png", "npz"):
            raise UsageError(f"format must be 'png' or 'npz', not {format!r}.")
        check_fraction("val_fraction", val_fraction)
        if format == "npz" and not self.task.gives_classes:
            raise UsageError(f"A release for {self.task.name} is exported as PNG files. Leave out format=.")
        if val_fraction and format == "npz":
            raise UsageError("val_fraction is for PNG files. An .npz holds `families`, by which you can split it.")
        if Path(folder).exists() and (not Path(folder).is_dir() or any(Path(folder).iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Export to a new one.")
        is_val = held_out_families(self, val_fraction, every_class=True)
        if val_fraction and not is_val.any():
            notify("The release has too few families to spare one for validation, so all its images are in train.")
        make_folder(Path(folder).absolute().parent)
        documents = _documents(self, card.loading(format, self, has_val=bool(is_val.any())))
        export.write(self, Path(folder).absolute(), format, is_val, documents)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Release":
        """Open a release that was saved to `folder`."""
        if not Path(folder, MANIFEST).is_file():
            raise UsageError(f"{folder} holds no release, as it has no {MANIFEST}. Check the path.")
        return release_in(files_in(Path(folder)), str(folder))

    @classmethod
    def combine(cls, releases: Iterable["Release"], *, disjoint: bool = False) -> "Release":
        """One release with the images of all. Classes are matched by name, and no budget is spent.

        Args:
            releases: Releases with one image shape.
            disjoint: True if you know that no patient is in the data of two of them. The largest of their ε then
                holds. Otherwise their budgets are composed, which is right whatever they share.

        All images are kept, so a larger release weighs more in training. The combined ε covers patients only if that of
        every part does.
        """
        given = [] if isinstance(releases, Release) or not isinstance(releases, Iterable) else list(releases)
        if not given or not all(isinstance(release, Release) for release in given):
            raise UsageError("combine takes a list of releases. Open a saved one with Release.load(folder).")
        if not isinstance(disjoint, bool):
            raise UsageError(f"disjoint must be True or False, not {disjoint!r}.")
        if len(given) == 1:
            return given[0]
        for release in given:
            release.task.require_among((CLASSIFICATION, MULTILABEL), "combine", "Train on a ConcatDataset of them.")
        images, facts, ledger = combined([Part(one, one._facts, one._ledger) for one in given], disjoint=disjoint)
        _notify_of_unmatched_classes(given, images.classes)
        return cls(images, [], facts, ledger)


def made_up_release(like: ImageSet, count: int) -> Release:
    """It stands in for the real one while the user's code is tried."""
    return Release(made_up_like(like, count), [], {"epsilon": 1, "delta": 0, "private": False, "method": {}}, "")


def facts_of(release: Release) -> dict[str, Any]:
    """The guarantee and the method, as `release.json` states them."""
    return release._facts


def ledger_of(release: Release) -> str:
    return release._ledger


def networks_of(release: Release) -> list[str]:
    """The names of the pretrained networks in whose features the images were made."""
    methods = [part["method"] for part in single_parts(release._facts)]
    return list(dict.fromkeys(name for method in methods for name in method.get("pretrained", ())))


def _documents(release: Release, loading: str) -> dict[str, bytes]:
    text = card.data_card(release._facts, release, loading)
    samples = contact_sheet(examples_by_class(release, _SAMPLES_SHOWN))
    return {LEDGER: release._ledger.encode(), _CARD: text.encode(), card.SAMPLES: as_png(samples)}


def files_of(release: Release) -> dict[str, bytes]:
    arrays: dict[str, np.ndarray] = {"probabilities": release.probabilities, "families": release.families}
    for prefix, images in {"": release, **{f"round{number}_": r for number, r in enumerate(release.rounds)}}.items():
        arrays |= {f"{prefix}images": stored_pixels(images), f"{prefix}labels": images.labels}
    if release.task.has_masks:
        arrays["masks"] = np.stack([mask.source.at(mask.index).numpy() for mask in masks_of(release)])
    files = {IMAGES: save(arrays), **_documents(release, card.loading("saved", release))}
    manifest = {"format": FORMAT, "classes": release.classes, "rounds_stored": len(release.rounds), **release._facts}
    manifest |= {} if release.task.gives_classes else {"task": release.task.key}
    manifest["crc32"] = {name: zlib.crc32(files[name]) for name in (IMAGES, LEDGER)}
    return files | {MANIFEST: json.dumps(manifest, indent=1).encode()}


def release_in(files: Mapping[str, Path | bytes], origin: str) -> Release:
    facts, classes, arrays, ledger, annotations, task = content_of(files, origin)
    with damage_explained(origin):
        prefixes = [f"round{number}_" for number in range(facts.pop("rounds_stored"))]
        rounds = [ImageSet(arrays[f"{prefix}images"], arrays[f"{prefix}labels"], classes) for prefix in prefixes]
        images = ImageSet(arrays["images"], arrays["labels"], classes, task=task, annotations=annotations)
        images = (
            with_masks(arrays["images"], arrays["masks"], classes, annotations=annotations)
            if task.has_masks
            else images
        )
        return Release(images, rounds, facts, ledger)


def _notify_of_unmatched_classes(releases: Sequence[Release], classes: Sequence[str]) -> None:
    if unmatched := [name for name in classes if not all(name in release.classes for release in releases)]:
        notify(
            f"Only some of the releases have the classes {unmatched}. Classes are matched by their exact names, so "
            "two spellings of one class stay apart."
        )


def require_room_for_release(folder: Path, *, create: bool = True, writing: Mapping[str, bytes] | None = None) -> None:
    """Refuse a folder in which a file would be overwritten, unless a killed save left the content in `writing`."""
    if (folder / MANIFEST).exists():
        raise UsageError(
            f"{folder} already holds a release, and nothing was changed. Use that one, or choose another folder: "
            "a second release from the same images spends a second budget."
        )
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Choose a folder.")
    for name in (IMAGES, LEDGER, _CARD, card.SAMPLES):
        if (folder / name).exists() and not (writing and (folder / name).read_bytes() == writing[name]):
            raise UsageError(f"{folder} already has a file {name}, and nothing was changed. Choose another folder.")
    if create:
        make_folder(folder if folder.exists() else folder.absolute().parent)


def _write_new(folder: Path, files: dict[str, bytes]) -> None:
    require_room_for_release(folder, writing=files)
    if not folder.exists():
        write_folder(folder, files, public=True)
        return
    # An existing folder cannot be swapped. The manifest comes last, and without it there is no release.
    try:
        for name, content in files.items():
            write_file(folder / name, content, public=True)
    except BaseException:
        for name in reversed(files):
            (folder / name).unlink(missing_ok=True)
        raise

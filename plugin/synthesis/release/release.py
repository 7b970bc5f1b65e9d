"""A release: synthetic images, and the record of what they cost. Safe to publish."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from lightning_wgt.data.images import ImageSet, stored_pixels
from lightning_wgt.data.pictures import as_png, contact_sheet, examples_by_class
from lightning_wgt.data.release_files import FORMAT, IMAGES, LEDGER, MANIFEST, content_of, damage_explained, files_in
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import make_folder, write_file, write_folder
from lightning_wgt.privacy import statements
from lightning_wgt.synthesis.release import export
from lightning_wgt.synthesis.release.combine import Part, combined

_CARD = "DATACARD.md"
_SAMPLES_SHOWN = 8
SAMPLES = "DATACARD.png"


class Release(ImageSet):
    """A `Dataset` of synthetic (image, label) pairs that is (`epsilon`, `delta`)-differentially private.

    Attributes:
        private: False if it was made with `insecure_seed`. Then `epsilon` means nothing.
        rounds: A few images from each round of the evolution.
    """

    def __init__(self, images: ImageSet, rounds: Sequence[ImageSet], facts: Mapping[str, Any], ledger: str) -> None:
        super().__init__(stored_pixels(images), images.labels, images.classes)
        self.epsilon, self.delta, self.private = float(facts["epsilon"]), float(facts["delta"]), bool(facts["private"])
        self.rounds = list(rounds)
        self._facts, self._ledger = dict(facts), ledger

    @property
    def statement(self) -> str:
        """The guarantee, in words."""
        return statements.of_a_release(self._facts)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the release to `folder`, whole or not at all. Nothing is overwritten."""
        _write_new(Path(folder), files_of(self))

    def export(self, folder: str | os.PathLike[str], format: str = "png") -> None:
        """Write PNG files or one `.npz`, with the ledger and the data card. `read_images` reads the folder back."""
        if format not in ("png", "npz"):
            raise UsageError(f"format must be 'png' or 'npz', not {format!r}.")
        if Path(folder).exists() and (not Path(folder).is_dir() or any(Path(folder).iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Export to a new one.")
        make_folder(Path(folder).absolute().parent)
        export.write(self, Path(folder).absolute(), format, _documents(self))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Release":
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
        """
        given = [] if isinstance(releases, Release) or not isinstance(releases, Iterable) else list(releases)
        if not given or not all(isinstance(release, Release) for release in given):
            raise UsageError("combine takes a list of releases. Open a saved one with Release.load(folder).")
        if not isinstance(disjoint, bool):
            raise UsageError(f"disjoint must be True or False, not {disjoint!r}.")
        if len(given) == 1:
            return given[0]
        images, facts, ledger = combined([Part(one, one._facts, one._ledger) for one in given], disjoint=disjoint)
        _notify_of_unmatched_classes(given, images.classes)
        return cls(images, [], facts, ledger)


def facts_of(release: Release) -> dict[str, Any]:
    """The guarantee and the method, as `release.json` states them."""
    return release._facts


def ledger_of(release: Release) -> str:
    return release._ledger


def networks_of(release: Release) -> list[str]:
    """The names of the pretrained networks in whose features the images were made."""
    methods = methods_in(release._facts)
    return list(dict.fromkeys(name for method in methods for name in method.get("pretrained", ())))


def _documents(release: Release) -> dict[str, bytes]:
    text, samples = data_card(release._facts, release), contact_sheet(examples_by_class(release, _SAMPLES_SHOWN))
    return {LEDGER: release._ledger.encode(), _CARD: text.encode(), SAMPLES: as_png(samples)}


def files_of(release: Release) -> dict[str, bytes]:
    arrays: dict[str, np.ndarray] = {}
    for prefix, images in {"": release, **{f"round{number}_": r for number, r in enumerate(release.rounds)}}.items():
        arrays |= {f"{prefix}images": stored_pixels(images), f"{prefix}labels": images.labels}
    files = {IMAGES: save(arrays), **_documents(release)}
    manifest = {"format": FORMAT, "classes": release.classes, "rounds_stored": len(release.rounds), **release._facts}
    manifest["crc32"] = {name: zlib.crc32(files[name]) for name in (IMAGES, LEDGER)}
    return files | {MANIFEST: json.dumps(manifest, indent=1).encode()}


def release_in(files: Mapping[str, Path | bytes], origin: str) -> Release:
    facts, classes, arrays, ledger = content_of(files, origin)
    with damage_explained(origin):
        prefixes = ["", *(f"round{number}_" for number in range(facts.pop("rounds_stored")))]
        images, *rounds = (
            ImageSet(arrays[f"{prefix}images"], arrays[f"{prefix}labels"], classes) for prefix in prefixes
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
    for name in (IMAGES, LEDGER, _CARD, SAMPLES):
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


def methods_in(facts: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How the release was made, or each of those that it combines."""
    return [facts["method"]] if "method" in facts else [m for part in facts.get("parts", ()) for m in methods_in(part)]


def data_card(facts: Mapping[str, Any], images: ImageSet) -> str:
    channels, height, width = images.image_shape
    from_a_pool = any(method["generator"] == "Pool" for method in methods_in(facts))
    # As indented JSON, names cannot turn into markup.
    described = {name: facts[name] for name in ("method", "plan", "parts") if name in facts}
    details = json.dumps({"classes": images.classes, **described}, indent=2, ensure_ascii=False)
    return "\n\n".join(
        [
            "# Synthetic images",
            f"{len(images)} {'grey' if channels == 1 else 'colour'} images of {height}×{width} pixels in "
            f"{len(images.classes)} classes, made by Private Evolution with lightning-wgt.",
            "**These images are not for diagnosis.** They are made to train classifiers. Do not rely on their anatomy "
            "or findings, or on their numbers for how common a class is."
            + " They are copies or variations of images in a public pool." * from_a_pool
            + " They are multi-label, but none has more than one finding: which findings occur together is not kept."
            * (not images.task.one_class_each),
            "## Samples",
            f"![Some of the synthetic images]({SAMPLES})",
            "Each row is one class, in the order under Details. At most 20 classes are shown.",
            "## Guarantee",
            re.sub(
                r"([\\`*\[\]<>])", r"\\\1", statements.of_a_release(facts)
            ),  # A model's name may come from another hospital.
            "Every use of the private images is listed in `ledger.jsonl`. Anything else that is published from the "
            "same images adds to ε. Accuracy on real data, FID against real data, attack results and tuning are not "
            "covered.",
            "## Details",
            "\n".join(f"    {line}" for line in details.splitlines()) + "\n",
        ]
    )

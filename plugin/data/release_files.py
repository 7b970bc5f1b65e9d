"""The files of a stored release, and of an exported one. They are written by `Release`, and also read as a source."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load

from lightning_wgt.data.images import Annotations, fingerprint
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks import CLASSIFICATION, Task, task_for

FORMAT, _FIRST_WITH_FAMILIES = 3, 3
MANIFEST, IMAGES, LEDGER = "release.json", "images.safetensors", "ledger.jsonl"
EXPORTED_CLASSES, EXPORTED_ARRAYS, EXPORTED_LABELS = "classes.json", "images.npz", "labels.csv"
FIRST_EXPORTED_FOLDER = "images"
"""Where an export without `train` and `val` has its PNG files."""
_FAMILY_NUMBERS = 10**11  # A spreadsheet rounds longer numbers.


class Content(NamedTuple):
    facts: dict[str, Any]
    classes: list[str]
    arrays: dict[str, NDArray[Any]]
    ledger: str
    annotations: Annotations
    task: Task


@contextmanager
def damage_explained(origin: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise UsageError(f"The release {origin} is damaged ({error}). Restore it from a copy.") from error


def files_in(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in (MANIFEST, IMAGES, LEDGER)}


def content_of(files: Mapping[str, Path | bytes], origin: str) -> Content:
    def read(name: str) -> bytes:
        content = files[name]
        return content.read_bytes() if isinstance(content, Path) else content

    with damage_explained(origin):
        facts = json.loads(read(MANIFEST))
        if (version := facts.pop("format")) > FORMAT:
            raise UsageError(f"The release {origin} has format {version}. Upgrade lightning-wgt to read it.")
        content = {name: read(name) for name in (IMAGES, LEDGER)}
        for name, checksum in facts.pop("crc32").items():
            if zlib.crc32(content[name]) != checksum:
                raise ValueError(f"{name} has changed")
        header = json.loads(content[LEDGER].partition(b"\n")[0])
        stated = facts["epsilon"], facts["delta"], facts["private"]
        if (header["epsilon"], header["delta"], header["secure"]) != stated:
            raise ValueError("its guarantee is not that of its ledger")
        arrays, classes = load(content[IMAGES]), facts.pop("classes")
        labels = arrays["labels"]
        task = task_for(labels.ndim == 2, facts.pop("task", None))
        numbers = arrays["masks"] if task.has_masks else labels * (task == CLASSIFICATION)
        if task.has_masks and numbers.shape != (len(labels), *arrays["images"].shape[2:]):
            raise ValueError("its masks do not fit its images")
        if (labels.ndim == 2 and labels.shape[1] != len(classes)) or numbers.max() >= len(classes):
            raise ValueError("it has labels without a class")
        if version < _FIRST_WITH_FAMILIES:
            facts["unknown_families"] = True
            annotations = unrelated_and_certain(arrays["images"], labels, len(classes))
        elif arrays["probabilities"].shape == (*arrays["families"].shape, len(classes)) == (len(labels), len(classes)):
            annotations = Annotations(arrays["families"], arrays["probabilities"])
        else:
            raise ValueError("its families or probabilities do not fit its images")
        return Content(facts, classes, arrays, content[LEDGER].decode(), annotations, task)


def family_numbers(ancestors: Iterable[NDArray[Any]]) -> NDArray[np.int64]:
    """A hash of each ancestor's values, so that its family has one number in every release."""
    return np.array([fingerprint(ancestor) % _FAMILY_NUMBERS for ancestor in ancestors], np.int64)


def unrelated_and_certain(pixels: NDArray[Any], labels: NDArray[Any], classes: int) -> Annotations:
    """Only equal images form a family, and each has its label with the probability 1."""
    probabilities = labels if labels.ndim == 2 else labels[:, None] == np.arange(classes)
    return Annotations(family_numbers(pixels), probabilities.astype(np.float32))

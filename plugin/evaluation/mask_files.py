"""The true masks of the images that are scored, at the size of their files."""

from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_wgt.console import progress
from lightning_wgt.data.readers.catalog import FileRecords, Records
from lightning_wgt.data.readers.mask_files import MaskRecords, Value
from lightning_wgt.data.reading import Reader
from lightning_wgt.data.structures import Structures
from lightning_wgt.errors import UsageError


class TrueMasks:
    """A model's `classes`, and the `values` that it writes for them, say what the masks are expected to hold."""

    def __init__(
        self, reader: Reader, images: Records, classes: Sequence[str] = (), values: Sequence[int] = ()
    ) -> None:
        if not isinstance(images, FileRecords):
            raise UsageError("Masks are scored on files. Give a manifest with a mask column, or their folders.")
        self.images, paths = images, [Path(str(label)) for label in images.labels]
        self._records = MaskRecords(paths, are_volumes=images.are_volumes, images=images.paths)
        held = {str(paths[n]): loaded(self._records, n)[1] for n in progress(range(len(paths)), "Reading masks")}
        given, named = reader.options.classes, reader.catalog.structures
        if classes and not given:
            # Values other than 1, 2, 3 cannot be told from the names, and these images may lack some of them.
            are_plain = list(values) in ([], list(range(len(classes))))
            given, named = (
                (tuple(classes), {}) if are_plain else (None, dict(zip(values[1:], classes[1:], strict=True)))
            )
        self.structures = Structures.of(held, given, named)
        if classes and len(self.structures.classes) != len(classes):
            raise UsageError(f"The model outlines {', '.join(classes[1:])}. Give a value for each in --classes.")
        for file, own in held.items():
            self.structures.classes_in(own, file)

    def __getitem__(self, index: int) -> torch.Tensor:
        places, values = loaded(self._records, index)
        return torch.tensor(self.structures.classes_in(values, self._records.describe(index)), dtype=torch.uint8)[
            places
        ]


def loaded(records: MaskRecords, index: int) -> tuple[torch.Tensor, list[Value]]:
    """Each pixel's place in the list of the mask's values, and that list."""
    try:
        stored = records.load(index)
    except UsageError as error:
        raise UsageError(f"Cannot use {records.describe(index)}: {error}.") from error
    return torch.from_numpy(stored.values[0]).long(), stored.mask_values or []

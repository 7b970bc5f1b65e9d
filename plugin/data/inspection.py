"""What a source holds, and all that is wrong with it. Unlike reading, this goes on past a bad file."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from lightning_wgt.common.files import make_folder, write_file
from lightning_wgt.common.progress import progress
from lightning_wgt.data.decoding import Decoder, Observations, form_of
from lightning_wgt.data.images import as_floats
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pictures import contact_sheet
from lightning_wgt.data.pixels import standardize
from lightning_wgt.data.readers.stored import Stored
from lightning_wgt.data.reading import Reader, Source
from lightning_wgt.errors import UsageError

SHEET = "PRIVATE-contact-sheet.png"
_EXAMPLES, _CLASSES_SHOWN, _SIDE = 10, 30, 96
_THUMBNAIL = ReadOptions(size=(_SIDE, _SIDE), channels=3)
Section = tuple[str, list[str]]
"""A title, and the findings under it."""


class Inspection:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._reader = Reader(source, options, inspecting=True)
        self._unreadable = list(self._reader.catalog.missing)
        self._forms = Counter[str]()
        self._seen = defaultdict[str, Observations](Observations)
        self._splits_in_colour: set[str] = set()
        self.examples = defaultdict[str, list[torch.Tensor]](list)

    def run(self, out: Path) -> Iterator[Section]:
        """Yield the findings as they are made, and then write the contact sheet into `out`."""
        make_folder(out)
        yield from map(self._split, self._reader.splits)
        yield "Forms", [f"{form}: {count}" for form, count in self._forms.most_common()]
        yield "Skipped", [f"{path}: {reason}" for path, reason in self._reader.catalog.skipped]
        yield "Unreadable", self._unreadable
        train, test = self._seen["train"], self._seen["test"]
        copies = len(set(train.fingerprints) & set(test.fingerprints))
        patients = [f"patient {patient}" for patient in sorted(train.patients.keys() & test.patients.keys())]
        yield "In both train and test", [f"{copies} identical images"] * bool(copies) + patients
        if self.examples:
            write_file(out / SHEET, _sheet(self.examples))

    def cures(self) -> list[str]:
        """What the user must do before training."""
        reader, options = self._reader, self._reader.options
        cures = ["repair or remove the unreadable files"] if self._unreadable else []
        # With a size, one colour image makes its whole split colour, so only whole splits can still differ.
        if len(self._forms) > 1 and (options.size is None or 0 < len(self._splits_in_colour) < len(reader.splits)):
            cures.append("give all images one form with --size and --channels")
        if options.labelled and len(options.classes or reader.catalog.classes) < 2:
            cures.append("add a second class")
        if "train" not in reader.splits:
            cures.append("add a train split")
        return cures

    def _split(self, split: str) -> Section:
        records = self._reader.catalog.splits[split]()
        classes, labels = self._reader.labels_of(records)
        decoder, counts, seen = Decoder(records, self._reader.options), Counter[int](), self._seen[split]
        for index, label in enumerate(progress(labels, f"Checking {split}")):
            try:
                pixels, stored = decoder.with_source(index)
            except UsageError as error:
                self._unreadable.append(str(error))
                continue
            seen.add(pixels, stored)
            counts[label] += 1
            self._forms[form_of(pixels)] += 1
            if len(pixels) > 1:
                self._splits_in_colour.add(split)
            title = f"{label}: {classes[label]}"  # The number helps where the font lacks the name's letters.
            if label < _CLASSES_SHOWN and len(shown := self.examples[title]) < _EXAMPLES:
                shown.append(torch.from_numpy(as_floats(standardize(Stored(pixels), _THUMBNAIL))))
        seen.report(f"the {split} images", self._reader.options, grouped=bool(len(records.groups)))
        seen.patients.update(records.groups)
        sizes = {"images": counts.total(), "patients": len(set(records.groups)), "sites": len(set(records.sites))}
        extent = ", ".join(f"{number} {name}" for name, number in sizes.items() if number or name == "images")
        return f"{split}: {extent}", [f"{name}: {counts[label]}" for label, name in enumerate(classes)]


def printable(text: str) -> str:
    """Escape control characters, so that a file's name cannot send commands to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _sheet(examples: dict[str, list[torch.Tensor]]) -> bytes:
    from matplotlib.figure import Figure

    rows = torch.full((len(examples), _EXAMPLES, 3, _SIDE, _SIDE), 0.5)
    for row, images in zip(rows, examples.values(), strict=True):
        row[: len(images)] = torch.stack(images)
    axes = Figure(figsize=(_EXAMPLES + 2, len(rows) + 0.5), dpi=_SIDE, layout="constrained").subplots()
    axes.imshow(contact_sheet(rows))
    names = [printable(name)[:24] for name in examples]
    axes.set_yticks((np.arange(len(rows)) + 0.5) * (_SIDE + 2), names, parse_math=False)
    axes.set(xticks=[], title="Private images, as training would see them")
    content = io.BytesIO()
    axes.figure.savefig(content, format="png")  # type: ignore[union-attr]
    return content.getvalue()

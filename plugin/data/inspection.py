"""What a source holds, and all that is wrong with it. Unlike reading, this goes on past a bad file."""

import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_wgt.data import hygiene
from lightning_wgt.data.decoder import Decoder, Facts, report
from lightning_wgt.data.decoding import decode_each
from lightning_wgt.data.images import ImageSet, LazyPixels, as_floats, class_sizes, in_class
from lightning_wgt.data.options import OLD_READING, ReadOptions
from lightning_wgt.data.pictures import contact_sheet, flat, outlined
from lightning_wgt.data.pixels import Stored, standardize
from lightning_wgt.data.problems import EXAMPLES_SHOWN, Problem, by_cause, some_of
from lightning_wgt.data.reading import Reader, Source
from lightning_wgt.data.structures import Structures, witnesses_of
from lightning_wgt.errors import UsageError
from lightning_wgt.files import make_folder, write_file

SHEET, LIST = "PRIVATE-contact-sheet.png", "PRIVATE-problems.txt"
_EXAMPLES, _CLASSES_SHOWN, _FORMS_SHOWN, _SIDE = 10, 30, 5, 96
_THUMBNAIL = ReadOptions(size=(_SIDE, _SIDE), channels=3)
_CURES = {
    "patients": "say who the patients are, or that there are --patients none",
    "classes": "name the classes with --classes",
    "size": "set --size",
    "channels": "set --channels",
    "intensity_range": "set an --intensity-range that suits the images",
    "frames": "give --size three sides, or save each frame as a file",
    "layout": "move the skipped folders into train",
    "repeats": f"unset {OLD_READING}",
}
Section = tuple[str, list[str]]
"""A title, and the findings under it."""


class Inspection:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._reader = Reader(source, options, inspecting=True)
        self._unusable = list(self._reader.catalog.faults)
        self._forms = Counter[str]()
        self._usable: dict[str, ImageSet] = {}
        self._patients: dict[str, set[str]] = {}
        self._splits_in_colour: set[str] = set()
        self._has_overlaps = False
        self._structures: Structures | None = None
        self._objections: dict[str, str] = {}
        self.training: tuple[ImageSet | None, list[str]] = None, []
        """The usable flat training images, which serve only to count, and each one's patient if all have one."""
        self._examples = defaultdict[str, list[torch.Tensor]](list)

    def run(self, out: Path) -> Iterator[Section]:
        """Yield the findings as they are made, and write the contact sheet and a long list of problems into `out`."""
        make_folder(out)
        yield from map(self._split, self._reader.splits)
        forms = [f"{form}: {count}" for form, count in self._forms.most_common(_FORMS_SHOWN)]
        if others := [count for _, count in self._forms.most_common()[_FORMS_SHOWN:]]:
            forms.append(f"{len(others):,} other forms: {sum(others)}")
        yield "Forms", forms
        yield "Skipped", by_cause(self._reader.catalog.skipped)
        yield "Unusable", by_cause(self._unusable)
        yield "No budget may be spent, because", list(self._objections.values())
        yield "Hygiene", self._hygiene()
        written = []
        if self._examples:
            write_file(out / SHEET, _sheet(self._examples))
            written.append(f"{out / SHEET}: a contact sheet, with private images")
        if len(problems := [*self._unusable, *self._reader.catalog.skipped]) > EXAMPLES_SHOWN:
            write_file(out / LIST, "".join(f"{printable(str(problem))}\n" for problem in problems).encode())
            written.append(f"{out / LIST}: every file and line that is unusable or skipped")
        yield "Written", written

    def cures(self) -> list[str]:
        """What the user must do before training."""
        reader, options = self._reader, self._reader.options
        cures = ["repair or remove what is unusable"] if self._unusable else []
        cures += [_CURES[name] for name in self._objections]
        # With a size, one colour image makes its whole split colour, so only whole splits can still differ.
        if len(self._forms) > 1 and (options.size is None or 0 < len(self._splits_in_colour) < len(reader.splits)):
            cures.append("give all images one form with --size and --channels")
        if options.labelled and options.target.gives_classes and len(options.classes or reader.catalog.classes) < 2:
            cures.append("add a second class")
        if "train" not in reader.splits:
            cures.append("add a train split")
        if self._has_overlaps and not options.drop_overlaps:
            cures.append("drop the duplicates and overlaps with --drop-overlaps")
        return cures

    def _split(self, split: str) -> Section:
        reader = self._reader
        records = reader.catalog.splits[split]()
        facts = self._facts(decoder := Decoder(records, reader.options), split)
        has_masks, witnesses, masks = reader.options.target.has_masks and records.masks is None, dict[Any, Any](), None
        if has_masks:
            classes, labels, witnesses, masks = self._masks(split, facts)
        else:
            classes, labels = reader.labels_of(records)
        named, objections, _ = reader.examine(split, records, facts, witnesses)
        for name, words in objections.items():
            if facts and (split == "train" or name in ("patients", "intensity_range", "frames")):
                self._objections.setdefault(name, words)
        self._unusable += [own for index, own in enumerate(named) if isinstance(own, Problem) and index in facts]
        patients = self._patients[split] = {own for own in named if isinstance(own, str)}
        report(list(facts.values()), f"the {split} images", reader.options)
        self._forms.update(image.form for image in facts.values())
        if any(image.channels > 1 for image in facts.values()):
            self._splits_in_colour.add(split)

        rows = np.array(sorted(facts), dtype=np.int64)
        # The images may differ in form, so this set serves only to count.
        usable = self._usable[split] = ImageSet(
            LazyPixels(decoder, len(labels), (1, 1, 1)), labels[rows], classes, task=reader.options.target, rows=rows,
            fingerprints=np.array([facts[row].fingerprint for row in rows], np.uint64),
        )  # fmt: skip
        if split == "train" and not any(own.depth for own in facts.values()):
            own_patients = [own for row in rows.tolist() if named and isinstance(own := named[row], str)]
            self.training = usable, own_patients * (len(own_patients) == len(rows))
        # The background gets a row only if no structure is known.
        for label, name in list(enumerate(classes))[has_masks and len(classes) > 1 : _CLASSES_SHOWN]:
            title = f"{label}: {name}"  # The number helps where the font lacks the name's letters.
            for row in rows[in_class(usable, label)][: _EXAMPLES - len(self._examples.get(title, ()))].tolist():
                image = torch.from_numpy(as_floats(decoder(row)))
                image = flat(image[None])[0] if masks is None else outlined(image, masks(row, image.shape[1:]))
                thumbnail = standardize(Stored(image[: 3 if len(image) == 3 else 1].numpy()), _THUMBNAIL)
                self._examples[title].append(torch.from_numpy(as_floats(thumbnail)))
        sizes = {"images": len(rows), "patients": len(patients), "sites": len(set(records.sites))}
        extent = ", ".join(f"{number} {name}" for name, number in sizes.items() if number or name == "images")
        lines = [f"{name}: {size}" for name, size in zip(classes, class_sizes(usable), strict=True)]
        if reader.options.task == "regression" and len(rows):
            lowest, median, highest = np.percentile(usable.labels, [0, 50, 100])
            lines = [f"{classes[0]}: from {lowest:g} to {highest:g}, with a median of {median:g}"]
        more = [f"{len(lines) - _CLASSES_SHOWN:,} more classes"] * (len(lines) > _CLASSES_SHOWN)
        return f"{split}: {extent}", lines[:_CLASSES_SHOWN] + more

    def _masks(self, split: str, images: dict[int, Facts]) -> tuple[list[str], Any, Any, Any]:
        """The classes, the labels, the witnesses, and a function that gives a mask. An unusable one leaves `images`."""
        reader = self._reader
        records, options, origin = reader.mask_decoder(split, reader.options.size)
        facts, classes = self._facts(Decoder(records, options), origin[1], only=images), {}
        if self._structures is None:
            self._structures = reader.structures_in({records.describe(n): own.values for n, own in facts.items()})
        for index in list(images):
            try:
                classes[index] = self._structures.classes_in(facts[index].values, "it")
            except (KeyError, UsageError) as error:
                self._unusable += [Problem(records.describe(index), str(error).partition(": ")[2][:-1])] * (
                    index in facts
                )
                del images[index]

        def mask(index: int, sides: Any) -> torch.Tensor:
            return torch.tensor(classes[index])[torch.from_numpy(Decoder(records, ReadOptions(sides))(index))[0].long()]

        names, count = self._structures.classes, len(records.paths)
        labels = reader.options.target.encoded([classes.get(index, []) for index in range(count)], len(names))
        return (
            names,
            labels,
            witnesses_of(self._structures, classes, records.describe) if split == "train" else {},
            mask,
        )

    def _facts(self, decoder: Decoder, split: str, only: Container[int] | None = None) -> dict[int, Facts]:
        """Of the usable images, by their index."""
        with closing(decode_each(decoder, self._reader.origin(split), in_memory=False)) as outcomes:
            found = {index: own for index, (own, _) in outcomes if only is None or index in only}
        self._unusable += [own for own in found.values() if isinstance(own, Problem)]
        return {index: own for index, own in found.items() if isinstance(own, Facts)}

    def _hygiene(self) -> list[str]:
        findings = hygiene.examine(self._usable, self._reader.catalog.cells)
        lines, self._has_overlaps = hygiene.in_words(findings), hygiene.has_overlaps(findings)
        for (one, own), (other, theirs) in itertools.combinations(self._patients.items(), 2):
            if shared := [f"patient {name}" for name in sorted(own & theirs)]:
                lines.append(f"{len(shared):,} patients are in both {one} and {other}: {some_of(shared)}.")
                self._has_overlaps = True
        return lines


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

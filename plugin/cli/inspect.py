"""`lightning-wgt inspect`: what a source holds, and all that is wrong with it. It spends no budget."""

import io
from argparse import Namespace
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

from lightning_wgt.cli.options import read_options
from lightning_wgt.common.files import make_folder, write_file
from lightning_wgt.common.progress import progress
from lightning_wgt.data.decoding import Decoder, Observations, form_of
from lightning_wgt.data.images import as_floats
from lightning_wgt.data.pictures import contact_sheet
from lightning_wgt.data.readers.catalog import Records
from lightning_wgt.data.reading import Reader
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.generators.base import conform

SHEET = "PRIVATE-contact-sheet.png"
_EXAMPLES, _CLASSES_SHOWN, _SIDE = 10, 30, 96


@dataclass
class _Findings:
    forms: Counter[str] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)
    examples: defaultdict[str, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))
    has_colour: set[bool] = field(default_factory=set)
    """Of each split. With a size, one colour image makes its whole split colour."""
    seen: dict[str, Observations] = field(default_factory=dict)


def run(options: Namespace) -> None:
    reader = Reader(options.data, read_options(options), inspecting=True)
    make_folder(options.out)
    findings = _Findings(unreadable=list(reader.catalog.missing))
    for split in reader.splits:
        _inspect_split(reader, split, findings)
    _list("Forms", [f"{form}: {count}" for form, count in findings.forms.most_common()])
    _list("Skipped", [f"{path}: {reason}" for path, reason in reader.catalog.skipped])
    _list("Unreadable", findings.unreadable)
    _list("In both train and test", _overlap(findings))
    if findings.examples:
        write_file(options.out / SHEET, _sheet(findings))
        print(f"\nContact sheet, with private images: {options.out / SHEET}")
    cures = ["repair or remove the unreadable files"] if findings.unreadable else []
    if len(findings.forms) > 1 and (options.size is None or len(findings.has_colour) > 1):
        cures.append("give all images one form with --size and --channels")
    if reader.options.labelled and len(options.classes or reader.catalog.classes) < 2:
        cures.append("add a second class")
    if "train" not in reader.splits:
        cures.append("add a train split")
    print(f"Before training, {' and '.join(cures)}." if cures else "Ready for training.", "No budget was spent.")


def _inspect_split(reader: Reader, split: str, findings: _Findings) -> None:
    records = reader.catalog.splits[split]()
    classes, labels = reader.labels_of(records)
    decoder, counts = Decoder(records, reader.options), Counter[int]()
    channels = 1
    seen = findings.seen[split] = Observations()
    for index in progress(range(len(labels)), f"Checking {split}"):
        try:
            pixels, stored = decoder.with_source(index)
        except UsageError as error:
            findings.unreadable.append(str(error))
            continue
        seen.add(pixels, stored)
        counts[labels[index]] += 1
        channels = max(channels, len(pixels))
        findings.forms[form_of(pixels)] += 1
        title = f"{labels[index]}: {classes[labels[index]]}"  # The font may lack a name's script.
        if labels[index] < _CLASSES_SHOWN and len(shown := findings.examples[title]) < _EXAMPLES:
            shown.append(conform(torch.from_numpy(as_floats(pixels))[None], (3, _SIDE, _SIDE))[0])
    _list(f"{split}: {_extent(records, counts.total())}", [f"{name}: {counts[n]}" for n, name in enumerate(classes)])
    seen.report(f"the {split} images", reader.options, grouped=bool(len(records.groups)))
    seen.patients.update(records.groups)
    findings.has_colour.add(channels > 1)


def _extent(records: Records, count: int) -> str:
    parts = {"images": count, "patients": len(set(records.groups)), "sites": len(set(records.sites))}
    return ", ".join(f"{number} {name}" for name, number in parts.items() if number or name == "images")


def _overlap(findings: _Findings) -> list[str]:
    train, test = (findings.seen.get(split, Observations()) for split in ("train", "test"))
    copies = len(set(train.fingerprints) & set(test.fingerprints))
    patients = sorted(train.patients.keys() & test.patients.keys())
    return [f"{copies} identical images"] * bool(copies) + [f"patient {patient}" for patient in patients]


def _list(title: str, lines: list[str]) -> None:
    if lines:
        print(title, *(f"  {_printable(line)}" for line in lines), sep="\n")


def _printable(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _sheet(findings: _Findings) -> bytes:
    from matplotlib.figure import Figure

    rows = torch.full((len(findings.examples), _EXAMPLES, 3, _SIDE, _SIDE), 0.5)
    for row, images in zip(rows, findings.examples.values(), strict=True):
        row[: len(images)] = torch.stack(images)
    axes = Figure(figsize=(_EXAMPLES + 2, len(rows) + 0.5), dpi=_SIDE, layout="constrained").subplots()
    axes.imshow(contact_sheet(rows))
    names = [_printable(name)[:24] for name in findings.examples]
    axes.set_yticks((np.arange(len(rows)) + 0.5) * (_SIDE + 2), names, parse_math=False)
    axes.set(xticks=[], title="Private images, as training would see them")
    content = io.BytesIO()
    axes.figure.savefig(content, format="png")  # type: ignore[union-attr]
    return content.getvalue()

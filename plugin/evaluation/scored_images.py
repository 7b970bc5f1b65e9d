"""Which images of a source are scored, and the pairing of their true answers with the predicted ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.console import progress
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import some_of
from lightning_wgt.data.readers.catalog import SPLITS, FileRecords, Records
from lightning_wgt.data.readers.volumes import grid_of
from lightning_wgt.data.reading import Reader
from lightning_wgt.errors import UsageError
from lightning_wgt.evaluation.class_scores import ClassScorer
from lightning_wgt.evaluation.mask_files import TrueMasks
from lightning_wgt.evaluation.other_scores import MaskScorer, NumberScorer, scores_of_a_mask
from lightning_wgt.evaluation.submissions import PredictedMasks, PredictionTable, matched
from lightning_wgt.publishing.running import PublishedModel
from lightning_wgt.tasks.names import class_named, names_in, spelling_key
from lightning_wgt.tasks.segmentation import mask_at

_NO_FINDING = ("normal", "healthy", "benign", "negative", "neg", "no", "none", "control", "no finding", "false")
_FEWEST_PATIENTS = 3
Scoring = Callable[[], Any]
"""It runs the model or reads the masks, and returns a scorer. All that can be refused quickly has been by then."""


class ClinicalSetting(NamedTuple):
    positive: str | None
    prevalence: Mapping[str | None, float]
    """By class. Under None is one that was given without a name."""

    def for_classes(self, classes: list[str], *, one_class_each: bool) -> tuple[str | None, dict[str, float]]:
        is_binary = one_class_each and len(classes) == 2
        if self.positive is not None and not is_binary:
            raise UsageError("--positive chooses between two classes. Here each class gets its own scores anyway.")
        positive = classes[spelling_key(classes[1]) not in _NO_FINDING] if is_binary else None
        positive = positive if self.positive is None else class_named(self.positive, classes, "--positive")
        stated = {class_named(name, classes, "--prevalence"): own for name, own in self.prevalence.items() if name}
        if None in self.prevalence:
            stated = dict.fromkeys([positive] if positive else classes, self.prevalence[None]) | stated
        if is_binary and len(stated) == 1:
            stated = dict.fromkeys(classes, 1 - sum(stated.values())) | stated
        return positive, stated


class ScoredImages:
    """By default the test split. A source without one is scored whole."""

    def __init__(self, reader: Reader, split: str | None) -> None:
        self.reader, self.notes, self.classes, self.unit = reader, list[str](), list[str](), ""
        wanted = split or ("test" if "test" in reader.splits else "all")
        self.splits = [own for own in reader.splits if wanted == "all" or own == SPLITS[wanted]]
        if not self.splits:
            raise UsageError(f"{reader.name} has no {wanted} images. Its splits are: {', '.join(reader.splits)}.")
        listed = {name: reader.catalog.splits[name]() for name in reader.splits}
        self._parts = [listed.pop(name) for name in self.splits]
        self.records, self.names = _joined(self._parts), _names(self._parts)
        self.others = _names(listed.values())
        if listed:
            self.notes.append(
                f"Only the {wanted} split is scored. --split all adds its {len(self.others):,} other images."
            )

    def patients(self) -> NDArray[np.int64]:
        """An image whose patient is unknown counts as a patient of its own."""
        names = list(map(spelling_key, self.reader.patients.as_written(self.records)))
        if len(set(names) - {""}) < _FEWEST_PATIENTS:  # One or two ids for all files are placeholders.
            column = self.reader.catalog.unused_patient_column
            self.notes.append(
                "No patients are named, so the intervals count images, and are too narrow if a person has several."
                + f" If the column {column!r} names them, give it as --columns.patient." * bool(column)
            )
            return np.arange(len(names))
        if unknown := names.count(""):
            self.notes.append(f"{unknown:,} images have no patient, and each counts as a patient of its own.")
        return np.unique([name or f"\0{index}" for index, name in enumerate(names)], return_inverse=True)[1]

    def truth(self, classes: list[str], origin: Path) -> torch.Tensor:
        """The numbers, or for each image and class whether it is in it. `classes` are those that `origin` predicts."""
        reader, task, self.classes = self.reader, self.reader.options.target, classes
        if not task.gives_classes:
            return torch.from_numpy(reader.labels_of(self.records)[1])
        numbers = {spelling_key(own): n for n, own in enumerate(classes)}
        present = {name for own in self.records.labels for name in names_in(own)}
        if all(map(str.isdecimal, present)) and not any(map(str.isdecimal, classes)):  # Arrays number their classes.
            meant = dict(enumerate(reader.options.classes or classes))
            numbers = {str(n): numbers[key] for n, own in meant.items() if (key := spelling_key(own)) in numbers}
            listing = some_of([f"{n} for {own}" for n, own in meant.items()], 20)
            self.notes.append(
                f"The data's labels are numbers, and were taken as {listing}. --classes sets their order."
            )
        unknown = sorted(name for name in present if spelling_key(name) not in numbers)
        if unknown and (task.one_class_each or len(unknown) == len(present)):
            raise UsageError(
                f"{origin} is for the classes {some_of(classes, 20)}, and the data has {some_of(unknown, 20)}. Give "
                "both the same names."
            )
        self.notes += [f"The data's {some_of(unknown, 20)} is not predicted, and is left out."] * bool(unknown)
        truth = torch.zeros(len(self.names), len(classes), dtype=torch.int64)
        for row, label in enumerate(self.records.labels):
            truth[row, [numbers[spelling_key(name)] for name in names_in(label) if name not in unknown]] = 1
        if absent := [name for name, own in zip(classes, truth.T, strict=True) if not own.any()]:
            self.notes.append(f"No image has {some_of(absent, 20)}, whose sensitivity is therefore unknown.")
        return truth

    def mask_scorer(self, true: TrueMasks, predicted: Iterable[Callable[[Sequence[int]], torch.Tensor]]) -> MaskScorer:
        """Each of `predicted` gives a mask with the sides that it is asked for."""
        self.classes, rows, files = true.structures.classes, [], self.records
        assert isinstance(files, FileRecords)
        grids = list(map(grid_of, files.paths)) if files.are_volumes else []
        self.unit = "pixels" if not grids else "mm" if all(grid.is_stated for grid in grids) else "voxels"
        for index, mask_with in enumerate(predicted):
            mask = true[index]
            spacing = grids[index].upright_spacing if self.unit == "mm" else [1.0] * mask.ndim
            rows.append(scores_of_a_mask(mask_with(mask.shape), mask, len(self.classes), spacing))
        return MaskScorer(self.classes[1:], torch.stack(rows))


def of_a_model(
    folder: Path, source: str, reading: ReadOptions, split: str | None, setting: ClinicalSetting, device: str
) -> tuple[ScoredImages, Scoring]:
    model = PublishedModel(folder, device)
    about, task = model.about, model.about.task
    if reading.target != task and (reading.task or reading.multilabel):
        raise UsageError(f"The model {folder} is for {task.name}. Leave out --task.")
    reading = replace(reading, task=task.key, multilabel=False, purpose="scoring")
    images = ScoredImages(model.reader(source, reading), split)
    read = (model.read(images.reader, name) for name in images.splits)
    if task.has_masks:
        true = TrueMasks(images.reader, images.records, about.classes, about.mask_values)
        logits = (own for split in read for own in model.logits(split))
        return images, lambda: images.mask_scorer(true, (lambda sides, own=own: mask_at(own, sides) for own in logits))
    truth = images.truth(about.classes, folder)
    stated = _stated(setting, images)

    def scorer() -> Any:
        chances = torch.cat(list(map(model.probabilities, read))).double()
        return _scorer(images, truth, chances, None, stated)

    return images, scorer


def of_predictions(
    path: Path, source: str, reading: ReadOptions, split: str | None, setting: ClinicalSetting
) -> tuple[ScoredImages, Scoring]:
    table = None if path.is_dir() else PredictionTable(path)
    if not reading.task and not reading.multilabel:
        reading = replace(reading, task="segmentation" if table is None else table.likely_task)
    if (task := reading.target).has_masks != (table is None):
        raise UsageError("Predicted masks must be a folder, and all other predictions a CSV file. Check --task.")
    images = ScoredImages(Reader(source, replace(reading, purpose="scoring")), split)
    if table is None:
        true = TrueMasks(images.reader, images.records)
        saved = PredictedMasks(path, true.images, images.others, true.structures, images.notes)
        each = (lambda _, index=index: saved[index] for index in progress(range(len(images.names)), "Scoring"))
        return images, lambda: images.mask_scorer(true, each)
    if not task.gives_classes and len(table.classes) != 1:
        raise UsageError(f"For regression {path} needs a path and one column of numbers, and has {len(table.classes)}.")
    truth = images.truth(table.classes or list(reading.classes or images.reader.catalog.classes), path)
    rows, kind = (
        matched(table.paths, images.names, images.others, path, images.notes),
        {"one_class_each": task.one_class_each},
    )
    chances = table.chances(**kind) if task.gives_classes else table.numbers()
    answers = table.answers(images.classes, **kind) if task.gives_classes else None
    found = [None if own is None else own[rows] for own in (chances, answers)]
    stated = _stated(setting, images)
    return images, lambda: _scorer(images, truth, found[0], found[1], stated)


def _stated(setting: ClinicalSetting, images: ScoredImages) -> tuple[str | None, dict[str, float]]:
    task = images.reader.options.target
    if task.gives_classes and len(images.classes) < 2:
        raise UsageError(f"There is only the class {some_of(images.classes)}. Scores need at least two.")
    if not task.gives_classes and (setting.positive or setting.prevalence):
        raise UsageError(f"--positive and --prevalence are for classes, and this is {task.name}. Leave them out.")
    return setting.for_classes(images.classes, one_class_each=task.one_class_each) if task.gives_classes else (None, {})


def _scorer(images: ScoredImages, truth: torch.Tensor, chances: Any, answers: Any, stated: Any) -> Any:
    task = images.reader.options.target
    if chances is not None and not chances.isfinite().all():
        raise UsageError("The model gives no finite answer for some images, so it cannot be scored.")
    if not task.gives_classes:
        return NumberScorer(truth, chances[:, 0])
    if answers is None:
        labels = task.decided(chances).numpy()
        answers = torch.from_numpy(np.column_stack([task.in_class(labels, n) for n in range(len(images.classes))]))
    return ClassScorer(images.classes, truth, answers.long(), chances, task.one_class_each, *stated)


def _names(parts: Iterable[Records]) -> list[str]:
    return [records.describe(index) for records in parts for index in range(len(records.labels))]


def _joined(parts: list[Records]) -> Records:
    """Enough of several splits to name their labels, patients and subgroups."""
    joined: Any = replace(parts[0]) if isinstance(parts[0], FileRecords) else Records()
    for name in ("paths", "labels", "cells") if isinstance(joined, FileRecords) else ("labels",):
        setattr(joined, name, [own for records in parts for own in getattr(records, name)])
    return joined

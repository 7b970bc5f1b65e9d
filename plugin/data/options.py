"""The options that say how to read data. The parser imports this file, so it must not import torch.

To add one, declare a field here and name it as a parameter of `read_images`, `synthesize` and both data modules. They
pick it up with `ReadOptions.among(locals())`, and the commands make its flag from the field.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from lightning_wgt.data import limits
from lightning_wgt.errors import UsageError, require_count

if TYPE_CHECKING:
    from lightning_wgt.data.framing import FramingStep
    from lightning_wgt.tasks import Task

EMBEDDED_DIGITS = "embedded:digits"
"""The source that stands for the 5,000 digits which are installed with this package."""

DICOM = "dicom"
"""As `patients`, it stands for each file's PatientID."""
OLD_READING = "LIGHTNING_WGT_OLD_READING"
"""The environment variable that sets `ReadOptions.old_reading` for every source."""
UNCERTAIN = ("negative", "positive", "drop")
TASKS = ("classification", "multilabel", "segmentation", "regression")
ON, OFF = ("true", "yes", "on"), ("false", "no", "off")

ColumnNames = Mapping[str, str | Sequence[str]]


def flag(description: str, **parsing: Any) -> dict[str, Any]:
    """Put this in a field's `Annotated` type to give the field a flag. `parsing` goes to `add_argument`."""
    return {"help": description, **parsing}


def share(text: str) -> float:
    """As people type one: 0.05, 0,05 or 5%."""
    try:
        value = float(text.strip().replace(",", ".").removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 < value < 1:
        raise UsageError(f"{text!r} is no share above 0 and below 1. Write it as 0.05 or as 5%.")
    return value


def shares_by_class(words: Sequence[str] | None) -> dict[str | None, float]:
    """Of words such as pneumonia=5%. A share without a name is kept under None."""
    return {name or None: share(value) for name, _, value in (word.rpartition("=") for word in words or ())}


class FromFlags:
    """The base of a dataclass of settings, from whose fields the command line makes its flags."""

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """Pick the fields out of parsed flags or of a function's `locals()`. Those that are absent keep the default."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Columns:
    """A manifest's own headers. Where one is None, the usual spellings are looked for."""

    path: Annotated[str | None, flag("the manifest's column of file names", metavar="HEADER")] = None
    label: Annotated[
        tuple[str, ...] | None, flag("the column of labels, or one column for each class", nargs="+", metavar="HEADER")
    ] = None
    mask: Annotated[str | None, flag("for segmentation, the column of masks", metavar="HEADER")] = None
    patient: Annotated[str | None, flag("the column of patients", metavar="HEADER")] = None
    site: Annotated[str | None, flag("the column of sites", metavar="HEADER")] = None
    split: Annotated[str | None, flag("the column that says train, val or test", metavar="HEADER")] = None


@dataclass(frozen=True)
class ReadOptions(FromFlags):
    """Public settings, checked and brought into one form. `read_images` describes them."""

    size: Annotated[
        tuple[int, ...] | None,
        flag(
            "resize to one side, to height and width, or to the three sides of a volume",
            type=int,
            nargs="+",
            metavar="SIDE",
        ),
    ] = None
    channels: Annotated[int | None, flag("1 for grey, 3 for colour", type=int)] = None
    classes: Annotated[tuple[str, ...] | None, flag("the class names, in label order", nargs="+")] = None
    intensity_range: Annotated[
        tuple[float, float] | None,
        flag("the stored values that mean black and white", type=float, nargs=2, metavar=("BLACK", "WHITE")),
    ] = None
    columns: Annotated[Columns | None, Columns] = None
    image_root: Annotated[
        str | None, flag("the folder below which a manifest's images lie (default: its own)", metavar="FOLDER")
    ] = None
    multilabel: Annotated[bool, flag("an image may have any number of the classes", action="store_true")] = False
    task: Annotated[str | None, flag("what a model predicts (default: classification)", choices=TASKS)] = None
    uncertain: Annotated[str | None, flag("what -1 means in a column of findings", choices=UNCERTAIN)] = None
    patients: Annotated[
        str | Literal[False] | None,
        flag("a regular expression that finds the patient in a path, dicom for PatientID, or none if there are none"),
    ] = None
    drop_overlaps: Annotated[
        bool, flag("drop repeated images, and held-out ones that overlap with training", action="store_true")
    ] = False
    pixel_cache: Annotated[
        bool | str | None, flag("the folder for the private copy of the decoded images, or off", metavar="FOLDER")
    ] = None
    labelled: bool = True
    purpose: Literal["training", "pool", "prediction", "scoring"] = "training"
    """Only training must know every patient, and prediction takes every file, whatever its split."""
    old_reading: bool = False
    """Read files as earlier versions did, for the runs that they began and the models that they trained."""
    framing: tuple["FramingStep", ...] = ()
    """For a model's predictions. These steps come before `size`."""
    joins_channels: bool = False
    """For a model's predictions: files whose names differ only in a last _0000, _0001 and so on are one volume."""

    @property
    def target(self) -> "Task":
        """Images without labels are read as one class."""
        from lightning_wgt.tasks import task_for

        return task_for(self.multilabel, self.task if self.labelled else None)

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise UsageError(f"channels must be 1 (grey) or 3 (colour), not {self.channels!r}.")
        if self.uncertain not in (None, *UNCERTAIN):
            raise UsageError(f"uncertain must be one of {', '.join(UNCERTAIN)}, not {self.uncertain!r}.")
        for name in ("multilabel", "drop_overlaps"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.task not in (None, *TASKS) or (self.multilabel and self.task not in (None, "multilabel")):
            raise UsageError(f"task must be one of {', '.join(TASKS)}, and agree with multilabel. It is {self.task!r}.")
        # Stored settings know the first two tasks by `multilabel` alone.
        object.__setattr__(self, "multilabel", self.multilabel or self.task == "multilabel")
        object.__setattr__(self, "task", self.task if self.task in TASKS[2:] else None)
        if self.multilabel and not self.labelled:
            raise UsageError("Images without labels cannot be multi-label. Leave out one of the two options.")
        for checked in (_size, _classes, _intensity_range, _columns, _image_root, _patients, _pixel_cache):
            if (value := getattr(self, name := checked.__name__[1:])) is not None:
                object.__setattr__(self, name, checked(value))


def _size(size: int | Sequence[int]) -> tuple[int, ...]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2, 3):
        raise UsageError(f"size must be one side, (height, width) or the three sides of a volume, not {size!r}.")
    for side in sides:
        require_count("size", side)
        if side > limits.SIDE_AFTER_RESIZING:
            raise UsageError(f"size is {side}, and the limit is {limits.SIDE_AFTER_RESIZING}. Choose a smaller one.")
    if len(sides) == 3 and math.prod(sides) > limits.VOXELS_AFTER_RESIZING:
        raise UsageError(
            f"size has more voxels than the limit of {limits.VOXELS_AFTER_RESIZING:,}. Choose a smaller one."
        )
    return tuple(map(int, sides * 2 if len(sides) == 1 else sides))


def _classes(classes: Sequence[str | int]) -> tuple[str, ...]:
    names = tuple(str(name) for name in classes)
    if isinstance(classes, str) or not names or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of different names, not {classes!r}.")
    return names


def _intensity_range(bounds: Sequence[float]) -> tuple[float, float]:
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise UsageError(f"intensity_range must be (black, white) with black below white, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


def _columns(columns: Any) -> Columns | None:
    given, roles = vars(columns) if isinstance(columns, Columns) else columns, Columns.__dataclass_fields__
    if not isinstance(given, Mapping) or not given.keys() <= roles.keys():
        raise UsageError(f"columns must map some of {', '.join(roles)} to a manifest's headers, not {columns!r}.")
    checked: dict[str, Any] = {}
    for role, value in given.items():
        is_list = role == "label" and isinstance(value, Iterable) and not isinstance(value, str)
        headers = tuple(value) if is_list else (value,)
        if value is None:
            continue
        if not headers or not all(isinstance(name, str) and name.strip() for name in headers):
            raise UsageError(f"The {role} in columns must be a header, not {value!r}. Only label may be a list.")
        if len(set(headers)) < len(headers):
            raise UsageError(f"The label in columns names a header twice: {value!r}. Give each once.")
        checked[role] = headers if role == "label" else value
    return Columns(**checked) if checked else None


def _image_root(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"image_root must be a folder, not {folder!r}.")
    return os.fspath(folder)


def _patients(pattern: Any) -> str | Literal[False]:
    try:
        if pattern is False or pattern.lower() in ("none", *OFF):
            return False
        return DICOM if pattern.lower() == DICOM else re.compile(pattern).pattern
    except (re.error, AttributeError) as error:
        raise UsageError(
            "patients must be a regular expression that finds the patient in a path, 'dicom' or False, not "
            f"{pattern!r}."
        ) from error


def _pixel_cache(place: Any) -> bool | str:
    if isinstance(place, bool | str) and str(place).lower() in ON + OFF:
        return str(place).lower() in ON
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise UsageError(f"pixel_cache must be a folder, True or False, not {place!r}.")
    return os.fspath(place)

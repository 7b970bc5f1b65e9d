"""Whose each image is. A patient follows from the image's own row, file or path, and from no other image."""

import os
import re
import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import fingerprint
from lightning_wgt.data.options import DICOM, ReadOptions
from lightning_wgt.data.problems import Problem, refuse, some_of
from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.catalog import Catalog, FileRecords, Records
from lightning_wgt.data.readers.manifest import NO_PATIENT
from lightning_wgt.data.readers.walking import visible
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.names import spelling_key

PatientNames = Sequence[Any] | Callable[[Path], Any]
"""Each image's patient, in the order of `read_images`, or a function from an image's path to its patient."""

_FEWEST_IDS = 3
_IF_REAL = "If they are the patients, set patients='dicom' (--patients dicom)."
_WAY_OUT = "To let ε cover only one image, set patients=False (--patients none)."
_TWO_PATIENTS = "its links lead to two patients. Keep it under one"


def hashed(groups: PatientNames, count: int, records: Records | None) -> NDArray[np.uint64]:
    if callable(groups):
        if not isinstance(records, FileRecords):
            raise UsageError(
                "groups can be a function only if the images are files. Give a list with one patient for each."
            )
        linked = records.aliases.items()
        refuse([Problem(str(file), _TWO_PATIENTS) for file, paths in linked if len({*map(groups, paths)}) > 1])
        groups = [groups(path) for path in records.paths]
    if isinstance(groups, str | Mapping) or len(groups) != count:
        raise UsageError(f"groups must list one patient for each of the {count} training images, in their order.")
    names = [name.item() if hasattr(name, "item") else name for name in groups]
    if not all(isinstance(name, str | int) and name != "" for name in names):
        raise UsageError("Each entry of groups must be a name or a whole number, and none may be missing.")
    return np.array([fingerprint(str(name)) for name in names], dtype=np.uint64)


def require_files(records: Records, groups: PatientNames | None) -> FileRecords:
    """For the option `patients`, which must be the only thing that names them."""
    if not isinstance(records, FileRecords):
        raise UsageError("patients= (--patients) needs a source of image files. For others, give groups=.")
    if groups is not None or len(records.patients):
        other = "the manifest's patient column" if groups is None else "groups="
        raise UsageError(f"Both patients= (--patients) and {other} name the patients. Keep one of them.")
    return records


class Patients:
    """Finds the patients of a source's splits. Ask for `train` first, since the others must follow it."""

    def __init__(self, catalog: Catalog, options: ReadOptions) -> None:
        self._catalog, self._option = catalog, options.patients
        self.by_default = options.patients is None and options.purpose == "training" and not options.old_reading
        """Whether patients are looked for unasked."""
        self.train_has_ids: bool | None = None

    def named(self, records: Records, ids: Sequence[str] = ()) -> Sequence[str | Problem]:
        """Those that a column or the option names, if any. `ids` are the PatientIDs in the files' DICOM headers."""
        if not self._option:
            return records.patients
        files = require_files(records, None)
        if self._option == DICOM:
            return list(map(_in_header, files.paths, ids))
        return [self._in_path(files.aliases.get(file, [file]), self._option) for file in files.paths]

    def of(self, split: str, records: Records, ids: Mapping[int, str]) -> tuple[Sequence[str | Problem], str]:
        """The patients, or else why there may be some that cannot be told. `ids` has the usable files' PatientIDs.

        The headers serve only if every file has an id and there are several, so no one patient decides what ε covers.
        """
        all_ids = [ids.get(index, "") for index in range(len(records.labels))]
        if (named := self.named(records, all_ids)) or not self.by_default or not isinstance(records, FileRecords):
            return named, ""
        if header := self._catalog.unused_patient_column:
            return (), (
                f"Does the column {header!r} name the patients? If so, set columns={{'patient': {header!r}}} "
                f"(--columns.patient {shlex.quote(header)}). {_WAY_OUT}"
            )
        follows = self.train_has_ids if split != "train" else None
        if split == "train":
            self.train_has_ids = any(all_ids)
        if not any(all_ids) and not follows:
            return (), ""
        found = list(map(_in_header, records.paths, all_ids))
        cure = f"Name the patients in a manifest, or by their paths with patients= (--patients). {_WAY_OUT}"
        if follows is None and len(set(map(spelling_key, ids.values()))) == 1:
            return (), f"All {split} files have one DICOM PatientID, {max(all_ids)!r}, so it tells nobody apart. {cure}"
        lacking = [records.describe(index) for index in ids if isinstance(found[index], Problem)]
        if lacking or follows is False:
            without = some_of(lacking) if lacking else "those in train"
            return (), f"Some files have a DICOM PatientID, and others have none: {without}. {cure}"
        if follows is None and len(set(found)) < min(_FEWEST_IDS, len(ids)):
            return (), f"The {split} files have only two DICOM PatientIDs, which may be placeholders. {_IF_REAL} {cure}"
        return found, ""

    def of_one(self, split: str, index: int) -> Hashable:
        """For a file of a split that has not been decoded, in a source that has patients."""
        records = self._catalog.splits[split]()
        if len(records.patients):
            return records.patients[index]
        assert isinstance(records, FileRecords)
        if self._option and self._option != DICOM:
            return self._in_path([records.paths[index]], self._option)
        return _in_header(records.paths[index], _id_in(records.paths[index]))

    def as_written(self, records: Records) -> list[str]:
        """For predictions and scores, which need no guarantee. An image whose patient is unknown gets an empty name."""
        if not isinstance(records, FileRecords) or self._option is False:
            return [""] * len(records.labels)
        if self._option not in (None, DICOM):
            names = [self._match(path, str(self._option)) for path in records.paths]
        elif self._option is None and "patient" in self._catalog.roles:
            names = [cells[self._catalog.roles["patient"][0]] for cells in records.cells]
        else:
            names = [_id_in(path) if path.is_dir() or dicom.is_dicom(path) else "" for path in records.paths]
        return ["" if spelling_key(name) in NO_PATIENT else name for name in names]

    def _match(self, path: Path, pattern: str) -> str:
        # Folders above the source are no part of it, and one of them might match for every image.
        found = re.search(pattern, Path(os.path.relpath(path, self._catalog.root)).as_posix())
        return (found[1 if found.re.groups else 0] or "") if found else ""

    def _in_path(self, paths: Sequence[Path], pattern: str) -> str | Problem:
        names = {spelling_key(self._match(path, pattern)) for path in paths} - NO_PATIENT
        if len(names) == 1:
            return names.pop()
        cause = _TWO_PATIENTS if names else f"patients={pattern!r} finds no patient in its path. Correct the expression"
        return Problem(str(paths[0]), cause)


def _in_header(file: Path, patient_id: str) -> str | Problem:
    if (key := spelling_key(patient_id)) in NO_PATIENT:
        return Problem(str(file), "it has no DICOM PatientID. Remove it, or name the patients in a manifest")
    return key


def _id_in(path: Path) -> str:
    return dicom.patient_id(path) if not path.is_dir() else max(map(dicom.patient_id, visible(path)), default="")

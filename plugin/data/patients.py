"""Whose each image is. A patient follows from the image's own row, file or path, and from no other image."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import fingerprint
from lightning_wgt.data.options import DICOM
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import FileRecords, Records, spelling_key
from lightning_wgt.data.readers.manifest import NO_PATIENT
from lightning_wgt.errors import UsageError

Groups = Sequence[Any] | Callable[[Path], Any]
"""Each image's patient, in the order of `read_images`, or a function from an image's path to its patient."""


def hashed(groups: Groups, count: int, records: Records | None) -> NDArray[np.uint64]:
    if callable(groups):
        if not isinstance(records, FileRecords):
            raise UsageError(
                "groups can be a function only if the images are files. Give a list with one patient for each."
            )
        groups = [groups(path) for path in records.paths]
    if isinstance(groups, str | Mapping) or len(groups) != count:
        raise UsageError(f"groups must list one patient for each of the {count} training images, in their order.")
    names = [name.item() if hasattr(name, "item") else name for name in groups]
    if not all(isinstance(name, str | int) and name != "" for name in names):
        raise UsageError("Each entry of groups must be a name or a whole number, and none may be missing.")
    return np.array([fingerprint(str(name)) for name in names], dtype=np.uint64)


def require_files(records: Records, groups: Groups | None) -> FileRecords:
    """For the option `patients`, which must be the only thing that names them."""
    if not isinstance(records, FileRecords):
        raise UsageError("patients= (--patients) needs a source of image files. For others, give groups=.")
    if groups is not None or len(records.groups):
        other = "the manifest's patient column" if groups is None else "groups="
        raise UsageError(f"Both patients= (--patients) and {other} name the patients. Keep one of them.")
    return records


def patient_of(file: Path, patients: str, root: Path, patient_id: str = "") -> str | Problem:
    """`patients` is the option, and `patient_id` what the file's DICOM header holds."""
    if patients == DICOM:
        name, cause = patient_id, "it has no DICOM PatientID. Remove it, or name the patients in a manifest"
    else:
        # Folders above the source are no part of it, and one of them might match for every image.
        match = re.search(patients, Path(os.path.relpath(file, root)).as_posix())
        name = (match[1 if match.re.groups else 0] or "") if match else ""
        cause = f"patients={patients!r} finds no patient in its path. Correct the expression"
    return Problem(str(file), cause) if (key := spelling_key(name)) in NO_PATIENT else key

"""The slices of a DICOM series, or the frames of one file, in their true order and with their geometry."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.walking import visible
from lightning_wgt.errors import UsageError

AXIAL = np.diag([-1.0, -1.0, 1.0, 1.0])
"""DICOM's first two axes run to the patient's left and back, and NIfTI's the other way."""
_UNEVENNESS = 0.1


class _Slice(NamedTuple):
    file: Path
    frame: int
    position: NDArray[np.float64] | None
    number: float


class Series(NamedTuple):
    slices: list[_Slice]
    sides: tuple[int, int, int]
    """Columns, rows and slices."""
    affine: NDArray[np.float64]
    has_geometry: bool
    patient: str

    def frames(self) -> NDArray[Any]:
        """(slices, channels, rows, columns), in the modality's units, and with white as the larger value."""
        files = {file: dicom.all_frames(file) for file in dict.fromkeys(own.file for own in self.slices)}
        return np.stack([files[own.file][own.frame] for own in self.slices])


def series_at(path: Path) -> Series:
    """A folder that holds one series, or a file."""
    files = [own for own in visible(path) if own.is_file() and dicom.is_dicom(own)] if path.is_dir() else [path]
    headers = {file: dicom.header_of(file) for file in files if not dicom.holds_no_image(file)}
    if damaged := [file.name for file, header in headers.items() if "Rows" not in header]:
        raise UsageError(f"its slice {damaged[0]} cannot be read. Repair it")
    if (
        len({(own.get("SeriesInstanceUID"), own.Rows, own.Columns, own.get("PatientID")) for own in headers.values()})
        != 1
    ):
        raise UsageError("it does not hold exactly one DICOM series. Give each series a folder of its own")
    first = next(iter(headers.values()))
    slices = [own for file, header in headers.items() for own in _slices_in(file, header)]
    measures = dicom.holder_of(first, "PixelMeasuresSequence")
    directions = dicom.holder_of(first, "PlaneOrientationSequence").get("ImageOrientationPatient")
    across, down = np.array(directions or [1, 0, 0, 0, 1, 0], float).reshape(2, 3)
    normal, has_geometry = np.cross(across, down), bool(directions) and all(own.position is not None for own in slices)
    step = normal * float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 1)
    if has_geometry:
        slices.sort(key=lambda own: float(own.position @ normal))
        step = _even_step(np.array([own.position for own in slices])) if len(slices) > 1 else step
    elif len({(own.number, own.frame) for own in slices}) < len(slices):
        raise UsageError("its slices have neither positions nor numbers, so their order is unknown. Export it again")
    else:
        slices.sort(key=lambda own: (own.number, own.frame))
    between_rows, between_columns = map(float, measures.get("PixelSpacing") or (1, 1))
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([across * between_columns, down * between_rows, step])
    affine[:3, 3] = slices[0].position if has_geometry else 0
    return Series(
        slices, (first.Columns, first.Rows, len(slices)), AXIAL @ affine, has_geometry, dicom.patient_in(first)
    )


def _slices_in(file: Path, header: Any) -> list[_Slice]:
    count, number = int(header.get("NumberOfFrames") or 1), float(header.get("InstanceNumber") or 0)
    dicom.check_frames(header, count)
    holders = [dicom.holder_of(header, "PlanePositionSequence", frame) for frame in range(count)]
    # Frames that share one position follow each other in time, or along offsets that are given elsewhere.
    places = [own.get("ImagePositionPatient") if own is not header or count == 1 else None for own in holders]
    return [_Slice(file, frame, np.array(own, float) if own else None, number) for frame, own in enumerate(places)]


def _even_step(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    steps = np.diff(positions, axis=0)
    mean = steps.mean(axis=0)
    if not mean.any() or np.linalg.norm(steps - mean, axis=1).max() > _UNEVENNESS * np.linalg.norm(mean):
        raise UsageError("its slices are unevenly spaced, so one is missing or repeated. Restore the whole series")
    return mean

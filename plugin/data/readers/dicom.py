"""DICOM files, through pydicom."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_wgt.data import limits
from lightning_wgt.data.readers.stored import Stored, channels_first
from lightning_wgt.errors import UsageError

SUFFIXES = (".dcm", ".dicom", ".ima")
# A file without a preamble starts with the number of its first group of elements, in either byte order.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
# Scanners store CT in many ways, and this range makes a Hounsfield value the same grey in all.
_HOUNSFIELD = (-1024.0, 3071.0)


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    if start[128:] == b"DICM" or path.suffix.lower() in SUFFIXES:
        return True
    return start.startswith(_FIRST_GROUPS) and "Rows" in _header(path)


def _header(path: Path) -> Any:
    """Empty if the file is damaged."""
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            return pydicom.dcmread(path, force=True, stop_before_pixels=True, defer_size=2**16)
    except Exception:  # pydicom raises many unrelated types.
        return pydicom.Dataset()


def holds_no_image(path: Path) -> bool:
    """True of reports, plans and indexes. A damaged file is not known to be one, so reading it gives an error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            header = _header(path)
            kind = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
            return "Rows" not in header and "Image Storage" not in kind.name
    except Exception:  # pydicom raises many unrelated types.
        return False


def decode_dicom(path: Path) -> Stored:
    """The first frame, in the modality's units. A viewer's window is not applied, as it differs from file to file."""
    import pydicom
    from pydicom import pixels, uid

    with warnings.catch_warnings(action="ignore"):  # They are about fields that do not bear on the pixels.
        file = pydicom.dcmread(path, force=True, defer_size=2**16)
        limits.check_pixels(file.Rows, file.Columns)
        if "TransferSyntaxUID" not in file.file_meta:
            implicit, little_endian = file.original_encoding
            explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
            file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
        try:
            values = pixels.pixel_array(file, index=0)
        except RuntimeError as error:
            raise UsageError(
                f"its pixels ({file.file_meta.TransferSyntaxUID.name}) could not be unpacked. Unless it is damaged, "
                "pydicom needs another decoder: pip install 'pylibjpeg[all]'"
            ) from error
        full_range = _stored_range(file) if values.dtype.kind != "f" else None
        if file.PhotometricInterpretation == "PALETTE COLOR":
            # Some scanners store a palette's 8-bit entries in 16-bit words, whatever its descriptor says.
            palette = pixels.apply_color_lut(np.arange(2**file.BitsStored).astype(values.dtype), file)
            values = pixels.apply_color_lut(values, file).astype(np.uint8 if palette.max() < 256 else np.uint16)
            full_range = None
        elif values.ndim == 2:
            values, full_range = _rescaled(file, values, full_range)
        return Stored(
            channels_first(values, prefer_last=True),
            full_range,
            low_is_white=file.PhotometricInterpretation == "MONOCHROME1",
            frames=int(file.get("NumberOfFrames") or 1),
            patient=str(file.get("PatientID") or "").strip(),
        )


def _stored_range(file: Any) -> tuple[float, float]:
    lowest = -(2 ** (file.BitsStored - 1)) if file.PixelRepresentation else 0
    return lowest, lowest + 2**file.BitsStored - 1


def _rescaled(file: Any, values: Any, full_range: tuple[float, float] | None) -> tuple[Any, tuple[float, float] | None]:
    from pydicom.pixels import apply_modality_lut

    source = file
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):  # Enhanced CT and MR.
        if file.get(groups) and file[groups][0].get("PixelValueTransformationSequence"):
            source = file[groups][0].PixelValueTransformationSequence[0]
    if source.get("ModalityLUTSequence"):
        return apply_modality_lut(values, source), (0, 2 ** source.ModalityLUTSequence[0].LUTDescriptor[2] - 1)
    if source.get("RescaleSlope") is None and source.get("RescaleIntercept") is None:
        return values, full_range
    slope, intercept = float(source.get("RescaleSlope") or 1), float(source.get("RescaleIntercept") or 0)
    if file.get("Modality") == "CT":
        full_range = _HOUNSFIELD
    elif full_range is not None:
        low, high = sorted(slope * end + intercept for end in full_range)
        full_range = (low, high)
    return values.astype(np.float64) * slope + intercept, full_range

"""DICOM files, through pydicom."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_wgt.data import limits, pixels
from lightning_wgt.data.pixels import Stored, channels_first
from lightning_wgt.errors import UsageError

SUFFIXES = (".dcm", ".dicom", ".ima")
# A file without a preamble starts with the number of its first group of elements, in either byte order.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
# Scanners store CT in many ways, and this range makes a Hounsfield value the same grey in all.
_HOUNSFIELD = (-1024.0, 3071.0)
_USED_OF_A_GOOD_WINDOW = 0.25


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    if start[128:] == b"DICM" or path.suffix.lower() in SUFFIXES:
        return True
    return start.startswith(_FIRST_GROUPS) and "Rows" in header_of(path)


def header_of(path: Path) -> Any:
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
            header = header_of(path)
            kind = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
            return "Rows" not in header and "Image Storage" not in kind.name
    except Exception:  # pydicom raises many unrelated types.
        return False


def patient_id(path: Path) -> str:
    return patient_in(header_of(path))


def patient_in(file: Any) -> str:
    return str(file.get("PatientID") or "").strip()


def holds_slices(folder: Path) -> bool:
    return any(file.is_file() and is_dicom(file) for file in folder.iterdir())


def check_frames(header: Any, count: int) -> None:
    limits.check_voxels((header.Columns, header.Rows, count))


def all_frames(path: Path) -> list[Any]:
    """With their channels first, in the modality's units, and with white as the larger value."""
    file = _opened(path)
    found = [_frame_of(file, frame) for frame in range(int(file.get("NumberOfFrames") or 1))]
    return [own.values.astype(np.float32) * (-1 if own.low_is_white else 1) for own in found]


def decode_dicom(path: Path) -> Stored:
    """The first frame, in the modality's units."""
    return _frame_of(_opened(path), 0)


def _opened(path: Path) -> Any:
    import pydicom
    from pydicom import uid

    with warnings.catch_warnings(action="ignore"):  # They are about fields that do not bear on the pixels.
        file = pydicom.dcmread(path, force=True, defer_size=2**16)
        if file.file_meta.get("TransferSyntaxUID") in uid.MPEGTransferSyntaxes:
            raise UsageError("it is a video. Video is not supported, so save the frames that you need as images")
        limits.check_pixels(file.Rows, file.Columns)
        if "TransferSyntaxUID" not in file.file_meta:
            implicit, little_endian = file.original_encoding
            explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
            file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return file


def _frame_of(file: Any, frame: int) -> Stored:
    from pydicom import pixels

    with warnings.catch_warnings(action="ignore"):
        try:
            values = pixels.pixel_array(file, index=frame)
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
            shown = ... if (padding := file.get("PixelPaddingValue")) is None else values != padding
            values, full_range = _rescaled(file, values, full_range, frame)
        scale, is_inverted = before = full_range, file.PhotometricInterpretation == "MONOCHROME1"
        if values.ndim == 2:
            scale = _black_and_white(file, values[shown], full_range)
            # MONOCHROME1 with INVERSE says one thing twice.
            is_inverted |= str(file.get("PresentationLUTShape")).strip().upper() == "INVERSE"
        return Stored(
            channels_first(values, prefer_last=True),
            scale,
            low_is_white=is_inverted,
            frames=int(file.get("NumberOfFrames") or 1),
            patient=patient_in(file),
            as_before=before,
        )


def _black_and_white(file: Any, values: Any, declared: pixels.Range | None) -> pixels.Range | None:
    """A scale that all files of a kind share, unless it leaves this one flat. Then its window, or else its values."""
    is_ct, is_signed = file.get("Modality") == "CT", bool(file.get("PixelRepresentation"))
    if is_ct and is_signed and not file.get("ModalityLUTSequence"):
        declared = _HOUNSFIELD
    if not values.size or not np.isfinite(values).all() or values.min() == values.max():
        return declared
    # Half of a signed range lies below black, so outside CT it never suits.
    if (is_ct or not is_signed) and pixels.span(values, declared or (0, 1)) >= pixels.FLAT:
        return declared
    window = _window(holder_of(file, "FrameVOILUTSequence"))
    if window and pixels.span(values, window) >= _USED_OF_A_GOOD_WINDOW and not pixels.is_burnt_out(values, window):
        return window
    return float(values.min()), float(values.max())


def _window(source: Any) -> pixels.Range | None:
    """The ends of the first window, as DICOM's linear function has them."""
    try:
        centre, width = (float(np.ravel(source[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
    except (KeyError, TypeError, ValueError, IndexError):
        return None
    return (centre - width / 2, centre + width / 2 - 1) if width > 1 else None


def holder_of(file: Any, sequence: str, frame: int = 0) -> Any:
    """Enhanced CT and MR keep in a sequence what other files have at the top."""
    for groups, place in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if file.get(groups) and file[groups][place].get(sequence):
            return file[groups][place][sequence][0]
    return file


def _stored_range(file: Any) -> tuple[float, float]:
    lowest = -(2 ** (file.BitsStored - 1)) if file.PixelRepresentation else 0
    return lowest, lowest + 2**file.BitsStored - 1


def _rescaled(
    file: Any, values: Any, full_range: tuple[float, float] | None, frame: int
) -> tuple[Any, tuple[float, float] | None]:
    from pydicom.pixels import apply_modality_lut

    source = holder_of(file, "PixelValueTransformationSequence", frame)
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

"""Volumes: NIfTI files, folders with a DICOM series, and DICOM or TIFF files with several frames.

Whatever their order on disk, the axes of a volume that is read here run to the patient's right, front and head.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from lightning_wgt.data import limits
from lightning_wgt.data.pixels import Stored
from lightning_wgt.data.readers import dicom, dicom_series
from lightning_wgt.errors import UsageError

NIFTI = (".nii", ".nii.gz")
_SAME_PLACE = 0.1
"""In voxels. Programs round a geometry differently when they save it."""


class Grid(NamedTuple):
    """The voxels as they are stored."""

    sides: tuple[int, ...]
    affine: NDArray[np.float64]
    """From a voxel's indices to millimetres, as in NIfTI."""
    is_stated: bool = True
    patient: str = ""

    def upright(self, values: NDArray[Any]) -> NDArray[Any]:
        """For an array whose last three axes are the stored ones."""
        from nibabel.orientations import apply_orientation

        return np.ascontiguousarray(np.moveaxis(apply_orientation(np.moveaxis(values, 0, -1), self._turn), -1, 0))

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """For an upright mask."""
        from nibabel.orientations import apply_orientation, axcodes2ornt, ornt_transform

        return np.asarray(apply_orientation(values, ornt_transform(axcodes2ornt("RAS"), self._turn)))

    @property
    def upright_sides(self) -> tuple[int, ...]:
        return tuple(self.sides[axis] for axis in np.argsort(self._turn[:, 0]))

    @property
    def upright_spacing(self) -> tuple[float, ...]:
        return tuple(float(np.linalg.norm(self.affine[:3, axis])) for axis in np.argsort(self._turn[:, 0]))

    def lies_on(self, other: "Grid") -> bool:
        """Whether both have their voxels at the same places, in whatever order."""
        from nibabel.orientations import inv_ornt_aff

        first, second = (own.affine @ inv_ornt_aff(own._turn, own.sides) for own in (self, other))
        corners = np.array([[x, y, z, 1] for x in (0, 1) for y in (0, 1) for z in (0, 1)]) * [*self.upright_sides, 1]
        gaps = corners @ (np.linalg.inv(first) @ second - np.eye(4)).T
        return self.upright_sides == other.upright_sides and bool(np.abs(gaps).max() <= _SAME_PLACE)

    @property
    def _turn(self) -> NDArray[Any]:
        from nibabel.orientations import io_orientation

        return np.asarray(io_orientation(self.affine))


def is_nifti(name: str) -> bool:
    return name.lower().endswith(NIFTI)


def stem_of(path: Path) -> str:
    if path.is_dir() or (not path.suffix[1:].isalpha() and not is_nifti(path.name)):  # As in a name that is a UID.
        return path.name
    return Path(path.stem).stem if path.name.lower().endswith(".nii.gz") else path.stem


def has_frames(path: Path) -> bool:
    try:
        return path.is_file() and not is_nifti(path.name) and grid_of(path).sides[2] > 1
    except UsageError:
        return False


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UsageError:
        raise
    except Exception as error:  # The decoders raise many unrelated types.
        raise UsageError(f"it cannot be read as a volume ({error}). Repair or remove it") from error


def grid_of(path: Path) -> Grid:
    """From the headers alone. A volume past the limits is refused here."""
    with _explained():
        if is_nifti(path.name):
            file = _nifti(path)
            grid, channels = Grid((*file.shape, 1, 1)[:3], file.affine), int(np.prod(file.shape[3:]))
        elif path.is_dir() or dicom.is_dicom(path):
            series = dicom_series.series_at(path)
            grid, channels = Grid(series.sides, series.affine, series.has_geometry, series.patient), 1
        else:
            with Image.open(path, formats=["TIFF"]) as pages:
                count = sum(1 for page in ImageSequence.Iterator(pages) if page.size == pages.size)
                pages.seek(0)
                grid, channels = Grid((*pages.size, count), dicom_series.AXIAL, is_stated=False), 1
        limits.check_voxels(grid.sides, channels)
        if not np.isfinite(grid.affine).all() or np.linalg.matrix_rank(grid.affine) < 4:
            raise UsageError("its header gives a spacing of 0, or no usable orientation. Repair or remove it")
        return grid


def _nifti(path: Path) -> Any:
    import nibabel

    return nibabel.load(path, mmap=False)


def read_volume(paths: Sequence[Path], like: Grid | None = None) -> Stored:
    """Several files are the channels of one volume. One that states no geometry takes that of the grid `like`."""
    grids = [like if like and not own.is_stated and own.sides == like.sides else own for own in map(grid_of, paths)]
    if not all(grid.lies_on(grids[0]) for grid in grids):
        raise UsageError("its channels' files differ in size or geometry. Resample them to one grid")
    with _explained():
        values = np.concatenate([grid.upright(_values(path, grid)) for path, grid in zip(paths, grids, strict=True)])
    limits.check_voxels(values.shape[1:], len(values))
    return Stored(values, patient=grids[0].patient, as_before=(None, False))


def _values(path: Path, grid: Grid) -> NDArray[Any]:
    """With the channels first, and then the stored axes."""
    if is_nifti(path.name):
        return np.moveaxis(np.asarray(_nifti(path).dataobj).reshape(*grid.sides, -1), -1, 0)
    if path.is_dir() or dicom.is_dicom(path):
        frames = dicom_series.series_at(path).frames()
    else:
        with Image.open(path, formats=["TIFF"]) as pages:
            frames = np.stack(
                [np.atleast_3d(np.asarray(page)).transpose(2, 0, 1) for page in ImageSequence.Iterator(pages)]
            )
    return frames.transpose(1, 3, 2, 0)


def write_mask(file: Path, mask: NDArray[Any], source: Path) -> None:
    """An upright mask as NIfTI, voxel for voxel on its source. Nothing else of that one's header is copied."""
    import nibabel

    grid = grid_of(source)
    image = nibabel.Nifti1Image(grid.as_stored(mask), grid.affine)
    image.header.set_xyzt_units("mm")
    if is_nifti(source.name):
        header = _nifti(source).header
        image.header.set_zooms((*header.get_zooms(), 1, 1)[:3])
        image.header.set_xyzt_units(header.get_xyzt_units()[0])
        image.set_qform(*header.get_qform(coded=True))
        image.set_sform(*header.get_sform(coded=True))
    file.touch(0o600)
    nibabel.save(image, file)

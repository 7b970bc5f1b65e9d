"""Whether a source's files are volumes, and the size at which they are then read."""

from contextlib import suppress
from typing import NamedTuple

from lightning_wgt.console import progress
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.patients import Patients
from lightning_wgt.data.readers.catalog import Catalog, FileRecords
from lightning_wgt.data.readers.volumes import Grid, grid_of, has_frames, is_nifti
from lightning_wgt.data.volume_sizes import usual_sides
from lightning_wgt.errors import UsageError


class Sizing(NamedTuple):
    size: tuple[int, ...] | None
    is_inferred: bool = False
    sides_differ: bool = False
    doubt: str = ""
    """Why no budget may be spent at this size, if a single patient decided it."""


def mark_volumes(name: str, catalog: Catalog, options: ReadOptions, patients: Patients) -> Sizing:
    """A file with several frames is a volume, unless it is to be read at a flat size or as in earlier versions."""
    splits = sorted(catalog.splits, key="train".__ne__)
    first = catalog.splits[splits[0]]() if catalog.has_files and splits else None
    if not isinstance(first, FileRecords):
        return Sizing(options.size)
    size, path = options.size or (), first.paths[0]
    has_depth = path.is_dir() or is_nifti(path.name)
    if len(size) < 3 and not has_depth and (size or options.old_reading or not has_frames(path)):
        return Sizing(options.size)
    for records in (opened() for opened in catalog.splits.values()):
        records.are_volumes = True  # type: ignore[attr-defined]
    if len(size) == 2 and size[0] != size[1]:
        raise UsageError(f"{name} holds volumes, and size= (--size) has two sides. Give one side, or three.")
    if size or not (grids := _usable_grids(first)):
        return Sizing((size * 2)[:3] or None)
    if not has_depth and (flat := [n for n, grid in grids.items() if grid.sides[2] == 1]):
        raise UsageError(
            f"{path} has several frames, and {first.paths[flat[0]]} has one. Keep one kind, or say which they are "
            "with two or three sides in size= (--size)."
        )
    named = patients.named(first, [grids[n].patient if n in grids else "" for n in range(len(first.paths))])
    units = [named[n] if named else grid.patient * patients.by_default or n for n, grid in grids.items()]
    sides = [grid.upright_sides for grid in grids.values()]
    size, doubt = usual_sides(sides, units, has_masks=options.target.has_masks)
    return Sizing(size, True, len(set(sides)) > 1, doubt)


def _usable_grids(records: FileRecords) -> dict[int, Grid]:
    found = {}
    for index, path in enumerate(progress(records.paths, "Reading headers")):
        with suppress(UsageError):  # Decoding the file says what is wrong with it.
            found[index] = grid_of(path)
    return found

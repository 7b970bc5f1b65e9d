"""The subgroups that a manifest's columns make, such as by sex, age or scanner."""

import difflib
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.problems import some_of
from lightning_wgt.data.readers.catalog import Catalog, FileRecords, Records
from lightning_wgt.data.readers.columns import positions
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.names import spelling_key, tidied

MOST_SUBGROUPS = 50
_FEW_VALUES, _RANGES = 12, 4
EMPTY = "(empty)"
Subgroups = dict[str, NDArray[np.str_]]
"""For each column, the subgroup of each record."""


def subgroups_in(catalog: Catalog, records: Records, headers: Sequence[str]) -> Subgroups:
    """The records must have been listed for scoring."""
    if headers and not catalog.header:
        raise UsageError("--by names a column of a manifest, and this source is none. Give the CSV as --data.")
    found = {}
    for name in headers:
        if not (places := positions(list(catalog.header), name)):
            close = "".join(f" Did you mean {one!r}?" for one in difflib.get_close_matches(name, catalog.header, 1))
            listing = some_of([repr(cell) for cell in catalog.header if cell], 40)
            raise UsageError(f"The manifest has no column called {name!r}. Its headers are: {listing}.{close}")
        found[name] = _subgroups(_column(records, places[0]))
        if (count := len(set(found[name]))) > MOST_SUBGROUPS:
            raise UsageError(f"The column {name!r} has {count:,} values, and --by takes up to {MOST_SUBGROUPS}.")
    return found


def likely_subgroups(catalog: Catalog, records: Records) -> Subgroups:
    """Those of the sites, and of each column that has no other use and only a few values."""
    used = {place for role, places in catalog.roles.items() for place in places if role != "site"}
    columns = {name: _column(records, place) for place, name in enumerate(catalog.header) if name and place not in used}
    return {
        name: _subgroups(cells)
        for name, cells in columns.items()
        if 1 < len(set(map(spelling_key, cells))) <= _FEW_VALUES
    }


def by_first_spelling(names: Sequence[str]) -> list[str]:
    """F and f are one subgroup, and 007 and 7 one patient."""
    first: dict[str, str] = {}
    return [first.setdefault(spelling_key(name), tidied(name)) for name in names]


def _column(records: Records, place: int) -> list[str]:
    assert isinstance(records, FileRecords)
    return [cells[place] for cells in records.cells]


def _subgroups(cells: list[str]) -> NDArray[np.str_]:
    names = np.array([name or EMPTY for name in by_first_spelling(cells)], dtype=object)
    if len(set(names)) > _FEW_VALUES:
        names[names != EMPTY] = _in_ranges(list(names[names != EMPTY]))
    return names.astype(str)


def _in_ranges(names: list[str]) -> list[str]:
    """Many different numbers, such as ages, are cut at their quartiles."""
    try:
        values = np.array([float(name.replace(",", ".")) for name in names])
    except ValueError:
        return names
    edges = np.quantile(values, np.linspace(0, 1, _RANGES + 1), method="lower")
    ranges = np.array(names, dtype=object)
    for low, high in itertools.pairwise([-np.inf, *edges[1:]]):
        if (is_in := (low < values) & (values <= high)).any():
            ranges[is_in] = f"{values[is_in].min():g} to {values[is_in].max():g}"
    return list(ranges)

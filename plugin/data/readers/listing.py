"""One record for each file, however often and under whatever names a source lists it.

What becomes of a file follows from its own entries alone, so adding or removing it changes no other record.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import Catalog, FileRecords, opened
from lightning_wgt.errors import notify
from lightning_wgt.tasks.names import Label, names_in, spelling_key

# A file in several splits stays in the earliest of these, as under `drop_overlaps`.
_SPLITS = ("train", "test", "val")


class ListedFile(NamedTuple):
    place: str
    """Where a user finds it: a line, or a path."""
    file: Path
    split: str
    label: Label
    spelt: Label
    """The label as it is written there."""
    patient: str = ""
    site: str = ""
    cells: Sequence[str] = ()


class Listing:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._entries = defaultdict[Hashable, list[ListedFile]](list)
        self._left_out = set[Hashable]()
        self._repeats = 0
        self._patients: dict[Hashable, str] = {}

    def add(self, entry: ListedFile) -> None:
        key = self._identity(entry.file)
        if self._options.old_reading:  # Each entry is then a record.
            earlier = self._patients.get((key, entry.split))
            is_covered = entry.patient == earlier and bool(entry.patient or self._options.drop_overlaps)
            self._repeats += earlier is not None and not is_covered and entry.split != "test"
            self._patients[key, entry.split], key = entry.patient, object()
        self._entries[key].append(entry)

    def leave_out(self, file: Path) -> None:
        if not self._options.old_reading:
            self._left_out.add(self._identity(file))

    def catalog(self, source: Path, root: Path) -> Catalog:
        """It has no classes yet."""
        splits, spelt = defaultdict[str, FileRecords](FileRecords), defaultdict[str, list[Label]](list)
        catalog, in_two_splits = Catalog({}, [], root=root, repeats=self._repeats, has_files=True), 0
        for entries in (own for key, own in self._entries.items() if key not in self._left_out):
            first = entries[0]
            records = splits[split := min((entry.split for entry in entries), key=_SPLITS.index)]
            if len(entries) > 1:
                catalog.faults += self._conflicts(entries)
                in_two_splits += any(entry.split != split for entry in entries)
                records.aliases[first.file] = [entry.file for entry in entries]
                if not self._options.target.one_class_each:
                    labels, as_written = [own.label for own in entries], [own.spelt for own in entries]
                    first = first._replace(label=_joined(labels), spelt=_joined(as_written))
            records.paths.append(first.file)
            records.labels.append(first.label)
            records.patients += [first.patient] * bool(first.patient)
            records.sites += [first.site] * bool(first.site)
            records.cells += [first.cells] * bool(first.cells)
            spelt[split].append(first.spelt)
        if in_two_splits:
            notify(f"{source} lists {in_two_splits:,} files in two splits. Each stays in train, or else in test.")
        catalog.splits = {split: opened(records) for split, records in splits.items()}
        catalog.spelt = dict(spelt) if self._options.target.gives_classes else {}
        return catalog

    def _identity(self, file: Path) -> Hashable:
        """Links, and the spellings that a file system takes for one name, all lead to one inode."""
        if self._options.purpose != "prediction":  # There each name gets its row.
            with suppress(OSError):  # Decoding the file says what is wrong with it.
                status = file.stat()
                # Some network file systems give one inode number to several files.
                return status.st_dev, status.st_ino or file.resolve(), status.st_size, status.st_mtime_ns
        return file

    def _conflicts(self, entries: list[ListedFile]) -> list[Problem]:
        first, *others = entries
        roles = ["label"] * self._options.target.one_class_each
        roles += ["patient", "site"] * (self._options.purpose == "training")
        cures = {
            "label": ", or set multilabel=True (--multilabel) if it has both" * self._options.target.gives_classes,
            "patient": ", or restore a lost file",
        }
        return [
            Problem(
                f"{other.place} ({getattr(other, role)}) and {first.place} ({getattr(first, role)})",
                f"they lead to one file ({first.file.name}) and give it two {role}s. Keep one{cures.get(role, '')}",
            )
            for other in others
            for role in roles
            if spelling_key(getattr(other, role)) != spelling_key(getattr(first, role))
        ]


def _joined(labels: list[Label]) -> Label:
    return tuple(sorted({name for label in labels for name in names_in(label)}))

"""Finding the file that a manifest's cell means."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from lightning_wgt.data import limits
from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.image_files import image_suffixes, is_volume
from lightning_wgt.data.readers.walking import files_below
from lightning_wgt.tasks.names import class_name


def _key(name: str) -> str:
    """Names match as on Windows and macOS, where letter case and the form of an accent do not matter."""
    return class_name(" ".join(name.split())).casefold()


class FileFinder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._endings: dict[int, dict[str, list[str]]] = {}

    def find(self, cell: str) -> list[Path]:
        """The file at the path `cell` from the root, or else all below the root whose paths end like it."""
        for text in dict.fromkeys((cell, cell.replace("\\", "/"))):
            if os.path.isfile(file := self._root / text):  # noqa: PTH113
                return [file]
        if text.strip("./") and (folder := self._root / text).is_dir() and dicom.holds_slices(folder):
            return [folder]
        parts = [part for part in text.split("/") if part not in ("", ".")]
        found = self._from_the_root(text) or self._ending_in(parts)
        if not found and len(parts) > 2 and not self._listing(self._root).get(_key(parts[0])):
            # The path may start with the name that the manifest's own folder had when it was packed.
            found = self._from_the_root("/".join(parts[1:]))
        return found if len(found) < 2 else sorted({file.resolve(): file for file in found}.values())

    def _from_the_root(self, text: str) -> list[Path]:
        found = [self._root]
        for part in Path(text).parts if "/" in text else [text]:
            if part == ".." or os.path.isabs(part):  # noqa: PTH117
                found = [folder / part for folder in found]
                continue
            matches = [entry for folder in found for entry in self._listing(folder).get(_key(part), ())]
            found = [entry for entry in matches if entry.name == part] or matches
        return list(filter(os.path.isfile, found))

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for entry in folder.iterdir() if folder.is_dir() else ():
                self._listings[folder][_key(entry.name)].append(entry)
        return self._listings[folder]

    def _ending_in(self, parts: list[str]) -> list[Path]:
        if not 0 < len(parts) <= limits.FOLDER_DEPTH:
            return []
        if len(parts) not in self._endings:
            endings = self._endings[len(parts)] = defaultdict(list)
            above = f"{self._root.resolve()}{os.sep}"  # The root's own name may be a part of the ending.
            for file, relative in self._files:
                ending = _key("/".join((above + relative).split(os.sep)[-len(parts) :]))  # noqa: PTH206
                endings[ending].append(file)
                stem, dot, suffix = ending.removesuffix(".gz").rpartition(".")
                if dot + suffix in image_suffixes() or dot + suffix in dicom.SUFFIXES or is_volume(ending):
                    endings[stem].append(file)
        return list(map(Path, self._endings[len(parts)].get(_key("/".join(parts)), ())))

    @cached_property
    def _files(self) -> list[tuple[str, str]]:
        start = len(os.path.join(self._root, ""))  # noqa: PTH118
        return [(file, file[start:]) for file in files_below(self._root, ordered=False)]

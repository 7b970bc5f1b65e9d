"""A release as a source, as it was saved or as it was exported."""

import json
from dataclasses import replace
from pathlib import Path

from lightning_wgt.data import release_files as stored
from lightning_wgt.data.options import Columns, ReadOptions
from lightning_wgt.data.readers.arrays import catalog_of_arrays, catalog_of_npz
from lightning_wgt.data.readers.catalog import Catalog, class_name
from lightning_wgt.data.readers.folders import catalog_of_folders
from lightning_wgt.data.readers.label_cells import tidied
from lightning_wgt.data.readers.manifest import catalog_of_manifest
from lightning_wgt.errors import UsageError

_EXPORTED = (stored.EXPORTED_ARRAYS, stored.EXPORTED_LABELS, stored.EXPORTED_FOLDER)


def catalog_of_release(path: Path, options: ReadOptions) -> Catalog | None:
    """None if `path` is no release, no export, and not the images of an export."""
    if (path / stored.MANIFEST).is_file():
        content = stored.content_of(stored.files_in(path), str(path))
        images, labels = content.arrays["images"], content.arrays["labels"]
        labels = labels if options.labelled else labels.reshape(len(labels), -1)[:, 0] * 0
        # Readers of arrays take the last axis for the channels where both ends could be.
        splits = {"train": (lambda: images.transpose(0, 2, 3, 1), labels)}
        return catalog_of_arrays(str(path), splits, options, content.classes)
    folder = path.parent if path.name in _EXPORTED else path
    present = [folder / name for name in _EXPORTED if (folder / name).exists()]
    if (
        options.columns
        or not present
        or not all((folder / n).is_file() for n in (stored.EXPORTED_CLASSES, stored.LEDGER))
    ):
        return None
    with stored.damage_explained(str(folder)):
        listed = json.loads((folder / stored.EXPORTED_CLASSES).read_bytes())
        classes, headers = [own["name"] for own in listed], [own["column"] for own in listed if "column" in own]
        written = list(map(tidied, headers)) or [class_name(own["folder"]) for own in listed]
    if present[0].name == stored.EXPORTED_ARRAYS:
        return catalog_of_npz(present[0], options, classes)
    if present[0].name == stored.EXPORTED_FOLDER:
        catalog = catalog_of_folders(present[0], options)
    elif options.labelled and not options.multilabel:
        raise UsageError(f"{folder} holds multi-label images. Set multilabel=True (--multilabel).")
    else:
        catalog = catalog_of_manifest(present[0], replace(options, columns=Columns("path", tuple(headers))))
    given = set(map(class_name, options.classes or ()))
    if not options.labelled or (given >= set(written) and not given >= set(map(class_name, classes))):
        return catalog  # Whoever lists the folders' own names as the classes gets those.
    return _renamed(catalog, dict(zip(written, classes, strict=True)))


def _renamed(catalog: Catalog, names: dict[str, str]) -> Catalog:
    """Folders and headers hold a class's name in a form that is safe there."""
    for open_split in catalog.splits.values():
        records = open_split()
        records.labels = [
            names.get(label, label) if isinstance(label, str) else tuple(names[one] for one in label)
            for label in records.labels
        ]
    return replace(catalog, classes=[*names.values(), *(name for name in catalog.classes if name not in names)])

"""A published model's predictions for new images, as a table."""

import csv
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from lightning_wgt.common.files import make_folder, replacing
from lightning_wgt.common.progress import progress
from lightning_wgt.comparison.published.card import Description
from lightning_wgt.comparison.published.model_files import WEIGHTS
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.reading import Reader
from lightning_wgt.errors import UsageError
from lightning_wgt.models import Classifier

_IMAGES_AT_A_TIME = 32
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def predict(folder: Path, source: str, out: Path) -> int:
    """Write a row for each image in every split of `source`, and return their number."""
    about = Description.load(folder)
    if out.is_dir() or out.resolve() == Path(source).expanduser().resolve():
        raise UsageError(f"--out must name a new CSV file, but {out} is a folder or the data itself.")
    make_folder(out.parent)
    channels, *size = about.image_shape
    settings = {"size": size, "channels": channels, "intensity_range": about.intensity_range, "labelled": False}
    reader = Reader(source, ReadOptions.among(settings))
    model = Classifier(about.architecture, group_norm=True, pretrained=about.pretrained, tune=about.tune)
    model.load_state_dict(load_file(folder / WEIGHTS))
    model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
    # A class may itself be called "path" or "label".
    header = ["path", "label", *(f"class {name}" if name in ("path", "label") else name for name in about.classes)]
    rows = [
        [_as_text(name), _as_text(about.classes[int(chances.argmax())]), *(f"{p:.6f}" for p in chances.tolist())]
        for split in reader.splits or ["train"]
        for name, chances in _probabilities(model, reader, split)
    ]
    with replacing(out) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([list(map(_as_text, header)), *rows])
    return len(rows)


@torch.no_grad()
def _probabilities(model: Classifier, reader: Reader, split: str) -> Iterator[tuple[str, torch.Tensor]]:
    images, records = reader.read(split), reader.catalog.splits[split]()
    for indices in progress(torch.arange(len(images)).split(_IMAGES_AT_A_TIME), "Predicting"):
        chances = model(images.take(indices).to(model.device)).softmax(dim=1).cpu()
        yield from zip(map(records.describe, indices.tolist()), chances, strict=True)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula. The apostrophe makes it text."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_STARTS_A_FORMULA) else cell

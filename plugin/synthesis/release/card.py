"""The data card: what someone who gets only a release must know about it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy import statements
from lightning_wgt.synthesis.release.combine import single_parts

SAMPLES = "DATACARD.png"
_SAVED = """import lightning_wgt as lw

release = lw.Release.load(".")  # A Dataset of (image, label), with .probabilities and .families
data = lw.ImageDataModule(release, test_fraction=0)"""
_ARRAYS = """import numpy as np

arrays = np.load("images.npz")
images, labels = arrays["train_images"], arrays["train_labels"]
probabilities, families = arrays["probabilities"], arrays["families"]"""
_FOLDERS = """from torchvision import datasets, transforms

as_tensor = transforms.Compose([{grey}transforms.ToTensor()])
"""
_FINDINGS = """import csv
from PIL import Image
from torchvision.transforms.functional import to_tensor

with open("labels.csv", encoding="utf-8", newline="") as file:
    header, *rows = csv.reader(file)
first = header.index("split") + 1  # From here on, each finding has a column of 0 and 1.
"""
_ABOUT_THE_TABLE = (
    "`labels.csv` gives each file's label, its family and the probability of each class. torchvision numbers class "
    "folders in alphabetical order, and `classes.json` gives the class of each folder or column."
)


def loading(form: str, images: ImageSet, *, has_val: bool = False) -> str:
    """An example for a release that is `"saved"`, or exported as `"npz"` or `"png"`."""
    splits = ["train", "val"][: 1 + has_val]
    if form != "png":
        return _as_code(_SAVED if form == "saved" else _ARRAYS)
    if not images.task.gives_classes:
        target = (
            "mask, which holds each pixel's place among the classes under Details"
            if images.task.has_masks
            else "number"
        )
        return f"`labels.csv` lists each file of `images/` with its split, its family and its {target}."
    if images.task.one_class_each:
        code = _FOLDERS.format(grey="transforms.Grayscale(), " * (images.image_shape[0] == 1))
        lines = [f'{split} = datasets.ImageFolder("{split}", as_tensor, allow_empty=True)' for split in splits]
    else:
        code, item = _FINDINGS, "(to_tensor(Image.open(row[0])), list(map(int, row[first:])))"
        lines = [f'{split} = [{item} for row in rows if row[first - 1] == "{split}"]' for split in splits]
    return "\n\n".join([_as_code(code + "\n".join(lines)), _ABOUT_THE_TABLE])


def data_card(facts: Mapping[str, Any], images: ImageSet, loading: str) -> str:
    channels, height, width = images.image_shape
    parts = single_parts(facts)
    from_a_pool = facts.get("public_pools") or any(part["method"]["generator"] == "Pool" for part in parts)
    has_single_findings = not images.task.one_class_each and images.labels.sum(axis=1).max() <= 1
    purpose = f"in {len(images.classes)} classes" if images.task.gives_classes else f"for {images.task.name}"
    # As indented JSON, names cannot turn into markup.
    described = {name: facts[name] for name in ("method", "plan", "parts") if name in facts}
    details = json.dumps({"classes": images.classes, **described}, indent=2, ensure_ascii=False)
    return "\n\n".join(
        [
            "# Synthetic images",
            f"{len(images)} {'grey' if channels == 1 else 'colour'} images of {height}×{width} pixels "
            f"{purpose}, made by Private Evolution with lightning-wgt.",
            "**These images are not for diagnosis.** They are made to train models. Do not rely on their anatomy "
            "or findings, or on their numbers for how common a class is."
            + " **Pictures of a public pool are in this release**, as copies or variations, so the pool's licence "
            "applies to it. No expert chose their labels."
            * bool(from_a_pool)
            + " They are multi-label, but none has more than one finding." * bool(has_single_findings),
            "## Samples",
            f"![Some of the synthetic images]({SAMPLES})",
            *["Each row is one class, in the order under Details. At most 20 classes are shown."]
            * images.task.gives_classes,
            "## Loading",
            "In this folder:",
            loading,
            "## Validation",
            "**A validation score on these images tells little about real ones.** Synthetic classes are easier to tell "
            "apart, and a model can score 100% here and half of that on real scans. Use the score to see that training "
            "works, and rank models on real images.",
            "An earlier version made some of these images, and did not record which are variations of one ancestor. "
            "Near copies may therefore lie on both sides of any split."
            if facts.get("unknown_families")
            else "Images that are variations of one ancestor form a family. Keep each family on one side of a split, "
            "as lightning-wgt does.",
            "## Guarantee",
            # A model's or a pool's name may come from another hospital.
            re.sub(r"([\\`*\[\]<>])", r"\\\1", statements.of_a_release(facts)),
            "Every use of the private images is listed in `ledger.jsonl`. Anything else that is published from the "
            "same images adds to ε. Accuracy on real data, FID against real data, attack results and tuning are not "
            "covered.",
            "## Details",
            "\n".join(f"    {line}" for line in details.splitlines()) + "\n",
        ]
    )


def _as_code(code: str) -> str:
    return f"```python\n{code}\n```"

"""A release's guarantee, in words."""

import json
from collections.abc import Mapping
from typing import Any

from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.inferred import inferred_in_words


def guarantee(facts: Mapping[str, Any]) -> str:
    if not facts["private"]:
        return "NOT PRIVATE. These images were made with insecure_seed, so their noise can be predicted."
    unit = "all images of one patient" if facts["unit"] == "patient" else "one image"
    sentences = [
        f"These images are (ε = {facts['epsilon']:g}, δ = {facts['delta']:g})-differentially private with respect to "
        f"adding or removing {unit}.",
        "So is any model that is trained on them alone.",
        "Class names, image size, channels and intensity range are treated as public, and so are the generator and "
        "the embedder.",
    ]
    if facts["inferred"]:
        sentences.append(
            f"Of these, the following were read off the private files: {inferred_in_words(facts['inferred'])}."
        )
    if facts["unit"] == "image":
        sentences.append("A person with several images is protected less.")
    if facts["sites"] > 1:
        sentences.append(
            f"The guarantee is for each of {facts['sites']} sites, and is weaker for a person who is at several."
        )
    return " ".join(sentences)


def data_card(facts: Mapping[str, Any], images: ImageSet) -> str:
    channels, height, width = images.image_shape
    # As indented JSON, names cannot turn into markup.
    details = json.dumps(
        {"classes": images.classes, "method": facts["method"], "plan": facts["plan"]}, indent=2, ensure_ascii=False
    )
    return "\n\n".join(
        [
            "# Synthetic images",
            f"{len(images)} {'grey' if channels == 1 else 'colour'} images of {height}×{width} pixels in "
            f"{len(images.classes)} classes, made by Private Evolution with lightning-wgt. Their numbers come from "
            "noisy counts.",
            "## Guarantee",
            guarantee(facts),
            "Every use of the private images is listed in `ledger.jsonl`. Anything else that is published from the "
            "same images adds to ε. Accuracy on real data, FID against real data, attack results and tuning are not "
            "covered.",
            "## Details",
            "\n".join(f"    {line}" for line in details.splitlines()) + "\n",
        ]
    )

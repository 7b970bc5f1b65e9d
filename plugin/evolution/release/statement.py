"""A release's guarantee in words, and its data card."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.inferred import inferred_in_words
from lightning_wgt.privacy import pooling
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.spending import whole_budget

SAMPLES = "DATACARD.png"


def guarantee(facts: Mapping[str, Any]) -> str:
    if not facts["private"]:
        return "NOT PRIVATE. These images were made with insecure_seed, so their noise can be predicted."
    unit = "all images of one patient" if facts["unit"] == "patient" else "one image"
    sentences = [
        f"These images are (ε = {facts['epsilon']:g}, δ = {facts['delta']:g})-differentially private with respect to "
        f"adding or removing {unit}.",
        "So is any model that is trained on them alone.",
        *_about_pooled_noise(facts),
        "Class names, image size, channels and intensity range are treated as public, and so are the generator and "
        "the embedder.",
    ]
    if facts["inferred"]:
        sentences.append(
            f"Of these, the following were read off the private files: {inferred_in_words(facts['inferred'])}."
        )
    if models := facts.get("public_models"):
        sentences.append(
            f"The images were made with {' and '.join(models)}. Those weights are treated as public, which holds only "
            "if they were not trained on the private images."
        )
    sentences += _about_the_parts(facts)
    if facts["unit"] == "image":
        sentences.append("A person with several images is protected less.")
    if facts["sites"] > 1:
        sentences.append(
            f"The guarantee is for each of {facts['sites']} sites, and is weaker for a person who is at several."
        )
    return " ".join(sentences)


def _about_pooled_noise(facts: Mapping[str, Any]) -> list[str]:
    if "pooled" in facts:
        budget, terms = Budget(facts["epsilon"], facts["delta"]), facts["pooled"]
        return [pooling.assumption(terms["sites"], terms["colluding"], budget, whole_budget(budget))]
    return [f"For one part alone: {text}" for part in facts.get("parts", ()) for text in _about_pooled_noise(part)]


def _about_the_parts(facts: Mapping[str, Any]) -> list[str]:
    if "parts" not in facts:
        return []
    start, in_all = f"They combine {facts['releases']} releases", facts["if_in_all"]
    if not facts["disjoint"]:
        return [f"{start}, and the guarantee holds even if those share their patients."]
    return [
        f"{start} that were declared to share no patient, which was not checked. For one {facts['unit']} that is in "
        f"all of them, ε = {in_all['epsilon']:g} at δ = {in_all['delta']:g}."
    ]


def methods_in(facts: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How the release was made, or each of those that it combines."""
    return [facts["method"]] if "method" in facts else [m for part in facts.get("parts", ()) for m in methods_in(part)]


def data_card(facts: Mapping[str, Any], images: ImageSet) -> str:
    channels, height, width = images.image_shape
    from_a_pool = any(method["generator"] == "Pool" for method in methods_in(facts))
    # As indented JSON, names cannot turn into markup.
    described = {name: facts[name] for name in ("method", "plan", "parts") if name in facts}
    details = json.dumps({"classes": images.classes, **described}, indent=2, ensure_ascii=False)
    return "\n\n".join(
        [
            "# Synthetic images",
            f"{len(images)} {'grey' if channels == 1 else 'colour'} images of {height}×{width} pixels in "
            f"{len(images.classes)} classes, made by Private Evolution with lightning-wgt.",
            "**These images are not for diagnosis.** They are made to train classifiers. Do not rely on their anatomy "
            "or findings, or on their numbers for how common a class is."
            + " They are copies or variations of images in a public pool." * from_a_pool
            + " They are multi-label, but none has more than one finding: which findings occur together is not kept."
            * images.multilabel,
            "## Samples",
            f"![Some of the synthetic images]({SAMPLES})",
            "Each row is one class, in the order under Details. At most 20 classes are shown.",
            "## Guarantee",
            re.sub(r"([\\`*\[\]<>])", r"\\\1", guarantee(facts)),  # A model's name may come from another hospital.
            "Every use of the private images is listed in `ledger.jsonl`. Anything else that is published from the "
            "same images adds to ε. Accuracy on real data, FID against real data, attack results and tuning are not "
            "covered.",
            "## Details",
            "\n".join(f"    {line}" for line in details.splitlines()) + "\n",
        ]
    )

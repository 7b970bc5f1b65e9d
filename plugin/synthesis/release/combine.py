"""One release from several, and the guarantee that holds for all of them together."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_wgt.data.images import Annotations, ImageSet, stored_pixels
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.spending import total_budget
from lightning_wgt.tasks.names import in_natural_order


class Part(NamedTuple):
    images: Any
    """An `ImageSet` with its `probabilities` and `families`, as a release has them."""
    facts: Mapping[str, Any]
    ledger: str

    @property
    def header(self) -> dict[str, Any]:
        return json.loads(self.ledger.partition("\n")[0])

    @property
    def entries(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.ledger.splitlines()[1:]]

    @property
    def is_gaussian(self) -> bool:
        return all(entry["event"]["kind"] == "gaussian" for entry in self.entries)

    @property
    def budget(self) -> Budget:
        return Budget(self.facts["epsilon"], self.facts["delta"])

    @property
    def budget_if_in_all(self) -> Budget:
        """What holds even if this part was combined before, from releases that were wrongly declared disjoint."""
        return Budget(**self.facts["if_in_all"]) if "if_in_all" in self.facts else self.budget


def combined(parts: Sequence[Part], *, disjoint: bool) -> Part:
    """Guarantee: the result's ε holds for any overlap of the parts' data. `disjoint` assumes that there is none."""
    identities = [identity for part in parts for identity in part.header.get("combines", [part.header["id"]])]
    if len(set(identities)) < len(identities):
        raise UsageError("One release is given twice, or is already a part of another. Give each release once.")
    if len(shapes := {part.images.image_shape for part in parts}) > 1:
        raise UsageError(
            f"The releases have the image shapes {sorted(shapes)}. Make them all with the same size= and channels=."
        )
    if len({part.images.task for part in parts}) > 1:
        raise UsageError("Only some of the releases are multi-label. Make them all with the same multilabel=.")
    for_all = composed(parts)
    largest = Budget(max(part.budget.epsilon for part in parts), max(part.budget.delta for part in parts))
    budget, private = largest if disjoint else for_all, all(part.facts["private"] for part in parts)
    assumption = {"disjoint": disjoint, "if_in_all": vars(for_all)}
    facts = {
        **vars(budget),
        "private": private,
        "unit": common_unit(
            [
                Contribution(part.facts["unit"] == "patient", part.images.task.one_class_each, part.is_gaussian)
                for part in parts
            ]
        ),
        "sites": max(part.facts["sites"] for part in parts),
        "inferred": sorted({name for part in parts for name in part.facts["inferred"]}),
        "public_models": sorted({name for part in parts for name in part.facts.get("public_models", ())}),
        "public_pools": sorted({name for part in parts for name in part.facts.get("public_pools", ())}),
        "unknown_families": any(part.facts.get("unknown_families") for part in parts),
        **assumption,
        "releases": len(identities),
        "parts": [{"images": len(part.images), **part.facts} for part in parts],
    }
    header = parts[0].header | {"id": secrets.token_hex(8), **vars(budget), "secure": private, "combines": identities}
    entries = [
        entry | {"name": f"release {number}: {entry['name']}"}
        for number, part in enumerate(parts, 1)
        for entry in part.entries
    ]
    ledger = "".join(json.dumps(line) + "\n" for line in (header | assumption, *entries))
    return Part(_joined(parts), facts, ledger)


def single_parts(facts: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The facts of a release that one run made, or else those of each such release that it combines."""
    return [facts] if "method" in facts else [one for part in facts.get("parts", ()) for one in single_parts(part)]


def composed(parts: Sequence[Part]) -> Budget:
    """What holds for someone who is in every part, and so for everyone."""
    return total_budget(
        *([part.budget_if_in_all for part in parts if part.is_gaussian == kind] for kind in (True, False))
    )


def _joined(parts: Sequence[Part]) -> ImageSet:
    sets = [part.images for part in parts]
    classes = list(sets[0].classes)
    if any(list(images.classes) != classes for images in sets):  # Folders of real images are read in this order.
        classes = in_natural_order(name for images in sets for name in images.classes)
    labels = np.concatenate([images.task.renumbered(images.labels, images.classes, classes) for images in sets])
    # A data module validates on the first images, so they must come from all parts.
    order = np.random.default_rng(0).permutation(len(labels))
    pixels: Any = np.concatenate([stored_pixels(images) for images in sets])
    probabilities = np.concatenate(
        [images.probabilities @ (np.array(images.classes)[:, None] == np.array(classes)) for images in sets]
    )
    # A family's number is a hash of its ancestor, so relatives from one pool stay together across releases.
    families = np.concatenate([images.families for images in sets])
    annotations = Annotations(families, probabilities.astype(np.float32)).of(order)
    return ImageSet(pixels[order], labels[order], classes, annotations=annotations)


class Contribution(NamedTuple):
    names_patients: bool
    one_class_each: bool
    is_gaussian: bool


def common_unit(parts: Sequence[Contribution]) -> str:
    if all(part.names_patients for part in parts):
        return "patient"
    # Clipping in the L2 norm never moves two sums further apart, so a guarantee for patients holds for their single
    # images too. Clipping in the L1 norm can, and one multi-label image can add more than the bound before clipping.
    if any(part.names_patients and not (part.one_class_each and part.is_gaussian) for part in parts):
        raise UsageError(
            "Votes of patients that are multi-label or have Laplace noise cannot be combined with those of single "
            "images, as no one guarantee holds for both. Name the patients at every site and in every release."
        )
    return "image"

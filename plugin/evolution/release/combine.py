"""One release from several, and the guarantee that holds for all of them together."""

import json
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.ordering import in_natural_order
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.release.unit import Contribution, common_unit
from lightning_wgt.privacy.accounting import gaussian_epsilon, gaussian_mu
from lightning_wgt.privacy.events import Budget


class Part(NamedTuple):
    images: ImageSet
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
    if len({part.images.multilabel for part in parts}) > 1:
        raise UsageError("Only some of the releases are multi-label. Make them all with the same multilabel=.")
    if parts[0].images.multilabel and len({frozenset(part.images.classes) for part in parts}) > 1:
        raise UsageError(
            "These multi-label releases have different classes, and a finding that one did not look for is not known "
            "to be absent. Make them all with the same classes=."
        )
    for_all = composed(parts)
    largest = Budget(max(part.budget.epsilon for part in parts), max(part.budget.delta for part in parts))
    budget, private = largest if disjoint else for_all, all(part.facts["private"] for part in parts)
    assumption = {"disjoint": disjoint, "if_in_all": vars(for_all)}
    facts = {
        **vars(budget),
        "private": private,
        "unit": common_unit(
            [Contribution(part.facts["unit"] == "patient", part.images.multilabel, part.is_gaussian) for part in parts]
        ),
        "sites": max(part.facts["sites"] for part in parts),
        "inferred": sorted({name for part in parts for name in part.facts["inferred"]}),
        "public_models": sorted({name for part in parts for name in part.facts.get("public_models", ())}),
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
    return Part(_joined([part.images for part in parts]), facts, ledger)


def composed(parts: Sequence[Part]) -> Budget:
    """What holds for someone who is in every part, and so for everyone.

    A run with Gaussian noise stays within the μ of its budget, and the squares of those add up exactly. A run with
    Laplace noise promises only its (ε, δ), so those are added.
    """
    budgets = [part.budget_if_in_all for part in parts if not part.is_gaussian]
    if gaussian := [part.budget_if_in_all for part in parts if part.is_gaussian]:
        delta = max(budget.delta for budget in gaussian)
        budgets.append(Budget(gaussian_epsilon(math.hypot(*map(gaussian_mu, gaussian)), delta), delta))
    epsilon = sum(budget.epsilon for budget in budgets)
    unit = 10.0 ** (math.floor(math.log10(epsilon)) - 3)  # A statement prints few digits, so they are rounded up.
    return Budget(float(f"{math.ceil(epsilon / unit) * unit:.6g}"), math.fsum(budget.delta for budget in budgets))


def _labels_in(classes: list[str], images: ImageSet) -> np.ndarray:
    if images.multilabel:
        return images.labels[:, list(map(images.classes.index, classes))]
    return np.array(list(map(classes.index, images.classes)))[images.labels]


def _joined(sets: Sequence[ImageSet]) -> ImageSet:
    classes = list(sets[0].classes)
    if any(list(images.classes) != classes for images in sets):  # Folders of real images are read in this order.
        classes = in_natural_order(name for images in sets for name in images.classes)
    labels = np.concatenate([_labels_in(classes, images) for images in sets])
    # A data module validates on the first images, so they must come from all parts.
    order = np.random.default_rng(0).permutation(len(labels))
    return ImageSet(np.concatenate([np.asarray(images._pixels) for images in sets])[order], labels[order], classes)

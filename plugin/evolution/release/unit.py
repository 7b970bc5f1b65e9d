"""Whom a release protects when several sites or releases went into it."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_wgt.errors import UsageError


class Contribution(NamedTuple):
    names_patients: bool
    multilabel: bool
    is_gaussian: bool


def common_unit(parts: Sequence[Contribution]) -> str:
    if all(part.names_patients for part in parts):
        return "patient"
    # Clipping in the L2 norm never moves two sums further apart, so a guarantee for patients holds for their single
    # images too. Clipping in the L1 norm can, and one multi-label image can add more than the bound before clipping.
    if any(part.names_patients and (part.multilabel or not part.is_gaussian) for part in parts):
        raise UsageError(
            "Votes of patients that are multi-label or have Laplace noise cannot be combined with those of single "
            "images, as no one guarantee holds for both. Name the patients at every site and in every release."
        )
    return "image"

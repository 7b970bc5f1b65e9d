"""How close reconstructions are to real images. Pixels are in [0, 1]."""

from collections.abc import Iterable
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torchmetrics.functional.image import structural_similarity_index_measure

_HIGHEST_PSNR = 100.0


def psnr(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For each pair, in decibels."""
    return (-10 * (first - second).double().square().flatten(1).mean(dim=1).log10()).clamp(max=_HIGHEST_PSNR)


def pair_up(reconstructed: torch.Tensor, originals: torch.Tensor) -> tuple[list[int], list[int]]:
    """An attack does not learn the order of a batch, so take the best one-to-one matching."""
    rows, columns = linear_sum_assignment(torch.cdist(reconstructed.flatten(1), originals.flatten(1)).square().numpy())
    return rows.tolist(), columns.tolist()


def nearest(images: torch.Tensor, batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """For each of `images`, the closest one in `batches`."""
    closest, distances = torch.zeros_like(images), torch.full((len(images),), torch.inf)
    for batch in batches:
        found, index = torch.cdist(images.flatten(1), batch.flatten(1)).min(dim=1)
        closer = found < distances
        closest[closer], distances[closer] = batch[index[closer]], found[closer]
    return closest


def similarity(reconstructed: torch.Tensor, originals: torch.Tensor) -> dict[str, Any]:
    """Mean and worst case over pairs. The worst case is the image that leaks most."""
    decibels = psnr(reconstructed, originals)
    scores = {"psnr": float(decibels.mean()), "worst_psnr": float(decibels.max()), "ssim": None, "worst_ssim": None}
    if min(originals.shape[2:]) >= 11:  # SSIM needs a window of 11 pixels a side.
        ssim = structural_similarity_index_measure(reconstructed, originals, data_range=1.0, reduction="none")
        scores |= {"ssim": float(ssim.mean()), "worst_ssim": float(ssim.max())}  # type: ignore[union-attr]
    return scores


def label_accuracy(guessed: torch.Tensor, true: torch.Tensor) -> float:
    """The overlap of the two multisets of labels. For multi-label images those are their findings."""
    if true.ndim == 2:
        found, present = guessed.mean(dim=0), true.mean(dim=0)
        return float(found.minimum(present).sum() / most) if (most := max(found.sum(), present.sum())) else 1.0
    classes = int(max(guessed.max(), true.max())) + 1
    common = torch.minimum(guessed.bincount(minlength=classes), true.bincount(minlength=classes)).sum()
    return float(common / min(len(guessed), len(true)))

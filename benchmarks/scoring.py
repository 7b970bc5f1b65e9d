"""The score that several benchmarks report."""

import torch

from lightning_wgt.compare.training import scores_of
from lightning_wgt.data.images import ImageSet


def accuracy(model: torch.nn.Module, images: ImageSet) -> float:
    return scores_of(model, images)["accuracy"]

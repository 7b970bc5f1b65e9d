"""The scores that several benchmarks report."""

from typing import Any

import torch

from lightning_wgt.data.images import ImageSet, patients_of


@torch.no_grad()
def scores_of(model: torch.nn.Module, images: ImageSet) -> dict[str, Any]:
    model.eval()
    logits = torch.cat([model(part) for batch in images.batches() for part in batch.split(256)])
    return images.task.scores(logits, images.labels, images.classes, patients_of(images))


def accuracy(model: torch.nn.Module, images: ImageSet) -> float:
    return scores_of(model, images)["accuracy"]

"""The scores of an arm's model on real images."""

from typing import Any

import numpy as np
import torch

from lightning_wgt.audit.membership import as_targets
from lightning_wgt.data.images import ImageSet, patients_of
from lightning_wgt.data.records import image_and_label
from lightning_wgt.errors import UsageError
from lightning_wgt.logits import Logits
from lightning_wgt.randomness import seeded


@torch.no_grad()
def scores_of_the_arm(trainer: Any, images: ImageSet) -> dict[str, Any]:
    """Of the Trainer's module, on the images in the form that its data module gives them."""
    data, network, logits, labels = trainer.datamodule, None, [], []
    with seeded(0):
        for batch in data.evaluation_batches(images):
            network = network or Logits(trainer.lightning_module, batch, hooks=trainer, classes=len(images.classes))
            logits.append(network(network.placed(image_and_label(batch)[0])).float().cpu())
            batch = network.after_the_hooks(batch, torch.device("cpu"))
            labels.append(as_targets(torch.as_tensor(image_and_label(batch)[1]), len(logits[-1])))
    found, given = torch.cat(logits), torch.cat(labels)
    if found.shape[1] < len(images.classes):
        raise UsageError(f"The data has {len(images.classes)} classes, but the module {found.shape[1]} outputs.")
    if not np.array_equal(given.argmax(dim=1) if given.ndim > images.labels.ndim else given, images.labels):
        raise UsageError("The collation or a batch hook changes the test labels. Let the data set give the final ones.")
    return images.task.scores(found, images.labels, images.classes, patients_of(images))

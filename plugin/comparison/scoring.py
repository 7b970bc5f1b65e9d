"""The scores of an arm's model on real images, and those of a constant answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_wgt.audit.membership import as_targets
from lightning_wgt.data.images import ImageSet, masks_of, patients_of
from lightning_wgt.data.patches import by_windows
from lightning_wgt.data.pictures import as_png, contact_sheet, outlined
from lightning_wgt.data.records import image_and_label
from lightning_wgt.data.splits import Splits
from lightning_wgt.data.subgroups import Subgroups
from lightning_wgt.errors import UsageError
from lightning_wgt.logits import Logits
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks.names import in_natural_order
from lightning_wgt.tasks.segmentation import mask_at

_MASKS_SHOWN, _TARGETS_FOR_A_CONSTANT = 5, 2000


@torch.no_grad()
def scores_of_the_arm(trainer: Any, images: ImageSet, subgroups: Subgroups | None = None) -> dict[str, Any]:
    """Of the Trainer's module, on the images in the form that its data module gives them."""
    task, masks, outcomes, labels = images.task, masks_of(images), [], []
    is_from_files = masks and trainer.datamodule.own_data is None
    with seeded(0):
        for index, (logits, given) in enumerate(_predictions(trainer, images)):
            outcomes.append(
                task.outcome(logits, masks[index].source.as_saved(masks[index].index) if is_from_files else given)
            )
            labels += [] if masks else [given]
    if labels:
        given = torch.stack(labels)
        if not np.allclose(given.argmax(dim=1) if given.ndim > images.labels.ndim else given, images.labels):
            raise UsageError(
                "The collation or a batch hook changes the test labels. Let the data set give the final ones."
            )
    each, patients, kept = (
        torch.stack(outcomes),
        patients_of(images),
        (task.ranking.key, f"{task.ranking.key}_interval"),
    )

    def scores_of(rows: Any) -> dict[str, Any]:
        return task.scores(
            each[rows], images.labels[rows], images.classes, None if patients is None else patients[rows]
        )

    def of_a_subgroup(rows: Any) -> dict[str, Any]:
        return {"images": len(rows)} | {key: own for key, own in scores_of(rows).items() if key in kept}

    by = {
        column: {name: of_a_subgroup(np.flatnonzero(names == name)) for name in in_natural_order(names.tolist())}
        for column, names in (subgroups or {}).items()
    }
    return scores_of(slice(None)) | ({"by": by} if by else {})


@torch.no_grad()
def picture_of_masks(trainer: Any, images: ImageSet) -> bytes:
    """A few images with their true outlines, above the same with the predicted ones."""
    some = images.subset(np.unique(np.linspace(0, len(images) - 1, _MASKS_SHOWN).astype(int)))
    with seeded(0):
        triples = zip(
            some.take(range(len(some))), some.targets(range(len(some))), _predictions(trainer, some), strict=False
        )
        pairs = [
            torch.stack([outlined(image, true), outlined(image, mask_at(logits, true.shape), true)])
            for image, true, (logits, _) in triples
        ]
    return as_png(contact_sheet(torch.stack(pairs, dim=1)))


def scores_of_a_constant(splits: Splits) -> dict[str, Any]:
    """Of the one answer that suits the training images."""
    (train, test), task = (splits.train, splits.test), splits.train.task
    chosen = np.random.default_rng(0).permutation(len(train))[:_TARGETS_FOR_A_CONSTANT]
    logits = task.constant((train.targets([index])[0] for index in chosen), len(train.classes))
    targets = (mask.source.as_saved(mask.index) for mask in masks_of(test)) if task.has_masks else test.labels
    outcomes = torch.stack([task.outcome(logits, target) for target in targets])
    return task.scores(outcomes, test.labels, test.classes, patients_of(test))


def _predictions(trainer: Any, images: ImageSet) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each record's logits and target."""
    data, task, network = trainer.datamodule, images.task, None
    for batch in data.evaluation_batches(images):
        if network is None:
            form = data.form_of_a_batch() if task.has_masks else batch
            network = Logits(trainer.lightning_module, form, hooks=trainer, classes=len(images.classes), task=task)
            patch = image_and_label(form)[0].shape[2:] if task.has_masks else None
        logits = (
            by_windows(network, network.placed(image_and_label(batch)[0].as_subclass(torch.Tensor)), patch)
            .float()
            .cpu()
        )
        if logits.shape[1] < len(images.classes):
            raise UsageError(f"The data has {len(images.classes)} classes, but the module {logits.shape[1]} outputs.")
        given, labels = image_and_label(network.after_the_hooks(batch, torch.device("cpu")))
        labels = torch.as_tensor(labels).as_subclass(torch.Tensor)
        yield from zip(logits, as_targets(labels, given, task), strict=True)

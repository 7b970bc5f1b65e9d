"""Each pixel is in one class: the background, which is class 0, or one of the structures.

A record's label, as a source names it, is the path of its mask.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.base import ArrayLabels, Measure, Task
from lightning_wgt.tasks.names import Label, RowError
from lightning_wgt.tasks.scores import resampled

BACKGROUND = "background"
SOURCES = (
    "Segmentation needs a manifest with a mask column, the folders imagesTr and labelsTr or images and masks, or your "
    "own data module."
)


class Segmentation(Task):
    key, name, gives_classes, has_masks = "segmentation", "segmentation", False, True
    one_class_each, dtype = True, np.float32
    ranking = Measure("dice", "Dice", ".3f")
    class_score, activation = "class_dice", "softmax"
    legend = (
        "Dice: how well a predicted and a true structure overlap, from 0 to 1, as a mean over images and structures."
    )

    def label_in_cell(self, cell: str, given: Collection[str]) -> Label:
        if not cell:
            raise RowError("", "it has no mask. Fill it in, with an empty mask if there is nothing to outline")
        return cell

    def label_of(self, names: Sequence[str]) -> Label:
        raise RowError("", "segmentation needs one column of masks. Name one in columns= (--columns.mask)")

    def labels_in_array(self, array: NDArray[Any], origin: str) -> ArrayLabels:
        raise UsageError(f"Masks cannot be read from {origin}. {SOURCES}")

    def encoded(self, numbers: Sequence[Sequence[int]], classes: int) -> NDArray[Any]:
        labels = np.zeros((len(numbers), classes), self.dtype)
        for row, own in zip(labels, numbers, strict=True):
            row[list(own)] = 1
        return labels

    def as_items(self, labels: NDArray[Any]) -> Any:
        return torch.from_numpy(labels)

    def in_class(self, labels: NDArray[Any], number: int) -> NDArray[np.bool_]:
        return labels[:, number] > 0

    def renumbered(self, labels: NDArray[Any], classes: Sequence[str], wanted: Sequence[str]) -> NDArray[Any]:
        raise UsageError("Releases with masks cannot be combined. Train on a ConcatDataset of them.")

    def as_targets(self, labels: torch.Tensor, axes: int | None = None) -> torch.Tensor:
        """A mask may have an axis of one channel, or a channel for each class."""
        if labels.ndim - 1 == axes:
            labels = labels.squeeze(1) if labels.shape[1] == 1 else _from_channels(labels)
        return (labels.round() if labels.is_floating_point() else labels).long()

    def as_logits(self, output: torch.Tensor, images: torch.Tensor, classes: int | None) -> torch.Tensor:
        """A module with a sigmoid for each structure has no channel for the background, whose logit is then 0."""
        logits = output if output.ndim == images.ndim else output.reshape(images.shape[0], -1, *images.shape[2:])
        lacks_background = logits.shape[1] in (1, (classes or 0) - 1)
        return functional.pad(logits, [0, 0] * (logits.ndim - 2) + [1, 0]) if lacks_background else logits[:, :classes]

    def loss(self, logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        return self._losses(logits, labels).mean()

    def _losses(self, logits: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        """Cross-entropy plus the Dice loss of each record. The latter keeps small structures from being ignored."""
        logarithms = at_sides(logits, masks.shape[1:]).flatten(2).log_softmax(dim=1)
        truth = (masks.flatten(1)[:, None] == torch.arange(logits.shape[1], device=masks.device)[:, None]).to(
            logarithms
        )
        entropy = -(logarithms * truth).sum(dim=1).mean(dim=1)
        chances, truth = logarithms[:, 1:].exp(), truth[:, 1:]
        dice = (2 * (chances * truth).sum(dim=2) + 1) / (chances.sum(dim=2) + truth.sum(dim=2) + 1)
        return entropy + 1 - dice.mean(dim=1)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(dim=1)

    def decided(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities.argmax(dim=1)

    def score_of_a_batch(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[str, torch.Tensor]:
        return "dice", torch.stack(list(map(self.outcome, logits, labels))).nanmean().nan_to_num(1.0)

    def outcome(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The Dice of each structure at the size of the true mask. It is NaN where neither mask has the structure."""
        return dice_of(mask_at(logits, target.shape), target, len(logits))

    def scores(
        self, logits: torch.Tensor, labels: NDArray[Any], classes: Sequence[str], patients: NDArray[Any] | None
    ) -> dict[str, Any]:
        *each, mean = resampled(logits.double().numpy(), patients)
        return {
            "dice": mean.value if mean else 1.0,
            "dice_interval": mean.interval if mean else [1.0, 1.0],
            "class_dice": {name: own and own.value for name, own in zip(classes[1:], each, strict=True)},
            "class_dice_interval": {name: own and own.interval for name, own in zip(classes[1:], each, strict=True)},
        }

    def constant(self, targets: Iterable[torch.Tensor], classes: int) -> torch.Tensor:
        """Each pixel's most common class. The background counts for less, as Dice rewards a generous outline."""
        counts: Any = sum(torch.stack([mask == number for number in range(classes)]).float() for mask in targets)
        counts[0] *= 2 / 3
        return counts

    def check_scorable(self, test_labels: NDArray[Any]) -> None:
        if not test_labels[:, 1:].any():
            raise UsageError("All test masks are empty, so no structure can be scored. Add images with structures.")

    def membership_score(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return -self._losses(logits, labels).clamp_min(1e-12).log()


def dice_of(predicted: torch.Tensor, true: torch.Tensor, classes: int) -> torch.Tensor:
    predicted, true = predicted.flatten(), true.flatten().to(predicted.device)
    sizes = [own.bincount(minlength=classes)[1:classes] for own in (predicted[predicted == true], predicted, true)]
    return 2 * sizes[0] / (sizes[1] + sizes[2])


def _from_channels(labels: torch.Tensor) -> torch.Tensor:
    """Channels that leave some pixel without a class are those of the structures alone."""
    has_background = (labels.sum(dim=1, keepdim=True) > 0.5).flatten(1).all(dim=1).view(-1, *[1] * (labels.ndim - 2))
    best = labels.float().argmax(dim=1)
    return torch.where(has_background, best, (best + 1) * labels.any(dim=1))


def at_sides(maps: torch.Tensor, sides: Sequence[int]) -> torch.Tensor:
    """A batch of pictures or volumes, resized linearly."""
    if tuple(maps.shape[2:]) == tuple(sides):
        return maps
    return functional.interpolate(maps, tuple(sides), mode="trilinear" if len(sides) == 3 else "bilinear")


def mask_at(logits: torch.Tensor, sides: Sequence[int]) -> torch.Tensor:
    """The best class of each pixel of one record. The logits are resized and not the mask, so outlines stay smooth."""
    best = at_sides(logits[None, :1].float(), sides)[0, 0]
    mask = torch.zeros(best.shape, dtype=torch.uint8, device=best.device)
    for number in range(1, len(logits)):  # One class at a time, since a volume may be large.
        own = at_sides(logits[None, number : number + 1].float(), sides)[0, 0]
        mask[own > best], best = number, best.maximum(own)
    return mask

"""The loss of a classifier. It lives here because the attacks must know the one that the models train on."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


def classification_loss(
    logits: torch.Tensor, labels: torch.Tensor, *, multilabel: bool, smoothing: float = 0.0
) -> torch.Tensor:
    """The mean over the records of cross-entropy, or with `multilabel` of binary cross-entropy summed over the classes.

    The sum gives a record's gradient about the same length in both, so one `max_grad_norm` suits both.
    """
    if not multilabel:
        return cross_entropy(logits, labels, label_smoothing=smoothing)
    targets = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
    return binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=1).mean()


def probabilities(logits: torch.Tensor, *, multilabel: bool) -> torch.Tensor:
    return logits.sigmoid() if multilabel else logits.softmax(dim=1)

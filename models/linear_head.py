"""The last layer on a pretrained network."""

import torch
from torch import nn
from torch.nn.functional import normalize, pad

from lightning_wgt.errors import require_count
from lightning_wgt.tasks import REGRESSION, Task, task_for

FEATURE_NORM = 2.0
"""The length of the features that reach the weights. It makes a `max_grad_norm` of 1 the right one."""
_CONSTANT_FEATURE = 0.5
"""It gives the layer a bias. That of `nn.Linear` would take more of a clipped gradient, and oscillate at high rates."""


class LinearHead(nn.Module):
    """A linear classifier that centres and whitens its features, and trains as if its classes were equally large.

    It needs the features' mean and covariance, and the size of each class. `DPSGD` measures them with noise before its
    first step, on a part of its budget. The layer never reads them off the data by itself, so in a run without `DPSGD`
    it only scales each record's features to one length.

    The class sizes take 2% of the budget, the mean 6% and the covariance 20%. To count the classes, `DPSGD` needs
    whole-number labels, either second in the batch or under the key `label`.

    Args:
        features: The width of its input.
        classes: The number of logits.
        multilabel: Each logit answers for its own class, and trains as if half of all records had that class.
    """

    def __init__(self, features: int, classes: int, *, multilabel: bool = False) -> None:
        super().__init__()
        require_count("features", features)
        require_count("classes", classes)
        self.multilabel = multilabel
        self.linear = nn.Linear(features + 1, classes, bias=False)
        nn.init.zeros_(self.linear.weight)
        # These are frozen parameters and not buffers, because WGT sends buffers to its neighbours at every step.
        self.centre = nn.Parameter(torch.zeros(features), requires_grad=False)
        self.whitening = nn.Parameter(torch.eye(features), requires_grad=False)
        self.log_shares = nn.Parameter(torch.zeros(classes), requires_grad=False)

    @property
    def task(self) -> Task:
        return REGRESSION if len(self.log_shares) == 1 and not self.multilabel else task_for(self.multilabel)

    @property
    def has_statistics(self) -> bool:
        return bool(self.centre.any())

    def rescale(self, scale: float, offsets: torch.Tensor) -> None:
        """Multiply the logits by `scale`, and add `offsets`."""
        weights = self.linear.weight.data.mul_(scale)
        weights[:, -1] += offsets.to(weights) / _CONSTANT_FEATURE

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        centred = normalize(features, dim=-1) - self.centre
        whitened = FEATURE_NORM * normalize(centred @ self.whitening, dim=-1)
        logits = self.linear(pad(whitened, (0, 1), value=_CONSTANT_FEATURE))
        # With the classes' shares added in training, the weights need not learn them (Menon et al. 2021).
        return logits + self.log_shares if self.training else logits

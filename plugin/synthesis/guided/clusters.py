"""One class's candidates under guided votes, and the directions in which each varies."""

import torch

from lightning_wgt.synthesis.engine import resample
from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.guided.gaussians import ClassGaussians
from lightning_wgt.synthesis.nearest import nearest

_PUBLIC_POINTS = 3000
_SPREAD_OF_LOG_SIZE = 0.3


class Clusters:
    """Centres are offsets from the class's mean, along the class's own principal axes."""

    def __init__(self, gaussians: ClassGaussians, label: int, count: int, size: float) -> None:
        leading = gaussians.covariances.shape[1]
        own_variances, turn = estimates.principal_axes(gaussians.covariances[label])
        self.axes = torch.cat([gaussians.axes[:, :leading] @ turn, gaussians.axes[:, leading:]], dim=1)
        self.mean = gaussians.axes @ gaussians.means[label]
        self.variances = torch.cat([own_variances, gaussians.variances[label, leading:]])
        self.counts = torch.full((count,), size / count)
        # k-means on the class's Gaussian costs no budget, and spares the first private rounds.
        points = torch.randn(max(_PUBLIC_POINTS, 4 * count), len(self.variances)) * self.variances.sqrt()
        self.centres = 0.3 * points[:count]
        for _ in range(6):
            chosen = nearest(points, self.centres)[:, 0]
            sums = torch.zeros_like(self.centres).index_add_(0, chosen, points)
            self.centres = sums / chosen.bincount(minlength=count).clamp_min(1)[:, None]
        self.clip = float((points - self.centres[chosen]).norm(dim=1).mean())
        self._leading_roots: torch.Tensor | None = None

    def positions(self) -> torch.Tensor:
        """The centres in the public basis."""
        return self.mean + self.centres @ self.axes.T

    def split_popular(self) -> None:
        """Give each nearly empty candidate half of the most popular one."""
        for empty in (self.counts < 0.25 * self.counts.mean()).nonzero()[:, 0]:
            popular = self.counts.argmax()
            step = 0.2 * torch.randn_like(self.variances) * self.variances.sqrt()
            self.centres[empty] = self.centres[popular] + step
            self.centres[popular] -= step
            self.counts[popular] /= 2
            self.counts[empty] = self.counts[popular]

    def within(self, leading: int) -> tuple[torch.Tensor, torch.Tensor]:
        """What the centres leave of the class's covariance: in full on the leading axes, and as variances on all."""
        between = (self.centres.T * self.counts / self.counts.sum()) @ self.centres
        floor = 0.1 * self.variances
        matrix = (
            estimates.positive_part(((self.variances - floor).diag() - between)[:leading, :leading])
            + floor[:leading].diag()
        )
        return matrix, (self.variances - between.diagonal()).maximum(floor)

    def set_covariances(self, leading_covariances: torch.Tensor) -> None:
        self._leading_roots = estimates.square_root(leading_covariances)

    def sample(self, count: int, spread: float = 1.0) -> torch.Tensor:
        """Draw coefficients in the public basis. Like real images, they lie at very unequal distances from a centre."""
        chosen = resample(self.counts, count)
        draws = torch.randn(count, len(self.variances))
        offsets = draws * self.within(1)[1].sqrt()
        for index, root in enumerate(() if self._leading_roots is None else self._leading_roots):
            offsets[chosen == index, : len(root)] = draws[chosen == index, : len(root)] @ root
        sizes = spread * (_SPREAD_OF_LOG_SIZE * torch.randn(count, 1)).exp()
        return self.mean + (self.centres[chosen] + sizes * offsets) @ self.axes.T

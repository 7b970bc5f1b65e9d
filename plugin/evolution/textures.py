"""Giving synthetic images the textures of the private ones, which a Gaussian mixture cannot do.

The private images are seen in coordinates in which the synthetic ones are unit normal within their class. Whatever
the noise hides is therefore left as it was.
"""

import math

import torch

from lightning_wgt.evolution import estimates, shrinkage
from lightning_wgt.evolution.bands import Bands
from lightning_wgt.evolution.polls import Polls
from lightning_wgt.evolution.queries import GuidedVotes, SecondMoments

_PARTS = {"texture centre": 0.04, "texture moment": 0.41, "texture means": 0.35, "texture class moments": 0.2}
_RIDGE = 0.05**2


class Textures:
    """For each class, an affine map from an image's layout and band strengths to the strengths that it should have."""

    def __init__(
        self, polls: Polls, share: float, sizes: torch.Tensor, examples: list[torch.Tensor], cells: int, leading: int
    ) -> None:
        self._polls, self._share, self._sizes, self._view = polls, share, sizes, f"bands {cells}"
        self._bands = Bands(examples[0].shape[1:], cells)
        self._layout = self._bands.layout_size
        rows = [self._bands(images) for images in examples]
        self._origins = torch.stack([own.mean(dim=0) for own in rows])
        self._whiten = self._whitening(torch.cat([own - own.mean(dim=0) for own in rows]))
        self._means, self._colour = self._origins, torch.linalg.inv(self._whiten)
        self._variances = self._colour[self._layout :].square().sum(dim=1)
        self._fit_what_all_share()
        self._fit_class_means()
        self._turns = self._fit_class_moments(rows, leading)

    def __call__(self, images: torch.Tensor, label: int) -> torch.Tensor:
        matrix = (self._whiten @ self._turns[label] @ self._colour)[:, self._layout :]
        mean = self._means[label, self._layout :]
        return self._bands.impose(images, lambda rows: mean + (rows - self._origins[label]) @ matrix)

    def _whitening(self, offsets: torch.Tensor) -> torch.Tensor:
        """The layout first, and then what it does not explain of the strengths, in the order of falling variance."""
        layout, covariance = self._layout, (offsets.T @ offsets / len(offsets)).double()
        covariance += _RIDGE * torch.eye(len(covariance))
        slopes = torch.linalg.solve(covariance[:layout, :layout], covariance[:layout, layout:])
        rest = covariance[layout:, layout:] - covariance[layout:, :layout] @ slopes
        parts = map(shrinkage.principal_axes, (covariance[:layout, :layout], rest))
        whiten = torch.block_diag(*(axes / variances.sqrt() for variances, axes in parts))
        whiten[:layout, layout:] = -slopes.float() @ whiten[layout:, layout:]
        return whiten

    def _fit_what_all_share(self) -> None:
        size = len(self._whiten)
        (found,) = self._mean_offsets("texture centre", self._whiten[:, self._layout :], 1.8, pooled=True)
        step = shrinkage.shrink(found.offsets, found.variances, shrinkage.blocks(size - self._layout))
        self._means = self._means + step @ self._colour[self._layout :]
        variance = max(found.distance**2 - float(step.square().sum()), 0.2 * found.distance**2) / step.numel()
        scales = torch.tensor([1.0] * self._layout + [math.sqrt(variance)] * step.numel())
        self._colour = scales[:, None] * self._colour
        projections = [torch.linalg.inv(self._colour)] * len(self._sizes)
        observed, noise = self._excess_moments("texture moment", projections, pooled=True)
        smooth = shrinkage.shrink_matrices(observed, noise)[0]
        excess = smooth + shrinkage.shrink_spectrum(observed[0] - smooth, math.sqrt(noise))
        self._colour = self._stretch(excess, self._layout) @ self._colour

    def _fit_class_means(self) -> None:
        projection = torch.linalg.inv(self._colour)[:, self._layout :]
        found = self._mean_offsets("texture means", projection, 1.0, pooled=False)
        offsets, noise = (torch.cat([getattr(own, field) for own in found]) for field in ("offsets", "variances"))
        steps = shrinkage.shrink(offsets, noise, shrinkage.blocks(offsets.shape[1]))
        self._means = self._means + steps @ self._colour[self._layout :]

    def _fit_class_moments(self, rows: list[torch.Tensor], leading: int) -> torch.Tensor:
        size, layout = len(self._whiten), min(leading // 4, self._layout)
        chosen = torch.cat([torch.arange(layout), torch.arange(self._layout, size)[: leading - layout]])
        identity = torch.eye(len(chosen))
        own = torch.stack([0.9 * (part @ self._whiten[:, chosen]).T.cov() + 0.1 * identity for part in rows])
        # Triangular, so that the layout stays apart from the strengths.
        roots = torch.linalg.cholesky(own.double(), upper=True).float()
        projections = torch.linalg.inv(self._colour)[:, chosen] @ torch.linalg.inv(roots)
        excess, noise = self._excess_moments("texture class moments", list(projections), pooled=False)
        turns = torch.eye(size).repeat(len(rows), 1, 1)
        for turn, root, change in zip(turns, roots, shrinkage.shrink_matrices(excess, noise), strict=True):
            turn[chosen[:, None], chosen] = torch.linalg.solve(root, self._stretch(change, layout) @ root)
        return turns

    def _stretch(self, excess: torch.Tensor, layout: int) -> torch.Tensor:
        """The map that keeps the first `layout` of unit normal coordinates, and adds `excess` to the others' moments.

        Of all such maps it changes the strengths least. The symmetric root would stir weak axes into strong ones.
        """
        stretch = torch.eye(len(excess))
        moments = (shrinkage.positive_part(excess + 0.8 * stretch) + 0.2 * stretch).double()
        slopes = torch.linalg.solve(moments[:layout, :layout], moments[:layout, layout:])
        rest = moments[layout:, layout:] - moments[layout:, :layout] @ slopes
        variances = self._variances[: len(rest)].double()
        stretch[:layout, layout:] = slopes
        stretch[layout:, layout:] = shrinkage.square_root(variances[:, None] * rest * variances) / variances
        return stretch

    def _mean_offsets(
        self, name: str, projection: torch.Tensor, spread: float, *, pooled: bool
    ) -> list[estimates.MeanOffsets]:
        classes, clip = len(self._sizes), spread * math.sqrt(projection.shape[1])
        query = GuidedVotes(self._view, list(self._means[:, None]), pooled, [clip] * classes, projection=projection)
        sizes = self._sizes.sum()[None] if pooled else self._sizes
        return estimates.mean_offsets(self._polls, name, self._share * _PARTS[name], query, sizes)

    def _excess_moments(
        self, name: str, projections: list[torch.Tensor], *, pooled: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The projected second moments less the identity, and the variance of their noise."""
        size = projections[0].shape[1]
        query = SecondMoments(
            self._view, list(self._means[:, None]), pooled, [p / math.sqrt(size) for p in projections]
        )
        counts = [self._sizes.sum()[None]] if pooled else list(self._sizes[:, None])
        found = estimates.covariances(self._polls, name, self._share * _PARTS[name], query, counts)
        matrices, noise = (torch.cat([getattr(own, field) for own in found]) for field in ("matrices", "variances"))
        return matrices * size - torch.eye(size), noise * size**2

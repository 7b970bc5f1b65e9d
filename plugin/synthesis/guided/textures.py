"""Giving synthetic images the textures of the private ones, which a Gaussian mixture cannot do.

The private images are seen in coordinates in which the synthetic ones are unit normal within their class. Whatever
the noise hides is therefore left as it was.
"""

import math

import torch

from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.queries import GuidedVotes, SecondMoments
from lightning_wgt.synthesis.spaces.bands import Bands

_PARTS = {"texture centre": 0.04, "texture moment": 0.41, "texture means": 0.35, "texture class moments": 0.2}
_RIDGE = 0.1**2


class Textures:
    """For each class, an affine map from an image's layout and band strengths to the strengths that it should have.

    `examples` holds the view of `bands` on synthetic images of each class. Rows are mapped by `_whiten` to unit
    normal, by the class's turn on the leading axes, and by `_colour` to the private images' moments.
    """

    def __init__(
        self,
        queries: NoisyQueries,
        share: float,
        sizes: torch.Tensor,
        bands: Bands,
        examples: list[torch.Tensor],
        axes: int,
    ) -> None:
        self._queries, self._share, self._sizes, self._bands = queries, share, sizes, bands
        self._layout = bands.layout_size
        self._origins = self._means = torch.stack([rows.mean(dim=0) for rows in examples])
        self._whiten = self._whitening(torch.cat([rows - rows.mean(dim=0) for rows in examples]))
        self._colour = torch.linalg.inv(self._whiten)
        self._variances = self._colour[self._layout :].square().sum(dim=1)
        self._fit_what_all_share()
        self._fit_class_means()
        layout = min(axes // 4, self._layout)
        strengths = torch.arange(self._layout, len(self._whiten))
        self._leading = torch.cat([torch.arange(layout), strengths[: axes - layout]])
        self._turns = self._fit_class_moments(examples, layout)

    def __call__(self, images: torch.Tensor, label: int) -> torch.Tensor:
        whiten = self._whiten.clone()
        whiten[:, self._leading] = whiten[:, self._leading] @ self._turns[label]
        matrix, mean = whiten @ self._colour[:, self._layout :], self._means[label, self._layout :]
        return self._bands.impose(images, lambda rows: mean + (rows - self._origins[label]) @ matrix)

    def _whitening(self, offsets: torch.Tensor) -> torch.Tensor:
        """The layout first, and then what it does not explain of the strengths, in the order of falling variance."""
        covariance = (offsets.T @ offsets / len(offsets)).double() + _RIDGE * torch.eye(offsets.shape[1])
        slopes, rest = _regression(covariance, self._layout)
        parts = map(estimates.principal_axes, (covariance[: self._layout, : self._layout], rest))
        whiten = torch.block_diag(*(axes / variances.sqrt() for variances, axes in parts))
        whiten[: self._layout, self._layout :] = -slopes.float() @ whiten[self._layout :, self._layout :]
        return whiten

    def _fit_what_all_share(self) -> None:
        (found,) = self._mean_offsets("texture centre", 1.8, all_classes=True)
        step = estimates.shrink(found.offsets, found.variances, estimates.blocks(len(self._variances)))
        self._means = self._means + step @ self._colour[self._layout :]
        variance = max(found.distance**2 - float(step.square().sum()), 0.2 * found.distance**2) / step.numel()
        self._colour[self._layout :] *= math.sqrt(variance)
        projections = [torch.linalg.inv(self._colour)] * len(self._sizes)
        observed, noise = self._excess_moments("texture moment", projections, all_classes=True)
        smooth = estimates.shrink_matrices(observed, noise)[0]
        excess = smooth + estimates.shrink_spectrum(observed[0] - smooth, math.sqrt(noise))
        self._colour = self._stretch(excess, self._layout) @ self._colour

    def _fit_class_means(self) -> None:
        found = self._mean_offsets("texture means", 1.0, all_classes=False)
        offsets, noise = estimates.joined(found, "offsets")
        steps = estimates.shrink(offsets, noise, estimates.blocks(offsets.shape[1]))
        self._means = self._means + steps @ self._colour[self._layout :]

    def _fit_class_moments(self, examples: list[torch.Tensor], layout: int) -> list[torch.Tensor]:
        size = len(self._leading)
        towards_identity = max(0.1, size / (size + len(examples[0])))
        own = torch.stack([(rows @ self._whiten[:, self._leading]).T.cov() for rows in examples])
        # Triangular, so that the layout stays apart from the strengths.
        roots = torch.linalg.cholesky(own.lerp(torch.eye(size), towards_identity).double(), upper=True).float()
        projections = torch.linalg.inv(self._colour)[:, self._leading] @ torch.linalg.inv(roots)
        observed = self._excess_moments("texture class moments", list(projections), all_classes=False)
        return [
            torch.linalg.solve(root, self._stretch(excess, layout) @ root)
            for root, excess in zip(roots, estimates.shrink_matrices(*observed), strict=True)
        ]

    def _stretch(self, excess: torch.Tensor, layout: int) -> torch.Tensor:
        """The map that keeps the first `layout` of unit normal coordinates, and adds `excess` to the others' moments.

        Of all such maps it changes the strengths least. The symmetric root would mix weak axes into strong ones.
        """
        stretch = torch.eye(len(excess))
        slopes, rest = _regression((estimates.positive_part(excess + 0.8 * stretch) + 0.2 * stretch).double(), layout)
        variances = self._variances[: len(rest)].double()
        stretch[:layout, layout:] = slopes
        stretch[layout:, layout:] = estimates.square_root(variances[:, None] * rest * variances) / variances
        return stretch

    def _mean_offsets(self, name: str, spread: float, *, all_classes: bool) -> list[estimates.MeanOffsets]:
        projection = torch.linalg.inv(self._colour)[:, self._layout :]
        clips = [spread * math.sqrt(projection.shape[1])] * len(self._sizes)
        query = GuidedVotes(self._bands.name, list(self._means[:, None]), all_classes, clips, projection=projection)
        sizes = self._sizes.sum()[None] if all_classes else self._sizes
        return estimates.mean_offsets(self._queries, name, self._share * _PARTS[name], query, sizes)

    def _excess_moments(self, name: str, projections: list[torch.Tensor], *, all_classes: bool) -> estimates.Observed:
        """The projected second moments, less the identity."""
        size = projections[0].shape[1]
        scaled = [projection / math.sqrt(size) for projection in projections]
        query = SecondMoments(self._bands.name, list(self._means[:, None]), all_classes, scaled)
        counts = [self._sizes.sum()[None]] if all_classes else list(self._sizes[:, None])
        found = estimates.covariances(self._queries, name, self._share * _PARTS[name], query, counts)
        matrices, noise = estimates.joined(found, "matrices")
        return matrices * size - torch.eye(size), noise * size**2


def _regression(moments: torch.Tensor, given: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The slopes of the later coordinates on the first `given`, and the covariance of what is left."""
    slopes = torch.linalg.solve(moments[:given, :given], moments[:given, given:])
    return slopes, moments[given:, given:] - moments[given:, :given] @ slopes

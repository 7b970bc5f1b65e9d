"""Private Evolution with guided votes, which amounts to private k-means. The convergence theorem does not cover it.

A count says which candidate is nearest, but not how to improve it. A guided vote also carries the clipped offset from
the candidate to the private image, in a cosine basis, so it needs no generator that knows the kind of image. All noise
is Gaussian, so the queries' shares of μ² add up exactly to the budget. `SHARES`, here and in `gaussians.py`, lists
them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch.nn import functional

from lightning_wgt.console import progress
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import Drawn, Engine, Kept, resample
from lightning_wgt.synthesis.guided import estimates, gaussians
from lightning_wgt.synthesis.guided.clusters import Clusters
from lightning_wgt.synthesis.guided.textures import Textures
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.synthesis.queries import FamilyVotes, GuidedVotes, SecondMoments
from lightning_wgt.synthesis.spaces import pixel_statistics
from lightning_wgt.synthesis.spaces.bands import SMALLEST_SIDE, Bands
from lightning_wgt.synthesis.spaces.basis import Basis

SHARES = {"candidate moments": 0.13, "mirror": 0.015, "scales": 0.005, "tones": 0.01, "textures": 0.1}
_ROUNDS_SHARE = 1 - COUNTS_SHARE - sum(gaussians.SHARES.values()) - sum(SHARES.values())
# Below this signal-to-noise ratio the budget does more for each class's covariance than for clusters within it.
_WORTH_CLUSTERING = 0.75
_SPARE_FOR_TEXTURES = 0.5
_SCALES = (0.03, 0.08, 0.2, 0.35, 0.55)


@dataclass(frozen=True)
class GuidedPlan:
    rounds: int
    populations: list[int]
    coefficients: int
    class_axes: int
    candidate_axes: int
    texture_cells: int
    texture_axes: int
    texture_examples: int
    """Synthetic images of each class."""


def plan_guided(method: Method, queries: NoisyQueries, sizes: torch.Tensor, values: int) -> GuidedPlan:
    """Everything grows with the signal: a class's noisy size over the noise that the whole budget would put on it."""
    signals = sizes * queries.mu / math.sqrt(queries.variance)
    signal = float(signals.mean())

    def grown(at_1500: float, power: float, lowest: int, highest: int) -> int:
        return min(max(round(at_1500 * (signal / 1500) ** power), lowest), highest, values)

    wanted = torch.minimum(signals / 90, 0.4 * signals.sqrt()).minimum(sizes / 20)
    populations = wanted.round().clamp(1, 64).long().tolist()
    return GuidedPlan(
        rounds=method.rounds or min(max(round(math.log(max(signal, 1)) / 1.7), 2), 6),
        populations=[method.population or size for size in populations],
        coefficients=grown(300, 0.35, 32, 700),
        class_axes=grown(80, 0.45, 4, 256),
        candidate_axes=grown(24, 0.45, 2, 64),
        texture_cells=grown(4, 0.23, 1, 7),
        texture_axes=grown(24, 0.6, 4, 128),
        texture_examples=max(round(min(4 * signal, 1500, max(3000, 2**26 / values) / len(sizes))), 20),
    )


class GuidedEngine(Engine):
    def __init__(
        self, method: Method, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor, kept: Kept
    ) -> None:
        super().__init__(method, candidates, queries, sizes, kept)
        self.plan = plan_guided(method, queries, sizes, math.prod(candidates.shape))
        self._basis = Basis(candidates.shape, self.plan.coefficients)
        self._view = f"basis {self._basis.size}"
        self._may_give_up_clusters = method.rounds is None and method.population is None
        self._clusters: list[Clusters] = []
        self._mirrored = torch.zeros(len(sizes))
        self._scale_weights: torch.Tensor | None = None
        self._textures: Textures | None = None
        self._tone_curve: pixel_statistics.ToneCurve | None = None

    def rounds(self) -> Iterator[None]:
        """Evolve, pausing at the start, after the classes' Gaussians and after each round."""
        candidates = self._candidates
        self._start = [
            candidates.render(candidates.random(label, 2 if candidates.is_slow else 12))
            for label in range(len(self._sizes))
        ]
        yield
        centre = self._basis.low(torch.cat(self._start)).mean(dim=0)
        self._estimator = gaussians.GaussianEstimator(
            self._queries, self._basis, self._sizes, centre, self.plan.class_axes
        )
        self._place_candidates()
        yield
        weights = [number**2 for number in range(1, self.plan.rounds + 1)]
        # Matching textures takes more examples than a slow generator can make, and such a model draws its own.
        textured = not candidates.is_slow and min(candidates.shape[1:]) >= SMALLEST_SIDE
        shares = [(_ROUNDS_SHARE + SHARES["textures"] * (not textured)) * weight / sum(weights) for weight in weights]
        spare = 0.0
        for number in progress(range(1, self.plan.rounds + 1), "Private Evolution"):
            signal_to_noise = self._move(number, shares[number - 1])
            yield
            if number == 2 < self.plan.rounds and self._may_give_up_clusters and signal_to_noise < _WORTH_CLUSTERING:
                self.plan = replace(self.plan, rounds=number, populations=[1] * len(self._sizes))
                unused = sum(shares[number:]) + SHARES["candidate moments"]
                spare = _SPARE_FOR_TEXTURES * unused * textured
                self._estimator.refine(unused - spare)
                self._place_candidates()
                break
        else:
            self._find_directions(self.plan.candidate_axes)
        self._vote_on_mirroring()
        self._vote_on_scales()
        self._match_tones()
        if textured:
            self._match_textures(SHARES["textures"] + spare)
        yield

    def preview(self, label: int, count: int) -> torch.Tensor:
        if not self._clusters:
            return self._start[label][:count]
        return (
            self._plain(label, count)
            if self._tone_curve is None or self._candidates.is_slow
            else self.draw(label, count).images
        )

    def draw(self, label: int, count: int) -> Drawn:
        images = self._plain(label, count)
        if self._scale_weights is not None:
            chosen = resample(self._scale_weights, count)
            for index in chosen.unique().tolist():
                images[chosen == index] = self._varied(images[chosen == index], _SCALES[index], label)
        # Samples are independent of each other, but a pool's variations of two may be one and the same picture.
        families = family_numbers(images.numpy())
        images = images if self._tone_curve is None else self._tone_curve(images)
        return Drawn(images if self._textures is None else self._textures(images, label), families)

    def _place_candidates(self) -> None:
        found = self._estimator.estimate()
        self._grain = found.grain
        self._clusters = [
            Clusters(found, label, count, float(self._sizes[label]))
            for label, count in enumerate(self.plan.populations)
        ]

    def _move(self, number: int, share: float) -> float:
        """One round: candidates move by their mean offset, shrunk where it is noisy.

        Returns how clearly the votes pulled the candidates of a class in different directions.
        """
        positions, clips = [own.positions() for own in self._clusters], [own.clip for own in self._clusters]
        query = GuidedVotes(self._view, positions, False, clips)
        found = estimates.mean_offsets(self._queries, f"round {number}", share, query, self._sizes)
        offsets = torch.cat([votes.offsets @ own.axes for votes, own in zip(found, self._clusters, strict=True)])
        variances = torch.cat([votes.variances for votes in found])
        steps = estimates.shrink(offsets, variances, estimates.blocks(self._basis.size))
        for clusters, votes, step in zip(self._clusters, found, steps.split(self.plan.populations), strict=True):
            clusters.centres += step
            clusters.counts, clusters.clip = votes.counts, votes.distance
            if number < self.plan.rounds:
                clusters.split_popular()
        return fmean(map(_signal_to_noise, found, offsets.split(self.plan.populations)))

    def _find_directions(self, leading: int) -> None:
        """Estimate each candidate's own covariance, shrunk towards that of its class."""
        priors = [clusters.within(leading)[0] for clusters in self._clusters]
        factors = [estimates.whitening(prior.diagonal()) for prior in priors]
        projections = [c.axes[:, :leading] * factor for c, factor in zip(self._clusters, factors, strict=True)]
        query = SecondMoments(self._view, [c.positions() for c in self._clusters], False, projections)
        counts = [clusters.counts for clusters in self._clusters]
        found = estimates.covariances(self._queries, "candidate moments", SHARES["candidate moments"], query, counts)
        shared = []
        for prior, factor, own, count in zip(priors, factors, found, counts, strict=True):
            whitened, weights = prior * factor * factor[:, None], count / count.sum()
            mean_of_all = (own.matrices * weights[:, None, None]).sum(dim=0)
            shared.append(
                whitened + estimates.shrink_matrices((mean_of_all - whitened)[None], (own.variances @ weights**2)[None])
            )
        differences = torch.cat([own.matrices - mean for own, mean in zip(found, shared, strict=True)])
        differences = estimates.shrink_matrices(differences, torch.cat([own.variances for own in found]))
        by_class = differences.split(self.plan.populations)
        for clusters, mean, own, factor in zip(self._clusters, shared, by_class, factors, strict=True):
            clusters.set_covariances((mean + own) / factor / factor[:, None])

    def _vote_on_mirroring(self) -> None:
        """A class is mirrored as far as its images choose mirrored samples as readily as the samples themselves."""
        samples = (self._plain(label, self._trials(300, if_slow=50)) for label in range(len(self._sizes)))
        points = [self._candidates.embed(torch.cat([images, images.flip(3)])) for images in samples]
        event = self._queries.event(SHARES["mirror"])
        votes = self._queries.ask("mirror", FamilyVotes("embedder", points, False, families=2), event)
        sigma = self._queries.noise_std(event)
        share = (torch.stack(votes)[:, 1] - sigma) / estimates.total_weights(self._queries, votes, sigma, self._sizes)
        self._mirrored = (2.5 * (share - 0.25)).clamp(0, 0.5)

    def _vote_on_scales(self) -> None:
        """Vote on how far the generator varies a sample. All classes share the result, so it cannot mark a class."""
        points = []
        for label, clusters in enumerate(self._clusters):
            centres = self._basis.images(clusters.sample(self._trials(400, if_slow=4), spread=0.0)).clamp(0, 1)
            points.append(torch.cat([self._candidates.embed(self._varied(centres, scale, label)) for scale in _SCALES]))
        event = self._queries.event(SHARES["scales"])
        (votes,) = self._queries.ask("scales", FamilyVotes("embedder", points, True, families=len(_SCALES)), event)
        self._scale_weights = votes.clamp_min(0) + self._queries.noise_std(event) / 2 + 1e-6

    def _trials(self, count: int, *, if_slow: int) -> int:
        """How many images of a class to put to a vote. Large ones are fewer, which bounds time and memory."""
        return min(if_slow if self._candidates.is_slow else count, 4 * self._candidates.chunk)

    def _match_tones(self) -> None:
        wanted = 20 if self._candidates.is_slow else 2 * self._candidates.chunk
        counts = (self._sizes / self._sizes.sum() * wanted).ceil().long().tolist()
        examples = torch.cat([self.draw(label, count).images for label, count in enumerate(counts)])
        own = pixel_statistics.histograms(examples).mean(dim=0, keepdim=True)
        query = GuidedVotes("tones", [own] * len(self._sizes), True, [0.4] * len(self._sizes))
        (found,) = estimates.mean_offsets(self._queries, "tones", SHARES["tones"], query, self._sizes.sum()[None])
        one_group = torch.zeros(pixel_statistics.BINS, dtype=torch.int64)
        histogram = own + estimates.shrink(found.offsets, found.variances, one_group)
        self._tone_curve = pixel_statistics.ToneCurve(examples, histogram[0])

    def _match_textures(self, share: float) -> None:
        bands = Bands(self._candidates.shape, self.plan.texture_cells)
        counts = [len(part) for part in torch.arange(self.plan.texture_examples).split(4 * self._candidates.chunk)]
        examples = [
            torch.cat([bands(self.draw(label, count).images) for count in counts])
            for label in progress(range(len(self._sizes)), "Measuring textures")
        ]
        self._textures = Textures(self._queries, share, self._sizes, bands, examples, self.plan.texture_axes)

    def _varied(self, images: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        return self._candidates.render(self._candidates.vary(images, scale, label))

    def _plain(self, label: int, count: int) -> torch.Tensor:
        """Samples before the generator varies them. Fine grain goes where the coarse image has edges."""
        images = self._basis.images(self._clusters[label].sample(count))
        if len(self._basis.high_bands):
            draws = torch.randn(count, len(self._basis.high_bands)) * self._grain[label][self._basis.high_bands]
            edges = _edge_strength(images.clamp(0, 1).mean(dim=1, keepdim=True), self._basis.size)
            images += self._basis.images(high=draws) * edges * (0.4 * torch.randn(count, 1, 1, 1) - 0.16).exp()
        mirrored = torch.rand(count) < self._mirrored[label]
        images[mirrored] = images[mirrored].flip(3)
        return images.clamp_(0, 1)


def _signal_to_noise(votes: estimates.MeanOffsets, offsets: torch.Tensor) -> float:
    if len(offsets) == 1:
        return 0.0
    weights = votes.counts / votes.counts.sum()
    leading = offsets[:, :12]
    energy = weights @ (leading - weights @ leading).square().mean(dim=1) / (1 - 1 / len(weights))
    return float((energy - weights @ votes.variances) / votes.variances.median())


def _edge_strength(grey: torch.Tensor, coefficients: int) -> torch.Tensor:
    """Local contrast at the finest scale that the low coefficients resolve, with a mean square of 1."""
    width = max(1.0, max(grey.shape[2:]) / math.sqrt(coefficients) / 1.6)

    def blurred(values: torch.Tensor) -> torch.Tensor:
        places = [torch.arange(side).float() for side in values.shape[2:]]
        down, across = (functional.softmax(-(((at[:, None] - at) / width) ** 2) / 2, dim=1) for at in places)
        return down @ values @ across.T

    smooth = blurred(grey)
    strength = blurred((smooth - blurred(smooth)).abs())
    return strength / strength.square().mean().sqrt().clamp_min(1e-9)

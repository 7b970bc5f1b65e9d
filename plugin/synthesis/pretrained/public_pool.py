"""A public pool as the private votes see it: how near it is, which of its pictures are wanted, and their labels."""

import numpy as np
import torch
from torch.nn.functional import normalize

from lightning_wgt.console import progress
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import Kept
from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.nearest import nearest
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.pretrained.targets import FIRST_NETWORK, LAYOUT, PLAIN_CENTRE_SHARE
from lightning_wgt.synthesis.pretrained.teacher import DISTANCE_SHARE, Centre, Teacher, find_centre, train_teacher
from lightning_wgt.synthesis.pretrained.variations import toned
from lightning_wgt.synthesis.queries import FamilyVotes, GuidedVotes, Votes
from lightning_wgt.synthesis.spaces.basis import Basis
from lightning_wgt.synthesis.spaces.pixel_statistics import histograms

_TONES_SHARE, _NEARNESS_SHARE, _CHOICE_SHARE, _LAYOUT_HEAD_SHARE = 0.01, 0.01, 0.03, 0.08
SHARE_TO_JUDGE = _TONES_SHARE + _NEARNESS_SHARE
"""What a pool costs even if it turns out to be too far from the private images."""
_PICTURES_AGAINST_THE_MEAN = 512
_HANDICAP = 0.5
"""In radii. The pool may then be about an eighth further from a private image than the private images' mean is."""
_TONE_STEPS, _TONE_EXAMPLES, _TONE_CLIP = (torch.arange(-6, 7) / 8).exp(), 128, 0.4
_MOST_CLUSTERS, _DEVIATIONS_IN_A_CLUSTER = 64, 6


class PublicPool:
    """Up to `most` of a pool's pictures, in the tones of the private images. Making one spends a part of the budget."""

    weights: torch.Tensor
    """How much each picture is wanted, from 0 to 1."""
    teacher: Teacher | None = None
    layout_teacher: Teacher | None = None

    def __init__(
        self, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor, most: int, kept: Kept
    ) -> None:
        assert candidates.pool is not None
        self._queries, self._sizes = queries, sizes
        self._images = candidates.pool.subset(np.random.default_rng(0).permutation(len(candidates.pool))[:most])
        parts = torch.arange(len(self._images)).split(64)
        self.families = family_numbers(part for batch in self._images.batches() for part in batch.numpy())
        self._tones = self._voted_tones()
        self.rows = kept(
            f"{len(self._images)} pictures of the pool",
            lambda: torch.cat([candidates.features(self.take(part)) for part in progress(parts, "Embedding the pool")]),
        )

    def take(self, indices: torch.Tensor) -> torch.Tensor:
        return toned(self._images.take(indices), *self._tones)

    def is_near(self, centre: Centre) -> bool:
        """Whether most private images vote for one of its pictures, against a point beside their own mean."""
        rival = centre.point + _HANDICAP * centre.radius * normalize(torch.randn_like(centre.point), dim=0)
        own = self.rows[:_PICTURES_AGAINST_THE_MEAN]
        points = torch.cat([own, rival.expand_as(own)])
        query = FamilyVotes(FIRST_NETWORK, [points] * len(self._sizes), True, families=2)
        (votes,) = self._queries.ask("pool: nearness", query, self._queries.event(_NEARNESS_SHARE))
        return bool(votes[0] > votes[1])

    def vote(self, centre: Centre, basis: Basis, left: float, rounds: int) -> None:
        """Spend the share `left` on the `weights` and the teachers."""
        queries, sizes = self._queries, self._sizes
        self.weights = self._voted_weights(_CHOICE_SHARE if len(sizes) > 1 else left)
        if len(sizes) == 1:
            return
        wanted = torch.multinomial(self.weights, 4 * len(self.weights), replacement=True).unique()
        for_the_head = left - _CHOICE_SHARE - _LAYOUT_HEAD_SHARE - PLAIN_CENTRE_SHARE - 3 * DISTANCE_SHARE
        self.teacher = train_teacher(queries, centre, sizes, for_the_head, rounds, self.rows[wanted])
        layouts = torch.cat([basis.low(self.take(part)) for part in wanted.split(64)])
        of_layouts = find_centre(queries, LAYOUT, sizes, layouts, PLAIN_CENTRE_SHARE)
        self.layout_teacher = train_teacher(queries, of_layouts, sizes, _LAYOUT_HEAD_SHARE, rounds, layouts)

    def _voted_tones(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The gamma and the gain that bring the pool's histogram nearest to the private one, as for another scanner."""
        examples, classes = self._images.take(range(min(_TONE_EXAMPLES, len(self._images)))), len(self._sizes)
        examples = examples[:, :, :: max(examples.shape[2] // 32, 1), :: max(examples.shape[3] // 32, 1)]
        own = histograms(examples).mean(dim=0, keepdim=True)
        query = GuidedVotes("tones", [own] * classes, True, [_TONE_CLIP] * classes)
        (found,) = estimates.mean_offsets(self._queries, "pool: tones", _TONES_SHARE, query, self._sizes.sum()[None])
        choices, noise = torch.cartesian_prod(_TONE_STEPS, _TONE_STEPS), float(found.variances)
        tried = torch.stack([histograms(toned(examples, *choice)).mean(dim=0) for choice in choices])
        misfits = (tried - own - found.offsets).square().sum(dim=1)
        # A change must at least halve the misfit, and explain more of it than noise could.
        if misfits.min() > float(found.offsets.square().sum()) / 2 - own.numel() * noise / 2:
            return torch.ones(()), torch.ones(())
        gamma, gain = choices[misfits.argmin()]
        return gamma, gain

    def _voted_weights(self, share: float) -> torch.Tensor:
        """A single picture gets too few votes to rise above the noise, so clusters of similar ones are voted on.

        A cluster with under half the votes that its size deserves loses weight. The others weigh the same, because
        following smaller differences would cost variety.
        """
        event, total = self._queries.event(share), float(self._sizes.sum())
        noise = self._queries.noise_std(event)
        count = max(min(int(total / noise / _DEVIATIONS_IN_A_CLUSTER), _MOST_CLUSTERS, len(self.rows) // 4), 1)
        centres = self.rows[:count]  # The pictures are in random order.
        for _ in range(10):
            clusters = nearest(self.rows, centres)[:, 0]
            members = clusters.bincount(minlength=count)[:, None]
            sums = torch.zeros_like(centres).index_add_(0, clusters, self.rows)
            centres = torch.where(members > 0, sums / members.clamp_min(1), centres)
        query = Votes(FIRST_NETWORK, [centres] * len(self._sizes), True)
        (votes,) = self._queries.ask("pool: choice", query, event)
        clusters = nearest(self.rows, centres)[:, 0]
        deserved = total * clusters.bincount(minlength=count) / len(clusters)
        return ((2 * votes.clamp_min(0) + noise) / (deserved + noise)).clamp(0.01, 1).float()[clusters] ** 3

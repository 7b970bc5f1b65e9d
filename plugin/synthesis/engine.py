"""What the loop asks of an engine. An engine is one way to move candidates towards the private images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import NoisyQueries

Kept = Callable[[str, Callable[[], torch.Tensor]], torch.Tensor]
"""Gives the public tensor that an interrupted run stored under a name, or else makes and stores it."""
_MOST_IMAGES, _MOST_BYTES = 60_000, 2**29


def most_images(shape: Sequence[int]) -> int:
    """In a release whose size the user has not set. It must fit in memory several times."""
    return min(_MOST_IMAGES, _MOST_BYTES // math.prod(shape))


class Drawn(NamedTuple):
    images: torch.Tensor
    families: NDArray[np.int64]
    probabilities: torch.Tensor | None = None
    """Of each evolving class. None if the images are simply those of the class that was asked for."""


class ReleaseSize(NamedTuple):
    weights: torch.Tensor
    """Each class gets images in proportion to these."""
    images: int | None
    """None leaves their number to the loop."""


class Engine(ABC):
    """It learns of the private images only through `queries`, and the noisy `sizes` of the classes."""

    plan: Any
    """A dataclass of the numbers that the engine chose. The release states them."""
    co_occurrence: torch.Tensor | None = None
    """Of multi-label images: the share of those in a row's class that are also in a column's."""

    def __init__(
        self, method: Method, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor, kept: Kept
    ) -> None:
        self._method, self._candidates, self._queries = method, candidates, queries
        self._sizes, self._kept = sizes, kept

    @abstractmethod
    def rounds(self) -> Iterator[None]:
        """Evolve, and pause wherever there is something new to `preview`."""

    @abstractmethod
    def preview(self, label: int, count: int) -> torch.Tensor:
        """Up to `count` images of a class, as they are now."""

    @abstractmethod
    def draw(self, label: int, count: int) -> Drawn:
        """The next `count` images of a class for the release, once the rounds have ended."""

    def release_size(self) -> ReleaseSize:
        return ReleaseSize(self._sizes, self._method.images)


def resample(weights: torch.Tensor, count: int) -> torch.Tensor:
    """`count` indices in random order. Evenly spaced draws keep each index within one of its expected number."""
    cumulative = weights.double().cumsum(dim=0)
    points = (torch.arange(count) + torch.rand((), dtype=torch.float64)) / count * cumulative[-1]
    return torch.searchsorted(cumulative, points, right=True).clamp_max(len(weights) - 1)[torch.randperm(count)]

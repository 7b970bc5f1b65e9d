"""The order in which a site goes through its own images."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, DistributedSampler


class SiteSampler(DistributedSampler[int]):
    """Shuffles a site's own images, and cycles them to `length` so that all sites take the same number of steps.

    Lightning shards every loader but one with a `DistributedSampler`, hence the base class.
    """

    def __init__(self, images: Dataset[Any], length: int, seed: int) -> None:
        super().__init__(images, num_replicas=1, rank=0, seed=seed)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        passes = math.ceil(self._length / self.num_samples)
        order = torch.cat([torch.randperm(self.num_samples, generator=generator) for _ in range(passes)])
        return iter(order[: self._length].tolist())

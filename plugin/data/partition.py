"""Hold-outs and sites. A record's place depends on its own pixels and label, never on its position or on others.

Cutting a list into equal parts would let one added record move a record in every part, which breaks the
sensitivity of whatever is computed from the parts.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, DistributedSampler

from lightning_wgt.data.families import held_out_families
from lightning_wgt.data.images import ImageSet, annotations_of, fingerprints_of, joined, patients_of, sites_of, unit_of
from lightning_wgt.data.objections import in_words, with_objections
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.tasks import CLASSIFICATION
from lightning_wgt.tasks.names import in_natural_order

PARTITIONS = ("shuffled", "sorted", "dirichlet", "site")


def _uniform_hashes(images: ImageSet, purpose: str, seed: int) -> NDArray[np.float64]:
    """A uniform number in [0, 1) for each record. Copies of an image, and a patient's images, stay together."""
    patients = patients_of(images)
    key = f"{purpose} {seed}".encode()
    digests = b"".join(
        hashlib.blake2b(value.to_bytes(8, "little"), digest_size=8, key=key).digest()
        for value in (fingerprints_of(images) if patients is None else patients).tolist()
    )
    return (np.frombuffer(digests, "<u8") >> np.uint64(11)) / 2.0**53


def hold_out(images: ImageSet, fraction: float, purpose: str, seed: int = 0) -> tuple[ImageSet, ImageSet]:
    """The records that stay, and about `fraction` of them held out."""
    held = _is_held_out(images, fraction, purpose, seed)
    return images.subset(~held), images.subset(held)


def _is_held_out(images: ImageSet, fraction: float, purpose: str, seed: int) -> NDArray[np.bool_]:
    annotations = annotations_of(images) if patients_of(images) is None else None
    if annotations and len(np.unique(annotations.families)) < len(images):
        # A release may have only a few families, and chance would often hold out none or all of them. It is public,
        # so its images' places may depend on each other.
        return held_out_families(images, fraction)
    return _uniform_hashes(images, purpose, seed) < fraction


def hold_out_with(images: ImageSet, marked: ImageSet, fraction: float, purpose: str) -> tuple[ImageSet, ImageSet]:
    """Like `hold_out`, but the `marked` records are held out too, and so are their patients' other images."""
    held = _is_held_out(images, fraction, purpose, 0)
    if (patients := patients_of(images)) is not None and (marked_patients := patients_of(marked)) is not None:
        held |= np.isin(patients, marked_patients)
    return images.subset(~held), joined(images.subset(held), marked)


def check_partition(partition: str, alpha: float) -> None:
    if partition not in PARTITIONS:
        raise UsageError(f"partition must be one of {', '.join(PARTITIONS)}, not {partition!r}.")
    if not 0 < alpha < np.inf:
        raise UsageError(f"The Dirichlet alpha must be a finite number above 0, not {alpha!r}.")


def split_across_sites(
    images: ImageSet, sites: int, partition: str = "shuffled", alpha: float = 0.5, seed: int = 0
) -> list[ImageSet]:
    """Assign each record to one site.

    `"shuffled"` gives every site the same mix, `"sorted"` a run of neighbouring labels, and `"dirichlet"` shares of
    each class drawn from Dirichlet(alpha), which are the more uneven the smaller alpha is. `"site"` follows the
    source's own sites, in the order of their names and in turn if there are more of them.
    """
    check_partition(partition, alpha)
    if partition == "site":
        return _by_name(images, sites)
    if partition != "shuffled" and patients_of(images) is not None:
        raise UsageError(f"partition={partition!r} goes by label, which would split patients. Use 'shuffled'.")
    if partition != "shuffled":
        images.task.require_among([CLASSIFICATION], f"partition={partition!r}", "Use 'shuffled' or 'site'.")
    hashes = _uniform_hashes(images, "site", seed)
    if partition == "shuffled":
        site = hashes * sites
    elif partition == "sorted":
        site = (images.labels + hashes) / len(images.classes) * sites
    else:
        shares = np.random.default_rng(seed).dirichlet([alpha] * sites, len(images.classes))
        site = (hashes[:, None] >= shares.cumsum(axis=1)[images.labels]).sum(axis=1)
    chosen = np.minimum(site.astype(np.int64), sites - 1)
    return [images.subset(chosen == number) for number in range(sites)]


def _by_name(images: ImageSet, ranks: int) -> list[ImageSet]:
    """A new name can move whole sites to other ranks, so no guarantee allows one that rests on a single unit."""
    sites = sites_of(images)
    names = [] if sites is None else in_natural_order(sites.tolist())
    if sites is None or len(names) < ranks:
        raise UsageError(
            f"The source names {len(names)} sites, too few for {ranks} ranks. Give the CSV a site column, or use "
            "fewer devices."
        )
    assigned = "; ".join(f"rank {rank} has {', '.join(names[rank::ranks])}" for rank in range(ranks))
    notify(f"The names of the sites are read off the private files, and treated as public: {assigned}.")
    units = np.arange(len(images)) if (patients := patients_of(images)) is None else patients
    lone = [("site", f"The site {name!r}") for name in names if ranks > 1 and len(np.unique(units[sites == name])) < 2]
    found = in_words(lone, f"training {unit_of(images)}")
    masks = [np.isin(sites, names[rank::ranks]) for rank in range(ranks)]
    if sum(len(np.unique(units[mask])) for mask in masks) > len(np.unique(units)):
        found["spread"] = (
            "Some patients have training images at several sites. Each site spends the whole budget, so ε would not "
            "hold for them. List each patient under one site."
        )
    return [with_objections(images.subset(mask), found) for mask in masks]


class SiteSampler(DistributedSampler[int]):
    """Shuffles a site's own images, and cycles them to `length` so that all sites take the same number of steps.

    Lightning shards every loader but one with a `DistributedSampler`, hence the base class.
    """

    def __init__(self, images: Dataset[Any], length: int, seed: int, weights: NDArray[Any] | None = None) -> None:
        super().__init__(images, num_replicas=1, rank=0, seed=seed)
        self._length, self._weights = length, weights

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        if self._weights is not None:
            return iter(
                torch.multinomial(torch.tensor(self._weights), self._length, True, generator=generator).tolist()
            )
        passes = math.ceil(self._length / self.num_samples)
        order = torch.cat([torch.randperm(self.num_samples, generator=generator) for _ in range(passes)])
        return iter(order[: self._length].tolist())

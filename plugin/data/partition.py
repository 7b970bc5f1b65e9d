"""Hold-outs and sites. A record's place depends on its own pixels and label, never on its position or on others.

Cutting a list into equal parts would let one added record move a record in every part, which breaks the
sensitivity of whatever is computed from the parts.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import ImageSet, fingerprints_of, groups_of, joined, sites_of
from lightning_wgt.data.ordering import in_natural_order
from lightning_wgt.errors import UsageError, notify

PARTITIONS = ("shuffled", "sorted", "dirichlet", "site")


def _uniform_hashes(images: ImageSet, purpose: str, seed: int) -> NDArray[np.float64]:
    """A uniform number in [0, 1) for each record. Copies of an image, and a patient's images, stay together."""
    groups = groups_of(images)
    key = f"{purpose} {seed}".encode()
    digests = b"".join(
        hashlib.blake2b(value.to_bytes(8, "little"), digest_size=8, key=key).digest()
        for value in (fingerprints_of(images) if groups is None else groups).tolist()
    )
    return (np.frombuffer(digests, "<u8") >> np.uint64(11)) / 2.0**53


def hold_out(images: ImageSet, fraction: float, purpose: str, seed: int = 0) -> tuple[ImageSet, ImageSet]:
    """The records that stay, and about `fraction` of them held out."""
    held = _uniform_hashes(images, purpose, seed) < fraction
    return images.subset(~held), images.subset(held)


def hold_out_with(images: ImageSet, marked: ImageSet, fraction: float, purpose: str) -> tuple[ImageSet, ImageSet]:
    """Like `hold_out`, but the `marked` records are held out too, and so are their patients' other images."""
    held = _uniform_hashes(images, purpose, 0) < fraction
    if (groups := groups_of(images)) is not None and (marked_groups := groups_of(marked)) is not None:
        held |= np.isin(groups, marked_groups)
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
    if partition != "shuffled" and groups_of(images) is not None:
        raise UsageError(f"partition={partition!r} goes by label, which would split patients. Use 'shuffled'.")
    if partition != "shuffled" and images.multilabel:
        raise UsageError(f"partition={partition!r} needs one label for each image. Use 'shuffled' or 'site'.")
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
    """A new name can move whole sites to other ranks, so the set of names must be public."""
    sites = sites_of(images)
    names = [] if sites is None else in_natural_order(sites.tolist())
    if sites is None or len(names) < ranks:
        raise UsageError(
            f"The source names {len(names)} sites, too few for {ranks} ranks. Give the CSV a site column, or use "
            "fewer devices."
        )
    assigned = "; ".join(f"rank {rank} has {', '.join(names[rank::ranks])}" for rank in range(ranks))
    notify(f"The names of the sites are read off the private files, and treated as public: {assigned}.")
    return [images.subset(np.isin(sites, names[rank::ranks])) for rank in range(ranks)]

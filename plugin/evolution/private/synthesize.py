"""`synthesize`: from a private source to a release, in one process."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.reading import Groups, Reader, Source, require_classes
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.private.cache import cache_folder
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import Release
from lightning_wgt.evolution.spaces.embedders import Embedder
from lightning_wgt.privacy.events import Budget
from lightning_wgt.sites.launchers import launched_as_later_rank


def synthesize(
    source: Source,
    epsilon: float,
    delta: float = 1e-5,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    classes: Sequence[str | int] | None = None,
    intensity_range: Sequence[float] | None = None,
    split: str = "train",
    labelled: bool = True,
    groups: Groups | None = None,
    generator: Any = None,
    embedder: str | Embedder | None = None,
    votes: str = "guided",
    rounds: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    insecure_seed: int | None = None,
    **method: Any,
) -> Release:
    """Make (epsilon, delta)-differentially private synthetic images by Private Evolution.

    Args:
        source: Anything that `read_images` reads. `size`, `channels`, `classes`, `intensity_range` and `split` are
            its options.
        labelled: False reads images without labels, as one class.
        groups: Each image's patient, or a function from its path to that. The guarantee then covers whole patients.
        generator: Where candidates come from. By default `Warp()`.
        embedder: The space of count votes: `"dct"`, `"pixels"`, a timm or Hugging Face model's name, or a function.
        votes: `"guided"`, or `"counts"` for the published algorithm.
        rounds: By default chosen from the noisy counts and the budget.
        cache_dir: Keeps the ledger and the release. A later call returns the same release, and a killed one goes
            on without spending again. The folder is private. Without it, each call spends a new budget, so a
            script that runs on several ranks needs it.
        device: Where generators and embedders run their models.
        insecure_seed: Makes the noise and all secret seeds repeatable, for tests. The release is then marked as not
            private.
        **method: `population` for each class and `images` in the release. With count votes also `noise`,
            `projection`, `threshold`, `scales`, `lookahead`, `top_k` and `selection`.
    """
    job = Job(
        Budget(epsilon, delta),
        Method.of({"generator": generator, "embedder": embedder, "votes": votes, "rounds": rounds, **method}),
        insecure_seed,
        torch.device(device),
    )
    follows_rank_0 = launched_as_later_rank() and insecure_seed is None
    if follows_rank_0 and cache_dir is None:
        raise UsageError(
            "This script runs on several ranks, and each would spend a budget of its own in synthesize. Pass a "
            "cache_dir= that all ranks share, or use PEDataModule. Ranks with their own images need one each."
        )
    options = ReadOptions.checked(size, channels, classes, intensity_range, labelled)
    images = Reader(source, options, insecure_seed=insecure_seed).read(split, groups)
    if labelled:
        require_classes(images)

    def before_spending() -> None:
        if follows_rank_0:
            notify(
                f"This rank draws a release into {cache_dir}. If ranks that do not see that folder draw from the same "
                "images, the ε of their releases add up."
            )

    return job.run(images, None if cache_dir is None else cache_folder(Path(cache_dir)), before_spending)

"""`synthesize`: from a private source to a release, in one process."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_wgt.data.hygiene import without_overlap, without_repeats
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.options import ColumnNames, ReadOptions
from lightning_wgt.data.reading import PatientNames, Reader, Source, require_apart, require_classes
from lightning_wgt.devices import usable_device
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import sole_writer
from lightning_wgt.peers.group import launched_as_later_rank
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.events import Budget
from lightning_wgt.synthesis.generators import Pool
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.private.cache import cache_folder
from lightning_wgt.synthesis.private.default_folders import require_room_early, until_finished
from lightning_wgt.synthesis.private.job import Job, require_a_release_is_possible
from lightning_wgt.synthesis.private.pool_overlap import require_public
from lightning_wgt.synthesis.private.running import run_alone
from lightning_wgt.synthesis.release.release import MANIFEST, Release, require_room_for_release
from lightning_wgt.synthesis.spaces.embedders import Embedder
from lightning_wgt.synthesis.spaces.networks import Choice


def synthesize(
    source: Source,
    epsilon: float,
    delta: float = 1e-5,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    classes: Sequence[str | int] | None = None,
    intensity_range: Sequence[float] | None = None,
    columns: ColumnNames | None = None,
    image_root: str | os.PathLike[str] | None = None,
    multilabel: bool = False,
    uncertain: str | None = None,
    patients: str | Literal[False] | None = None,
    drop_overlaps: bool = False,
    pixel_cache: bool | str | os.PathLike[str] | None = None,
    split: str = "train",
    labelled: bool = True,
    groups: PatientNames | None = None,
    pretrained: Choice = False,
    generator: Any = None,
    embedder: str | Embedder | None = None,
    votes: str = "guided",
    rounds: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    insecure_seed: int | None = None,
    cohort: str | os.PathLike[str] | None = None,
    task: str | None = None,
    **method: Any,
) -> Release:
    """Make (epsilon, delta)-differentially private synthetic images by Private Evolution.

    Args:
        source: The private images: anything that `read_images` reads. `drop_overlaps` drops only the repeats within
            `split`.
        epsilon: The budget of the release.
        delta: The δ at which ε is stated.
        labelled: False reads images without labels, as one class.
        groups: Each image's patient, or a function from its path to that. The guarantee then covers whole patients.
        pretrained: Make the release with public networks, which suits small data. True takes DINOv2-S and ResNet-18.
            Otherwise a timm name, `"NAME=FILE"` for local weights, or a list of those. A file without a name is taken
            to hold DINOv2-S. The networks see images at twice their side, within 112 to 224 pixels, so a larger release
            gains no detail.
        generator: Where candidates come from. By default `Warp()`. It must never have seen the private images.
        embedder: The space of count votes: `"dct"`, `"pixels"`, a timm or Hugging Face model's name, or a function. A
            function gets one image at a time, under a secret seed, and must carry nothing from one call to the next.
            `"dct"` is the cosine coefficients, and the default.
        votes: `"guided"` votes also say in which direction a candidate should move. `"counts"` is the published
            algorithm, which is only as good as the images that its generator starts with.
        rounds: The rounds of votes. By default they follow from the noisy counts and the budget.
        cache_dir: A private folder for the ledger and the release. A later call returns the same release, and a killed
            one goes on without spending again. A call with other images or settings is refused, but a generator or an
            embedder of your own is known only by its name. Without this folder, each finished call has spent a budget
            of its own, so a script that runs on several ranks needs one. A killed call still goes on, unless it has a
            generator or an embedder of your own.
        device: Where models run and votes are counted. `"auto"` is a GPU if there is one.
        insecure_seed: Makes the noise and all secret seeds repeatable, for tests. The release is then marked as not
            private.
        cohort: A `Cohort`, or its folder, that this release is charged to.
        **method: Further options of Private Evolution, which are listed below.

    The other arguments are those of `read_images`.

    These options of the method apply to every release:

    - `images`: The size of the release. By default five times the noisy count of the private images, up to 60,000
      images or 512 MB. With `pretrained` it is 15 for each moved image, or ten for each chosen picture of a pool, from
      600 to 3,000.
    - `population`: The candidates for each class, which with `pretrained` are the images that are moved. By default it
      follows from the noisy counts.

    These need `pretrained` and guided votes:

    - `steps`: The gradient steps for each moved image, 36 by default.
    - `effort`: Scales the work on public images, through the defaults of `population`, `steps` and `images`. It changes
      neither the votes nor ε. By default 1, and 8 on a GPU. If you give it, it also multiplies the 2,000 pictures that
      are used of a pool at most.

    These need `votes="counts"`:

    - `noise`: `"gaussian"`, or `"laplace"`.
    - `projection`: How noisy counts become probabilities. `"simplex"`, or `"bounded_lipschitz"` as in the convergence
      theorem, or `"threshold"`.
    - `threshold`: The standard deviations that the last of these takes off each count, 2 by default.
    - `selection`: `"sample"` draws the next population by those probabilities, and `"rank"` keeps the most-voted
      candidates.
    - `scales`: How strongly each variation of a candidate differs from it, as a list of numbers up to 1.
    - `top_k`: The votes of each image, 1 by default.
    - `lookahead`: Place a candidate at the mean embedding of this many variations, 0 by default.
    """
    method |= {"pretrained": pretrained, "generator": generator, "embedder": embedder, "votes": votes, "rounds": rounds}
    account = cohort_for_a_run(cohort, insecure_seed)
    job = Job(Budget(epsilon, delta), Method.of(method), insecure_seed, usable_device(device), account)
    follows_rank_0 = launched_as_later_rank() and insecure_seed is None
    if follows_rank_0 and cache_dir is None:
        raise UsageError(
            "This script runs on several ranks, and each would spend a budget of its own in synthesize. Pass a "
            "cache_dir= that all ranks share, or use PEDataModule. Ranks with their own images need one each."
        )
    if cache_dir is None:
        require_room_early(job)
    else:
        job.require_room(Path(cache_dir))
    options = ReadOptions.among(locals())
    images = _read(source, options, split, groups, insecure_seed)

    def before_spending() -> None:
        if isinstance(generator, Pool) and isinstance(source, str | os.PathLike):
            held_out_splits(source, options, job, images)
        if follows_rank_0:
            notify(
                f"This rank draws a release into {cache_dir}. If ranks that do not see that folder draw from the same "
                "images, the ε of their releases add up."
            )

    if cache_dir is not None:
        return run_alone(job, images, cache_folder(Path(cache_dir)), before_spending)
    with until_finished(job, images) as folder:
        job.require_room(folder)
        return run_alone(job, images, folder, before_spending)


class ReleaseFolder:
    """A release that is to be written to `out`, which never holds anything private.

    `check_folder` may refuse that folder. Creating this object makes every check, and spends nothing.
    """

    def __init__(
        self, out: Path, source: str, options: ReadOptions, job: Job, check_folder: Callable[[Path], None]
    ) -> None:
        self._out, self._job, self._check_folder = out.resolve(), job, check_folder
        self.cache = self._out.with_name(f"{self._out.name}.private-work")
        """It lets a killed run go on without spending again."""
        self._require_room()
        require_apart(out, source, options)
        job.require_room(self.cache)
        self.images = _read(source, options)
        require_a_release_is_possible(job.method, self.images)

    def write(self, review: Callable[[Release], None]) -> Release:
        """`review` comes first, so that the same command can still finish if it is cut short."""
        folder = self._out
        lock = folder.with_name(f".{folder.name}.lock")  # It is outside the cache, and holds while that is deleted.
        try:
            with sole_writer(folder, lock):
                self._require_room()
                release = run_alone(self._job, self.images, self.cache, lambda: require_room_for_release(folder))
                review(release)
                release.save(folder)
                shutil.rmtree(self.cache, ignore_errors=True)
        finally:
            # Deleting a lock file can let two runs hold it. That is harmless once a release is there to refuse both.
            if (folder / MANIFEST).exists():
                with suppress(OSError):
                    lock.unlink()
        return release

    def _require_room(self) -> None:
        self._check_folder(self._out)
        # A killed run leaves its cache, and perhaps some files of its release, which this run then completes.
        if (self._out / MANIFEST).exists() or not self.cache.exists():
            require_room_for_release(self._out, create=False)


def held_out_splits(source: Source, options: ReadOptions, job: Job, private: ImageSet) -> list[ImageSet]:
    """The source's test and val images. A pool that holds one of them is refused, as they are private too.

    The release is made without them, so any other fault in them is no reason to refuse.
    """
    require_a_release_is_possible(job.method, private)
    channels, height, width = private.image_shape
    reader = Reader(source, replace(options, size=(height, width), channels=channels, pixel_cache=False))
    found = []
    for split in [split for split in ("test", "val") if split in reader.splits]:
        try:
            found.append(without_overlap(reader.read(split), private))
        except UsageError as error:
            notify(f"The {split} images are not compared with the release or a pool. {error}")
    for images in found:
        require_public(job.method.generator, images)
    return found


def _read(
    source: Source,
    options: ReadOptions,
    split: str = "train",
    groups: PatientNames | None = None,
    seed: int | None = None,
) -> ImageSet:
    images = Reader(source, options, insecure_seed=seed).read(split, groups)
    if options.labelled:
        require_classes(images)
    return without_repeats(images) if options.drop_overlaps else images

"""`PEDataModule`: a differentially private release of synthetic images, as Lightning's loaders."""

import copy
import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import lightning as L
from torch.utils.data import DataLoader, DistributedSampler

from lightning_wgt.data.datamodule import AsItem, ImageDataModule, Transform
from lightning_wgt.data.families import held_out_families
from lightning_wgt.data.images import ImageSet, is_repeatable, whole_of
from lightning_wgt.data.options import ColumnNames, ReadOptions
from lightning_wgt.data.reading import PatientNames
from lightning_wgt.errors import UsageError, check_fraction, notify
from lightning_wgt.peers.site_group import led_by_first
from lightning_wgt.peers.sites import Sites, roster_of, together
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.events import Budget
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.private.cache import cache_folder, digest_of, has_begun
from lightning_wgt.synthesis.private.default_folders import first_used, require_room_early
from lightning_wgt.synthesis.private.job import Job
from lightning_wgt.synthesis.private.pool_overlap import require_public
from lightning_wgt.synthesis.private.running import reopen, run_alone, run_as_site, run_together, shared
from lightning_wgt.synthesis.release.release import MANIFEST, Release, ledger_of, made_up_release
from lightning_wgt.synthesis.spaces.networks import Choice
from lightning_wgt.trainers import group_of, metrics_kept_local
from lightning_wgt.trial import try_a_step
from lightning_wgt.weights import EndOfAFit
from lightning_wgt.wgt.strategy.strategy import sites_in

DEFAULT_CACHE_ROOT = Path("lightning_wgt_cache")


class PEDataModule(ImageDataModule):
    """Synthetic images for training and validation, and real held-out images for `test`.

    A run has one release, however many ranks it has and however often it is fitted or resumed.

    Args:
        source: The private images: anything that `read_images` reads, or your own `LightningDataModule`. For that,
            and for a `Dataset` of float tensors, the synthetic records have the form and the range of your own.
        epsilon: The budget of the release.
        delta: The δ at which ε is stated.
        batch_size: Images in a batch on each rank.
        cache_dir: Keeps the ledger and the release, and is private. By default a folder for this source in
            `lightning_wgt_cache`, or the one that the same run had in another working directory.
        sites: A `Sites`, or True if each rank has private images of its own. They then evolve one population together,
            and each adds full noise to its votes. Otherwise rank 0's source is the only one. Give all sites the same
            `classes`, `size`, `channels` and `intensity_range`. Each must keep its rank and its cache until the release
            is done.
        pooled: With a `Sites`, share one dose of noise. The guarantee then assumes that no more of them collude than
            the roster allows.
        val_fraction: The share of the synthetic images that is used for validation, in whole families.
        test_fraction: The share of the private images that is held out if the source has no test split.
        method: Further options of `synthesize`'s method, such as `{"images": 20000}`.

    The other arguments are those of `read_images`, `synthesize` and `ImageDataModule`.

    It has the members of `ImageDataModule` too. Before it spends anything, it passes made-up images through your
    transforms and through one step of a copy of your module. If your step cannot run on random pixels, ask for
    `release` before the fit.

    Synthetic records in the form of your own pass your `collate_fn` and batch hooks. Their fields other than the image
    and the label hold 1, or an empty text. A random transform within your data set is applied once to each real image,
    and not to the synthetic ones, so pass `train_transform` to augment those.
    """

    _keeps_a_dataset_s_form = True
    _undo: ExitStack | None = None
    _parted: tuple[ImageSet, ImageSet] | None = None

    def __init__(
        self,
        source: Any,
        epsilon: float,
        delta: float = 1e-5,
        batch_size: int = 64,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        sites: bool | Sites = False,
        pooled: bool = False,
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
        groups: PatientNames | None = None,
        pretrained: Choice = False,
        generator: Any = None,
        embedder: Any = None,
        votes: str = "guided",
        rounds: int | None = None,
        method: Mapping[str, Any] | None = None,
        val_fraction: float = 0.05,
        test_fraction: float = 0.2,
        train_transform: Transform | None = None,
        num_workers: int = 0,
        insecure_seed: int | None = None,
        eval_transform: Transform | None = None,
        as_item: AsItem | None = None,
        cohort: str | os.PathLike[str] | None = None,
        soft_labels: bool = False,
        task: str | None = None,
    ) -> None:
        super().__init__(
            source, batch_size, val_fraction=0.0, test_fraction=test_fraction, train_transform=train_transform,
            num_workers=num_workers, eval_transform=eval_transform, as_item=as_item, soft_labels=soft_labels,
        )  # fmt: skip
        self._options = ReadOptions.among(locals())
        check_fraction("val_fraction", val_fraction)
        options = {"generator": generator, "embedder": embedder, "votes": votes, "rounds": rounds, **(method or {})}
        chosen, account = Method.of({"pretrained": pretrained, **options}), cohort_for_a_run(cohort, insecure_seed)
        self._job = Job(Budget(epsilon, delta), chosen, insecure_seed, cohort=account, pooled=pooled)
        is_roster_file = isinstance(sites, str | os.PathLike) and (
            Path(sites).is_file() or Path(sites).suffix == ".json"
        )
        if is_roster_file or (pooled and not isinstance(sites, Sites)):
            raise UsageError(
                "Sites with a roster, which pooled=True needs, are given as sites=Sites(roster, identity=...)."
            )
        self._roster_sites = sites if isinstance(sites, Sites) else None
        self._cache_dir, self._as_sites, self._groups = cache_dir, bool(sites), groups
        self._synthetic_val_fraction, self._insecure_seed = val_fraction, insecure_seed
        self._release: Release | None = None
        self.end_of_the_fit = EndOfAFit()

    @property
    def release(self) -> Release:
        """The `Release`, which is made, or loaded from the cache, on first use."""
        if self._release is None and self._roster_sites is not None:
            self._release = self._with_the_sites(self._job)
        if self._release is None:
            if self._as_sites and self.trainer is None:
                raise UsageError("With sites=True the release is made by all ranks together. Call Trainer.fit first.")
            if self._as_sites and self.trainer is not None and self.trainer.world_size > 1:
                self._release = Release.load(self._cache_folder() / "release")
            else:
                self._release = run_alone(self._job, *self._images_and_folder())
        return self._release

    @property
    def public_networks(self) -> Sequence[str]:
        """As `pretrained` chose them. The search for copies looks in their features too."""
        return self._job.method.pretrained

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is None:
            self.training_images()
            return
        self._begin(stage)
        job = replace(self._job, device=self.trainer.strategy.root_device)
        group = group_of(self.trainer)
        if self._as_sites and not self._roster_sites and stage in ("test", "predict") and group.size > 1:
            self._undo = ExitStack()  # These stages see each site's real images.
            self._undo.enter_context(metrics_kept_local(self.trainer))
        if self._as_sites and sites_in(self.trainer) and not self._roster_sites:
            raise UsageError("Give PEDataModule the same Sites as the strategy, in place of sites=True.")
        if self._roster_sites is not None:
            # The first device speaks for the site, and hands the release to the others.
            self._release = shared(led_by_first(group, lambda: self._with_the_sites(job)), group)
        elif group.size == 1:
            self._release = self._release or run_alone(job, *self._images_and_folder())
        elif not all(held := group.all_gather(self._identity())) or len(set(held)) > 1:
            self._release = run_together(
                job, group, self._images_and_folder, as_sites=self._as_sites, across_hosts=self.trainer.num_nodes > 1
            )

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        if self._undo is not None:
            self._undo.close()
        self._undo = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _with_the_sites(self, job: Job) -> Release:
        """During a fit with the sites, all take part. Otherwise a site that has the release needs no other."""
        own = self._roster_sites
        assert own is not None
        if (sites := sites_in(self.trainer) if self.trainer else None) is not None:
            if (sites.roster, sites.roster.names[sites.rank]) != (roster_of(own), own.name):
                raise UsageError("PEDataModule and WGTStrategy have different Sites. Give both the same.")
            return run_as_site(job, sites.of_first_device(), self._images_and_folder)
        if self._release is not None:
            return self._release
        if (self._cache_folder() / "release" / MANIFEST).exists():
            return reopen(job, roster_of(own), own.names.index(own.name), *self._images_and_folder())
        return together(own, "making a release", lambda group: run_as_site(job, group, self._images_and_folder))

    def test_dataloader(self) -> DataLoader[Any]:
        images = self.as_evaluated(self.private_images_for_audit("test"))
        # Where each rank is a site, its test images are its own, so Lightning must not shard them.
        is_own = self._as_sites and not self._roster_sites
        return self._loader(images, sampler=DistributedSampler(images, 1, 0, shuffle=False) if is_own else None)

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "release": self._identity(), "only_this_release": self._has_seen_only_this_data}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._knows_the_checkpoint = state_dict["release"] == self._identity() and state_dict.get(
            "only_this_release", False
        )
        if self._release is not None and state_dict["release"] not in (None, self._identity()):
            notify(
                "This checkpoint was trained on another release than the one in the cache. A model that learns from "
                "both has the sum of their ε. To go on with the first, pass its cache_dir."
            )

    def _identity(self) -> str | None:
        """What tells one release from another: its ledger's first line, with a random id and the budget."""
        return None if self._release is None else ledger_of(self._release).partition("\n")[0]

    def _images_and_folder(self) -> tuple[ImageSet, Path]:
        self._job.require_room(folder := self._cache_folder())
        if not (folder / "release" / MANIFEST).exists():
            self._try_made_up_images(self.real_splits().train)
        if not has_begun(folder):  # The run itself looks for the training images in the pool.
            for images in (self.real_splits().val, self.real_splits().test):
                require_public(self._job.method.generator, images)
        return self.real_splits().train, folder

    def _try_made_up_images(self, like: ImageSet) -> None:
        """A mistake in the transforms or the module would otherwise show only when the release has been paid for."""
        twin = copy.copy(self)
        twin._stand_in(made_up_release(like, 2 * self.batch_size + 2))
        try:
            with seeded(0):
                batches = [next(iter(loader), None) for loader in (twin.train_dataloader(), twin.val_dataloader())]
        except Exception as error:
            if isinstance(error, AttributeError) and type(self) is not PEDataModule:
                return  # A subclass may make its loaders from what it sets up after the release.
            raise UsageError(
                f"The source's collate_fn or a transform failed on made-up records, with {error!r}. Nothing was spent."
                if isinstance(self._source, L.LightningDataModule)
                else f"train_transform, eval_transform or as_item failed on made-up images, with {error!r}. Nothing "
                f"was spent. They get a float tensor of the shape {like.image_shape}, so they need no ToTensor()."
            ) from error
        if self.trainer is not None and self.trainer.state.fn == "fit":
            try_a_step(self.trainer, twin, *batches)

    def _stand_in(self, made_up: Release) -> None:
        self._release, self._num_workers = made_up, 0

    def _cache_folder(self) -> Path:
        if self._roster_sites is not None:
            return cache_folder(self._cache_root(), self._roster_sites.names.index(self._roster_sites.name))
        return cache_folder(self._cache_root(), self.trainer.global_rank if self._as_sites and self.trainer else None)

    def _cache_root(self) -> Path:
        if self._cache_dir is not None:
            return Path(self._cache_dir)
        if isinstance(self._source, str | os.PathLike):
            identity = os.fsencode(Path(self._source).resolve())
        elif is_repeatable(images := self.real_splits().train):
            identity = digest_of(images).encode()
        else:  # A random source has a new digest at each read, and each new folder would spend a new budget.
            identity = repr([type(self._source).__name__, images.classes, images.image_shape]).encode()
        root = DEFAULT_CACHE_ROOT / hashlib.sha256(identity).hexdigest()[:12]
        if not root.exists() and not self._as_sites:
            require_room_early(self._job)
            root = first_used(self._job, self.real_splits().train, root)
        if not root.exists():
            notify(f"Drawing a new release into {root.absolute()}. Its ε adds to that of any other from these images.")
        return root

    def training_images(self) -> ImageSet:
        return self._synthetic_splits()[0]

    def _validation_images(self) -> ImageSet:
        return self._synthetic_splits()[1]

    def _synthetic_splits(self) -> tuple[ImageSet, ImageSet]:
        if self._parted is None or whole_of(self._parted[0]) is not self.release:
            is_val = held_out_families(self.release, self._synthetic_val_fraction)
            self._parted = self.release.subset(~is_val), self.release.subset(is_val)
        return self._parted

"""One run of one arm: its settings, its folders, and what it keeps so that the same command can go on with it."""

import json
import os
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_wgt.comparison.arms import Arm
from lightning_wgt.comparison.recipes import Recipe, Schedule
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import count_units
from lightning_wgt.data.images import ImageSet, unit_of
from lightning_wgt.data.options import shares_by_class
from lightning_wgt.data.own_data import OwnData
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.dpsgd.plan import Epoch, Sampling, Size, counted
from lightning_wgt.errors import UsageError
from lightning_wgt.files import make_folder, write_file
from lightning_wgt.models.for_tasks import module_for
from lightning_wgt.peers.sites import Sites
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.statements import COUNTED
from lightning_wgt.publishing.preprocessing import Preprocessing
from lightning_wgt.tasks import REGRESSION
from lightning_wgt.tasks.names import class_named

FORMAT = 1
UNFINISHED, RESULT, _FILE = "unfinished", "result.json", "attempt.json"


@dataclass(frozen=True)
class Attempt:
    """One try at a run under DP-SGD. It is kept until the run's result is stored."""

    sizes: list[Size]
    """The noisy size of each site. The recipe follows from these, so they are drawn before the Trainer is made."""
    name: str = field(default_factory=lambda: secrets.token_hex(4))
    """Of the folder with its ledgers."""

    @classmethod
    def stored_in(cls, run_folder: Path) -> "Attempt | None":
        if not (file := run_folder / UNFINISHED / _FILE).exists():
            return None
        try:
            fields = json.loads(file.read_bytes())
            if fields["format"] <= FORMAT:
                return cls([Size(int(units), COUNTED) for units in fields["sizes"]], str(fields["name"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{file} is damaged ({error}). Restore it, or choose another --out.") from error
        raise UsageError(f"{file} has format {fields['format']}. Upgrade lightning-wgt to resume this comparison.")

    def store_in(self, run_folder: Path) -> None:
        make_folder(run_folder / UNFINISHED, private=True)
        fields = {"format": FORMAT, "name": self.name, "sizes": [size.units for size in self.sizes]}
        write_file(run_folder / UNFINISHED / _FILE, json.dumps(fields).encode())


@dataclass(frozen=True)
class Run:
    """One run of one arm at one budget."""

    arm: Arm
    repeat: int
    budget: Budget | None
    recipe: Recipe
    ranks: int
    accelerator: str
    settings: Settings
    release_folder: Path | None = None
    partition: str = "shuffled"
    attempt: Attempt | None = None
    """Under DP-SGD, once the run is `sized`."""
    sites: Sites | None = None
    """In a process that stands for one site of a pooled arm."""
    own_data: OwnData | None = None
    preprocessing: Preprocessing | None = None
    """With `own_data`."""

    @property
    def has_own_code(self) -> bool:
        return bool(self.settings.has_own_module or self.own_data or self.settings.trainer)

    @property
    def local_rank(self) -> int:
        return self.sites.names.index(self.sites.name) if self.sites else int(os.environ.get("LOCAL_RANK", "0"))

    def own_images(self, images: ImageSet) -> ImageSet:
        """This site's part, in a pooled arm."""
        return split_across_sites(images, self.ranks, self.partition)[self.local_rank]

    @property
    def name(self) -> str:
        return "-".join(
            [self.arm.name, *([f"eps{self.budget.epsilon!r}"] if self.budget else []), f"repeat{self.repeat}"]
        )

    @property
    def folder(self) -> Path:
        return self.settings.out / "private" / self.name

    @property
    def model_folder(self) -> Path | None:
        """Only a model with a guarantee gets a folder that may be published."""
        return self.settings.out / "models" / self.name if self.budget else None

    @property
    def cache_folder(self) -> Path:
        """Of the run of Private Evolution, if the arm has one."""
        return self.folder / "evolution"

    @property
    def result_file(self) -> Path:
        return self.folder / RESULT

    @property
    def ledger_folder(self) -> Path:
        assert self.attempt is not None
        return self.folder / "ledgers" / self.attempt.name

    @property
    def checkpoint(self) -> Path:
        """Ranks share one. The sites of a pooled arm each have their own."""
        return self.folder / UNFINISHED / (f"site{self.local_rank}.ckpt" if self.sites else "last.ckpt")

    def sized(self, images: ImageSet) -> "Run":
        """Under DP-SGD, with the counts of the attempt that is under way, or else with new ones."""
        if not self.arm.dpsgd or self.budget is None:
            return self
        if (found := Attempt.stored_in(self.folder)) is None:
            # A dry run spends and publishes nothing, and its figures should be the same each time.
            true = self.true_sizes(images)
            is_dry = self.settings.dry_run
            found = Attempt(
                [Size(max(n, 1), COUNTED) if is_dry else counted(n, self.budget, NoiseSource()) for n in true]
            )
        return replace(self, attempt=found)

    def planned_epochs(self, images: ImageSet) -> list[Epoch]:
        """Under DP-SGD, how each site will sample."""
        assert self.attempt is not None
        sizes, batch_size = self.attempt.sizes, self.schedule(images).batch_size // self.ranks
        everyone = [(size.units, batch_size) for size in sizes]
        alone = (Sampling.of(size, batch_size, 1, unit_of(images)) for size in sizes)
        return [self.arm.epoch(own, batch_size, everyone, self.arm.pooled) for own in alone]

    def true_sizes(self, images: ImageSet) -> list[int]:
        return list(
            map(count_units, split_across_sites(images, self.ranks, self.partition) if self.ranks > 1 else [images])
        )

    def size(self, images: ImageSet) -> int:
        """What the recipe goes by. Without DP-SGD, `images` are synthetic or the model has no guarantee."""
        if not self.arm.dpsgd:
            return len(images)
        assert self.attempt is not None
        return sum(size.units for size in self.attempt.sizes)

    def schedule(self, images: ImageSet) -> Schedule:
        return self.recipe.schedule(self.size(images), self.ranks, private=self.arm.dpsgd)

    def steps(self, images: ImageSet, in_an_epoch: int) -> int:
        by_epochs, most = self.schedule(images).epochs * in_an_epoch, self.settings.trainer.get("max_steps")
        return by_epochs if most is None else most if self.recipe.epochs is None else min(most, by_epochs)

    def calibrates(self, images: ImageSet) -> bool:
        return (
            self.arm.dpsgd and images.task.gives_classes and (self.recipe.calibrate or bool(self.settings.sensitivity))
        )

    def sensitivity(self, images: ImageSet) -> dict[int, float] | None:
        """By the number of each class."""
        if not (asked := shares_by_class(self.settings.sensitivity)):
            return None
        classes = images.classes
        if not images.task.gives_classes or (images.task.one_class_each and (None in asked or len(asked) > 1)):
            raise UsageError(f"--sensitivity is for one class of a classifier, as in --sensitivity {classes[-1]}=0.9.")
        named = {classes.index(class_named(name, classes, "--sensitivity")): own for name, own in asked.items() if name}
        return (dict.fromkeys(range(len(classes)), asked[None]) if None in asked else {}) | named

    def module(self, images: ImageSet) -> Any:
        if self.settings.has_own_module:
            return self.settings.model()
        recipe = self.recipe
        more: Any = {"target_range": self.settings.target_range} if images.task == REGRESSION else {}
        return module_for(images.task)(
            self.settings.model, num_classes=len(images.classes), image_shape=images.image_shape,
            optimizer=recipe.optimizer, lr=recipe.lr, label_smoothing=recipe.label_smoothing, group_norm=True,
            pretrained=self.settings.pretrained, tune=recipe.tune, multilabel=images.multilabel, **more,
        )  # fmt: skip

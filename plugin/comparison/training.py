"""Training and attacking one arm's model. Every rank of the arm runs this code."""

import json
import os
import secrets
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from lightning_wgt.callbacks import DPSGD, Leakage
from lightning_wgt.common.progress import progress
from lightning_wgt.comparison import metrics
from lightning_wgt.comparison.arms import ARMS, Recipe, Schedule
from lightning_wgt.comparison.opacus_arm import OpacusLeakage, OpacusSGD
from lightning_wgt.comparison.out_folder import RESULT, deliver
from lightning_wgt.comparison.published.model_files import model_files
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import count_units
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.partition import hold_out, split_across_sites
from lightning_wgt.data.pictures import as_png
from lightning_wgt.data.splits import Splits
from lightning_wgt.dpsgd.head_statistics import Units, heads_in, inputs_of, set_exact_statistics
from lightning_wgt.dpsgd.statement import pretrained_in
from lightning_wgt.evolution.release.release import Release
from lightning_wgt.integration.image_datamodule import ImageDataModule
from lightning_wgt.integration.pe_datamodule import PEDataModule
from lightning_wgt.integration.wgt.strategy import WGTStrategy
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.events import Budget
from lightning_wgt.sites.distributed import joined_processes
from lightning_wgt.sites.sites import Sites

_ATTACKED_STEP = 30
_UNITS_FOR_EACH_EXPOSED_SITE = 64


@dataclass(frozen=True)
class Task:
    """One run of one arm at one budget."""

    arm: str
    repeat: int
    budget: Budget | None
    recipe: Recipe
    ranks: int
    accelerator: str
    settings: Settings
    release_folder: Path | None = None
    partition: str = "shuffled"
    attempt: str = field(default_factory=lambda: secrets.token_hex(4))
    sites: Sites | None = None
    """In a process that stands for one site of a pooled arm."""

    @property
    def local_rank(self) -> int:
        return self.sites.names.index(self.sites.name) if self.sites else int(os.environ.get("LOCAL_RANK", "0"))

    def own_images(self, images: ImageSet) -> ImageSet:
        """This site's part, in a pooled arm."""
        return split_across_sites(images, self.ranks, self.partition)[self.local_rank]

    @property
    def name(self) -> str:
        return "-".join([self.arm, *([f"eps{self.budget.epsilon!r}"] if self.budget else []), f"repeat{self.repeat}"])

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

    def schedule(self, images: ImageSet) -> Schedule:
        dpsgd = ARMS[self.arm].dpsgd
        return self.recipe.schedule(count_units(images) if dpsgd else len(images), self.ranks, private=dpsgd)

    def classifier(self, images: ImageSet) -> Classifier:
        recipe = self.recipe
        return Classifier(
            self.settings.model, num_classes=len(images.classes), image_shape=images.image_shape,
            optimizer=recipe.optimizer, lr=recipe.lr, label_smoothing=recipe.label_smoothing, group_norm=True,
            pretrained=self.settings.pretrained, tune=recipe.tune, multilabel=images.multilabel,
        )  # fmt: skip


def train(task: Task, splits: Splits) -> None:
    """Train and attack. Rank 0 writes the results."""
    release = Release.load(task.release_folder) if task.release_folder else None
    as_trained = _leakage(task, 2 * task.settings.attack_seconds)
    model, result = fit_arm(task, splits, release, [as_trained])
    exposed = _attack_batches_of_one(task, splits, release)
    inversions = {"inversion": exposed.results["inversion"], "inversion_as_trained": as_trained.results["inversion"]}
    found, arm = as_trained.results | inversions, ARMS[task.arm]
    # The sites are processes of this machine, so they may pool what the attacks found.
    if task.sites is not None:
        first, *others = task.sites._together("gathering results", lambda sites: sites.all_gather(found))
    else:
        first, *others = joined_processes().all_gather(found) if arm.has_sites else [found]
    if not model.trainer.is_global_zero or (task.sites and task.local_rank):
        return
    result |= metrics.scores(metrics.log_probabilities(model, splits.test), splits.test)
    result |= {"leakage": first | {"other_sites": others}, "pretrained": pretrained_in(model)}
    files = {
        f"{prefix}-{attack}.png": as_png(picture)
        for prefix, leakage in (("exposed", exposed), ("as_trained", as_trained))
        for attack, picture in leakage.pictures.items()
    }
    files |= model_files(model, splits.train.image_shape)
    deliver(task.folder, files | {RESULT: json.dumps(result, allow_nan=False).encode()})


def fit_arm(
    task: Task, splits: Splits, release: Release | None, audits: list[Leakage]
) -> tuple[Classifier, dict[str, Any]]:
    """The trained model, and how it was trained."""
    schedule = task.schedule(splits.train if release is None else release)
    # Opacus cuts a large batch into pieces by itself.
    batch_size, pieces = (schedule.batch_size, 1) if task.arm == "opacus" else (schedule.piece_size, schedule.pieces)
    # No buffer learns under DP-SGD, and averaging would round one of whole numbers down.
    decay = 1 - 1 / max(schedule.averaged_steps, 1)
    averaging = [EMAWeightAveraging(decay=decay, use_buffers=False)] if decay else []
    clock, dpsgd = _Clock(), _dpsgd(task, "ledgers", task.settings.cohort)
    callbacks = [*averaging, clock, *audits, *[_Bar(task.name)] * (task.sites is None or not task.local_rank), *dpsgd]
    trainer = _trainer(task, callbacks, max_epochs=schedule.epochs, accumulate_grad_batches=pieces)
    model = _fit(trainer, task, splits, release, batch_size)
    as_run = {"batch_size": schedule.batch_size, "epochs": schedule.epochs, "steps": trainer.global_step}
    return model, {
        "seconds": clock.seconds,
        "recipe": asdict(task.recipe) | as_run,
        "dpsgd": dpsgd[0].state_dict() if dpsgd else None,
        "statement": dpsgd[0].statement if dpsgd else None,
    }


def _attack_batches_of_one(task: Task, splits: Splits, release: Release | None) -> Leakage:
    """Attack a short run at batch size 1, where gradients reveal most. Its model is thrown away, so no cohort pays."""
    if ARMS[task.arm].dpsgd:
        # A small subset is used, so that the sample rate, and with it the noise, is like that of the real run.
        # With all images, a batch of one would be sampled so rarely that it needed almost no noise.
        share = _UNITS_FOR_EACH_EXPOSED_SITE * task.ranks / count_units(splits.train)
        splits = replace(splits, train=hold_out(splits.train, share, "exposure")[1])
    leakage = _leakage(task, task.settings.attack_seconds, membership_images=0)
    # The run goes on past the attacked step, so that WGT's weight λ and the learning rate have not yet decayed there,
    # and so that a later step can be attacked if that one's batch is empty.
    trainer = _trainer(task, [leakage, *_dpsgd(task, "attack-ledgers")], max_steps=2 * _ATTACKED_STEP)
    _fit(trainer, replace(task, partition="shuffled"), splits, release, 1)
    return leakage


def _leakage(task: Task, seconds: float, **options: Any) -> Leakage:
    # Each image that is rebuilt passes the backbone with gradients, for which few fit in memory.
    options |= {"max_images": 4} if task.settings.pretrained else {}
    return (OpacusLeakage if task.arm == "opacus" else Leakage)(_ATTACKED_STEP, seconds, **options)


def _dpsgd(task: Task, ledgers: str, cohort: Path | None = None) -> list[DPSGD | OpacusSGD]:
    if not ARMS[task.arm].dpsgd or task.budget is None:
        return []
    # Each attempt starts afresh, on a budget of its own. The ledgers of one that died stay, for the total ε.
    folder = task.folder / ledgers / task.attempt
    budget, clip = task.budget, task.recipe.max_grad_norm
    if task.arm == "opacus":
        return [OpacusSGD(budget, clip, folder, cohort_for_a_run(cohort))]
    return [DPSGD(budget.epsilon, budget.delta, clip, ledger_dir=folder, cohort=cohort, pooled=ARMS[task.arm].pooled)]


def _trainer(task: Task, callbacks: list[Any], **options: Any) -> L.Trainer:
    return L.Trainer(
        accelerator=task.accelerator,
        devices=task.ranks if task.sites is None else [task.local_rank] if task.accelerator == "cuda" else 1,
        strategy=ARMS[task.arm].strategy if task.sites is None else WGTStrategy(sites=task.sites),
        callbacks=callbacks,
        logger=False,
        default_root_dir=task.folder,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        limit_val_batches=0,
        **options,
    )


def _fit(trainer: L.Trainer, task: Task, splits: Splits, release: Release | None, batch_size: int) -> Classifier:
    """The data module is handed the finished splits, so that all arms train and test on the same images."""
    data: ImageDataModule
    if task.sites is not None:
        splits = replace(splits, train=task.own_images(splits.train))
        data = ImageDataModule(splits.train, batch_size)
    elif release is None:
        partition = task.partition if ARMS[task.arm].has_sites else None
        data = ImageDataModule(splits.train, batch_size, partition=partition)
    else:
        networks = task.settings.networks()  # The search for copies looks in their features too.
        data = PEDataModule(
            splits.train, release.epsilon, release.delta, batch_size, pretrained=networks, val_fraction=0.0
        )
        data._release = release
    data._splits = splits
    L.seed_everything(task.repeat, verbose=False)
    model = task.classifier(splits.train)
    for head in [] if ARMS[task.arm].dpsgd else heads_in(model):  # DP-SGD measures them with noise instead.
        images = splits.train if release is None else release
        features = inputs_of(head, model, images._batches_with_progress("Measuring the features"))
        set_exact_statistics(head, Units(features, torch.tensor(images.labels)[:, None]))
        if release is not None and release._networks():
            # Such images are few and vary unlike real ones. Whitening by them would shrink the real images' logits
            # until the bias alone decides.
            torch.nn.init.eye_(head.whitening)
    trainer.fit(model, data)
    return model


class _Clock(L.Callback):
    """Times training. It must come before `Leakage` among the callbacks, so that the attacks are not counted."""

    seconds = 0.0

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.seconds = -time.monotonic()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.seconds += time.monotonic()


class _Bar(L.Callback):
    """One bar for the whole run, without the loss, which is private."""

    def __init__(self, title: str) -> None:
        self._title = title

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._ticks = iter(progress(range(int(trainer.num_training_batches) * (trainer.max_epochs or 1)), self._title))
        next(self._ticks, None)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        next(self._ticks, None)

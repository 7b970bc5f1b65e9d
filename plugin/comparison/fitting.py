"""Fitting one arm's model. Every rank of the arm runs this code."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, EMAWeightAveraging, ModelSummary, ProgressBar
from lightning.pytorch.loggers import CSVLogger

from lightning_wgt.comparison.adjustments import Adjustments, Rehearsal, changes_of
from lightning_wgt.comparison.arm_data import Images
from lightning_wgt.comparison.arms import Training
from lightning_wgt.comparison.callbacks import Bar, Clock, ExactStatistics
from lightning_wgt.comparison.own_module import asked_of
from lightning_wgt.comparison.recipes import Schedule
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.splits import count_units
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.splits import Splits
from lightning_wgt.dpsgd.account import Options
from lightning_wgt.dpsgd.plan import Size
from lightning_wgt.errors import collecting_notices
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.statements import is_calibrated
from lightning_wgt.shared_gpus import SharedGPUs
from lightning_wgt.synthesis.release.release import Release
from lightning_wgt.synthesis.spaces.networks import chosen_networks
from lightning_wgt.trainers import Checkpointing

_FEW_UNITS_AT_A_SITE = 64


def fit_arm(
    run: Run,
    splits: Splits,
    release: Release | None,
    audits: list[L.Callback],
    *,
    resumable: bool = False,
    rehearsing: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """The trained model, and how it was trained. A `resumable` run under DP-SGD goes on from its last checkpoint."""
    schedule = run.schedule(splits.train if release is None else release)
    budget = budget_of(run, run.attempt.sizes, run.ledger_folder, run.settings.cohort) if run.attempt else None
    if budget is not None and run.calibrates(splits.train):
        budget = replace(budget, calibrate=True, sensitivity=run.sensitivity(splits.train), task=splits.train.task)
    validates = bool(run.settings.has_own_module and run.settings.model.validates and len(splits.val)) and not budget
    model, training = set_up(run, splits, release, budget, validates=validates)
    batch_size, pieces = (schedule.piece_size, schedule.pieces) if training.in_pieces else (schedule.batch_size, 1)
    # No buffer learns under DP-SGD, and averaging would round one of whole numbers down.
    decay = 1 - 1 / max(schedule.averaged_steps, 1)
    averaging, clock = [EMAWeightAveraging(decay=decay, use_buffers=False)] if decay else [], Clock()
    bar = [Bar(run.name)] * (run.sites is None or not run.local_rank)
    saves = [Checkpointing(str(run.checkpoint), at_start=True)] * (resumable and budget is not None)
    options: dict[str, Any] = _options_of(run, schedule) | {"accumulate_grad_batches": pieces}
    options |= {} if validates else {"limit_val_batches": 0}
    adjustments, of_the_arm = Adjustments(run, validates=validates), training.callbacks
    if rehearsing:
        options |= {"logger": CSVLogger(run.folder), "limit_val_batches": int(validates)}
        of_the_arm = [Rehearsal(), *(own for own in of_the_arm if not isinstance(own, ExactStatistics))]
    theirs = [*[adjustments] * run.has_own_code, *list(options.pop("callbacks", ()))]
    # These change the weights when training ends, and the audits must get the model that is published.
    exact = [own for own in of_the_arm if isinstance(own, ExactStatistics)]
    callbacks = [*theirs, *averaging, clock, *exact, *audits, *bar, *of_the_arm[len(exact) :], *saves]
    folder = run.folder / "trainer" if run.has_own_code else run.checkpoint.parent
    trainer = trainer_for(run, training, folder, callbacks, **options)
    training.data.batch_size, last = batch_size, run.checkpoint if saves and run.checkpoint.exists() else None
    with collecting_notices() as notices:
        trainer.fit(model, training.data, ckpt_path=last, weights_only=True)
    epochs = trainer.current_epoch if run.has_own_code else schedule.epochs
    as_run = {"batch_size": schedule.batch_size, "epochs": epochs, "steps": trainer.global_step}
    changes = [*changes_of(run, schedule, splits.train), *adjustments.changes, *(n for n in notices if "DPSGD" in n)]
    if budget and is_calibrated(training.callbacks[0].statement):
        changes.append("A part of ε set the temperature and the thresholds, which are written into the last layer.")
    return model, {
        "seconds": clock.seconds,
        "recipe": asdict(run.recipe) | as_run,
        "dpsgd": budget and training.callbacks[0].state_dict(),
        "statement": budget and training.callbacks[0].statement,
    } | ({"changes": changes} if run.settings.has_own_module else {})


def _options_of(run: Run, schedule: Schedule) -> dict[str, Any]:
    """Each run gets its own copy of the user's callbacks, which remember what they have seen."""
    options = copy.deepcopy(run.settings.trainer)
    is_by_steps = "max_steps" in options and run.recipe.epochs is None
    if "epochs" in asked_of(run.arm.name, run.settings):
        options.pop("max_steps", None)
    if run.has_own_code:  # A module or a callback may count on a logger.
        options.setdefault("logger", CSVLogger(run.folder / "trainer"))
    return options | {"max_epochs": -1 if is_by_steps else schedule.epochs}


def with_few_units(run: Run, splits: Splits) -> Splits:
    share = _FEW_UNITS_AT_A_SITE * run.ranks / count_units(splits.train)
    return replace(splits, train=hold_out(splits.train, share, "exposure")[1])


def budget_of(run: Run, sizes: list[Size], ledgers: Path, cohort: Path | None = None) -> Options:
    assert run.budget is not None
    size, recipe = sizes[run.local_rank if len(sizes) > 1 else 0], run.recipe
    clip, account = float(recipe.max_grad_norm), cohort_for_a_run(cohort)
    return Options(run.budget, clip, ledgers, account, size=size, balance=recipe.balance)


def set_up(
    run: Run, splits: Splits, release: Release | None, budget: Options | None, *, validates: bool = False
) -> tuple[Any, Training]:
    if run.sites is not None:
        splits = replace(splits, train=run.own_images(splits.train))
    L.seed_everything(run.repeat, verbose=False)
    model, networks = run.module(splits.train), chosen_networks(run.settings.networks())
    own = run.own_data, run.settings.has_own_module, validates
    return model, run.arm.set_up(model, Images(splits, run.partition, run.sites, release, networks, *own), budget)


def trainer_for(run: Run, training: Training, folder: Path, callbacks: list[Any], **options: Any) -> L.Trainer:
    kinds = {"checkpointing": Checkpoint, "model_summary": ModelSummary, "progress_bar": ProgressBar}
    options |= {f"enable_{name}": any(isinstance(own, kind) for own in callbacks) for name, kind in kinds.items()}
    return L.Trainer(
        accelerator=SharedGPUs() if run.accelerator == "cuda" else "cpu",
        devices=run.ranks if run.sites is None else [run.local_rank] if run.accelerator == "cuda" else 1,
        strategy=training.strategy,
        callbacks=callbacks,
        default_root_dir=folder,
        logger=options.pop("logger", False),
        **options,
    )

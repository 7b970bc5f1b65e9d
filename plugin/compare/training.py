"""Training and attacking one arm's model. Every rank of the arm runs this code."""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from lightning_wgt.audit.leakage_callback import Leakage
from lightning_wgt.compare.arms import Images, Training
from lightning_wgt.compare.callbacks import Bar, Clock, StoreWeights
from lightning_wgt.compare.out_folder import deliver
from lightning_wgt.compare.published.model_folder import model_files
from lightning_wgt.compare.runs import RESULT, Run
from lightning_wgt.compare.splits import count_units
from lightning_wgt.data.images import ImageSet, patients_of
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.pictures import as_png
from lightning_wgt.data.splits import Splits
from lightning_wgt.dpsgd.account import Options
from lightning_wgt.dpsgd.module_setup import pretrained_in
from lightning_wgt.dpsgd.plan import Size
from lightning_wgt.models import Classifier
from lightning_wgt.peers.distributed import joined_processes
from lightning_wgt.peers.sites import together
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.statements import GIVEN
from lightning_wgt.synthesis.release.release import Release
from lightning_wgt.synthesis.spaces.networks import chosen_networks
from lightning_wgt.trainers import Checkpointing

_ATTACKED_STEP, _IMAGES_AT_A_TIME = 30, 256
_UNITS_FOR_EACH_EXPOSED_SITE = 64


def train(run: Run, splits: Splits) -> None:
    """Train and attack. Rank 0 writes the results."""
    release = Release.load(run.release_folder) if run.release_folder else None
    as_trained = _leakage(run, 2 * run.settings.attack_seconds)
    audits = [*[StoreWeights(run.folder)] * (not run.local_rank), as_trained]
    model, result = fit_arm(run, splits, release, audits, resumable=True)
    exposed = _attack_batches_of_one(run, splits, release)
    inversions = {"inversion": exposed.results["inversion"], "inversion_as_trained": as_trained.results["inversion"]}
    found = as_trained.results | inversions
    # The sites are processes of this machine, so they may share what the attacks found.
    if run.sites is not None:
        first, *others = together(run.sites, "gathering results", lambda sites: sites.all_gather(found))
    else:
        first, *others = joined_processes().all_gather(found) if run.arm.has_sites else [found]
    if not model.trainer.is_global_zero or (run.sites and run.local_rank):
        return
    result |= scores_of(model, splits.test)
    result |= {"leakage": first | {"other_sites": others}, "pretrained": pretrained_in(model)}
    files = {
        f"{prefix}-{attack}.png": as_png(picture)
        for prefix, leakage in (("exposed", exposed), ("as_trained", as_trained))
        for attack, picture in leakage.pictures.items()
    }
    files |= model_files(model, splits.train.image_shape)
    deliver(run.folder, files | {RESULT: json.dumps(result, allow_nan=False).encode()})


@torch.no_grad()
def scores_of(model: torch.nn.Module, images: ImageSet) -> dict[str, Any]:
    model.eval()
    logits = torch.cat([model(part) for batch in images.batches() for part in batch.split(_IMAGES_AT_A_TIME)])
    return images.task.scores(logits, images.labels, images.classes, patients_of(images))


def fit_arm(
    run: Run, splits: Splits, release: Release | None, audits: list[L.Callback], *, resumable: bool = False
) -> tuple[Classifier, dict[str, Any]]:
    """The trained model, and how it was trained. A `resumable` run under DP-SGD goes on from its last checkpoint."""
    schedule = run.schedule(splits.train if release is None else release)
    budget = _budget(run, run.attempt.sizes, run.ledger_folder, run.settings.cohort) if run.attempt else None
    model, training = _set_up(run, splits, release, budget)
    batch_size, pieces = (schedule.piece_size, schedule.pieces) if training.in_pieces else (schedule.batch_size, 1)
    # No buffer learns under DP-SGD, and averaging would round one of whole numbers down.
    decay = 1 - 1 / max(schedule.averaged_steps, 1)
    averaging, clock = [EMAWeightAveraging(decay=decay, use_buffers=False)] if decay else [], Clock()
    bar = [Bar(run.name)] * (run.sites is None or not run.local_rank)
    saves = [Checkpointing(str(run.checkpoint), at_start=True)] * (resumable and budget is not None)
    callbacks = [*averaging, clock, *audits, *bar, *training.callbacks, *saves]
    trainer = _trainer(
        run, training, run.checkpoint.parent, callbacks, max_epochs=schedule.epochs, accumulate_grad_batches=pieces
    )
    training.data.batch_size, last = batch_size, run.checkpoint if saves and run.checkpoint.exists() else None
    trainer.fit(model, training.data, ckpt_path=last, weights_only=True)
    as_run = {"batch_size": schedule.batch_size, "epochs": schedule.epochs, "steps": trainer.global_step}
    return model, {
        "seconds": clock.seconds,
        "recipe": asdict(run.recipe) | as_run,
        "dpsgd": budget and training.callbacks[0].state_dict(),
        "statement": budget and training.callbacks[0].statement,
    }


def _attack_batches_of_one(run: Run, splits: Splits, release: Release | None) -> Leakage:
    """Attack a short run at batch size 1, where gradients reveal most. Its model is thrown away, so no cohort pays."""
    run, budget = replace(run, partition="shuffled"), None
    leakage = _leakage(run, run.settings.attack_seconds, membership_images=0)
    with tempfile.TemporaryDirectory() as folder:
        if run.arm.dpsgd:
            # A small subset is used, so that the sample rate, and with it the noise, is like that of the real run.
            # With all images, a batch of one would be sampled so rarely that it needed almost no noise.
            share = _UNITS_FOR_EACH_EXPOSED_SITE * run.ranks / count_units(splits.train)
            splits = replace(splits, train=hold_out(splits.train, share, "exposure")[1])
            budget = _budget(run, [Size(max(units, 1), GIVEN) for units in run.true_sizes(splits.train)], Path(folder))
        model, training = _set_up(run, splits, release, budget)
        training.data.batch_size = 1
        # The run goes on past the attacked step, so that WGT's weight λ and the learning rate have not yet decayed
        # there, and so that a later step can be attacked if that one's batch is empty.
        trainer = _trainer(run, training, Path(folder), [leakage, *training.callbacks], max_steps=2 * _ATTACKED_STEP)
        trainer.fit(model, training.data)
    return leakage


def _leakage(run: Run, seconds: float, **options: Any) -> Leakage:
    # Each image that is rebuilt passes the backbone with gradients, for which few fit in memory.
    options |= {"max_images": 4} if run.settings.pretrained else {}
    return Leakage(_ATTACKED_STEP, seconds, **options)


def _budget(run: Run, sizes: list[Size], ledgers: Path, cohort: Path | None = None) -> Options:
    assert run.budget is not None
    size = sizes[run.local_rank if len(sizes) > 1 else 0]
    return Options(run.budget, float(run.recipe.max_grad_norm), ledgers, cohort_for_a_run(cohort), size=size)


def _set_up(run: Run, splits: Splits, release: Release | None, budget: Options | None) -> tuple[Classifier, Training]:
    if run.sites is not None:
        splits = replace(splits, train=run.own_images(splits.train))
    L.seed_everything(run.repeat, verbose=False)
    model, networks = run.classifier(splits.train), chosen_networks(run.settings.networks())
    return model, run.arm.set_up(model, Images(splits, run.partition, run.sites, release, networks), budget)


def _trainer(run: Run, training: Training, folder: Path, callbacks: list[Any], **options: Any) -> L.Trainer:
    return L.Trainer(
        accelerator=run.accelerator,
        devices=run.ranks if run.sites is None else [run.local_rank] if run.accelerator == "cuda" else 1,
        strategy=training.strategy,
        callbacks=callbacks,
        logger=False,
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        limit_val_batches=0,
        **options,
    )

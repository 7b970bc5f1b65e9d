"""Training and attacking one arm's model. Every rank of the arm runs this code."""

import json
import tempfile
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger

from lightning_wgt.audit.leakage_callback import Leakage, left_out_if_it_fails
from lightning_wgt.comparison.adjustments import Adjustments
from lightning_wgt.comparison.callbacks import StoreWeights
from lightning_wgt.comparison.fitting import budget_of, fit_arm, set_up, trainer_for, with_few_units
from lightning_wgt.comparison.out_folder import deliver
from lightning_wgt.comparison.runs import RESULT, Run
from lightning_wgt.comparison.scoring import picture_of_masks, scores_of_the_arm
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.pictures import as_png
from lightning_wgt.data.splits import Splits
from lightning_wgt.dpsgd.module_setup import pretrained_in, statistics_held
from lightning_wgt.dpsgd.plan import Size
from lightning_wgt.logits import Logits
from lightning_wgt.peers.distributed import joined_processes
from lightning_wgt.peers.sites import together
from lightning_wgt.privacy.statements import GIVEN
from lightning_wgt.publishing.export import exported
from lightning_wgt.publishing.model_folder import WEIGHTS
from lightning_wgt.publishing.preprocessing import Preprocessing
from lightning_wgt.publishing.publish import network_for_files
from lightning_wgt.synthesis.release.release import Release
from lightning_wgt.weights import weights_of

_ATTACKED_STEP = 30


def train(run: Run, splits: Splits) -> None:
    """Train and attack. Rank 0 writes the results."""
    release = Release.load(run.release_folder) if run.release_folder else None
    as_trained = _leakage(run, 2 * run.settings.attack_seconds)
    audits = [*[StoreWeights(run.folder)] * (not run.local_rank), as_trained]
    model, result = fit_arm(run, splits, release, audits, resumable=True)
    inverts = splits.train.task.gives_classes and len(splits.train.image_shape) == 3
    exposed = _attack_batches_of_one(run, splits, release) if inverts else _leakage(run, 1.0)
    inversions = {"inversion": exposed.results["inversion"], "inversion_as_trained": as_trained.results["inversion"]}
    found = as_trained.results | inversions | ({} if inverts else {"inverts": False})
    # The sites are processes of this machine, so they may share what the attacks found.
    if run.sites is not None:
        first, *others = together(run.sites, "gathering results", lambda sites: sites.all_gather(found))
    else:
        first, *others = joined_processes().all_gather(found) if run.arm.has_sites else [found]
    if not model.trainer.is_global_zero or (run.sites and run.local_rank):
        return
    result |= scores_of_the_arm(model.trainer, splits.test, splits.subgroups)
    result |= {"leakage": first | {"other_sites": others}, "pretrained": pretrained_in(model)}
    files = {
        f"{prefix}-{attack}.png": as_png(picture)
        for prefix, leakage in (("exposed", exposed), ("as_trained", as_trained))
        for attack, picture in leakage.pictures.items()
    }
    files |= {"masks.png": picture_of_masks(model.trainer, splits.test)} if splits.test.task.has_masks else {}
    files |= {WEIGHTS: weights_of(model)} | _exports(run, model.trainer, splits.test)
    deliver(run.folder, files | {RESULT: json.dumps(result, allow_nan=False).encode()})


def _exports(run: Run, trainer: Any, images: ImageSet) -> dict[str, bytes]:
    """Only a model that may be published is worth the time that ONNX takes."""
    preprocessing, module = run.preprocessing or Preprocessing.of(images), trainer.lightning_module
    if run.settings.has_own_module or run.own_data:
        data = trainer.datamodule
        batch = data.form_of_a_batch() if images.task.has_masks else next(data.evaluation_batches(images.subset([0])))
        network = network_for_files(trainer, batch, preprocessing, images.task, len(images.classes))
    else:
        network = (
            module.network
            if images.task.gives_classes
            else Logits(module, trainer.datamodule.form_of_a_batch(), task=images.task)
        )
    return exported(network, preprocessing.input_shape, with_onnx=run.budget is not None)


def _attack_batches_of_one(run: Run, splits: Splits, release: Release | None) -> Leakage:
    """Attack a short run at batch size 1, where gradients reveal most. Its model is thrown away, so no cohort pays."""
    run, budget = replace(run, partition="shuffled"), None
    leakage = _leakage(run, run.settings.attack_seconds, membership_images=0)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if run.arm.dpsgd:
            # With all images, a batch of one would be sampled so rarely that it needed almost no noise. With few, the
            # sample rate, and with it the noise, is like that of the real run.
            splits = with_few_units(run, splits)
            budget = budget_of(
                run, [Size(max(units, 1), GIVEN) for units in run.true_sizes(splits.train)], Path(folder)
            )
        model, training = set_up(run, splits, release, budget)
        training.data.batch_size = 1
        callbacks = [*[Adjustments(run, validates=False)] * run.has_own_code, leakage, *training.callbacks]
        # The run goes on past the attacked step, so that WGT's weight λ and the learning rate have not yet decayed
        # there, and so that a later step can be attacked if that one's batch is empty.
        options = {
            "max_steps": 2 * _ATTACKED_STEP,
            "limit_val_batches": 0,
            "precision": run.settings.trainer.get("precision"),
        }
        if run.settings.has_own_module:
            # The arm's model has been paid for, and the user's code need not work on a single image.
            stack.enter_context(left_out_if_it_fails("the inversion at batch size 1"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(statistics_held(model))
            options |= {"logger": CSVLogger(folder), "max_epochs": 2 * _ATTACKED_STEP}
            vars(model)["configure_callbacks"] = list
        trainer_for(run, training, Path(folder), callbacks, **options).fit(model, training.data)
    return leakage


def _leakage(run: Run, seconds: float, **options: Any) -> Leakage:
    # Each image that is rebuilt passes the network with gradients, for which few fit in memory if it is large.
    options |= {"max_images": 4} if run.settings.pretrained or run.settings.has_own_module else {}
    return Leakage(_ATTACKED_STEP, seconds, **options)

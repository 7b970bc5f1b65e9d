"""Which guarantee a module has after a fit in the user's own Trainer. In doubt it has none."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn.modules.batchnorm import _NormBase
from torch.utils.data import Subset

from lightning_wgt.data.datamodule import EARLIER_TRAINING, ImageDataModule
from lightning_wgt.data.images import ImageSet, whole_of
from lightning_wgt.data.release_files import MANIFEST
from lightning_wgt.dpsgd.callback import DPSGD
from lightning_wgt.dpsgd.module_setup import pretrained_in
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy import statements
from lightning_wgt.privacy.events import Budget
from lightning_wgt.synthesis.release.release import Release, facts_of
from lightning_wgt.weights import checksum_of_weights, layers_that_saw_batches, was_trained

_TRAINED_BEFORE = (
    "The module had been trained before this fit, or run without eval(), and ε does not cover that. If it was on "
    "public data, save those weights, load them into a new module, and fit that one."
)
_NOT_PRIVATE = "This run had an insecure_seed, so its noise can be predicted and the model has no guarantee."


class Guarantee(NamedTuple):
    budget: Budget
    unit: str
    statement: str
    release: Release | None = None


def guarantee_of(trainer: Any, data: Any) -> Guarantee:
    module = trainer.lightning_module
    is_spawned = module is not None and not trainer.optimizers
    if is_spawned and (was_trained(module) or layers_that_saw_batches(module)):  # The ranks could not see that.
        raise UsageError(_TRAINED_BEFORE)
    if module is not None and (release := _release_of(trainer, data)) is not None:
        if not release.private:
            raise UsageError(_NOT_PRIVATE)
        statement = statements.of_a_model_on_a_release(release.statement, pretrained_in(module))
        return Guarantee(Budget(release.epsilon, release.delta), facts_of(release)["unit"], statement, release)
    private = next((callback for callback in trainer.callbacks if isinstance(callback, DPSGD)), None)
    if module is None or private is None:
        raise UsageError(
            "This model has no guarantee, so it is not published. Fit it with the callback DPSGD, or on a release "
            "alone: through PEDataModule, or through ImageDataModule(release). After a fit under ddp_spawn or "
            "ddp_notebook, give that data module as data=."
        )
    budget, secure, facts, weights = private.covered
    if not secure:
        raise UsageError(_NOT_PRIVATE)
    _require_weights(module, EARLIER_TRAINING if EARLIER_TRAINING in facts else weights)
    return Guarantee(budget, "patient" if "patients" in facts else "image", private.statement)


def _require_weights(module: Any, checksum: str) -> None:
    if checksum == EARLIER_TRAINING:
        raise UsageError(_TRAINED_BEFORE)
    if not checksum:
        raise UsageError("This Trainer has not finished a private fit. Call publish after trainer.fit has returned.")
    if checksum != checksum_of_weights(module):
        raise UsageError(
            "The module's weights are no longer those that the private fit ended with, so they have no guarantee. More "
            "training does that, or loading a checkpoint, or running BatchNorm on real images without eval(). Call "
            "publish straight after trainer.fit."
        )


def _release_of(trainer: Any, data: Any) -> Release | None:
    """The release that the module was fitted on, if it is known to have learnt from nothing else."""
    module = trainer.lightning_module
    is_ours = getattr(getattr(data, "train_dataloader", None), "__func__", None) is ImageDataModule.train_dataloader
    if is_ours and data.end_of_the_fit is not None and data.end_of_the_fit.checksum:
        source = data.source
        is_folder = isinstance(source, str | os.PathLike) and Path(source, MANIFEST).exists()
        release = _release_in(data.training_images()) or (Release.load(source) if is_folder else None)
        if release is not None:
            _require_weights(module, data.end_of_the_fit.checksum)
        return release
    release = _release_in(getattr(trainer.train_dataloader, "dataset", None))
    if release is None or trainer.reload_dataloaders_every_n_epochs:  # An earlier loader may have had real images.
        return None
    # No code of ours ran during a fit on a plain loader, so only the traces that torch keeps can be checked.
    if was_trained(module, other_than=trainer.optimizers) or trainer.ckpt_path:
        raise UsageError(f"{_TRAINED_BEFORE} To resume a fit on a release and publish it, use PEDataModule.")
    seen = {int(layer.num_batches_tracked or 0) for layer in module.modules() if isinstance(layer, _NormBase)}
    if not seen <= {0, trainer.fit_loop.total_batch_idx + 1}:
        raise UsageError(
            "The module's BatchNorm has seen other batches than those of this fit, which may have been real images. "
            "Fit it on ImageDataModule(release), and call publish straight after that."
        )
    return release


def _release_in(dataset: Any) -> Release | None:
    """A user's own wrapper might add real images, so only those of torch and of this package are seen through."""
    while not isinstance(dataset, ImageSet):
        if type(dataset) is not Subset and not type(dataset).__module__.startswith("lightning_wgt."):
            return None
        dataset = getattr(dataset, "dataset", None)
    return whole if isinstance(whole := whole_of(dataset), Release) else None

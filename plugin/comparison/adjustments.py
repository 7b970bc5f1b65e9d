"""What an arm changes in the user's own training, and the sentences in which the report says so."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint

from lightning_wgt.comparison.own_module import asked_of
from lightning_wgt.comparison.recipes import Schedule
from lightning_wgt.comparison.runs import Run
from lightning_wgt.data.images import ImageSet, unit_of
from lightning_wgt.dpsgd.module_setup import stretch_cycles

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_STEPS_OF_A_REHEARSAL = 2


class Adjustments(L.Callback):
    """It must come before `DPSGD` among the callbacks."""

    def __init__(self, run: Run, *, validates: bool) -> None:
        self.changes: list[str] = []
        self._run, self._validates = run, validates

    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        """By now the Trainer has the module's own callbacks too."""
        trainer.callbacks = [own for own in trainer.callbacks if self._stays(own, type(own).__name__)]

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        schedules = trainer.lr_scheduler_configs
        schedules[:] = [own for own in schedules if not own.reduce_on_plateau or self._stays(own, "ReduceLROnPlateau")]
        if self._run.settings.has_own_module and (wanted := self._run.recipe.lr) is not None:
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            factor = wanted / max(group.get("max_lr") or group.get("initial_lr") or group["lr"] for group in groups)
            for group in groups:
                group.update({name: group[name] * factor for name in _RATES if name in group})
            for schedule in [own.scheduler for own in schedules]:
                for part in filter(lambda own: hasattr(own, "base_lrs"), getattr(schedule, "_schedulers", [schedule])):
                    part.base_lrs = [rate * factor for rate in part.base_lrs]

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.global_step and stretch_cycles(trainer, steps := int(trainer.estimated_stepping_batches)):
            self.changes.append(f"OneCycleLR is made as long as this arm's run, which has {steps} steps.")

    def _stays(self, reader: Any, name: str) -> bool:
        monitor = getattr(reader, "monitor", None)
        if monitor in (None, "step", "epoch"):
            return True
        if self._run.arm.dpsgd:
            self.changes.append(f"{name} is left out: it reads {monitor}, and ε would not cover what it decides.")
        elif not self._validates and "val" in str(monitor):
            self.changes.append(f"{name} is left out: it reads {monitor}, and there are no validation images.")
        else:
            return True
        return False


class Rehearsal(L.Callback):
    """Ends a fit after its first steps, with the hooks that end an epoch. Nothing of it is saved."""

    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        trainer.callbacks = [own for own in trainer.callbacks if not isinstance(own, Checkpoint)]
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        trainer.should_stop |= trainer.global_step >= _STEPS_OF_A_REHEARSAL


def changes_of(run: Run, schedule: Schedule, images: ImageSet) -> list[str]:
    """Those that are known before the fit."""
    settings, recipe, asked = run.settings, run.recipe, asked_of(run.arm.name, run.settings)
    has_length = "epochs" in asked or settings.trainer.keys() & {"max_epochs", "max_steps"}
    has_batch_size = "batch_size" in asked or (run.own_data and run.own_data.module)
    is_opacus = run.arm.name == "opacus"
    sentences = {
        **{f"The recipe sets {name} to {getattr(recipe, name)}.": True for name in asked},
        f"It trains for {schedule.epochs} epochs, as no length was given.": not has_length,
        f"It takes batches of {schedule.batch_size}, as the data has no loader of its own.": not has_batch_size,
        f"Each batch of {schedule.batch_size} is shared among {run.ranks} ranks.": run.ranks > 1,
        f"Each {unit_of(images)} is drawn by its own coin, its gradient is clipped to {recipe.max_grad_norm:g}, and "
        "noise is added. Validation is left out, as ε would not cover its images.": run.arm.dpsgd,
        "The classes are balanced by noisy counts, in place of a weighted sampler or class weights.": run.arm.dpsgd
        and recipe.balance
        and not is_opacus,
        "Opacus trains on the plain cross-entropy of the module's logits in place of training_step, with no class "
        "weights and with BatchNorm's statistics fixed.": is_opacus,
        "It trains and validates on synthetic records. They pass the collation and the batch hooks, but not the "
        "transforms within the data set.": run.arm.synthetic,
    }
    return [sentence for sentence, applies in sentences.items() if applies]

"""The leakage audit from Lightning's hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from lightning_wgt.audit import real_images, verdicts
from lightning_wgt.audit.copies import audit_in_all_views
from lightning_wgt.audit.loggers import log_picture, log_scalars
from lightning_wgt.audit.membership_audit import MembershipAudit, untrained_copy
from lightning_wgt.audit.step_audit import Controls, audit_step
from lightning_wgt.audit.step_recorder import StepRecorder, split_batch
from lightning_wgt.data.images import ImageSet, is_multilabel, task_in
from lightning_wgt.data.pictures import contact_sheet
from lightning_wgt.data.reading import read_images
from lightning_wgt.data.records import blank
from lightning_wgt.dpsgd.callback import DPSGD
from lightning_wgt.errors import UsageError, notify, require_count, require_positive
from lightning_wgt.logits import Logits, task_of_a_module
from lightning_wgt.models.feature_cache import weights_read_once
from lightning_wgt.models.regressor import TargetScale
from lightning_wgt.tasks import CLASSIFICATION, Task


class Leakage(L.Callback):
    """Attack the run, and log what the attacks recover under `leakage/`.

    Gradient inversion works on the messages of one step. Membership inference works on the final model. A release
    is searched for copies. All run when training ends, on each rank against its own images, and leave training as
    it would have been. A failed attack is no guarantee, and `results` and `pictures` are private.

    `results["membership"]["verdict"]` weighs the membership attacks against their controls.

    The attacks take the logits that the module's step gives to its loss, or else those of its `forward`. They assume
    that the loss is cross-entropy, which for a single logit is binary. Where a label is a vector of 0 and 1, it
    is binary for each class, and summed over them. For masks it is cross-entropy plus Dice, and for a number the
    absolute error. Gradient inversion applies only to classes of flat images. Elsewhere `results["inverts"]` is False.

    Args:
        step: The optimiser step to attack, or the last one if the run is shorter.
        seconds: The work for inversion and for training reference models, half each, as seconds on one idle core. It is
            counted and not timed, so a busy machine gives the same results. The controls of the membership attacks take
            as much as three more reference models.
        max_images: The most images that an attack reconstructs. Larger batches are attacked with this many.
        membership_images: The most members, and the most outsiders, to test. 0 leaves out the membership attacks
            and the search for copies.
        reference_models: An even number, for the likelihood-ratio attack. 0 leaves it out, and the controls too.
        held_out: Real images that training never sees, if the data module does not supply them. They pass the
            training loader's `collate_fn`.

    Attributes:
        results: The figures, as listed below.
        pictures: The rebuilt images and the closest pairs, by name. They go only to files and to TensorBoard.

    `results` has these entries, and so has `leakage` in a run of a comparison's `results.json`:

    - `membership`: Of the loss attack, `auc`, `auc_interval`, `tpr_at_fpr`, `roc`, `p_value` and `null_control`.
      `likelihood_ratio` holds the same for that attack. Also `positive_control`, `test_control` (the null control
      against the test images), `outsiders_like_members` and the `verdict`.
    - `inversion`: `dlg`, `soft_dlg` and `scale_free`, each with `psnr`, `ssim`, `held_out_psnr`, their worst cases,
      `guess_psnr`, the numbers of images `scored` and `rebuilt`, `label_accuracy` and `match` (the cosine between its
      own gradient and the one that was overheard). Also `reconstructed` (the images attempted), `adversary`, `lambda`,
      `gradient_cosine`, `parameter_error` and `other_adversaries`.
    - `release`: `private_distance` and `held_out_distance` (medians), `near_copies`, `held_out_near_copies`,
      `exact_copies`, `copied` and its `p_value`, and `membership` by distance. `in_features` holds the same in the
      features of the first network that made the release. A near copy is closer than half of what the closest 1% of
      held-out images reach.

    The `adversary` is a `listener` on all of one site's links, a single `neighbour`, or, without WGT, one who sees the
    `update`. Judge a run by `listener`, because a real neighbour also has its links with the other sites.

    With your own data module, the outsiders are its test images, or else its validation images. They and the members
    pass your `collate_fn` and batch hooks, and what that changes in the module and the data is undone. Changes to
    globals, files, most iterators, the items of containers with over 10,000, and arrays beyond the smallest 64 MB are
    not undone.
    """

    def __init__(
        self,
        step: int = 30,
        seconds: float = 60.0,
        *,
        max_images: int = 64,
        membership_images: int = 5000,
        reference_models: int = 4,
        held_out: Dataset[Any] | None = None,
    ) -> None:
        require_count("step", step, minimum=0)
        require_positive("seconds", seconds)
        require_count("max_images", max_images)
        require_count("membership_images", membership_images, minimum=0)
        require_count("reference_models", reference_models, minimum=0)
        if reference_models % 2:
            raise UsageError(
                f"reference_models must be even, as each image is in half of them, not {reference_models}."
            )
        self.results: dict[str, Any] = {"membership": None, "inversion": None, "release": None}
        self.pictures: dict[str, Image.Image] = {}
        self._step, self._seconds, self._max_images = step, seconds, max_images
        self._membership_images, self._held_out = membership_images, held_out
        self._reference_models = reference_models if membership_images else 0
        self._untrained: nn.Module | None = None
        self._recorder: StepRecorder | None = None
        self._checked = self._are_alike = self._is_empty = self._is_multilabel = False
        self._form: Any = None
        self._task: Task | None = None
        self._inverts = True

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._checked = False
        if self._reference_models:
            self._untrained = untrained_copy(pl_module, resumed=trainer.global_step > 0)
        if trainer.global_step:
            notify("Leakage leaves out gradient inversion in a resumed run, as it has not heard the earlier messages.")
        elif len(trainer.optimizers) != 1:
            notify("Leakage leaves out gradient inversion, which needs a module with one optimiser.")
        else:
            steps = trainer.estimated_stepping_batches
            self._recorder = StepRecorder(trainer, int(min(self._step, steps - 1)) if steps > 0 else self._step)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Opacus hands an empty sample on as an empty batch, in which there is nothing to attack.
        self._is_empty = next(filter(torch.is_tensor, tree_leaves(batch)), torch.ones(1)).shape[:1] == (0,)
        if self._is_empty:
            return
        if not self._checked:
            self._checked = True
            self._task = task_of_a_module(pl_module, batch) or task_in(trainer.datamodule)  # type: ignore[attr-defined]
            images, labels = split_batch(batch, self._task)
            self._inverts = images.ndim == 4 and (self._task is None or self._task.gives_classes)
            if not self._inverts and self._recorder is not None:
                self._recorder.close()
                self._recorder = None
            says = _says_multilabel(trainer)
            if labels.ndim == 2 and (labels.sum(dim=1) == 1).all() and says is None:
                raise UsageError(
                    "Leakage cannot tell whether these one-hot labels are multi-label. Give the module the attribute "
                    "multilabel = True or False."
                )
            self._form, self._is_multilabel = blank(batch, 0), labels.ndim == 2 and says is not False
            self._logits(pl_module)  # A module that gives none is refused before it trains.
            if self._held_out is not None and labels.ndim < 3 and not real_images.has_batch_hooks(trainer):
                _require_same_form(self._outsiders(trainer, None), images)
        if self._recorder is not None:
            self._recorder.before_batch(batch, is_multilabel=self._is_multilabel)

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Any) -> None:
        if self._recorder is not None and not pl_module.automatic_optimization:
            self._recorder.keep_update()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        if self._recorder is not None and not self._is_empty:
            self._recorder.after_batch()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        members = outsiders = alike = None
        with left_out_if_it_fails("the real images"):
            members = real_images.real_images(trainer, "train")
            if members is not None and self._held_out is None:
                alike = real_images.drawn_like_the_members(trainer)
            outsiders = self._outsiders(trainer, members) if alike is None else alike
        self._are_alike = alike is not None
        release = real_images.synthetic_images(trainer)
        with left_out_if_it_fails("the attacks"):
            # A resumed run may have had no step left, and so no batch.
            self._task = self._task or task_in(trainer.datamodule)  # type: ignore[attr-defined]
            self._form = self._form or blank(real_images.sample(members, 1, trainer, self._task), 0)
            self._attack(trainer, self._logits(pl_module), members, outsiders, release)
        if not self._inverts:
            self.results["inverts"] = False
        log_scalars(trainer, "leakage", self.results)
        for name, picture in self.pictures.items():
            log_picture(trainer, name, picture, private=True)

    def _logits(self, module: nn.Module) -> Logits:
        return Logits(module, self._form, task=self._task or CLASSIFICATION)

    def _attack(self, trainer: L.Trainer, network: nn.Module, members: Any, outsiders: Any, release: Any) -> None:
        recorder, self._recorder = self._recorder, None
        self.results, self.pictures = dict.fromkeys(self.results), {}
        if self._membership_images and (members is None or outsiders is None):
            notify("Leakage leaves out membership inference: it needs real training images, and Leakage(held_out=...).")
        elif self._membership_images:
            with left_out_if_it_fails("membership inference"), weights_read_once():
                self._infer_membership(trainer, network, members, outsiders)
            if release is not None:
                with left_out_if_it_fails("the search for copies"):
                    self._look_for_copies(trainer, release, read_images(members), read_images(outsiders))
            if self.results["membership"] is not None:
                self.results["membership"]["verdict"] = verdicts.of_membership([self.results])
                if verdicts.has_shifted_test_images(self.results):
                    notify(
                        "The held-out images are shifted: a model that saw neither tells them from training images. "
                        "Leakage does not count that as a leak."
                    )
        if recorder is not None:
            recorder.close()
            with left_out_if_it_fails("gradient inversion"):
                self._invert(trainer, network, recorder, members, outsiders)
        self._untrained = None

    def _look_for_copies(self, trainer: L.Trainer, release: Any, members: ImageSet, outsiders: ImageSet) -> None:
        network = None
        with left_out_if_it_fails("the search for copies in features"):
            network = real_images.network_that_made(release, trainer)
        self.results["release"], rows = audit_in_all_views(release, members, outsiders, network)
        self.pictures["closest_pairs"] = contact_sheet(rows)

    def _outsiders(self, trainer: L.Trainer, members: Any) -> Any:
        if self._held_out is not None:
            return real_images.as_loaded_by(trainer.train_dataloader, self._held_out)
        found = real_images.real_images(trainer, "test")
        return None if real_images.are_one_set(members, found) else found

    def _infer_membership(self, trainer: L.Trainer, network: nn.Module, members: Any, outsiders: Any) -> None:
        has_other_test = self._are_alike and real_images.has_own_test_images(trainer)
        test = real_images.real_images(trainer, "test") if has_other_test else None
        audit = MembershipAudit(trainer, network, members, outsiders, self._membership_images, test, self._task)
        found = audit.by_loss() | dict.fromkeys(
            ("likelihood_ratio", "null_control", "positive_control", "test_control")
        )
        if self._untrained is not None:
            models, epochs = self._reference_models, trainer.current_epoch
            with left_out_if_it_fails("the likelihood-ratio attack and the controls"):
                _copy_target_scales(trainer.lightning_module, self._untrained)
                start = self._logits(self._untrained)
                found |= audit.with_trained_models(start, models, epochs, self._seconds / 2)
        self.results["membership"] = found | {"outsiders_like_members": self._are_alike}

    def _invert(
        self, trainer: L.Trainer, network: nn.Module, recorder: StepRecorder, members: Any, outsiders: Any
    ) -> None:
        if recorder.recorded is None:
            notify(f"Leakage leaves out gradient inversion: training ended before step {self._step}. Lower step=.")
            return
        controls = Controls(None if outsiders is None else real_images.sample(outsiders, 1000, trainer), None)
        if real_images.synthetic_images(trainer) and isinstance(members, ImageSet) and isinstance(outsiders, ImageSet):
            # The nearest of more images is nearer, so both sides get as many.
            generator, count = np.random.default_rng(0), min(len(members), len(outsiders))
            private, held_out = (
                images.subset(generator.permutation(len(images))[:count]) for images in (members, outsiders)
            )
            controls.private_and_held_out = [real_images.batches_of(own, trainer) for own in (private, held_out)]
        if not any(isinstance(callback, DPSGD) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            for twin, layer in zip(network.modules(), trainer.lightning_module.modules(), strict=True):
                twin.training = layer.training and isinstance(layer, nn.modules.batchnorm._BatchNorm)
        seconds = self._seconds / (2 if self._reference_models else 1)
        self.results["inversion"], rows = audit_step(recorder.recorded, network, controls, seconds, self._max_images)
        self.pictures |= {attack: contact_sheet(pairs) for attack, pairs in rows.items()}


@contextmanager
def left_out_if_it_fails(what: str) -> Iterator[None]:
    """The attacks run a user's code in ways that it was not written for. That must not cost the trained model."""
    try:
        yield
    except Exception as error:
        notify(f"Leakage leaves out {what}, which failed with {error!r}.")


def _copy_target_scales(trained: nn.Module, untrained: nn.Module) -> None:
    """DPSGD measures them after training has begun."""
    for scale, own in zip(trained.modules(), untrained.modules(), strict=False):
        if isinstance(own, TargetScale):
            own.load_state_dict(scale.state_dict())


def _require_same_form(held_out: Any, images: torch.Tensor) -> None:
    try:
        form = tuple(real_images.sample(held_out, 1)[0].shape[1:])
    except (TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"Leakage needs held_out= to hold records like the training data's, but got {error!r}."
        ) from error
    if form != images.shape[1:]:
        raise UsageError(
            f"The images of held_out= have the shape {form}, and the training images {tuple(images.shape[1:])}. "
            "Give them the same transforms."
        )


def _says_multilabel(trainer: Any) -> bool | None:
    owners = trainer.lightning_module, trainer.datamodule, trainer.train_dataloader
    is_said = any(getattr(owner, "multilabel", None) is False for owner in owners)
    return any(map(is_multilabel, owners)) or (False if is_said else None)

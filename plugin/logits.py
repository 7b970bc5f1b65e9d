"""A user's module as a plain function from images to logits, which scoring, the attacks and the export need.

A `LightningModule` promises only a `training_step`. Its `forward` may be missing, take a whole batch, or lack a step
that `training_step` adds. So each way is tried on made-up images, and checked against what the step gives its loss.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_wgt.data.datamodule import BATCH_HOOKS
from lightning_wgt.data.images import is_multilabel
from lightning_wgt.data.records import blank, image_and_label, mapped, places_in, with_fields
from lightning_wgt.errors import UsageError
from lightning_wgt.randomness import seeded, state_of
from lightning_wgt.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION, Task
from lightning_wgt.user_objects import copy_of

Way = Callable[[Any, Any], Any]
"""From a module and a batch to its output."""
_LOSSES: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    functional.cross_entropy: lambda logits: logits,
    functional.nll_loss: lambda logarithms: logarithms,
    functional.binary_cross_entropy_with_logits: lambda logits: logits,
    functional.binary_cross_entropy: lambda chances: chances.logit(1e-7),
}
_ERRORS: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = dict.fromkeys(
    (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss), lambda output: output
)
_STEPS = ("validation_step", "training_step")


class Logits(nn.Module):
    """It has the layers of a copy of `module`, under the same names, and is in evaluation mode.

    `batch` shows the form of the module's batches. With `hooks`, that is the form before the batch hooks, which then
    run too. The output has the form that the `task` takes, and logits past the number of `classes` are dropped.
    """

    def __init__(
        self,
        module: nn.Module,
        batch: Any,
        *,
        hooks: Any = None,
        classes: int | None = None,
        shares_parameters: bool = False,
        task: Task = CLASSIFICATION,
    ) -> None:
        super().__init__()
        self._task, self._unit = task, (0.0, 1.0)
        twin = copy_of(module, shares_parameters=shares_parameters).eval()
        for metric in twin.modules():
            if isinstance(metric, Metric):
                metric.reset()
        vars(twin)["log"] = _ignored
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(twin)[name] for name in shared}, _twin=twin, training=False)
        self._hooks, self._classes, self._blank = hooks, classes, _first_row(blank(batch, 0))
        with seeded(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            like = image_and_label(batch)[0]
            self._way = self._found_way(images := torch.rand(2, *like.shape[1:]).to(self.placed(like[:0])))
            self._unit = self._unit_of_the_loss(images) if task == REGRESSION else self._unit

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits, (zero, one) = self._by(self._way, images, self._blank), self._unit
        return logits if (zero, one) == (0, 1) else (logits - zero) / (one - zero)

    def placed(self, images: torch.Tensor) -> torch.Tensor:
        """On the module's device, and in its precision."""
        first = next(self.parameters(), images)
        return images.to(first.device, first.dtype if images.is_floating_point() else images.dtype)

    def after_the_hooks(self, batch: Any, device: torch.device) -> Any:
        return batch if self._hooks is None else after_batch_hooks(self._twin, self._hooks, batch, device)

    def _batch(self, images: torch.Tensor, others: Any) -> Any:
        def for_each_image(field: Any) -> Any:
            return field.to(images.device).expand(images.shape[0], *field.shape[1:]) if _has_rows(field) else field

        batch = with_fields(mapped(for_each_image, others), {places_in(others)[0]: images})
        return self.after_the_hooks(batch, images.device)

    def _by(self, way: Way, images: torch.Tensor, others: Any) -> torch.Tensor:
        return self._task.as_logits(_tensor_in(way(self._twin, self._batch(images, others))), images, self._classes)

    def _unit_of_the_loss(self, images: torch.Tensor) -> tuple[float, float]:
        """What the step gives its loss for the targets 0 and 1. A module may learn ages in hundreds of years."""
        try:
            batches = (self._batch(images, blank(self._blank, target)) for target in (0, 1, 8))
            calls = [_call_of_the_loss("training_step", self._twin, batch, _ERRORS) for batch in batches]
        except Exception:  # It has a loss of its own, or a step that needs a Trainer.
            return 0.0, 1.0
        zero, one, eight = (float(call.target.flatten()[0]) for call in calls)
        if zero == one or not math.isclose(eight - zero, 8 * (one - zero), rel_tol=0.01):
            raise UsageError(
                "The module's step changes its target by more than a scale and a shift, so its output cannot be put in "
                "the target's unit. Let the data set give the changed target."
            )
        return zero, one

    def _found_way(self, images: torch.Tensor) -> Way:
        failures: dict[Way, str] = {}

        def tried(way: Way, *, may_draw: bool) -> torch.Tensor | None:
            def without_drawing(module: Any, batch: Any) -> Any:
                before, output = state_of(), way(module, batch)
                if state_of() != before:
                    raise ValueError("it augments the images")
                return output

            try:
                with seeded(0):
                    logits = self._by(way if may_draw else without_drawing, images.clone(), self._blank)
                with seeded(0):
                    if not _are_close(logits, self._by(way, images.clone(), blank(self._blank))):
                        raise ValueError("the logits depend on a field of the batch other than the image")
            except Exception as error:
                failures[way] = repr(error)
                return None
            return logits

        steps = (partial(_within, step, _ERRORS if self._task == REGRESSION else _LOSSES) for step in _STEPS)
        of_the_step = next(((w, own) for w in steps if (own := tried(w, may_draw=False)) is not None), None)
        for way in (_forward, _forward_of_the_batch, _forward_of_the_fields, _only_network):
            if way is _only_network and any("other than the image" in own for own in failures.values()):
                break  # The network alone would leave that field out.
            if (logits := tried(way, may_draw=True)) is not None:
                if of_the_step is not None:
                    return way if _are_close(logits, of_the_step[1]) else of_the_step[0]
                return way if self._task == REGRESSION else self._before_its_activation(way, images)
        if of_the_step is None:
            cause = next((own for own in failures.values() if "other than the image" in own), failures[_forward])
            raise UsageError(f"The module needs a forward(images) that gives logits, but that failed with {cause}.")
        return of_the_step[0]

    def _before_its_activation(self, way: Way, images: torch.Tensor) -> Way:
        with seeded(0), _Sigmoids() as sigmoids:
            output = _tensor_in(way(self._twin, self._batch(images.clone(), self._blank)))
        if sigmoids.last is not None and _are_close(sigmoids.last.flatten(), output.flatten()):
            return partial(_logit, way)
        sums = output.sum(dim=1) if output.ndim > 1 else output
        return partial(_logarithm, way) if (output > 0).all() and _are_close(sums, torch.ones_like(sums)) else way


def task_of_a_module(module: nn.Module, batch: Any) -> Task | None:
    """Segmentation or regression, if the module says so, or its batches or its loss show it."""
    if isinstance(said := getattr(module, "task", None), Task):
        return None if said.gives_classes else said
    images, labels = image_and_label(batch)
    if not torch.is_tensor(images) or not torch.is_tensor(labels):
        return None
    if labels.ndim > 2 and labels.shape[-2:] == images.shape[-2:]:
        return SEGMENTATION
    if labels.numel() != len(images):
        return None
    with seeded(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        twin, made_up = copy_of(module, shares_parameters=True).eval(), blank(batch, 0)
        vars(twin)["log"] = _ignored
        for losses, task in ((_LOSSES, None), (_ERRORS, REGRESSION)):
            with suppress(Exception):
                if _call_of_the_loss("training_step", twin, made_up, losses).target.numel() == len(images) or not task:
                    return task
        with suppress(Exception):  # With a loss of its own, one output and a label that is no yes or no.
            has_one_output = _tensor_in(_forward(twin, made_up)).numel() == len(images)
            return REGRESSION if has_one_output and ((labels != 0) & (labels.abs() != 1)).any() else None
    return None


def task_of_a_classifier(module: nn.Module, batch: Any, data: Any) -> Task:
    """Vectors of labels may also be the probabilities of one class each, so the module's loss is asked."""
    if is_multilabel(module) or is_multilabel(data):
        return MULTILABEL
    if image_and_label(batch)[1][0].numel() == 1:
        return CLASSIFICATION
    with suppress(Exception), seeded(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        twin = copy_of(module, shares_parameters=True).eval()
        vars(twin)["log"] = _ignored
        _call_of_the_loss("training_step", twin, batch, {functional.cross_entropy: lambda logits: logits})
        return CLASSIFICATION
    return MULTILABEL


def after_batch_hooks(module: Any, trainer: Any, batch: Any, device: torch.device) -> Any:
    """`module` may be a copy of the Trainer's. A hook may ask the Trainer whether it is training."""
    before, module.trainer = vars(module).get("_trainer"), trainer
    if trainer.datamodule is not None and trainer.datamodule.trainer is None:
        trainer.datamodule.trainer = trainer
    try:
        for hook in BATCH_HOOKS:
            owner = trainer.datamodule if is_overridden(hook, trainer.datamodule) else module
            batch = getattr(owner, hook)(batch, *[device] * (hook == BATCH_HOOKS[1]), 0)
    finally:
        module.trainer = before
    return batch


def weighs_classes(module: nn.Module, batch: Any) -> bool:
    """Whether its loss has a weight for each class."""
    if any(getattr(layer, name, None) is not None for layer in module.modules() for name in _class_weights(layer)):
        return True
    with suppress(Exception), seeded(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        options = _call_of_the_loss("training_step", copy_of(module).eval(), blank(batch, 0)).options
        return any(options.get(name) is not None for name in ("weight", "pos_weight"))
    return False


def _class_weights(layer: nn.Module) -> tuple[str, ...]:
    return ("weight", "pos_weight") if isinstance(layer, nn.modules.loss._Loss) else ()


def _ignored(*_: Any, **__: Any) -> None:
    return None


def _has_rows(field: Any) -> bool:
    return torch.is_tensor(field) and field.ndim > 0


def _first_row(batch: Any) -> Any:
    return mapped(lambda field: field[:1].clone() if _has_rows(field) else field, batch)


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-3, 1e-5, equal_nan=True)


def _forward(module: nn.Module, batch: Any) -> Any:
    return module(image_and_label(batch)[0])


def _forward_of_the_batch(module: nn.Module, batch: Any) -> Any:
    return module(batch)


def _forward_of_the_fields(module: nn.Module, batch: Any) -> Any:
    return module(**{(key := places_in(batch)[0]): batch[key]})


def _only_network(module: nn.Module, batch: Any) -> Any:
    (network,) = (child for child in module.children() if next(child.parameters(), None) is not None)
    return network(image_and_label(batch)[0])


def _logarithm(way: Way, module: nn.Module, batch: Any) -> Any:
    return _tensor_in(way(module, batch)).clamp_min(1e-30).log()


def _logit(way: Way, module: nn.Module, batch: Any) -> Any:
    return _tensor_in(way(module, batch)).logit(1e-7)


def _tensor_in(output: Any) -> torch.Tensor:
    output = output["logits"] if isinstance(output, Mapping) else output
    return output[0] if isinstance(output, tuple | list) else output


class _Sigmoids(TorchFunctionMode):
    """Notes the result of the last one, to tell whether a module ends with it."""

    last: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.last = result if getattr(func, "__name__", "").startswith("sigmoid") else self.last
        return result


class _LossReached(BaseException):
    """It is no `Exception`, so that it passes a user's handlers."""

    def __init__(self, logits: torch.Tensor, target: torch.Tensor, options: dict[str, Any]) -> None:
        self.logits, self.target, self.options = logits, target, options


class _UntilTheLoss(TorchFunctionMode):
    def __init__(self, losses: Mapping[Any, Any]) -> None:
        super().__init__()
        self._losses = losses

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._losses:
            raise _LossReached(self._losses[func](args[0]), args[1], kwargs or {})
        return func(*args, **kwargs or {})


def _call_of_the_loss(step: str, module: Any, batch: Any, losses: Mapping[Any, Any] = _LOSSES) -> _LossReached:
    if isinstance(module, L.LightningModule) and is_overridden(step, module):
        try:
            with _UntilTheLoss(losses):
                method = getattr(module, step)
                method(batch, *[0] * is_param_in_hook_signature(method, "batch_idx", min_args=2))
        except _LossReached as reached:
            return reached
    raise LookupError(f"{step} calls no loss that is known")


def _within(step: str, losses: Mapping[Any, Any], module: nn.Module, batch: Any) -> torch.Tensor:
    return _call_of_the_loss(step, module, batch, losses).logits

"""The layer that gives a classifier's logits. A scale and offsets that are written into it need no other change.

The module, its later checkpoints and its exported files then all give the same calibrated logits.
"""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lightning_wgt.data.records import image_and_label
from lightning_wgt.dpsgd.calibration import Answers, OperatingPoint
from lightning_wgt.errors import UsageError
from lightning_wgt.logits import Logits
from lightning_wgt.models.feature_cache import weights_read_once
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded
from lightning_wgt.randomness import seeded
from lightning_wgt.snapshot import restored
from lightning_wgt.tasks import Task
from lightning_wgt.trainers import changes_undone, running_averages

Rows = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_LAYERS_TO_TRY, _UNITS_AT_A_TIME = 6, 128


class LastLayer:
    """Making one raises `UsageError` if the module has none. `form` is a batch of its training loader, with no data."""

    def __init__(self, trainer: Any, form: Any, task: Task, *, has_hooks: bool = True) -> None:
        self._trainer, self._form, self.task, self._hooks = trainer, form, task, trainer if has_hooks else None
        with changes_undone(trainer):
            self._find(form)

    def _find(self, form: Any) -> None:
        network, like = self._network(), image_and_label(form)[0]
        with seeded(0):
            images = network.placed(torch.rand(2, *like.shape[1:]).to(like.dtype))
        layers = [(name, layer) for name, layer in network.named_modules() if _can_be_rewritten(layer)]
        with torch.no_grad():
            self.classes = seeded(0)(network)(images.clone()).shape[1]
            for self._name, layer in layers[::-1][:_LAYERS_TO_TRY]:
                if self._gives_the_logits(layer, network, images):
                    self.is_balanced = isinstance(layer, LinearHead)
                    seeded(0)(self._rows)(network, form)  # What would fail for every unit must show before the fit.
                    return
        raise UsageError("its logits do not come straight from a trained nn.Linear with a bias")

    def sensitivities(self, asked: float | Mapping[int, float] | None) -> dict[int, float]:
        """By the number of each class."""
        if asked is None:
            return {}
        if self.task.one_class_each and (not isinstance(asked, Mapping) or len(asked) != 1):
            raise UsageError("A sensitivity is for one class. Name it, as in {1: 0.9}, or --sensitivity NAME=0.9.")
        found = dict(asked) if isinstance(asked, Mapping) else dict.fromkeys(range(self.classes), asked)
        if unknown := [number for number in found if number not in range(self.classes)]:
            raise UsageError(
                f"sensitivity names the class {unknown[0]!r}, and the module's are 0 to {self.classes - 1}."
            )
        return found

    def answers(self, units: Iterable[Any], noise: NoiseSource) -> Answers:
        """Of the weights that the fit ends with. Each of `units` is the batch of one.

        Guarantee: every unit meets the user's objects in the same state, with secret seeds of its own, and leaves
        nothing in them. So no unit's logits depend on another's, and none of it reaches the weights.
        """
        trainer, found = self._trainer, [(*torch.zeros(2, 0, self.classes), torch.zeros(0))]
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):  # It is about to do this anyway.
                callback.on_train_end(trainer, trainer.lightning_module)
        with changes_undone(trainer):
            network = self._network()
        generators = [g for own in (network, trainer.lightning_module, trainer.datamodule) for g in generators_in(own)]

        def rows_of(some: list[tuple[Any, int]]) -> list[Rows]:
            rows, changed = list[Rows](), list[Any]()
            with changes_undone(trainer, *network.modules(), changed=changed), weights_read_once():
                for batch, key in some:
                    # The model has been paid for, so a unit on which the user's code fails only counts for nothing.
                    with secretly_seeded(key, generators), suppress(Exception):
                        rows.append(self._rows(network, copy.deepcopy(batch)))
            # Undoing is slow, so units share it unless one of them has changed something.
            return [own for unit in some for own in rows_of([unit])] if changed and len(some) > 1 else rows

        with_keys = ((batch, noise.key()) for batch in units)
        while some := list(islice(with_keys, _UNITS_AT_A_TIME)):
            found += rows_of(some)
        logits, truth, weights = map(torch.cat, zip(*found, strict=True))
        return Answers.of(logits, truth, weights, one_class_each=self.task.one_class_each)

    @torch.no_grad()
    def _rows(self, network: Logits, batch: Any) -> Rows:
        """The logits, the true classes, and weights that add up to at most 1, however many rows the unit has."""
        images = network.placed(image_and_label(batch)[0].as_subclass(torch.Tensor))
        logits, labels = (
            network(images).float().cpu(),
            image_and_label(network.after_the_hooks(batch, images.device))[1],
        )
        labels = self.task.as_targets(torch.as_tensor(labels).as_subclass(torch.Tensor).cpu())
        is_in = self.task.classes_of_units(labels.reshape(len(logits), -1), 1, self.classes)
        if is_in is None or logits.shape[1] != self.classes:
            raise UsageError(f"its labels are not those of {self.task.name}")
        # A record without a class, such as one with an ignored label, tells nothing about thresholds.
        counts = is_in[:, 0].any(dim=1) | (not self.task.one_class_each)
        return logits, is_in[:, 0].float(), counts / len(logits)

    def set_to(self, point: OperatingPoint) -> None:
        for module in (self._trainer.lightning_module, *running_averages(self._trainer)):
            _rewrite(module.get_submodule(self._name), point)

    def _network(self) -> Logits:
        module = self._trainer.lightning_module
        return Logits(module, self._form, hooks=self._hooks, shares_parameters=True, task=self.task)

    def _gives_the_logits(self, layer: nn.Module, network: Logits, images: torch.Tensor) -> bool:
        point = OperatingPoint(2.0, torch.linspace(-1, 1, self.classes))
        with restored(layer), suppress(RuntimeError):  # It has another number of outputs.
            before = seeded(0)(network)(images.clone()).float().cpu()
            _rewrite(layer, point)
            after = seeded(0)(network)(images.clone()).float().cpu()
            gap = after - (point.scale * before + point.offsets)
            gap = gap - gap.mean(dim=1, keepdim=True) * self.task.one_class_each
            return bool(gap.abs().max() < 0.02 * (1 + before.abs().max()))
        return False


def _can_be_rewritten(layer: nn.Module) -> bool:
    if isinstance(layer, LinearHead):
        return layer.linear.weight.requires_grad
    parts = (layer.weight, layer.bias) if isinstance(layer, nn.Linear) else (None,)
    return all(isinstance(own, nn.Parameter) and own.requires_grad for own in parts)


def _rewrite(layer: Any, point: OperatingPoint) -> None:
    """A layer with one output for two classes gives the second's logit less the first's."""
    scale, offsets = point
    if isinstance(layer, LinearHead):
        layer.rescale(scale, offsets)
        return
    offsets = offsets[1:] - offsets[0] if (layer.out_features, len(offsets)) == (1, 2) else offsets
    layer.bias.data.mul_(scale).add_(offsets.to(layer.bias))
    layer.weight.data.mul_(scale)

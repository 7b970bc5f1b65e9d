"""A module's weights as they are published, and what this process knows of their past."""

import copy
import hashlib
from collections.abc import Iterator
from types import NoneType
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from lightning_wgt.errors import UsageError, notify
from lightning_wgt.user_objects import copy_of

_BATCHES = "_batches_seen_before_the_copy"
_optimizers: Any = WeakIdKeyDictionary()
"""A mark for each optimiser that has taken a step."""
_marks: Any = WeakIdKeyDictionary()
"""For each parameter, the marks of the optimisers that have moved it."""
_settings: Any = WeakIdKeyDictionary()
"""For each module, the numbers that its layers held outside the `state_dict` when its last private fit ended."""


def _note_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in _optimizers:
        mark = _optimizers[optimizer] = object()
        for parameter in (own for group in optimizer.param_groups for own in group["params"]):
            _marks.setdefault(parameter, []).append(mark)


def _copy_with_its_marks(parameter: nn.Parameter, memo: dict[int, Any]) -> nn.Parameter:
    twin = _plain_copy(parameter, memo)
    if parameter in _marks:
        _marks[twin] = list(_marks[parameter])
    return twin


def _state_with_its_batches(layer: _NormBase) -> dict[str, Any]:
    count = layers_that_saw_batches(layer).get(layer)
    return nn.Module.__getstate__(layer) | ({_BATCHES: count} if count else {})


register_optimizer_step_post_hook(_note_step)
_NormBase.__getstate__ = _state_with_its_batches  # type: ignore[method-assign, assignment]
# A copy of a trained module is trained too, and torch copies nothing of a parameter but its values.
_plain_copy = nn.Parameter.__deepcopy__
nn.Parameter.__deepcopy__ = _copy_with_its_marks  # type: ignore[method-assign, assignment]


def was_trained(module: nn.Module, other_than: list[Optimizer] | None = None) -> bool:
    """Neither torch nor Lightning leaves a lasting sign of that. A `Classifier` also knows what it was loaded from."""
    allowed = [_optimizers.get(optimizer) for optimizer in other_than or ()]
    marks = (mark for parameter in module.parameters() for mark in _marks.get(parameter, ()))
    return getattr(module, "is_from_a_fit", False) or any(mark not in allowed for mark in marks)


def layers_that_saw_batches(module: nn.Module) -> dict[_NormBase, int]:
    """BatchNorm learns from any batch in training mode, with no optimiser. This counts those since it was loaded.

    Loading writes to both of these buffers, and torch counts a batch as a write to only one of them.
    """
    layers = (own for own in module.modules() if isinstance(own, _NormBase))
    pairs = {own: (own.num_batches_tracked, own.running_mean) for own in layers}
    counts = {
        own: a._version - b._version + vars(own).get(_BATCHES, 0)
        for own, (a, b) in pairs.items()
        if a is not None and b is not None
    }
    return {layer: count for layer, count in counts.items() if count > 0}


def forget_earlier_batches(module: nn.Module) -> bool:
    """Whether no BatchNorm holds any now. One whose statistics were loaded cannot be put back, and a new one can."""
    for layer, count in layers_that_saw_batches(module).items():
        # Some published weights have no count of batches, but a trained layer has factors that differ.
        if layer.num_batches_tracked == count and layer.affine and len(layer.weight.unique()) == 1:
            notify("BatchNorm had seen batches before this private fit, and ε would not cover them. It is now reset.")
            layer.reset_running_stats()
            vars(layer).pop(_BATCHES, None)
            layer._buffers.update({name: own.clone() for name, own in layer.named_buffers()})
    return not layers_that_saw_batches(module)


def note_the_end(module: nn.Module) -> str:
    """Remember what a private fit has left outside the `state_dict` too, and give the checksum of what is in it."""
    _settings[module] = {name: _plain_values(layer) for name, layer in module.named_modules()}
    return checksum_of_weights(module)


def as_the_fit_left_it(module: nn.Module) -> nn.Module:
    """A copy without later changes to its numbers, such as a temperature that was fitted to real images."""
    twin, known = copy_of(module, shares_parameters=True), _settings.get(module, {})
    for name, layer in [(name, layer) for name, layer in twin.named_modules() if name in known]:
        for key in _plain_values(layer).keys() - known[name].keys():
            vars(layer).pop(key, None)
        for key, value in known[name].items():
            (layer._buffers if key in layer._buffers else vars(layer))[key] = value
    return twin


def _plain_values(layer: nn.Module) -> dict[str, Any]:
    held = {**vars(layer), **{name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}}
    kinds = (float, int, np.number, np.ndarray, torch.Tensor, NoneType)
    found = {key: own for key, own in held.items() if isinstance(own, kinds) and not isinstance(layer, Metric)}
    found = {key: own.detach().cpu().clone() if torch.is_tensor(own) else copy.copy(own) for key, own in found.items()}
    return found | ({"_hparams": copy.copy(held["_hparams"])} if "_hparams" in held else {})


def weights_of(module: nn.Module) -> bytes:
    """Its `state_dict` as safetensors. A metric that is stored in it is as new, because metrics have no noise."""
    state = dict(module.state_dict()) | dict(_new_metrics(module))
    if other := [name for name, value in state.items() if not torch.is_tensor(value)]:
        raise UsageError(f"The module's state_dict holds {other[0]}, which is no tensor. Store only tensors there.")
    # Tied weights share their memory, which safetensors refuses.
    return save({name: value.detach().to("cpu", copy=True).contiguous() for name, value in state.items()})


def checksum_of_weights(module: nn.Module) -> str:
    digest, of_metrics = hashlib.sha256(), dict(_new_metrics(module))
    for name, value in sorted(module.state_dict().items()):
        if torch.is_tensor(value) and name not in of_metrics and not nn.parameter.is_lazy(value):
            digest.update(value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _new_metrics(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, metric in module.named_modules(remove_duplicate=False):
        if isinstance(metric, Metric) and metric.state_dict():
            (new := metric.clone()).reset()
            yield from new.state_dict(prefix=f"{prefix}.").items()


class EndOfAFit:
    """The weights that a fit ended with. Ranks that a Trainer starts by spawn or fork write here for their parent."""

    def __init__(self) -> None:
        self._memory = torch.zeros(64, dtype=torch.uint8).share_memory_()

    @property
    def checksum(self) -> str:
        """Empty until a fit has ended."""
        return self._memory.numpy().tobytes().rstrip(b"\0").decode()

    @checksum.setter
    def checksum(self, text: str) -> None:
        self._memory.numpy()[:] = memoryview(text.encode().ljust(len(self._memory), b"\0"))

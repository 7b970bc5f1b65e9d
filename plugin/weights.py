"""A module's weights as they are published, and what this process knows of their past."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import save
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from lightning_wgt.errors import UsageError

_optimizers: Any = WeakIdKeyDictionary()
"""A mark for each optimiser that has taken a step."""
_marks: Any = WeakIdKeyDictionary()
"""For each parameter, the marks of the optimisers that have moved it."""


def _note_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in _optimizers:
        mark = _optimizers[optimizer] = object()
        for parameter in (own for group in optimizer.param_groups for own in group["params"]):
            _marks.setdefault(parameter, []).append(mark)


register_optimizer_step_post_hook(_note_step)


def was_trained(module: nn.Module, other_than: list[Optimizer] | None = None) -> bool:
    """Neither torch nor Lightning leaves a lasting sign of that. A `Classifier` also knows what it was loaded from."""
    allowed = [_optimizers.get(optimizer) for optimizer in other_than or ()]
    marks = (mark for parameter in module.parameters() for mark in _marks.get(parameter, ()))
    return getattr(module, "is_from_a_fit", False) or any(mark not in allowed for mark in marks)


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

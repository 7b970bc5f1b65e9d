"""What tracking needs to know about, and to change in, a user's optimiser."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from torch import Tensor, optim
from torch.utils._pytree import tree_leaves

from lightning_wgt.errors import UsageError

_ADAMS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)
_NORMALISING = (*_ADAMS, optim.RMSprop, optim.Adagrad)
_WITH_WEIGHT_DECAY = (*_NORMALISING, optim.SGD, optim.Adadelta, optim.ASGD)


def check_optimizer(optimizer: optim.Optimizer, *, loss_is_scaled: bool = False) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        raise UsageError("WGT cannot use LBFGS, whose line search takes other steps on each rank. Use SGD or Adam.")
    if isinstance(optimizer, optim.SparseAdam) or hasattr(optimizer, "consolidate_state_dict"):
        raise UsageError(f"WGT cannot use {name}: each rank needs a dense optimiser of its own. Use SGD or Adam.")
    if loss_is_scaled and getattr(optimizer, "_step_supports_amp_scaling", False):
        raise UsageError(
            f"WGT cannot use a fused {name} with precision='16-mixed', because an overflow on one rank would reach "
            "all the others. Pass fused=False, or use precision='bf16-mixed'."
        )


def normalises(optimizer: optim.Optimizer) -> bool:
    """Whether the optimiser divides its step by the size of recent gradients."""
    return isinstance(optimizer, _NORMALISING)


def step_key(optimizer: optim.Optimizer, step_size: float) -> int:
    """A number that two optimisers of one kind share if they would make the same step from the same gradients.

    A setting that is a tensor on a GPU is left out, because reading it would make the host wait.
    """
    leaves = tree_leaves(
        [[group[name] for name in sorted(group) if name != "params"] for group in optimizer.param_groups]
    )
    numbers = [float(leaf) for leaf in leaves if isinstance(leaf, Real)]
    tensors = [leaf.tolist() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cpu and leaf.numel() == 1]
    return int.from_bytes(hashlib.blake2b(repr([step_size, numbers, tensors]).encode(), digest_size=7).digest())


def momentum(optimizer: optim.Optimizer, group: dict[str, Any]) -> float:
    """The β of a momentum of plain gradients. RMSprop's is of normalised ones, which cannot be tracked."""
    if isinstance(optimizer, optim.SGD):
        return group["momentum"] if group["dampening"] < 1 else 0.0
    return float(group["betas"][0]) if isinstance(optimizer, _ADAMS) else 0.0


def momentum_buffer(optimizer: optim.Optimizer, group: dict[str, Any], parameter: Any) -> tuple[Any, float] | None:
    """The optimiser's own buffer, and the factor that makes it the sum of βⁿ times the gradient n steps ago."""
    beta, state = momentum(optimizer, group), optimizer.state.get(parameter, {})
    buffer = state.get("momentum_buffer", state.get("exp_avg"))
    if not beta or buffer is None:
        return None
    return buffer, (-1 if group.get("maximize") else 1) / (1 - group.get("dampening", beta))


def coupled_decay(optimizer: optim.Optimizer, group: dict[str, Any]) -> float:
    """The multiple of the parameters that the optimiser would add to their gradient."""
    decoupled = isinstance(optimizer, optim.AdamW) or group.get("decoupled_weight_decay")
    if decoupled or not isinstance(optimizer, _WITH_WEIGHT_DECAY):
        return 0.0
    return group["weight_decay"] * (-1 if group.get("maximize") else 1)


@contextmanager
def adjusted(optimizer: optim.Optimizer, step_size: float, correction: float) -> Iterator[None]:
    """For one step: scale the learning rate, and switch off the coupled decay, which is already in y.

    `correction` is meant for the gradient step alone, so a decoupled weight decay is divided by it.
    """
    saved: list[dict[str, Any]] = [
        {key: group[key] for key in ("lr", "weight_decay") if key in group} for group in optimizer.param_groups
    ]
    for group in optimizer.param_groups:
        if step_size * correction != 1:
            group["lr"] = group["lr"] * step_size * correction
        if group.get("weight_decay"):
            group["weight_decay"] = 0.0 if coupled_decay(optimizer, group) else group["weight_decay"] / correction
    try:
        yield
    finally:
        for group, values in zip(optimizer.param_groups, saved, strict=True):
            group.update(values)

"""The ranks' average model, which is what gets evaluated and saved. It involves all ranks, not only neighbours."""

import zlib

import torch
from torch import nn

from lightning_wgt.peers.encoding import bytes_of
from lightning_wgt.peers.group import Group
from lightning_wgt.wgt.messages.flat import Flat, in_buckets


def weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, and the buffers that are in the state dict."""
    saved = module.state_dict().keys()
    named = [*module.named_parameters(), *((name, buffer) for name, buffer in module.named_buffers() if name in saved)]
    return {name: tensor.data for name, tensor in named}


def checksums(weights: dict[str, torch.Tensor]) -> dict[str, int]:
    # It reads a copy, because a tensor that NumPy has looked at can never be resized again.
    return {name: zlib.crc32(bytes_of(tensor.to("cpu", copy=True))) for name, tensor in weights.items()}


def _differing(weights: dict[str, torch.Tensor], group: Group) -> dict[str, torch.Tensor]:
    """Collective. The weights whose checksums differ. Frozen ones are thus never sent, and constants stay exact."""
    if group.size == 1:
        return {}
    by_tensor = zip(*group.all_gather(list(checksums(weights).values())), strict=True)
    return {name: t for (name, t), sums in zip(weights.items(), by_tensor, strict=True) if len(set(sums)) > 1}


def copy_from_first_rank(module: nn.Module, group: Group) -> None:
    for named in in_buckets(_differing(weights_of(module), group)):
        flat = Flat(list(named.values()))
        group.broadcast_in_place(flat.filled_from(list(named.values())))
        torch._foreach_copy_(list(named.values()), flat.views)


def take_average(module: nn.Module, group: Group) -> dict[str, torch.Tensor]:
    """Put the average into `module` on every rank, and return the values that it replaced."""
    differing = _differing(weights_of(module), group)
    own = {name: tensor.clone() for name, tensor in differing.items()}
    for named in in_buckets(differing):
        tensors = list(named.values())
        if tensors[0].is_floating_point():
            flat = Flat(tensors, torch.promote_types(tensors[0].dtype, torch.float32))
            group.sum_in_place(flat.filled_from(tensors).div_(group.size))
        else:
            flat = Flat(tensors)
            group.broadcast_in_place(flat.filled_from(tensors))
        torch._foreach_copy_(tensors, flat.views)
    return own


def put_back(module: nn.Module, own: dict[str, torch.Tensor]) -> None:
    if own:
        weights = weights_of(module)
        for name, tensor in own.items():
            weights[name].copy_(tensor)


class TemporaryAverage:
    """The average stands in for a rank's own weights, for an evaluation or a save."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        self._module, self._own = module, take_average(module, group)
        self._sums = self._checksums()

    def own_weights(self) -> dict[str, torch.Tensor]:
        """The weights to go back to. One that a hook has changed since the average was taken keeps its new value."""
        return {name: self._own[name] for name, now in self._checksums().items() if now == self._sums[name]}

    def end(self) -> None:
        put_back(self._module, self.own_weights())

    def _checksums(self) -> dict[str, int]:
        return checksums({name: tensor for name, tensor in weights_of(self._module).items() if name in self._own})

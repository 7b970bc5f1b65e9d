"""The ranks' average model, which is what gets evaluated and saved. These are global collectives."""

import zlib

import torch
import torch.distributed as dist
from torch import nn

from lightning_wgt import _peers
from lightning_wgt.tracking.flat import Flat, in_buckets


def weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, and the buffers that are in the state dict."""
    saved = module.state_dict().keys()
    named = [*module.named_parameters(), *((name, buffer) for name, buffer in module.named_buffers() if name in saved)]
    return {name: tensor.data for name, tensor in named}


def checksums(weights: dict[str, torch.Tensor]) -> dict[str, int]:
    # NumPy would forbid the original to be resized ever after.
    return {name: zlib.crc32(_peers.bytes_of(tensor.to("cpu", copy=True))) for name, tensor in weights.items()}


def _differing(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Skipping what already agrees keeps frozen weights off the wire, and constants exact."""
    if _peers.world_size() == 1:
        return {}
    by_tensor = zip(*_peers.gather_values(list(checksums(weights).values())), strict=True)
    return {name: t for (name, t), sums in zip(weights.items(), by_tensor, strict=True) if len(set(sums)) > 1}


def copy_from_first_rank(module: nn.Module) -> None:
    for named in in_buckets(_differing(weights_of(module))):
        flat = Flat(list(named.values()))
        dist.broadcast(flat.filled_from(list(named.values())), 0)
        torch._foreach_copy_(list(named.values()), flat.views)


def take_average(module: nn.Module) -> dict[str, torch.Tensor]:
    """Put the average into `module` on every rank, and return the values that it replaced."""
    differing = _differing(weights_of(module))
    own = {name: tensor.clone() for name, tensor in differing.items()}
    for named in in_buckets(differing):
        tensors = list(named.values())
        if tensors[0].is_floating_point():
            flat = Flat(tensors, torch.promote_types(tensors[0].dtype, torch.float32))
            dist.all_reduce(flat.filled_from(tensors).div_(dist.get_world_size()))
        else:
            flat = Flat(tensors)
            dist.broadcast(flat.filled_from(tensors), 0)
        torch._foreach_copy_(tensors, flat.views)
    return own


def put_back(module: nn.Module, own: dict[str, torch.Tensor]) -> None:
    if own:
        weights = weights_of(module)
        for name, tensor in own.items():
            weights[name].copy_(tensor)


class Interlude:
    """The average stands in for a rank's own weights, for an evaluation or a save."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._own = module, take_average(module)
        self._sums = self._checksums()

    def own_weights(self) -> dict[str, torch.Tensor]:
        """Those to go back to. What a hook has changed in the meantime stays as it is."""
        return {name: self._own[name] for name, now in self._checksums().items() if now == self._sums[name]}

    def end(self) -> None:
        put_back(self._module, self.own_weights())

    def _checksums(self) -> dict[str, int]:
        return checksums({name: tensor for name, tensor in weights_of(self._module).items() if name in self._own})

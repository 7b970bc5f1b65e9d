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


def checksums(module: nn.Module) -> list[int]:
    return [zlib.crc32(_peers.bytes_of(tensor)) for tensor in weights_of(module).values()]


def _differing(module: nn.Module) -> dict[str, torch.Tensor]:
    """Skipping what already agrees keeps frozen weights off the wire, and constants exact."""
    if _peers.world_size() == 1:
        return {}
    by_tensor = zip(*_peers.gather_values(checksums(module)), strict=True)
    return {
        name: t for (name, t), sums in zip(weights_of(module).items(), by_tensor, strict=True) if len(set(sums)) > 1
    }


def copy_from_first_rank(module: nn.Module) -> None:
    for named in in_buckets(_differing(module)):
        flat = Flat(list(named.values()))
        dist.broadcast(flat.filled_from(list(named.values())), 0)
        torch._foreach_copy_(list(named.values()), flat.views)


def take_average(module: nn.Module) -> dict[str, torch.Tensor]:
    """Put the average into `module` on every rank, and return the values that it replaced."""
    differing = _differing(module)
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

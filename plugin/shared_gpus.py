"""Ranks that stand for sites on one machine share its GPUs, if it has fewer than there are ranks."""

from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator


def gpu_of(rank: int) -> int:
    return rank % torch.cuda.device_count()


def backend_for(ranks: int) -> str:
    """NCCL refuses two ranks on one GPU."""
    return "nccl" if ranks <= torch.cuda.device_count() else "gloo"


class SharedGPUs(CUDAAccelerator):
    """`Trainer(devices=...)` is then the number of ranks, or a list of ranks, and not of GPUs."""

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return list(map(gpu_of, devices if isinstance(devices, list) else range(int(devices))))

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("cuda", index) for index in devices]

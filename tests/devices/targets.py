"""The devices that one test can run on: the CPU, the stand-in with or without float64, and CUDA."""

import functools
import warnings
from dataclasses import dataclass

import lightning as L
import pytest
import support
import torch
from devices import collectives, stand_in
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_wgt.privacy import accounting

_cuda_waits = []


@dataclass(frozen=True)
class Target:
    type: str
    float64: bool = True

    def __str__(self):
        return self.type + " without float64" * (not self.float64)

    @property
    def device(self):
        return torch.device(self.type)

    @property
    def waits(self):
        """A line for each time that the host has waited for the device."""
        return _cuda_waits if self.type == "cuda" else stand_in.state.waits

    def trainer(self, **options):
        if self.type != stand_in.NAME:
            return support.trainer(accelerator=self.type, **options)
        alone = {"strategy": SingleDeviceStrategy(torch.device(self.type, 0))}
        return support.trainer(accelerator=stand_in.Accelerator(), **alone | options)

    def run(self, function, *args):
        """`function(self, *args)` in a process of its own, so that this one never has a device."""
        return self.on_ranks(1, _without_rank, function, *args)[0]

    def on_ranks(self, ranks, function, *args, gpus=None, **options):
        """`function(self, rank, *args)` on each rank. By default each needs a GPU of its own."""
        if self.type == "cuda" and torch.cuda.device_count() < (gpus or ranks):
            pytest.skip(f"needs {ranks} GPUs")
        return support.on_ranks(ranks, _with_device, self, function, args, **options)


CPU = Target("cpu")
STAND_IN, WITHOUT_FLOAT64 = Target(stand_in.NAME), Target(stand_in.NAME, float64=False)
_CUDA = pytest.param(Target("cuda"), marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
WITH_FLOAT64 = [STAND_IN, _CUDA]
on_each_device = pytest.mark.parametrize("target", [STAND_IN, WITHOUT_FLOAT64, _CUDA], ids=str)
on_one_stand_in_and_cuda = pytest.mark.parametrize("target", [WITHOUT_FLOAT64, _CUDA], ids=str)


def _without_rank(target, rank, function, *args):
    return function(target, *args)


def _with_device(rank, target, function, args):
    accounting._GRID_POINTS_IN_EPSILON = 100  # The accountant runs on the host, and would take most of the time.
    if target.type == stand_in.NAME:
        stand_in.install(float64=target.float64)
        collectives.install()
        torch.manual_seed(rank)
    elif target.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # Results are compared with the CPU's.
    return function(target, rank, *args)


def count_waits(target):
    """From here on, `target.waits` grows. On CUDA that takes torch's own detection, which initialises the device."""
    if target.type == "cuda":
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        warnings.showwarning = lambda message, kind, file, line, *_: _cuda_waits.append(f"a wait at {file}:{line}")
        torch.cuda.set_sync_debug_mode("warn")


class WaitsInEachStep(L.Callback):
    """The waits from the end of one training batch to the end of the next."""

    def __init__(self, target):
        self._target, self.steps = target, []

    def on_train_start(self, *_):
        count_waits(self._target)

    def on_train_batch_end(self, *_):
        self.steps.append(list(self._target.waits))
        self._target.waits.clear()


@functools.cache
def on_the_cpu(function, *args, ranks=None):
    """What a device's result is compared with. It is computed once for all devices."""
    return CPU.run(function, *args) if ranks is None else CPU.on_ranks(ranks, function, *args)


def weights(module):
    return torch.cat([tensor.detach().cpu().flatten().float() for tensor in module.state_dict().values()]).numpy()

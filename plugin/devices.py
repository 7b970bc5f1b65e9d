"""What differs between the CPU and an accelerator, such as a GPU, which works through a queue at its own pace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from lightning_wgt.errors import UsageError


def usable_device(name: str | torch.device) -> torch.device:
    """`"auto"` is this machine's accelerator, or else the CPU."""
    if name == "auto":
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise UsageError(f"Cannot use the device {name!r}. Use auto, cpu, or cuda where there is a GPU.") from error
    return probe.device


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs, and some of Intel's, have no 64-bit floats."""
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def sent_to(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `tensor.to`, but the host does not wait for the device to empty its queue first."""
    # On the way to the CPU or to Apple's GPU, a copy that does not wait could be read before it is whole.
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type not in ("cpu", "mps"))


def copy_for(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A copy where `tensor` is. If it is large, CUDA can fetch it without stopping the host only from pinned memory."""
    return torch.empty_like(tensor, pin_memory=tensor.is_cpu and device.type == "cuda").copy_(tensor)


def large_zeros(size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """NumPy asks the system for large pages. With torch's small ones, new memory costs ten passes over it."""
    if device.type != "cpu" or not size:
        return torch.zeros(size, device=device, dtype=dtype)
    return torch.from_numpy(np.zeros(size * dtype.itemsize, dtype=np.uint8)).view(dtype)


def keep_freed_memory() -> None:
    """Let glibc reuse the memory of one batch for the next, where it would hand it back to the system.

    It keeps up to twice the largest block that was ever freed, if that had less than 32 MB.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


class Reading:
    """A number on a device, which reaches the host when the device gets to it. The host does not wait for that."""

    def __init__(self, number: torch.Tensor) -> None:
        self._number, self._copied = number.to("cpu", non_blocking=True), None
        if not number.is_cpu:
            self._copied = torch.get_device_module(number.device).Event()
            self._copied.record()

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def __float__(self) -> float:
        if self._copied is not None and not self.has_arrived:
            self._copied.synchronize()
        return float(self._number)


@contextmanager
def all_32_bits() -> Iterator[None]:
    """Turn off TF32, which rounds factors to 10 bits: by default in a GPU's convolutions, on request in products."""
    cuda, cudnn, mkldnn = (getattr(torch.backends, name) for name in ("cuda", "cudnn", "mkldnn"))
    operators: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]
    with ExitStack() as undo:
        for operator in operators:
            undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # torch has older switches too, and code that reads one fails unless it agrees with these. It may not already.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32())
            torch._C._set_cudnn_allow_tf32(False)
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """On any device. `torch.autocast(enabled=False)` covers only the one type of device that it is given."""
    with torch._C._DisableAutocast():
        yield

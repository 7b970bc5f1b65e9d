"""Small collectives that carry bytes and JSON, so that nothing a peer sends is ever unpickled."""

import base64
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_wgt.errors import UsageError

_alone = False


def world_size() -> int:
    return dist.get_world_size() if not _alone and dist.is_available() and dist.is_initialized() else 1


def launched_as_later_rank() -> bool:
    """Whether a launcher started this process as a rank other than 0. It needs no process group."""
    ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return any(rank.isdecimal() and int(rank) for rank in ranks)


@contextmanager
def alone() -> Iterator[None]:
    """For a Trainer on one device. The process group of an earlier Trainer lives on, and is not its own."""
    global _alone
    earlier, _alone = _alone, True
    try:
        yield
    finally:
        _alone = earlier


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _padded(content: bytes, length: int) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content.ljust(length, b"\0"), dtype=np.uint8).copy()).to(_device())


def broadcast_bytes(content: bytes, source: int = 0) -> bytes:
    if world_size() == 1:
        return content
    length = torch.tensor([len(content)], device=_device())
    dist.broadcast(length, source)
    buffer = _padded(content if dist.get_rank() == source else b"", int(length))
    dist.broadcast(buffer, source)
    return buffer.cpu().numpy().tobytes()


def broadcast_value(value: Any, source: int = 0) -> Any:
    """Give every rank the plain data (numbers, text, paths, tensors and containers of them) of rank `source`."""
    if world_size() == 1:
        return value
    sending = dist.get_rank() == source
    try:
        message = {"value": _encode(value) if sending else None}
    except UsageError as error:
        message = {"error": str(error)}  # Every rank must fail, or the others would wait.
    message = json.loads(broadcast_bytes(json.dumps(message).encode(), source))
    if "error" in message:
        raise UsageError(message["error"])
    return value if sending else _decode(message["value"])


def gather_values(value: Any) -> list[Any]:
    """Give every rank the plain data of all ranks, in rank order."""
    if world_size() == 1:
        return [value]
    content = json.dumps(_encode(value)).encode()
    length = torch.tensor([len(content)], device=_device())
    dist.all_reduce(length, dist.ReduceOp.MAX)
    mine = _padded(content, int(length))
    buffers = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(buffers, mine)
    return [_decode(json.loads(buffer.cpu().numpy().tobytes().rstrip(b"\0"))) for buffer in buffers]


@contextmanager
def failing_together(*, private: bool = False) -> Iterator[None]:
    """Raise on every rank if the body raises a `UsageError` on any. A `private` message stays on its own rank."""
    try:
        yield
    except UsageError as error:
        gather_values("it could not use its own data. See its log." if private else str(error))
        raise
    for rank, message in enumerate(gather_values(None)):
        if message is not None:
            raise UsageError(f"On rank {rank}: {message}")


_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return _encode(value.item())
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, torch.Tensor):
        return ["tensor", [str(value.dtype), list(value.shape), base64.b64encode(bytes_of(value)).decode()]]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return ["array", _encode(torch.tensor(value))]
    if isinstance(value, dict):
        return ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, [_encode(item) for item in value]]
    raise UsageError(
        f"Cannot send a {type(value).__name__} to other ranks, because nothing from a peer is unpickled. "
        "Send numbers, text, paths, tensors, or lists and dicts of them."
    )


def _decode(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind == "path":
        return Path(content)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "tensor":
        tensor = torch.empty(content[1], dtype=_DTYPES[content[0]])
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(base64.b64decode(content[2]), np.uint8)
        return tensor
    if kind == "array":
        return _decode(content).numpy()
    if kind == "dict":
        return {_decode(key): _decode(item) for key, item in content}
    return _CONTAINERS[kind](_decode(item) for item in content)

"""Plain data as JSON, for messages to peers. Decoding runs no code, as unpickling would."""

import base64
import json
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from lightning_wgt.errors import UsageError

_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(value: Any) -> bytes:
    return json.dumps(_encode(value)).encode()


def decode(content: bytes) -> Any:
    return _decode(json.loads(content))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def fill(tensor: torch.Tensor, content: bytes | bytearray) -> torch.Tensor:
    """The reverse of `bytes_of`, into a tensor of that size."""
    if tensor.numel():
        writable = content if isinstance(content, bytearray) else bytearray(content)
        tensor.copy_(torch.frombuffer(writable, dtype=tensor.dtype).view(tensor.shape))
    return tensor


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

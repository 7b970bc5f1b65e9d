"""What the ranks of a fit tell the process that started them, through shared memory."""

import json
from typing import Any

import torch

_BYTES = 2**18


class Reported:
    def __init__(self) -> None:
        self._memory = torch.zeros(_BYTES, dtype=torch.uint8).share_memory_()
        self._spent = torch.zeros((), dtype=torch.float64).share_memory_()

    @property
    def spent(self) -> float:
        return float(self._spent)

    @spent.setter
    def spent(self, epsilon: float) -> None:
        self._spent.fill_(epsilon)

    @property
    def description(self) -> dict[str, Any]:
        return json.loads(self._memory.numpy().tobytes().rstrip(b"\0") or b"{}")

    @description.setter
    def description(self, fields: dict[str, Any]) -> None:
        self._memory.numpy()[:] = memoryview(json.dumps(fields, ensure_ascii=False).encode().ljust(_BYTES, b"\0"))

"""How a flat tensor travels: as it is, or as 16- or 8-bit integers with one scale for each block."""

import torch

_BLOCK = 256


class Wire:
    """The format of the messages for a flat tensor like `like`."""

    def __init__(self, like: torch.Tensor, bits: int) -> None:
        self.exact = bits == 32
        self._size, self._dtype, self._device = like.numel(), like.dtype, like.device
        self._blocks = -(-self._size // _BLOCK)
        self._integer = torch.int8 if bits == 8 else torch.int16

    def blank(self) -> torch.Tensor:
        if self.exact:
            return torch.zeros(self._size, dtype=self._dtype, device=self._device)
        return torch.zeros(
            4 * self._blocks + self._size * self._integer.itemsize, dtype=torch.uint8, device=self._device
        )

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """The message for `values`. An exact message is `values` itself, so it must not change while in flight."""
        if self.exact:
            return values
        blocks = self._in_blocks(values)
        scales = blocks.abs().amax(dim=1, keepdim=True).div_(torch.iinfo(self._integer).max).clamp_min_(1e-30)
        message = self.blank()
        self._scales(message).copy_(scales)
        self._integers(message).copy_(blocks.div_(scales).round_().view(-1)[: self._size])
        return message

    def decode(self, message: torch.Tensor) -> torch.Tensor:
        if self.exact:
            return message
        blocks = self._in_blocks(self._integers(message)).mul_(self._scales(message))
        return blocks.view(-1)[: self._size].to(self._dtype)

    def _in_blocks(self, values: torch.Tensor) -> torch.Tensor:
        padded = torch.empty(self._blocks * _BLOCK, dtype=torch.float32, device=self._device)
        padded[: self._size] = values
        padded[self._size :] = 0
        return padded.view(-1, _BLOCK)

    def _scales(self, message: torch.Tensor) -> torch.Tensor:
        return message[: 4 * self._blocks].view(torch.float32).view(-1, 1)

    def _integers(self, message: torch.Tensor) -> torch.Tensor:
        return message[4 * self._blocks :].view(self._integer)

"""Many tensors as views of one flat tensor."""

from collections.abc import Iterator, Sequence

import torch

BUCKET_BYTES = 2**22


def in_buckets(named: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Runs of tensors of one type, of a size that stays in the processor's cache while it is worked on."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in named.values()):
        bucket: dict[str, torch.Tensor] = {}
        size = 0
        for name, tensor in named.items():
            if tensor.dtype != dtype:
                continue
            if bucket and size + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = {}, 0
            bucket[name] = tensor
            size += tensor.nbytes
        yield bucket


class Layout:
    """The shapes and memory layouts of some tensors, which lie one after the other in a flat one."""

    def __init__(self, like: Sequence[torch.Tensor]) -> None:
        self._layouts = [(tensor.shape, torch.empty_like(tensor, device="meta").stride()) for tensor in like]

    def split(self, values: torch.Tensor) -> list[torch.Tensor]:
        pieces = values.split([shape.numel() for shape, _ in self._layouts])
        return [piece.as_strided(*layout) for piece, layout in zip(pieces, self._layouts, strict=True)]

    def joined(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A new flat tensor with these values."""
        values = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
        torch._foreach_copy_(self.split(values), list(tensors))
        return values


class Flat:
    """A zeroed flat tensor, and a view of it with the shape and memory layout of each of `like`."""

    def __init__(self, like: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> None:
        self.layout = Layout(like)
        self.values = like[0].new_zeros(sum(tensor.numel() for tensor in like), dtype=dtype)
        self.views = self.layout.split(self.values)

    def fill_scaled(self, tensors: Sequence[torch.Tensor], factors: Sequence[float]) -> None:
        if self.values.is_cpu:  # A CPU is faster with one pass over memory, and a GPU with few kernel launches.
            for view, tensor, factor in zip(self.views, tensors, factors, strict=True):
                torch.mul(tensor, factor, out=view)
        else:
            self.filled_from(tensors)
            torch._foreach_mul_(self.views, list(factors))

    def filled_from(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Copy `tensors` in, and return the flat tensor."""
        torch._foreach_copy_(self.views, list(tensors))
        return self.values

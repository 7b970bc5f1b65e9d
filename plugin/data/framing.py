"""Resizing and cropping as torchvision does them, so that `predict` frames a file as a model's training did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_wgt.data import limits

FILTERS = ("bilinear", "bicubic", "nearest")


class FramingStep(NamedTuple):
    kind: str
    """One of the `FILTERS` for a resize, or `"crop"` for one around the centre."""
    sides: Sequence[int]
    """Height and width. A resize may give only the shorter side, and then keeps the proportions."""

    @classmethod
    def of(cls, transform: Any) -> "FramingStep | None":
        """From torchvision's `Resize` or `CenterCrop`."""
        name = type(transform).__name__
        if name not in ("Resize", "CenterCrop") or not type(transform).__module__.startswith("torchvision"):
            return None
        kind = "crop" if name == "CenterCrop" else str(getattr(transform.interpolation, "value", "bilinear"))
        sides = list(transform.size) if isinstance(transform.size, Sequence) else [transform.size]
        return cls(kind if kind in (*FILTERS, "crop") else "bicubic", sides)

    @property
    def is_valid(self) -> bool:
        fit = all(type(side) is int and 0 < side <= limits.SIDE_AFTER_RESIZING for side in self.sides)
        return self.kind in (*FILTERS, "crop") and len(self.sides) in (1, 2) and fit

    def applied(self, image: torch.Tensor) -> torch.Tensor:
        from torchvision.transforms import InterpolationMode, functional

        if self.kind == "crop":
            return functional.center_crop(image, list(self.sides))
        # Pillow's nearest neighbour is the one that torch calls exact.
        mode = InterpolationMode("nearest-exact" if self.kind == "nearest" else self.kind)
        return functional.resize(image, list(self.sides), mode, antialias=True).clamp(0, 1)

    def __str__(self) -> str:
        sides = "×".join(map(str, self.sides))
        if self.kind == "crop":
            return f"cropped to the {sides} pixels around their centre"
        target = f"{sides} pixels" if len(self.sides) == 2 else f"a shorter side of {sides} pixels"
        return f"resized to {target} with torch's {'antialiased ' * (self.kind != 'nearest')}{self.kind} filter"

"""Train image classifiers on data that may not leave its owner, and measure what leaks.

Importing this package registers the strategy `"wgt"` with Lightning.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_wgt import import_hook, migrations
from lightning_wgt.errors import BudgetExceededError, DivergenceError, Notice, PeerError, UsageError

if TYPE_CHECKING:
    from lightning_wgt._public import (
        Cohort,
        Diffusion,
        Gaussian,
        Generator,
        Glyphs,
        ImageDataModule,
        LateDecay,
        PEDataModule,
        Pool,
        PowerDecay,
        Release,
        Simulator,
        Sites,
        Warp,
        WGTStrategy,
        compare,
        publish,
        read_images,
        synthesize,
    )  # fmt: skip

__all__ = [
    "BudgetExceededError",
    "Cohort",
    "Diffusion",
    "DivergenceError",
    "Gaussian",
    "Generator",
    "Glyphs",
    "ImageDataModule",
    "LateDecay",
    "Notice",
    "PEDataModule",
    "PeerError",
    "Pool",
    "PowerDecay",
    "Release",
    "Simulator",
    "Sites",
    "UsageError",
    "WGTStrategy",
    "Warp",
    "compare",
    "publish",
    "read_images",
    "synthesize",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("lightning_wgt._public"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


for _error in (BudgetExceededError, DivergenceError, Notice, PeerError, UsageError):
    _error.__module__ = __name__  # As `_public.py` does for the other names.

migrations.register_moved_modules()
# Lightning takes seconds to import, and `lightning-wgt --help` does not need it. So the strategy is registered, and
# LightningCLI learns of our classes, as soon as anything else imports Lightning.
import_hook.load_with_lightning()

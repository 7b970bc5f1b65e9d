"""Train image classifiers on data that may not leave its owner, and measure what leaks.

Importing this package registers the strategy `"wgt"` with Lightning.
"""

from lightning_wgt.data.datamodule import ImageDataModule
from lightning_wgt.data.reading import read_images
from lightning_wgt.errors import BudgetExceededError, DivergenceError, Notice, PeerError, UsageError
from lightning_wgt.evolution.datamodule import PEDataModule
from lightning_wgt.evolution.generators import Diffusion, Gaussian, Generator, Glyphs, Pool, Warp
from lightning_wgt.evolution.release import Release
from lightning_wgt.evolution.synthesis import synthesize
from lightning_wgt.tracking.decay import LateDecay, PowerDecay
from lightning_wgt.tracking.simulator import Simulator
from lightning_wgt.tracking.strategy import WGTStrategy

__all__ = [
    "BudgetExceededError",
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
    "UsageError",
    "WGTStrategy",
    "Warp",
    "read_images",
    "synthesize",
]

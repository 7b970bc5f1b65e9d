"""The public names that need torch or Lightning. The package imports this file when one of them is first used."""

from lightning_wgt.data.reading import read_images
from lightning_wgt.evolution.generators import Diffusion, Gaussian, Generator, Glyphs, Pool, Warp
from lightning_wgt.evolution.private.synthesize import synthesize
from lightning_wgt.evolution.release.release import Release
from lightning_wgt.integration.image_datamodule import ImageDataModule
from lightning_wgt.integration.pe_datamodule import PEDataModule
from lightning_wgt.integration.wgt.strategy import WGTStrategy
from lightning_wgt.privacy.cohort import Cohort
from lightning_wgt.sites.sites import Sites
from lightning_wgt.wgt.decay import LateDecay, PowerDecay
from lightning_wgt.wgt.simulator import Simulator

__all__ = [
    "Cohort",
    "Diffusion",
    "Gaussian",
    "Generator",
    "Glyphs",
    "ImageDataModule",
    "LateDecay",
    "PEDataModule",
    "Pool",
    "PowerDecay",
    "Release",
    "Simulator",
    "Sites",
    "WGTStrategy",
    "Warp",
    "read_images",
    "synthesize",
]

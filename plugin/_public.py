"""The public names that need torch or Lightning. The package imports this file when one of them is first used."""

from lightning_wgt.cli.from_python import compare
from lightning_wgt.data.datamodule import ImageDataModule
from lightning_wgt.data.reading import read_images
from lightning_wgt.peers.sites import Sites
from lightning_wgt.privacy.cohort import Cohort
from lightning_wgt.publishing.publish import publish
from lightning_wgt.synthesis.datamodule import PEDataModule
from lightning_wgt.synthesis.generators import Diffusion, Gaussian, Generator, Glyphs, Pool, Warp
from lightning_wgt.synthesis.release.release import Release
from lightning_wgt.synthesis.synthesize import synthesize
from lightning_wgt.wgt.decay import LateDecay, PowerDecay
from lightning_wgt.wgt.simulator import Simulator
from lightning_wgt.wgt.strategy.strategy import WGTStrategy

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
    "compare",
    "publish",
    "read_images",
    "synthesize",
]

# Checkpoints and configs store a class by this name, which stays when its file moves.
for _name in __all__:
    globals()[_name].__module__ = "lightning_wgt"

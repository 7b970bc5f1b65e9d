"""Public sources of candidates. None of them ever sees a private image."""

from lightning_wgt.evolution.generators.base import Generator
from lightning_wgt.evolution.generators.diffusion import Diffusion
from lightning_wgt.evolution.generators.gaussian import Gaussian
from lightning_wgt.evolution.generators.glyphs import Glyphs
from lightning_wgt.evolution.generators.pool import Pool
from lightning_wgt.evolution.generators.warp import Warp

__all__ = ["Diffusion", "Gaussian", "Generator", "Glyphs", "Pool", "Warp"]

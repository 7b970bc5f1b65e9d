"""Public sources of candidates. None of them ever sees a private image."""

from lightning_wgt.synthesis.generators.base import Generator
from lightning_wgt.synthesis.generators.diffusion import Diffusion
from lightning_wgt.synthesis.generators.glyphs import Glyphs
from lightning_wgt.synthesis.generators.plain import Gaussian, Warp
from lightning_wgt.synthesis.generators.pool import Pool

__all__ = ["Diffusion", "Gaussian", "Generator", "Glyphs", "Pool", "Warp"]

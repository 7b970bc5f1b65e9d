"""Lightning callbacks: DP-SGD, FID and the leakage audit."""

from lightning_wgt.callbacks.dpsgd import DPSGD
from lightning_wgt.callbacks.fid import FID
from lightning_wgt.callbacks.leakage import Leakage

__all__ = ["DPSGD", "FID", "Leakage"]

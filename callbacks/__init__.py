"""Lightning callbacks: DP-SGD, FID and the leakage audit."""

from lightning_wgt.audit.fid_callback import FID
from lightning_wgt.audit.leakage_callback import Leakage
from lightning_wgt.dpsgd.callback import DPSGD

__all__ = ["DPSGD", "FID", "Leakage"]

# Checkpoints and configs store a class by this name, which stays when its file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__

"""Plain networks, and a ready module for each task. They know nothing of privacy."""

from lightning_wgt.models.classifier import Classifier
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.models.regressor import Regressor
from lightning_wgt.models.segmenter import Segmenter

__all__ = ["Classifier", "LinearHead", "Regressor", "Segmenter"]

# Checkpoints and configs store a class by this name, which stays when its file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__

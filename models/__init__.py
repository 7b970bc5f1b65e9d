"""Plain networks and the `Classifier`. They know nothing of privacy."""

from lightning_wgt.models.classifier import Classifier
from lightning_wgt.models.linear_head import LinearHead

__all__ = ["Classifier", "LinearHead"]

# Checkpoints and configs store a class by this name, which stays when its file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__

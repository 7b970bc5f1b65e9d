"""Plain networks and the `Classifier`. They know nothing of privacy."""

from lightning_wgt.common.linear_head import LinearHead
from lightning_wgt.models.classifier import Classifier

__all__ = ["Classifier", "LinearHead"]

"""Weighted gradient tracking (Xie, Liu and Chai): the rule, its graphs and its transports."""

from lightning_wgt.tracking.decay import LateDecay, PowerDecay
from lightning_wgt.tracking.simulator import Simulator

__all__ = ["LateDecay", "PowerDecay", "Simulator"]

"""What a run publishes."""

from lightning_wgt.evolution.release.release import Release

__all__ = ["Release"]

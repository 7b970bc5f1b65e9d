"""DP-SGD: Poisson sampling, a gradient for each record or patient, clipping, and the noisy step.

`callback.py` and `fit.py` run these inside a Trainer.
"""

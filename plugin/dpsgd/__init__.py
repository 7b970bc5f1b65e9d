"""DP-SGD: Poisson sampling, a gradient for each record or patient, clipping, and the noisy step.

`integration/dpsgd/` runs these inside a Trainer.
"""

"""DP-SGD on an unedited module: Poisson sampling, per-sample gradients, and the checks that make ε true."""

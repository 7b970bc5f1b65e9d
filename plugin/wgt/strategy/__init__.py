"""WGT inside a Trainer: the strategy `"wgt"`, its checkpoints, and taking a fit up again after a restart."""

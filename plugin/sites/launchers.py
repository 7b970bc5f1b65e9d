"""What a launcher such as torchrun or Slurm tells a process before the ranks have joined."""

import os


def launched_as_later_rank() -> bool:
    """Whether a launcher started this process as a rank other than 0."""
    ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return any(rank.isdecimal() and int(rank) for rank in ranks)

import os

import numpy as np
import pytest
import torch
from hypothesis import settings

from lightning_wgt import read_images
from lightning_wgt.data.images import ImageSet

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Tests never fetch Inception's weights from their real host.
os.environ["LIGHTNING_WGT_INCEPTION_URL"] = "file:///nonexistent/inception.pth"


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    torch.manual_seed(0)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def digits() -> ImageSet:
    """5,000 real digits, shuffled."""
    images = read_images("embedded:digits")
    return images.subset(np.random.default_rng(0).permutation(len(images)))

import gc
import os
import random
import secrets
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# torch is imported only in the fixtures, because the process that hands out the tests has no need of it.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"
# By default glibc hands each large tensor's memory back to the system, and page faults take an eighth of the time.
os.environ |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**28))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Tests never fetch Inception's weights from their real host.
os.environ["LIGHTNING_WGT_INCEPTION_URL"] = "file:///nonexistent/inception.pth"


def pytest_collection_finish():
    gc.freeze()  # The collector need not go through all of torch's objects again and again.


def pytest_addoption(parser):
    parser.addoption("--noise-seed", default="0", help="another value gives every test other privacy noise")


@pytest.fixture(autouse=True)
def _repeatable_noise(request, monkeypatch):
    """Privacy noise is keyed by the system, so a test of what it protects would fail now and then by chance."""
    if not request.node.get_closest_marker("system_entropy"):
        keys = random.Random(f"{request.config.getoption('--noise-seed')} {request.node.name}")
        monkeypatch.setattr(secrets, "randbits", keys.getrandbits)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    from support import seed_global_generators

    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    seed_global_generators(0)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def digits():
    """5,000 real digits, shuffled."""
    import numpy as np

    from lightning_wgt import read_images

    images = read_images("embedded:digits")
    return images.subset(np.random.default_rng(0).permutation(len(images)))

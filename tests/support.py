"""Real processes, small data and small modules for the tests."""

import contextlib
import multiprocessing
import os
import pickle
import random
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_wgt.comparison import opacus_arm
from lightning_wgt.data.images import ImageSet, patients_of
from lightning_wgt.peers.identity import create_identity
from lightning_wgt.peers.roster import Roster
from lightning_wgt.peers.sites import Sites, together
from lightning_wgt.processes import end_with_parent

# A fork server imports torch once, where each spawned process would take seconds to.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["lightning_wgt.comparison.launch", "torch._dynamo", "dp_accounting", "pytest"])

_SYSTEM_ENTROPY = secrets.randbits
COMMAND = str(Path(sys.executable).with_name("lightning-wgt"))
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Failure:
    """What a rank raised."""

    def __init__(self, error):
        self.kind = type(error).__name__
        self.message = " ".join([str(error), *getattr(error, "__notes__", [])])
        self.trace = "".join(traceback.format_exception(error))
        self.at = time.time()

    def __repr__(self):
        return self.trace


def free_port():
    """Below the range that the system hands out, where another test's connection could take it before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + secrets.randbelow(10000)))
            return probe.getsockname()[1]


def seed_global_generators(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _as_rank(rank, port, folder, noise_seed, function, args):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    seed_global_generators(rank)
    if noise_seed is not None:
        secrets.randbits = random.Random(noise_seed).getrandbits
    warnings.simplefilter("ignore")
    try:
        result = function(rank, *args)
    except BaseException as error:
        result = Failure(error)
    Path(folder, f"{rank}.partial").write_bytes(pickle.dumps(result))
    Path(folder, f"{rank}.partial").rename(Path(folder, str(rank)))


def on_ranks(ranks, function, *args, may_fail=False, ignore=(), seconds=120):
    """Call `function(rank, *args)` in a process for each rank. Those in `ignore` need not finish."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        # Where this test's noise is repeatable, so is that of its ranks.
        seeds = [None if secrets.randbits is _SYSTEM_ENTROPY else secrets.randbits(64) for _ in range(ranks)]
        processes = [
            PROCESSES.Process(target=_as_rank, args=(rank, port, folder, seed, function, args))
            for rank, seed in enumerate(seeds)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        try:
            for rank, process in enumerate(processes):
                if rank not in ignore:
                    process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in processes:
                process.kill()
                process.join()
        files = [Path(folder, str(rank)) for rank in range(ranks)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else "no result" for file in files]
    if not may_fail:
        for result in results:
            assert not isinstance(result, Failure), result.trace
            assert not (isinstance(result, str) and result == "no result"), "a rank hung or died"
    return results


def _as_site(rank, function, args):
    """A site knows of no launcher, and has a folder of its own. After a kill it is started again."""
    for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    Path(f"site{rank}").mkdir(exist_ok=True)
    os.chdir(f"site{rank}")
    outcome = Path("outcome")
    outcome.unlink(missing_ok=True)
    while not outcome.exists():
        if not (child := os.fork()):
            try:
                end_with_parent()
                secrets.randbits = _SYSTEM_ENTROPY
                result = function(rank, *args)
            except BaseException as error:
                result = Failure(error)
            outcome.write_bytes(pickle.dumps(result))
            os._exit(0)
        os.waitpid(child, 0)
    return pickle.loads(outcome.read_bytes())


def at_sites(count, function, *args, **options):
    return on_ranks(count, _as_site, function, args, **options)


def kill_once(mark="killed"):
    if not Path(mark).exists():
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def roster_of(folder, listens=(True, True, True), colluding=1, names="ABCDEFGH"):
    """Identities on loopback in `folder`/A and so on, and the `Sites` of each."""
    cards = [
        create_identity(Path(folder, name), name, f"127.0.0.1:{free_port()}" if has_address else None)
        for name, has_address in zip(names, listens, strict=False)
    ]
    Roster(cards, colluding).save(Path(folder, "roster.json"))
    patience = timedelta(seconds=45)
    return [Sites(Path(folder, "roster.json"), Path(folder, card.name), timeout=patience) for card in cards]


def in_threads(sites, work):
    """What `work(group)` returns or raises at each site, over real links."""

    def run(site):
        try:
            return together(site, "a test", work)
        except Exception as error:
            return Failure(error)

    with ThreadPoolExecutor(len(sites)) as threads:
        return list(threads.map(run, sites))


def assert_all_refused(results, *words):
    for result in results:
        assert isinstance(result, Failure), result
        assert all(word in result.message for word in words), result.trace


def trainer(**options):
    return L.Trainer(**{**QUIET, "devices": 1, **options})


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()]).double().numpy()


def bars(counts=(40, 40), side=12, channels=1, seed=0):
    """Noisy images with a bright bar whose row gives the class."""
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    pixels = generator.integers(0, 60, (len(labels), channels, side, side), dtype=np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        image[:, 1 + 4 * label : 3 + 4 * label] += 180
    return ImageSet(pixels, labels, [f"class{label}" for label in range(len(counts))])


def bars_for_findings(count, seed=0):
    """Multi-label images, with a bright bar for each of three findings that they have."""
    generator = np.random.default_rng(seed)
    has = generator.random((count, 3)) < 0.35
    pixels = generator.integers(0, 60, (count, 1, 12, 12), dtype=np.uint8)
    for index, label in np.argwhere(has):
        pixels[index, :, 1 + 4 * label : 3 + 4 * label] += 180
    return ImageSet(pixels, has, [f"class{label}" for label in range(3)])


def write_folders(root, images):
    for index in range(len(images)):
        image, label = images[index]
        folder = Path(root, images.classes[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()).save(
            folder / f"{index:04}.png"
        )
    return Path(root)


def points(count=64, seed=0):
    """Four features, and three classes that a linear model can tell apart."""
    features = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, features[:, :3].argmax(dim=1))


def loader(dataset=None, batch_size=8, **options):
    return DataLoader(points() if dataset is None else dataset, batch_size, **options)


class Net(L.LightningModule):
    """A user's own module: it knows nothing of this package."""

    def __init__(self, network=None, optimizer=None):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)) if network is None else network
        self.make_optimizer = optimizer

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return (
            self.make_optimizer(self.parameters()) if self.make_optimizer else torch.optim.SGD(self.parameters(), 0.1)
        )


@torch.no_grad()
def accuracy(module, dataset):
    inputs, labels = next(iter(DataLoader(dataset, len(dataset))))
    return float((module.eval()(inputs).argmax(dim=1) == labels).float().mean())


def assert_noise_level(samples, sigma):
    """Accepts σ, and with a few thousand samples rejects ⅔σ and 1.5σ by a wide margin."""
    samples = np.asarray(samples, dtype=np.float64).flatten()
    assert len(samples) >= 1000
    assert 0.88 < np.sqrt(np.mean(samples**2)) / sigma < 1.12


def weights_of(name, folder):
    """A file of random weights for one of timm's tiny test models, which stands for a pretrained one."""
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(timm.create_model(name).state_dict(), Path(folder, f"{name}.safetensors"))
    return str(Path(folder, f"{name}.safetensors"))


def by_dp_accounting(*tallies):
    """The ε of these Gaussian events, by dp_accounting's own accountant."""
    import dp_accounting

    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-4)
    for event, count in (pair for tally in tallies for pair in tally.items()):
        noise = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        rate = event.sampling_rate
        accountant.compose(noise if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, noise), count)
    return accountant.get_epsilon(1e-5)


def scores(logits, images):
    return images.task.scores(torch.as_tensor(logits), images.labels, images.classes, patients_of(images))


def without_the_check_of_opacus(set_attribute):
    """Opacus takes seconds to find its noise. `compare` has it do so twice, the first time only as a check."""
    set_attribute(opacus_arm, "require_reachable", lambda *_: None)


def first_always(*cases, count=1):
    """The cases of a slow test. `make test` runs the first `count` of them, and `make test-all` all."""
    rest = (
        pytest.param(*(own if isinstance(own, tuple) else [own]), marks=pytest.mark.exhaustive) for own in cases[count:]
    )
    return [*cases[:count], *rest]


def steps_in(ledger):
    return [event for name, event in ledger.entries if name == "step"]


def one_value(source):
    return float(next(source.normal(1.0, 1, torch.device("cpu"))))

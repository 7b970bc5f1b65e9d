"""What only a real GPU can show. `make gpu` runs these, and those of `devices/` on CUDA. Two ranks need two GPUs."""

import os
import signal
from datetime import timedelta

import lightning as L
import numpy as np
import pytest
import torch
from dpsgd.sums import with_notices
from support import Net, accuracy, bars, flat, loader, on_ranks, points, trainer, weights_of

from lightning_wgt import ImageDataModule, WGTStrategy, compare, synthesize
from lightning_wgt.callbacks import DPSGD, Leakage
from lightning_wgt.models import Classifier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fit(rank, accelerator, devices, wire_bits, precision="32-true"):
    torch.manual_seed(0)
    module = Net(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9))
    options = {"accelerator": accelerator, "devices": devices, "precision": precision, "use_distributed_sampler": False}
    trainer(strategy=WGTStrategy(wire_bits=wire_bits), max_epochs=4, **options).fit(module, loader(points(seed=rank)))
    return flat(module)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("wire_bits", "precision", "tolerance"), [(32, "32-true", 1e-4), (8, "32-true", 0.05), (32, "16-mixed", 0.2)]
)
def test_nccl_gives_what_gloo_gives(devices, wire_bits, precision, tolerance):
    if torch.cuda.device_count() < devices:
        pytest.skip("needs two GPUs")
    np.testing.assert_allclose(
        on_ranks(devices, fit, "cuda", devices, wire_bits, precision),
        on_ranks(devices, fit, "cpu", devices, wire_bits),
        atol=tolerance,
    )


def fit_until_a_peer_stops(rank, stop):
    class Stopping(L.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if rank == 1 and trainer.global_step == 3:
                os.kill(os.getpid(), stop)

    strategy, options = WGTStrategy(timeout=timedelta(seconds=30)), {"accelerator": "cuda", "devices": 2}
    trainer(strategy=strategy, max_epochs=20, callbacks=[Stopping()], **options).fit(Net(), loader())


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("stop", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_lost_peer_is_a_peer_error_under_nccl(stop):
    survivor, _ = on_ranks(2, fit_until_a_peer_stops, stop, may_fail=True, ignore=[1])
    assert survivor != "no result", "the rank hung, or NCCL ended its process"
    assert (survivor.kind, "rank 1" in survivor.message) == ("PeerError", True), survivor


def test_dpsgd_in_16_bits_runs_on_many_records_at_once():
    model, private = Classifier(lr=0.01), DPSGD(8.0)
    fitting = trainer(accelerator="cuda", precision="bf16-mixed", max_epochs=5, callbacks=[private])
    _, notices = with_notices(fitting.fit, model, ImageDataModule(bars((300, 300)), 32))
    assert "in a loop" not in notices
    assert accuracy(model, bars(seed=1)) > 0.9


def test_a_release_with_public_networks(tmp_path):
    networks = [f"{name}={weights_of(name, tmp_path)}" for name in ("test_resnet", "test_vit")]
    release = synthesize(bars((300, 300)), 8.0, pretrained=networks, device="cuda")
    means = [release.take((release.labels == label).nonzero()[0]).mean(dim=(0, 1, 3)) for label in (0, 1)]
    assert int(means[0].argmax()) in (1, 2)
    assert int(means[1].argmax()) in (5, 6)


def test_dpsgd_and_leakage():
    model, private, leakage = Classifier(lr=0.01), DPSGD(8.0), Leakage(2, 4)
    trainer(accelerator="cuda", max_epochs=5, callbacks=[private, leakage]).fit(
        model, ImageDataModule(bars((300, 300)), 32)
    )
    assert 7.9 < private.spent <= 8
    assert accuracy(model, bars(seed=1)) > 0.9
    assert leakage.results["inversion"]["scale_free"]["psnr"] < 20


@pytest.mark.slow
def test_a_comparison_of_three_sites_runs_on_the_gpu_by_default(tmp_path):
    quick = {"attack_seconds": 0.1, "fid_features": "none", "trainer": {"max_epochs": 1}}
    found = compare("cnn", bars((100, 100)), epsilon=8.0, out=tmp_path / "out", devices=3, **quick)
    assert found["setup"]["accelerator"] == "cuda"
    assert len(found["runs"]) == 5

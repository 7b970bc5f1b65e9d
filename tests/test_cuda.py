"""The GPU paths. These run only where there is a GPU, and NCCL between ranks only where there are two."""

import numpy as np
import pytest
import torch
from support import Net, accuracy, bars, flat, loader, on_ranks, points, trainer, weights_of

from lightning_wgt import ImageDataModule, Simulator, WGTStrategy, synthesize
from lightning_wgt.callbacks import DPSGD, Leakage
from lightning_wgt.models import Classifier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fit(rank, accelerator, devices, wire_bits, precision="32-true"):
    torch.manual_seed(0)
    module = Net(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9))
    options = {"accelerator": accelerator, "devices": devices, "precision": precision, "use_distributed_sampler": False}
    trainer(strategy=WGTStrategy(wire_bits=wire_bits), max_epochs=4, **options).fit(module, loader(points(seed=rank)))
    return flat(module)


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


@pytest.mark.parametrize("wire_bits", [32, 8])
def test_a_step_never_makes_the_host_wait(wire_bits):
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3)).cuda()
    inputs, labels = (tensor.cuda() for tensor in points().tensors)
    simulator = Simulator(
        network, lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9), 4, wire_bits=wire_bits
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(60):
            simulator.step(
                lambda agent, model: torch.nn.functional.cross_entropy(model(inputs[agent::4]), labels[agent::4])
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert accuracy(simulator.average().cpu(), points()) > 0.8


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

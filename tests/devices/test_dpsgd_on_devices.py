"""DP-SGD on a device gives what it gives on the CPU, keeps its guarantee there, and makes the host wait rarely."""

import itertools
import os
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from devices.targets import (
    CPU,
    WaitsInEachStep,
    count_waits,
    on_each_device,
    on_one_stand_in_and_cuda,
    on_the_cpu,
    weights,
)
from dpsgd.sums import with_notices
from lightning.pytorch.strategies import DDPStrategy
from support import Net, bars, loader, points, roster_of, weights_of
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_wgt import ImageDataModule, UsageError, WGTStrategy
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.clipping import Factored, add_clipped
from lightning_wgt.models import Classifier
from lightning_wgt.models.backbone import Backbone
from lightning_wgt.privacy.secret_seeds import secretly_seeded
from lightning_wgt.randomness import seeded


def deep(layers):
    hidden = [part for _ in range(layers) for part in (nn.Linear(4, 4), nn.LayerNorm(4))]
    network = nn.Sequential(*hidden, nn.Linear(4, 3))
    for layer in network:
        layer.register_buffer("constant", torch.ones(2))
    return Net(network)


def images(batch_size):
    return ImageDataModule(bars((4 * batch_size,) * 2), batch_size, val_fraction=0, test_fraction=0)


def pretrained(tune):
    return Classifier("test_resnet", pretrained=weights_of("test_resnet", "."), tune=tune, optimizer="sgd")


# For each case: its module, its data, its options, and the most waits in a step.
CASES = {
    "the default CNN": lambda: (Classifier(optimizer="sgd"), images(8), {}, 2),
    "one layer with buffers, small batches": lambda: (deep(1), loader(points(64), 8), {}, 3),
    "six layers with buffers, large batches": lambda: (deep(6), loader(points(512), 64), {}, 3),
    "patients": lambda: (deep(1), loader(points(96), 8), {"groups": np.arange(96) ** 2 % 97}, 3),
    "a pretrained head": lambda: (pretrained("head"), images(3), {}, 5),
    "adapters": lambda: (pretrained("adapters"), images(1), {}, 3),
}


def fit_each_case(target):
    found = {}
    warnings.filterwarnings("error", ".*in a loop")
    for name, make in CASES.items():
        torch.manual_seed(0)
        module, data, options, most = make()
        private, counter = DPSGD(8.0, insecure_seed=0, **options), WaitsInEachStep(target)
        target.trainer(max_steps=4, callbacks=[private, counter]).fit(module, data)
        found[name] = weights(module), private.spent, counter.steps[1:], most
    return found


@pytest.mark.slow
@on_each_device
def test_a_fit_gives_the_cpu_s_weights_with_a_fixed_number_of_waits(target):
    for name, (found, spent, steps, most) in target.run(fit_each_case).items():
        expected, expected_spent, *_ = on_the_cpu(fit_each_case)[name]
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, err_msg=name)
        assert spent == expected_spent
        assert all(1 <= len(waits) <= most for waits in steps), (name, steps)


def fit_large_model(target):
    torch.manual_seed(0)
    module = Net(nn.Sequential(nn.Linear(4, 700), nn.Linear(700, 700), nn.Linear(700, 3)))
    threads, start = [], threading.Thread.start
    threading.Thread.start = lambda thread: threads.append(thread.name) or start(thread)
    module.on_before_backward = lambda loss: threads.append("backward")
    target.trainer(max_steps=2, callbacks=[DPSGD(8.0, insecure_seed=0)]).fit(module, loader())
    return weights(module), [name.partition("_")[0] for name in threads]


@pytest.mark.slow
@on_one_stand_in_and_cuda
def test_a_large_model_s_noise_is_drawn_beside_the_step_and_is_the_cpu_s(target):
    (found, threads), (expected, threads_on_the_cpu) = target.run(fit_large_model), on_the_cpu(fit_large_model)
    assert [name for name, _ in itertools.groupby(threads)][-4:] == ["privacy-noise", "backward"] * 2
    assert "privacy-noise" not in threads_on_the_cpu
    np.testing.assert_allclose(found, expected, atol=1e-4)


class Unwrapped(DDPStrategy):
    """Lightning builds DistributedDataParallel on a CUDA stream. DPSGD takes that wrapper off in any case."""

    def configure_ddp(self):
        pass


def fit_on_ranks(target, rank):
    found = []
    for strategy in (WGTStrategy(), DDPStrategy() if target.type in ("cpu", "cuda") else Unwrapped()):
        torch.manual_seed(0)
        module, counter = Classifier(optimizer="sgd"), WaitsInEachStep(target)
        options = {"devices": 2, "max_steps": 4, "callbacks": [DPSGD(8.0, insecure_seed=0), counter]}
        target.trainer(strategy=strategy, **options).fit(module, images(8))
        found.append((weights(module), counter.steps[1:-1]))
    return found


@pytest.mark.slow
@on_one_stand_in_and_cuda
def test_two_ranks_give_the_cpu_s_weights_under_wgt_and_ddp(target):
    for found, expected in zip(target.on_ranks(2, fit_on_ranks), on_the_cpu(fit_on_ranks, ranks=2), strict=True):
        # Under DDP, Lightning itself waits twice in each step, to ask rank 0 for SIGTERM.
        for (own, steps), (of_the_cpu, _), most in zip(found, expected, (2, 4), strict=True):
            np.testing.assert_allclose(own, of_the_cpu, atol=1e-4)
            assert all(1 <= len(waits) <= most for waits in steps), steps


def fit_as_site(target, rank, sites):
    for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):  # A site knows of no launcher.
        del os.environ[name]
    os.chdir(tempfile.mkdtemp(dir="."))
    torch.manual_seed(0)
    module, private = Net(), DPSGD(8.0, insecure_seed=0, pooled=True)
    fitting = target.trainer(strategy=WGTStrategy(sites=sites[rank]), max_steps=3, callbacks=[private])
    fitting.fit(module, loader(points(seed=rank)))
    return weights(module)


@pytest.mark.slow
@on_one_stand_in_and_cuda
def test_sites_with_pooled_noise_get_the_cpu_s_weights(target):
    sites = roster_of(Path.cwd())
    found = target.on_ranks(3, fit_as_site, sites, gpus=1)
    np.testing.assert_allclose(found, CPU.on_ranks(3, fit_as_site, sites), atol=1e-4)


class Measuring(Net):
    def __init__(self, reads_the_loss):
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
        self.accuracy, self.reads_the_loss = MulticlassAccuracy(3), reads_the_loss

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(logits := self(batch[0]), batch[1])
        self.log_dict(
            {"accuracy": self.accuracy(logits, batch[1]), "loss": loss.item() if self.reads_the_loss else loss}
        )
        return loss


def fit_own_module(target):
    found = []
    for reads_the_loss in (False, True):
        torch.manual_seed(0)
        module = Measuring(reads_the_loss)
        fitting = target.trainer(max_steps=2, accumulate_grad_batches=2, callbacks=[DPSGD(8.0, insecure_seed=0)])
        _, notices = with_notices(fitting.fit, module, loader())
        assert ("in a loop" in notices) == reads_the_loss
        found.append([*weights(module), *map(float, fitting.callback_metrics.values())])
    return found


@pytest.mark.slow
@on_one_stand_in_and_cuda
def test_a_step_with_metrics_gives_the_cpu_s_results_mapped_or_in_a_loop(target):
    np.testing.assert_allclose(target.run(fit_own_module), on_the_cpu(fit_own_module), atol=1e-4)


def fit_with_a_hook_that_writes(target):
    module = deep(3)
    module.on_train_batch_end = lambda *_: module.network[4].constant.add_(1e-6)
    with pytest.raises(UsageError, match=r"buffer network\.4\.constant changed"):
        target.trainer(max_steps=2, callbacks=[DPSGD(8.0)]).fit(module, loader())


@on_one_stand_in_and_cuda
def test_a_buffer_that_a_hook_changes_is_still_named(target):
    target.run(fit_with_a_hook_that_writes)


def look_up_features(target):
    backbone = Backbone("test_resnet", weights_of("test_resnet", "."), (1, 12, 12), "head")
    pixels = torch.rand(2, 1, 12, 12)
    expected = backbone(pixels)
    backbone, pixels = backbone.to(target.device), pixels.to(target.device)
    count_waits(target)
    target.waits.clear()
    remembered = backbone(pixels)
    assert len(target.waits) == 1
    assert remembered.cpu().equal(expected)
    backbone.network.conv1[0].weight.data[3, 1, 2, 2] += 1
    assert not backbone(pixels).equal(remembered)


@on_one_stand_in_and_cuda
def test_remembered_features_serve_a_device_with_one_wait_and_follow_its_weights(target):
    target.run(look_up_features)


def longest_clipped_gradient(target):
    """The positions' terms nearly cancel, so rounding in 32 bits is as large as the squared norm that is left."""
    longest, weight = 0.0, torch.empty(64, 2048, device=target.device)
    for closeness in (1e-2, 1e-3, 3e-4, 1e-4, 1e-5):
        for _ in range(20):
            inputs = 1 + torch.rand(1, 1, 2048) + closeness * torch.randn(1, 2, 2048)
            backprops = torch.randn(1, 1, 64) * torch.tensor([[100.0], [-100.0]])
            add_clipped(sums := {}, {weight: Factored(inputs.to(target.device), backprops.to(target.device))}, 0.01)
            longest = max(longest, float(sums[weight].cpu().double().norm()))
    tiny = Factored(torch.full((1, 2, 2048), 1e-24, device=target.device), weight.new_full((1, 2, 64), 1e18))
    add_clipped(sums := {}, {weight: tiny}, 1e-5)
    return longest / 0.01, float(sums[weight].cpu().double().norm()) / 1e-5


@on_each_device
def test_no_clipped_gradient_is_too_long_where_terms_cancel_or_underflow(target):
    cancelling, underflowing = target.run(longest_clipped_gradient)
    assert 0.1 < cancelling <= 1
    assert 0 < underflowing <= 1


def draws(target, key, starts_inside):
    def draw():
        return torch.rand(4, device=target.device).tolist()

    torch.manual_seed(5)
    if not starts_inside:
        torch.zeros(1, device=target.device)
    with secretly_seeded(key):
        inside = draw()
    with seeded(1):
        public = draw()
    after = draw()
    torch.manual_seed(5)
    untouched = draw()
    torch.manual_seed(1)
    assert (after, public) == (untouched, draw())
    assert inside != untouched
    return inside


@on_one_stand_in_and_cuda
def test_the_device_s_generator_follows_the_key_even_if_it_starts_inside(target):
    first = target.run(draws, 2**255, False)
    assert first == target.run(draws, 2**255, True) != target.run(draws, 2**255 + 2**200, True)


class SettingTheDeviceSeed(Net):
    def training_step(self, batch, batch_idx):
        torch.get_device_module(self.device).manual_seed(0)
        return super().training_step([nn.functional.dropout(batch[0]), batch[1]], batch_idx)


def fit_with_own_seed(target):
    with pytest.warns(UserWarning, match="sets its own seed"):
        target.trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(SettingTheDeviceSeed(), loader())


@on_one_stand_in_and_cuda
def test_a_step_that_seeds_the_device_runs_on_each_record_alone(target):
    target.run(fit_with_own_seed)

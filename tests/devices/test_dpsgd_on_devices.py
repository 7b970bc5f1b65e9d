"""DP-SGD on a device gives what it gives on the CPU, keeps its guarantee there, and does not make the host wait."""

import os
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import stand_in
from devices.targets import (
    CPU,
    STAND_IN,
    WITH_FLOAT64,
    WaitsInEachStep,
    count_waits,
    on_each_device,
    on_one_stand_in_and_cuda,
    on_the_cpu,
    weights,
)
from dpsgd.sums import clipped_sum, stepping, with_notices
from lightning.pytorch.strategies import DDPStrategy
from support import Net, bars, loader, points, roster_of, weights_of
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_wgt import ImageDataModule, UsageError, WGTStrategy
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.clipping import Factored, add_clipped
from lightning_wgt.dpsgd.gradients.chunks import Chunks
from lightning_wgt.models import Classifier
from lightning_wgt.models.backbone import Backbone
from lightning_wgt.privacy import chacha
from lightning_wgt.privacy.events import Budget, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource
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


# For each case: its module, its data, its options, and the most waits in a step. Each look-up of features is one.
CASES = {
    "the default CNN": lambda: (Classifier(optimizer="sgd"), images(8), {}, 0),
    "one layer with buffers, small batches": lambda: (deep(1), loader(points(64), 8), {}, 0),
    "six layers with buffers, large batches": lambda: (deep(6), loader(points(512), 64), {}, 0),
    "patients": lambda: (deep(1), loader(points(96), 8), {"groups": np.arange(96) ** 2 % 97}, 0),
    "a pretrained head": lambda: (pretrained("head"), images(3), {}, 3),
    "adapters": lambda: (pretrained("adapters"), images(1), {}, 0),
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
def test_a_fit_gives_the_cpu_s_weights_and_the_host_does_not_wait(target):
    for name, (found, spent, steps, most) in target.run(fit_each_case).items():
        expected, expected_spent, *_ = on_the_cpu(fit_each_case)[name]
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, err_msg=name)
        assert spent == expected_spent
        # Without 64 bits, the noise is added on the host.
        assert all(len(waits) <= most + (not target.float64) for waits in steps), (name, steps)


def noised(target):
    count_waits(target)
    value, found = torch.arange(5000.0).to(target.device), []
    for event in (GaussianEvent(5.0), LaplaceEvent(5.0)):
        mechanism = Mechanism(event, 3.0, Ledger(Budget(10, 1e-5), secure=False), NoiseSource(0))
        mechanism.release("first", value)  # The device's stream is checked once.
        target.waits.clear()
        noisy = mechanism.release("second", value)
        assert (noisy.device, list(target.waits)) == (value.device, [])
        found.append(noisy.cpu().numpy())
    return found, chacha._method_for(value.device).__name__


@pytest.mark.parametrize("target", WITH_FLOAT64, ids=str)
def test_a_device_makes_its_own_noise_without_a_wait_and_it_is_the_cpu_s(target):
    found, method = target.run(noised)
    assert method == ("by_one_kernel" if target.type == "cuda" else "by_tensor_operations")
    np.testing.assert_allclose(found, on_the_cpu(noised)[0], rtol=1e-6, atol=1e-5)


def error_from_one_more_record(target, precision, pads):
    """How far the sum with one more record is from the sum without it plus that record alone, in clipping norms."""
    if not pads:
        Chunks.cut = lambda _, stack, start: (stack.between(start, stack.units), stack.units - start)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = stand_in.state.tf32 = True
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 64)]
    module = Net(nn.Sequential(*layers, nn.ReLU(), nn.Linear(64, 3)))
    records = list(zip(torch.randn(25, 3, 8, 8), torch.randint(3, (25,)), strict=True))
    options = {"planned_for": 25, "trainer": target.trainer, "precision": precision}
    everyone, others, alone = (clipped_sum(module, own, 0.01, **options) for own in (records, records[1:], records[:1]))
    assert 0.95 < alone.norm() / 0.01 <= 1
    return float((everyone - others - alone).norm()) / 0.01


@pytest.mark.slow
@pytest.mark.parametrize("target", WITH_FLOAT64, ids=str)
@pytest.mark.parametrize("bits", [32, 16])
def test_in_tf32_or_bf16_one_more_record_changes_no_other_s_gradient(target, bits):
    # The stand-in has no autocast.
    precision = "32-true" if bits == 32 else "bf16-mixed" if target.type == "cuda" else "bf16-true"
    assert target.run(error_from_one_more_record, precision, True) < 1e-4
    if target.type != "cuda":  # Whether a GPU changes its kernel between these very sizes is not known.
        assert target.run(error_from_one_more_record, precision, False) > 1e-3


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
        # One wait is for the lack of 64 bits. Under DDP, Lightning itself waits twice, to ask rank 0 for SIGTERM.
        for (own, steps), (of_the_cpu, _), most in zip(found, expected, (1, 3), strict=True):
            np.testing.assert_allclose(own, of_the_cpu, atol=1e-4)
            assert all(len(waits) <= most for waits in steps), steps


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
    module, seen = deep(3), []
    module.on_train_batch_end = lambda *_: module.network[4].constant.add_(1e-6)
    module.on_before_optimizer_step = lambda *_: seen.extend(module.network[4].constant.tolist())
    with pytest.raises(UsageError, match=r"buffer network\.4\.constant changed"):
        target.trainer(max_steps=2, callbacks=[DPSGD(8.0)]).fit(module, loader())
    assert set(seen) == {1.0}


def check_buffers_of_a_busy_device(target):
    def step(module, inputs, labels):
        return nn.functional.cross_entropy(module(inputs * module.network[1].constant.repeat(2)), labels)

    def last_sum(change):
        found, noised = [], Mechanism._noised
        torch.manual_seed(0)
        module = stepping(step, deep(1).network)
        module.on_train_batch_end = lambda *_: module.network[1].constant.add_(change)
        refusal = pytest.raises(UsageError, match="changed") if change else nullcontext()
        with pytest.MonkeyPatch.context() as patch, refusal:
            patch.setattr(Mechanism, "_noised", lambda own, value, *_: found.append(value.cpu()) or noised(own, value))
            target.trainer(max_steps=3, callbacks=[DPSGD(8.0, insecure_seed=0, public_size=64)]).fit(module, loader())
        assert len(found) == 3
        return found[-1]

    stand_in.Event.query = lambda _: False
    assert last_sum(5).equal(last_sum(0))


def test_a_changed_buffer_reaches_no_gradient_before_the_device_has_answered_and_is_reported_later():
    STAND_IN.run(check_buffers_of_a_busy_device)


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


def longest_clipped_gradient(target, dtype):
    """The positions' terms nearly cancel, so rounding is as large as the squared norm that is left."""
    longest, weight = 0.0, torch.empty(64, 2048, device=target.device)
    for closeness in (1, 1e-1, 1e-2, 1e-3, 3e-4, 1e-4, 1e-5):
        for _ in range(15):
            inputs = 1 + torch.rand(1, 1, 2048) + closeness * torch.randn(1, 2, 2048)
            backprops = (torch.randn(1, 1, 64) + closeness * torch.randn(1, 2, 64)) * torch.tensor([[100.0], [-100.0]])
            both = Factored(inputs.to(target.device, dtype), backprops.to(target.device, dtype))
            add_clipped(sums := {}, {weight: both}, 0.01)
            longest = max(longest, float(sums[weight].cpu().double().norm()))
    tiny = Factored(weight.new_full((1, 2, 2048), 1e-24).to(dtype), weight.new_full((1, 2, 64), 1e18).to(dtype))
    add_clipped(sums := {}, {weight: tiny}, 1e-5)
    return longest / 0.01, float(sums[weight].cpu().double().norm()) / 1e-5


def longest_in_each_type(target):
    return np.array([longest_clipped_gradient(target, dtype) for dtype in (torch.float32, torch.bfloat16)])


@on_each_device
def test_no_clipped_gradient_is_too_long_where_terms_cancel_or_underflow(target):
    for cancelling, underflowing in target.run(longest_in_each_type):
        assert 0.9 < cancelling <= 1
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

import contextlib
import copy
import json
import math
import os
import signal
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import timm
import torch
import torchvision
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from support import Net, accuracy, assert_noise_level, bars, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

from lightning_wgt import BudgetExceededError, Notice, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.buffers import statistics_held
from lightning_wgt.dpsgd.per_sample import Recording
from lightning_wgt.models.networks import small_cnn


def clipped_sum(network, inputs, labels, bound):
    recording, sums = Recording(network, network.parameters(), len(inputs)), {}
    cross_entropy(network(inputs), labels).backward()
    recording.add_clipped(sums, len(inputs), bound)
    recording.close()
    return torch.cat([sums[parameter].flatten() for parameter in network.parameters()])


def test_the_clipped_sum_is_that_of_opacus():
    network, images, labels = small_cnn((1, 28, 28), 10), torch.rand(70, 1, 28, 28), torch.randint(10, (70,))
    wrapped = GradSampleModule(copy.deepcopy(network))
    optimizer = DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), 1), noise_multiplier=0, max_grad_norm=25.0, expected_batch_size=70
    )
    cross_entropy(wrapped(images), labels).backward()
    optimizer.clip_and_accumulate()
    expected = torch.cat([parameter.summed_grad.flatten() for parameter in wrapped.parameters()])
    assert (clipped_sum(network, images, labels, 25.0) - expected).norm() < 1e-4 * expected.norm()


def odd_layers():
    shared = nn.Linear(6, 6)
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, padding_mode="reflect"),
        nn.PReLU(6),
        nn.Conv2d(6, 6, 3, groups=3),
        nn.InstanceNorm2d(6, affine=True),
        nn.AdaptiveMaxPool2d((1, 6)),
        nn.Flatten(2),
        shared,
        nn.ReLU(inplace=True),
        shared,
        nn.LayerNorm(6, bias=False),
        nn.Flatten(),
        nn.utils.parametrizations.weight_norm(nn.Linear(36, 3)),
    )


NETWORKS = {
    "odd layers": odd_layers,
    "strides and dilation": lambda: nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), (2, 3), (0, 2), (2, 1)),
        nn.Conv2d(4, 3, 2, padding="valid"),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ),
    "channels last": lambda: small_cnn((3, 32, 32), 3).to(memory_format=torch.channels_last),
    "torchvision resnet18": lambda: torchvision.models.resnet18(num_classes=3),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=3, dropout=0),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "timm convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "timm vit": lambda: timm.create_model("test_vit", num_classes=3, img_size=32),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_clipped_sum_equals_one_backward_pass_for_each_record(name):
    network, images, labels = NETWORKS[name](), torch.rand(3, 3, 32, 32), torch.tensor([0, 1, 1])
    with statistics_held(network):
        rows = []
        for image, label in zip(images, labels, strict=True):
            parts = torch.autograd.grad(cross_entropy(network(image[None]), label[None]), list(network.parameters()))
            rows.append(torch.cat([part.flatten() for part in parts]).double())
        bound = float(torch.stack(rows).norm(dim=1).median())
        expected = sum(row * min(1, bound / row.norm()) for row in rows)
        assert (clipped_sum(network, images, labels, bound) - expected).norm() < 1e-3 * expected.norm()


class Scale(nn.Module):
    def __init__(self, function=torch.clone):
        super().__init__()
        self.factor, self.function = nn.Parameter(torch.ones(4)), function

    def forward(self, inputs):
        return self.function(inputs) * self.factor


def test_a_nan_that_cannot_be_kept_to_its_record_stops_the_run():
    with pytest.raises(UsageError, match="inside a Scale"):
        clipped_sum(nn.Sequential(Scale(torch.sqrt), nn.Linear(4, 3)), *points(8).tensors, 1.0)


@pytest.mark.parametrize("first", [nn.Identity, Scale])
def test_a_record_that_is_not_finite_counts_as_zero(first):
    network, (inputs, labels) = nn.Sequential(first(), Net().network), points(8).tensors
    expected = clipped_sum(network, inputs[1:], labels[1:], 0.5)
    inputs[0, 0] = math.nan
    torch.testing.assert_close(clipped_sum(network, inputs, labels, 0.5), expected)


class Watch(Callback):
    def __init__(self):
        self.sizes, self.gradients = [], []

    def on_train_batch_end(self, fitting, module, output, batch, batch_idx):
        self.sizes.append(fitting.train_dataloader.current.size)
        if fitting.global_step > len(self.gradients):
            self.gradients.append(torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).numpy())


def ledger_events(folder="."):
    return [
        json.loads(line)["event"]
        for file in Path(folder).rglob("*.rank0.jsonl")
        for line in file.read_text().splitlines()[1:]
    ]


def independent_epsilon(events):
    (event,) = {(event["sampling_rate"], event["noise_multiplier"]) for event in events}
    step = dp_accounting.PoissonSampledDpEvent(event[0], dp_accounting.GaussianDpEvent(event[1]))
    return (
        dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(step, len(events)).get_epsilon(1e-5)
    )


@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_reference_run_samples_noises_and_accounts_as_planned(accumulate):
    module, watch, private = Net(), Watch(), DPSGD(2.0, max_grad_norm=3.0)
    module.unused = nn.Parameter(torch.zeros(100))
    trainer(max_epochs=4, accumulate_grad_batches=accumulate, callbacks=[private, watch]).fit(
        module, loader(points(512), 32 // accumulate, shuffle=True)
    )
    events = ledger_events()
    assert (len(events), events[0]["sampling_rate"]) == (64, 1 / 16)
    assert events[0]["noise_multiplier"] == pytest.approx(1.371, abs=0.003)
    assert 1.99 < private.spent <= 2
    assert private.spent == pytest.approx(independent_epsilon(events), abs=2e-3)
    assert_noise_level(np.array(watch.gradients)[:, :100], 1.371 * 3.0 / 32)
    logical = np.reshape(watch.sizes, (64, accumulate)).sum(axis=1)
    assert 28 < logical.mean() < 36
    assert 3 < logical.std() < 8
    assert accuracy(module, points(seed=1)) > 0.6


@pytest.mark.parametrize(("reduction", "accumulate"), [("mean", 1), ("sum", 1), ("mean", 4), ("sum", 4)])
def test_unclipped_records_give_the_mean_gradient_whatever_the_loss_was_divided_by(reduction, accumulate):
    module, watch, (inputs, labels) = Net(), Watch(), points().tensors
    expected = torch.cat(
        [
            part.flatten()
            for part in torch.autograd.grad(cross_entropy(module(inputs), labels), list(module.parameters()))
        ]
    )

    class Reduced(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": cross_entropy(self(batch[0]), batch[1], reduction=reduction)}

    callbacks = [DPSGD(1e6, max_grad_norm=10, insecure_seed=0), watch]
    trainer(max_steps=1, accumulate_grad_batches=accumulate, callbacks=callbacks).fit(
        Reduced(module.network), loader(batch_size=64 // accumulate)
    )
    np.testing.assert_allclose(watch.gradients[0], expected, atol=1e-3)


def fit_reference(rank, folder, die_at=None, resume=None, **options):
    class Dying(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if self.trainer.global_step == die_at and isinstance(self.trainer, type(fitting)):
                os.kill(os.getpid(), signal.SIGKILL)

    torch.manual_seed(0)
    private, watch = DPSGD(2.0), Watch()
    callbacks = [private, watch, ModelCheckpoint(folder, "saved", every_n_epochs=2)]
    fitting = trainer(
        **{"max_epochs": 4, **options}, callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder
    )
    fitting.fit(Dying(), loader(points(512), 32), ckpt_path=resume)
    return private.spent, fitting.global_step, watch.gradients


def test_steps_lost_in_a_crash_still_count(tmp_path):
    assert on_ranks(1, fit_reference, tmp_path, 42, may_fail=True) == ["no result"]
    assert len(ledger_events(tmp_path)) == 42
    with pytest.warns(Notice, match="stops training after step 54"):
        spent, steps, _ = fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt", min_epochs=4)
    assert (steps, len(ledger_events(tmp_path))) == (54, 64)
    assert 1.99 < spent <= 2
    assert fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt", max_epochs=9)[:2] == (spent, 54)
    next(tmp_path.rglob("*.jsonl")).unlink()
    with pytest.raises(UsageError, match=r"ledger .* is missing"):
        fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt", max_epochs=9)


@pytest.mark.system_entropy
def test_one_seed_gives_fresh_noise(tmp_path):
    first, second = (fit_reference(0, tmp_path / name, max_steps=1)[2][0] for name in "ab")
    assert np.abs(first - second).mean() > 0.01


def test_a_second_fit_gets_no_second_budget():
    private = DPSGD(2.0)
    trainer(max_epochs=1, callbacks=[private]).fit(Net(), loader())
    with pytest.raises(BudgetExceededError):
        trainer(max_epochs=1, callbacks=[private]).fit(Net(), loader())


def test_empty_batches_are_steps_of_noise_alone():
    class ByName(Net):
        def training_step(self, batch, batch_idx):
            return cross_entropy(self(batch["image"]), batch["label"])

    records = [
        {"image": inputs, "label": int(label), "file": f"{index}.png"}
        for index, (inputs, label) in enumerate(points(20))
    ]
    watch = Watch()
    trainer(max_epochs=4, callbacks=[DPSGD(1.0, insecure_seed=0), watch]).fit(ByName(), loader(records, 1))
    events = ledger_events()
    assert len(events) == 80
    assert_noise_level(
        [g for g, size in zip(watch.gradients, watch.sizes, strict=True) if not size], events[0]["noise_multiplier"]
    )


def test_gradient_clip_val_applies_to_the_noised_gradient():
    watch = Watch()
    trainer(max_steps=3, gradient_clip_val=0.01, callbacks=[DPSGD(1.0), watch]).fit(Net(), loader())
    np.testing.assert_allclose(np.linalg.norm(watch.gradients, axis=1), 0.01, rtol=1e-3)


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.BatchNorm1d(4, affine=False),
        lambda: nn.BatchNorm1d(4).requires_grad_(False),
    ],
)
def test_batch_norm_learns_nothing_from_an_outlier_and_the_model_still_learns(norm):
    class Peeking(Net):
        def on_train_batch_end(self, output, batch, batch_idx):
            self.network.train()(batch[0])

    module, data = Peeking(nn.Sequential(norm(), nn.Linear(4, 3))), points(512)
    data.tensors[0][0] = 1000
    with pytest.warns(Notice, match="BatchNorm"):
        trainer(max_epochs=6, callbacks=[DPSGD(8.0)]).fit(module, loader(data, 32))
    assert module.network[0].running_var.equal(torch.ones(4))
    assert module.network[0].training
    assert accuracy(module, points(seed=1)) > 0.7


def test_resnet18_trains_unedited_and_its_checkpoint_loads(tmp_path):
    module = Net(torchvision.models.resnet18(num_classes=2))
    before, fitting = flat(module), trainer(max_steps=1, callbacks=[DPSGD(3.0)])
    fitting.fit(module, loader(TensorDataset(torch.rand(8, 3, 16, 16), torch.arange(8) % 2), 4))
    fitting.save_checkpoint(tmp_path / "model.ckpt")
    loaded = Net.load_from_checkpoint(tmp_path / "model.ckpt", network=torchvision.models.resnet18(num_classes=2))
    assert np.array_equal(flat(loaded), flat(module))
    assert np.isfinite(flat(loaded)).all()
    assert not np.array_equal(flat(loaded), before)


def test_a_network_whose_input_would_die_out_learns_with_variances_that_owe_nothing_to_the_data():
    def fitted(images):
        torch.manual_seed(0)
        blocks = (layer for _ in range(12) for layer in (nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU()))
        network = nn.Sequential(nn.Flatten(), nn.Linear(144, 32), *blocks, nn.Linear(32, 2))
        module = Net(network, lambda parameters: torch.optim.Adam(parameters, 0.005))
        with pytest.warns(Notice, match="variances from made-up records"):
            trainer(max_epochs=4, callbacks=[DPSGD(8.0, insecure_seed=0)]).fit(
                module, loader(images, 128, collate_fn=padded)
            )
        return module

    def padded(records):
        return default_collate([(nn.functional.pad(x, (0, 12 - x.shape[2])), y) for x, y in records])

    one, other = fitted(bars((500, 500))), fitted([(x[..., :5], y) for x, y in bars((10, 30), seed=1)])
    assert accuracy(one, bars(seed=2)) > 0.9
    assert all(map(torch.equal, one.buffers(), other.buffers()))


def test_a_new_mobilenet_trains_unedited():
    module = Net(torchvision.models.mobilenet_v2(num_classes=2, width_mult=0.25))
    images = torch.rand(8, 3, 16, 16)
    trainer(max_steps=1, callbacks=[DPSGD(3.0)]).fit(module, loader(TensorDataset(images, torch.arange(8) % 2), 4))
    assert module.eval()(images).std(dim=0).min() > 1e-3


def test_the_size_of_a_record_that_is_not_stacked_reaches_no_variance():
    class Padding(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return default_collate([(nn.functional.pad(x, (0, 12 - x.shape[2])), y) for x, y in batch])

    blocks = (layer for _ in range(12) for layer in (nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)))
    module = Padding(nn.Sequential(nn.Flatten(), nn.Linear(144, 8), *blocks))
    records = [(x[..., : 5 + n % 3], y) for n, (x, y) in enumerate(bars())]
    with contextlib.suppress(UsageError):  # With its input dying out, the probe may refuse the network.
        trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(module, loader(records, collate_fn=list))
    assert module.network[-1].running_var.equal(torch.ones(8))

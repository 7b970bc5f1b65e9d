import json
import os
import signal
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
import torchvision
from lightning.pytorch.callbacks import Callback, EMAWeightAveraging, ModelCheckpoint
from support import Net, accuracy, assert_noise_level, bars, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lightning_wgt import BudgetExceededError, Notice, UsageError
from lightning_wgt.callbacks import DPSGD


class Watch(Callback):
    def __init__(self):
        self.sizes, self.gradients = [], []

    def on_train_batch_end(self, fitting, module, output, batch, batch_idx):
        self.sizes.append(
            0
            if fitting.train_dataloader.current.is_empty
            else len(batch["label"] if isinstance(batch, dict) else batch[1])
        )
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


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_reference_run_samples_noises_and_accounts_as_planned(accumulate):
    module, watch, private = Net(), Watch(), DPSGD(2.0, max_grad_norm=3.0, public_size=512)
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
            if self.trainer.global_step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)

    torch.manual_seed(0)
    private, watch = DPSGD(2.0, public_size=512), Watch()
    callbacks = [private, watch, ModelCheckpoint(folder, "saved", every_n_epochs=2)]
    fitting = trainer(
        **{"max_epochs": 4, **options}, callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder
    )
    fitting.fit(Dying(), loader(points(512), 32), ckpt_path=resume)
    return private.spent, fitting.global_step, watch.gradients


@pytest.mark.slow
def test_steps_lost_in_a_crash_still_count(tmp_path):
    assert on_ranks(1, fit_reference, tmp_path, 42, may_fail=True) == ["no result"]
    assert len(ledger_events(tmp_path)) == 42
    ledger = next(tmp_path.rglob("*.jsonl"))
    whole = ledger.read_text()
    for kept in (20, 32, 41):
        ledger.write_text("".join(whole.splitlines(keepends=True)[: 1 + kept]))
        with pytest.raises(UsageError, match=f"has {kept} entries, but 42 were written"):
            fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt")
    ledger.write_text(whole)
    with pytest.warns(Notice, match="stops training after step 54"):
        spent, steps, _ = fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt", min_epochs=4)
    assert (steps, len(ledger_events(tmp_path))) == (54, 64)
    assert 1.99 < spent <= 2
    assert fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt", max_epochs=9)[:2] == (spent, 54)
    next(tmp_path.rglob("*.jsonl")).unlink()
    with pytest.raises(UsageError, match=r"ledger .* is missing"):
        fit_reference(0, tmp_path, resume=tmp_path / "saved.ckpt", max_epochs=9)


@pytest.mark.slow
@pytest.mark.system_entropy
def test_one_seed_gives_fresh_noise(tmp_path):
    first, second = (fit_reference(0, tmp_path / name, max_steps=1)[2][0] for name in "ab")
    assert np.abs(first - second).mean() > 0.01


def test_a_second_fit_gets_no_second_budget():
    private = DPSGD(2.0)
    trainer(max_epochs=1, callbacks=[private]).fit(Net(), loader())
    with pytest.raises(BudgetExceededError):
        trainer(max_epochs=1, callbacks=[private]).fit(Net(), loader())


@pytest.mark.slow
def test_empty_batches_are_steps_of_noise_alone():
    class ByName(Net):
        def training_step(self, batch, batch_idx):
            return cross_entropy(self(batch["image"]), batch["label"])

    records = [
        {"image": inputs, "label": int(label), "file": f"{index}.png"}
        for index, (inputs, label) in enumerate(points(20))
    ]
    watch = Watch()
    private = DPSGD(1.0, insecure_seed=0, public_size=20)
    trainer(max_epochs=4, callbacks=[private, watch]).fit(ByName(), loader(records, 1))
    events = ledger_events()
    assert len(events) == 80
    assert_noise_level(
        [g for g, size in zip(watch.gradients, watch.sizes, strict=True) if not size], events[0]["noise_multiplier"]
    )


@pytest.mark.slow
def test_gradient_clip_val_applies_to_the_noised_gradient():
    watch = Watch()
    trainer(max_steps=3, gradient_clip_val=0.01, callbacks=[DPSGD(1.0), watch]).fit(Net(), loader())
    np.testing.assert_allclose(np.linalg.norm(watch.gradients, axis=1), 0.01, rtol=1e-3)


@pytest.mark.slow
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


@pytest.mark.slow
def test_resnet18_trains_unedited_and_its_checkpoint_loads(tmp_path):
    module = Net(torchvision.models.resnet18(num_classes=2))
    before, fitting = flat(module), trainer(max_steps=1, callbacks=[DPSGD(3.0)])
    fitting.fit(module, loader(TensorDataset(torch.rand(8, 3, 16, 16), torch.arange(8) % 2), 4))
    fitting.save_checkpoint(tmp_path / "model.ckpt")
    loaded = Net.load_from_checkpoint(tmp_path / "model.ckpt", network=torchvision.models.resnet18(num_classes=2))
    assert np.array_equal(flat(loaded), flat(module))
    assert np.isfinite(flat(loaded)).all()
    assert not np.array_equal(flat(loaded), before)


@pytest.mark.slow
def test_a_network_whose_input_would_die_out_learns_with_variances_that_owe_nothing_to_the_data():
    def fitted(images):
        torch.manual_seed(0)
        blocks = (layer for _ in range(12) for layer in (nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU()))
        network = nn.Sequential(nn.Flatten(), nn.Linear(144, 32), *blocks, nn.Linear(32, 2))
        module = Net(network, lambda parameters: torch.optim.Adam(parameters, 0.005))
        with pytest.warns(Notice, match="variances from its first weights"):
            trainer(max_epochs=4, callbacks=[DPSGD(8.0, insecure_seed=0)]).fit(module, loader(images, 128))
        return module

    one, other = fitted(bars((500, 500))), fitted(bars((10, 30), seed=1))
    assert accuracy(one, bars(seed=2)) > 0.9
    assert all(map(torch.equal, one.buffers(), other.buffers()))


def test_a_new_mobilenet_trains_unedited():
    module = Net(torchvision.models.mobilenet_v2(num_classes=2, width_mult=0.25))
    images = torch.rand(8, 3, 16, 16)
    trainer(max_steps=1, callbacks=[DPSGD(3.0)]).fit(module, loader(TensorDataset(images, torch.arange(8) % 2), 4))
    assert module.eval()(images).std(dim=0).min() > 1e-3


def test_weight_averaging_with_pretrained_batch_norm():
    network = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    for _ in range(7):
        network(torch.randn(9, 4))
    nn.init.normal_(network[0].weight)
    mean = network[0].running_mean.clone()
    trainer(max_epochs=3, callbacks=[DPSGD(8.0), EMAWeightAveraging(decay=0.9)]).fit(Net(network), loader())
    torch.testing.assert_close(network[0].running_mean, mean)

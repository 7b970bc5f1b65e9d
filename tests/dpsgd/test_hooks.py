"""Users' hooks around the private step: what they switch on is probed, and the probe does not disturb them."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import CSVLogger
from support import Net, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

from lightning_wgt import UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd import fit
from lightning_wgt.dpsgd.per_sample import Recording

SWITCHES = {
    "flag": (lambda module: vars(module), False, True),
    "NumPy flag": (lambda module: vars(module), np.False_, np.True_),
    "text": (lambda module: vars(module), "none", "mixup"),
    "hyper-parameter": (lambda module: module.hparams, 0.0, 0.2),
    "flag of a helper": (lambda module: vars(module.helper), False, True),
    "flag of a layer": (lambda module: vars(module.network[1]), False, True),
    "function": (lambda module: vars(module), lambda: 0, lambda: 1),
    "list of names": (lambda module: vars(module), ["flip"], ["flip", "mixup"]),
}


class Mixing(Net):
    def __init__(self, is_on):
        super().__init__()
        self.is_on, self.helper, self.mixed_steps = is_on, SimpleNamespace(), []

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        if self.is_on(self):
            self.mixed_steps.append(self.global_step)
            inputs = 0.6 * inputs + 0.4 * inputs.roll(1, 0)
        return cross_entropy(self(inputs), labels)


def assert_refused_at(step, module, *callbacks):
    fitting = trainer(max_epochs=1, callbacks=[DPSGD(8.0), *callbacks])
    with pytest.raises(UsageError, match="mixup"):
        fitting.fit(module, loader())
    assert (fitting.global_step, getattr(module, "mixed_steps", [])) == (step, [])


@pytest.mark.parametrize(("place", "off", "on"), SWITCHES.values(), ids=SWITCHES)
def test_mixup_that_a_later_callback_switches_on_for_one_batch(place, off, on):
    class Switching(Callback):
        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            place(module)["mix"] = on if batch_idx == 3 else off

        def on_train_batch_end(self, fitting, module, *_):
            place(module)["mix"] = off

    module = Mixing(lambda own: place(own)["mix"] == on)
    place(module)["mix"] = off
    assert_refused_at(3, module, Switching())


def test_mixup_that_needs_two_switches_which_were_each_on_before():
    class Switching(Callback):
        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            module.warm, module.network._turn = batch_idx >= 4, batch_idx % 2

    module = Mixing(lambda own: own.warm and own.network._turn)
    module.warm = False
    assert_refused_at(5, module, Switching())


def test_mixup_that_the_module_s_hook_keeps_to_the_middle_of_an_epoch():
    class Midway(Mixing):
        def on_train_batch_start(self, batch, batch_idx):
            self.mix = batch_idx == 30

    fitting, module = trainer(max_epochs=1, callbacks=[DPSGD(8.0)]), Midway(lambda own: own.mix)
    with pytest.raises(UsageError, match="mixup"):
        fitting.fit(module, loader(batch_size=1))
    assert (fitting.global_step, module.mixed_steps) == (30, [])


def test_mixup_in_a_layer_s_hook_that_lasts_one_batch():
    class Manifold(Callback):
        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            if batch_idx == 2:
                module.network[1].register_forward_hook(lambda layer, inputs, output: output + output.roll(1, 0))

    assert_refused_at(2, Net(), Manifold())


def test_a_status_line_and_a_history_do_not_cost_a_probe_at_every_step(monkeypatch):
    class Chatty(Net):
        def on_train_batch_end(self, *_):
            self.status = f"step {self.global_step}"
            self.history[self.status] = 1.0

    probed, rehearse, module = [], fit.rehearse, Chatty()
    monkeypatch.setattr(fit, "rehearse", lambda own, *a, **k: probed.append(own.global_step) or rehearse(own, *a, **k))
    module.history = {}
    trainer(max_epochs=4, callbacks=[DPSGD(8.0)]).fit(module, loader())
    assert [step for step in probed if step > 12] == [16, 24]


def test_a_probe_at_an_epoch_s_last_batch_stays_within_the_epoch_and_logs_nothing():
    class Watching(Callback):
        def on_fit_start(self, fitting, module):
            module.network[1].register_forward_hook(lambda *_: setattr(self, "seen", True))

        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            self.last = batch_idx == 7
            self.log("index", float(batch_idx))

    class Scheduled(Net):
        def training_step(self, batch, batch_idx):
            return torch.linspace(1, 1.01, 8)[batch_idx] * super().training_step(batch, batch_idx)

    logger = CSVLogger("logs")
    trainer(max_epochs=1, callbacks=[DPSGD(8.0), Watching()], logger=logger, log_every_n_steps=1).fit(
        Scheduled(), loader()
    )
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [float(row["index"]) for row in rows if row["index"]] == list(range(8))


def test_a_gradient_hook_with_state_cannot_carry_a_record_into_other_rows():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, inputs):
            return inputs * self.weight

    layer, inputs, memory = Scale(), torch.randn(5, 4), torch.zeros(4)
    layer.weight.register_hook(lambda gradient: gradient + memory.add_(gradient))
    recording = Recording(layer, [layer.weight], 5)
    layer(inputs).sum().backward()
    assert torch.equal(recording.rows(0, 5)[layer.weight], inputs)
    recording.close()
    assert not memory.any()
    layer(inputs).sum().backward()
    assert memory.any()


def test_a_step_may_use_what_the_start_of_an_epoch_sets_up():
    class Collecting(Net):
        def on_train_epoch_start(self):
            self.losses = []
            if self.current_epoch == 1:
                self.trainer.train_dataloader.dataset.augment = False
            augmented.append(self.trainer.train_dataloader.dataset.augment)

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.losses.append(loss.detach())
            return loss

    module, records, augmented = Collecting(), points(), []
    records.augment = True
    trainer(max_epochs=2, callbacks=[DPSGD(8.0)]).fit(module, loader(records))
    assert (len(module.losses), augmented[-2:]) == (8, [True, False])


def test_mixup_in_such_a_step_is_still_refused_at_the_start():
    class Late(Mixing):
        def on_train_start(self):
            self.mix = True

    assert_refused_at(0, Late(lambda own: own.mix))
    assert not list(Path().rglob("*.jsonl"))


def test_a_callback_that_watches_a_layer_acts_on_real_batches_alone():
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "frequency": 99}]

    class Watching(Callback):
        batches, timing = 0, False

        def on_fit_start(self, fitting, module):
            module.network[1].register_forward_hook(lambda layer, inputs, output: self.sizes.append(len(output)))

        def on_train_epoch_start(self, fitting, module):
            self.sizes = []

        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            self.batches += 1
            fitting.lr_scheduler_configs[0].scheduler.step()
            fitting.should_stop = self.batches >= 6
            fitting.save_checkpoint(f"batch{self.batches}.ckpt", weights_only=True)
            assert not self.timing
            self.timing = True

        def on_train_batch_end(self, *_):
            self.timing = False

    watching = Watching()
    fitting = trainer(max_epochs=1, callbacks=[DPSGD(8.0), watching])
    with pytest.warns(UserWarning, match=r"before `optimizer\.step"):
        fitting.fit(Scheduled(), loader())
    scheduler = fitting.lr_scheduler_configs[0].scheduler
    assert (fitting.global_step, len(watching.sizes), scheduler.last_epoch) == (6, 6, 6)
    assert len(list(Path().glob("*.ckpt"))) == 6


def fit_with_a_logger(rank, strategy, folder):
    module = Net(nn.Linear(4, 3, bias=False))
    options = {"strategy": strategy, "devices": 2, "logger": CSVLogger(folder), "default_root_dir": folder}
    trainer(**options, max_steps=2, callbacks=[DPSGD(8.0)]).fit(module, loader())
    return flat(module)


@pytest.mark.parametrize("strategy", ["ddp", "wgt"])
def test_a_rank_whose_logger_writes_nothing_keeps_its_absent_parts_absent(tmp_path, strategy):
    assert np.array_equal(*on_ranks(2, fit_with_a_logger, strategy, tmp_path))


def fit_with_a_switch_on_one_rank(rank, strategy):
    class Syncing(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.mean.update(loss.detach())
            self.log("loss", self.mean.compute() + self.all_gather(loss)[1] + self.trainer.strategy.reduce(loss.data))
            return loss

    class Switching(Callback):
        def on_train_batch_end(self, *_):
            self.is_first = rank == 0

    module, switching = Syncing(), Switching()
    module.mean, switching.is_first = MeanMetric(), False
    trainer(strategy=strategy, devices=2, max_steps=3, callbacks=[DPSGD(8.0), switching]).fit(module, loader())
    return flat(module)


@pytest.mark.parametrize("strategy", ["ddp", "wgt"])
def test_one_rank_probes_alone_although_the_step_holds_collectives(strategy):
    assert np.array_equal(*on_ranks(2, fit_with_a_switch_on_one_rank, strategy))

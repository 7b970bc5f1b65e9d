"""What users rely on in Lightning, under "wgt"."""

import csv
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from support import Net, assert_all_refused, first_always, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_wgt import WGTStrategy
from lightning_wgt.peers.distributed import DistributedGroup

pytestmark = pytest.mark.slow


class Grouped(Net):
    def configure_optimizers(self):
        first, last = self.network[0], self.network[2]
        groups = [
            {"params": first.parameters(), "weight_decay": 0.1},
            {"params": last.parameters(), "lr": 0.02, "momentum": 0.5},
        ]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9, nesterov=True)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), "interval": "step"}]


class PartlyUsed(Net):
    def __init__(self):
        super().__init__(optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.5))
        self.unused = nn.Linear(2, 2)
        self.network[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.network[0].requires_grad_(self.current_epoch > 0)


class Manual(Net):
    def __init__(self, wrapped=True):
        super().__init__()
        self.automatic_optimization, self.wrapped = False, wrapped

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers(use_pl_optimizer=self.wrapped)[: 1 + batch_idx % 2]:
            self.zero_grad()
            self.manual_backward(cross_entropy(self(batch[0]), batch[1]))
            optimizer.step()

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.network[0].parameters(), 0.1),
            torch.optim.Adam(self.network[2].parameters(), 0.01),
        ]


class Reassigning(Net):
    def on_train_batch_end(self, *args):
        self.network[0].weight.data = self.network[0].weight.data.clamp(-0.3, 0.3)


def convolutional():
    network = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 2, padding=1), nn.Conv2d(4, 3, 3), nn.Flatten())
    return Net(network).to(memory_format=torch.channels_last)


FEATURES = {
    "accumulation": (Net, {"accumulate_grad_batches": 3}),
    "clipping": (Net, {"gradient_clip_val": 0.05}),
    "bf16": (Net, {"precision": "bf16-mixed"}),
    "bf16 weights": (Net, {"precision": "bf16-true"}),
    "groups, decay and a scheduler": (Grouped, {}),
    "frozen, thawed and unused": (PartlyUsed, {}),
    "manual": (Manual, {}),
    "manual with raw optimisers": (lambda: Manual(wrapped=False), {}),
    "reassigned parameters": (Reassigning, {}),
    "channels last": (convolutional, {}),
}


def fit_each_feature(rank, ranks, same_data):
    weights = {}
    for name, (make, options) in FEATURES.items():
        torch.manual_seed(0)
        module = make()
        strategy = WGTStrategy(decay=1.0, adam_correction=False) if ranks > 1 else "auto"
        fitting = trainer(strategy=strategy, devices=ranks, max_epochs=2, use_distributed_sampler=False, **options)
        fitting.fit(module, loader(points(seed=0 if same_data else rank)))
        weights[name] = flat(module)
        assert len({parameter.untyped_storage().data_ptr() for parameter in module.parameters()}) == len(
            list(module.parameters())
        )
    return weights


def test_ranks_with_the_same_data_match_one_device_under_every_feature():
    expected = fit_each_feature(0, 1, True)
    for weights in on_ranks(3, fit_each_feature, 3, True):
        for name in FEATURES:
            np.testing.assert_allclose(
                weights[name], expected[name], atol=0.02 if "bf16" in name else 1e-5, err_msg=name
            )


def test_ranks_with_different_data_end_with_one_model_under_every_feature():
    alone = fit_each_feature(0, 1, False)
    first, second = on_ranks(2, fit_each_feature, 2, False)
    for name in FEATURES:
        assert np.array_equal(first[name], second[name]), name
        assert not np.allclose(first[name], alone[name], atol=1e-4), name


def fit_with_an_overflow(rank, factor):
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (factor if (rank, batch_idx) == (1, 2) else 1)

    scaler, module = torch.amp.GradScaler("cpu", init_scale=1024.0), Overflowing()
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer(strategy="wgt", devices=2, max_epochs=4, plugins=[plugin]).fit(module, loader(points(256)))
    return scaler.get_scale(), flat(module)


def test_an_fp16_step_that_one_rank_skips_harms_nobody():
    (first_scale, first), (second_scale, second) = on_ranks(2, fit_with_an_overflow, 1e38)
    assert second_scale < first_scale
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first, on_ranks(2, fit_with_an_overflow, 1)[0][1], atol=0.05)


def fit_with_rank_one_s_branch(rank):
    class Branching(Net):
        def __init__(self):
            super().__init__()
            self.extra = nn.Parameter(torch.ones(()))
            self.history = []

        def training_step(self, batch, batch_idx):
            self.history.append(float(self.extra.detach()))
            return super().training_step(batch, batch_idx) + (self.extra**2 if rank else 0)

    module = Branching()
    trainer(strategy=WGTStrategy(decay=1.0), devices=2, max_epochs=4).fit(module, loader())
    return module.history[-1]


def test_a_parameter_that_one_rank_uses_moves_as_under_all_reduce():
    assert on_ranks(2, fit_with_rank_one_s_branch) == pytest.approx([0.9**15] * 2, abs=0.02)


class Evaluated(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        self.in_validation, self.in_training = [], []

    def on_train_batch_end(self, *args):
        self.in_training.append(np.append(flat(self), self.network[0].running_mean))

    def on_validation_start(self):
        self.in_validation.append(np.append(flat(self), self.network[0].running_mean))

    def validation_step(self, batch, batch_idx):
        self.log("loss", cross_entropy(self(batch[0]), batch[1]), sync_dist=True)
        self.log("own", float(self.current_epoch * self.global_rank - self.current_epoch / 2))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def fit_and_evaluate(rank, folder):
    data = points(seed=rank)
    data.tensors[0].add_(4 * rank)
    module, options = Evaluated(), {"use_distributed_sampler": False, "num_sanity_val_steps": 0, "log_every_n_steps": 4}
    fitting = trainer(
        strategy="wgt",
        devices=3,
        max_epochs=9,
        callbacks=[EarlyStopping("own", patience=2)],
        logger=CSVLogger(folder),
        **options,
    )
    fitting.fit(module, loader(data), loader())
    seen = module.in_training, list(module.in_validation), module.mask
    losses = [
        fitting.validate(module, loader(), verbose=False)[0]["loss"],
        fitting.test(module, loader(), verbose=False)[0]["loss"],
    ]
    return *seen, [*losses, float(cross_entropy(torch.cat(fitting.predict(module, loader())), points().tensors[1]))]


def test_evaluation_buffers_early_stopping_and_logs(tmp_path):
    training, validation, masks, losses = zip(*on_ranks(3, fit_and_evaluate, tmp_path), strict=True)
    training, validation = np.array(training), np.array(validation)
    assert validation.shape[1] == 3
    assert not np.allclose(training[0, 7], training[1, 7])
    for own in validation:
        np.testing.assert_allclose(own, training[:, 7::8].mean(axis=0), atol=1e-6)
    assert np.abs(training[:, -1, -4:] - 4).max() < 1, "each site's running mean follows all sites' data"
    assert all(mask.equal(torch.tensor([0.1, -torch.inf])) for mask in masks)
    np.testing.assert_allclose(losses, losses[0][0], rtol=1e-5)
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        logged = [row for row in csv.DictReader(file) if row["wgt/lambda"]]
    assert len(logged) == 6
    assert all(float(row["wgt/consensus_distance"]) > 0 for row in logged)
    sent = [float(row["wgt/bytes_sent"]) for row in logged]
    assert sent[5] - sent[4] == sent[4] - sent[3] > 4 * 2 * 4 * 23


class SharpnessAware(torch.optim.SGD):
    def step(self, closure):
        self.zero_grad()
        closure()
        super().step()


class Growing(Net):
    def on_train_batch_start(self, *args):
        self.seen = torch.zeros(len(self.seen) + 1)


def fit_what_cannot_work(rank, case):
    options, module = {}, Net()
    if case == "LBFGS":
        module = Net(optimizer=torch.optim.LBFGS)
    elif case == "fused":
        module = Net(optimizer=lambda parameters: torch.optim.Adam(parameters, fused=True))
        options["plugins"] = [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
    elif case == "sync_batchnorm":
        options["sync_batchnorm"] = True
    elif case == "out of step":
        module = Manual()
        module.training_step = lambda batch, batch_idx: Manual.training_step(module, batch, batch_idx + rank)
    elif case == "val_check_interval":
        options["val_check_interval"] = timedelta(seconds=1)
    elif case == "did not return":
        module = Manual()
        module.optimizers = lambda **_: [torch.optim.SGD(module.parameters(), 0.1)]
    elif case == "second gradient":
        module = Net(optimizer=SharpnessAware)
    elif case == "changed its shape":
        module = Growing()
        module.register_buffer("seen", torch.zeros(1))
    elif case == "diverged":
        module = Net(nn.Linear(4, 3), lambda parameters: torch.optim.SGD(parameters, 50, weight_decay=1))
    trainer(strategy="wgt", devices=2, max_epochs=3, **options).fit(module, loader())


@pytest.mark.parametrize(
    "case",
    [
        "LBFGS",
        "fused",
        "sync_batchnorm",
        "out of step",
        "diverged",
        "val_check_interval",
        "did not return",
        "second gradient",
        "changed its shape",
    ],
)
def test_what_cannot_work_is_refused_by_name(case):
    assert_all_refused(on_ranks(2, fit_what_cannot_work, case, may_fail=True), case)


def thaw_on_odd_ranks(rank):
    class Thawing(Net):
        def on_train_batch_start(self, *args):
            self.network[0].requires_grad_(rank % 2 == 1 and self.global_step >= 1)

    module = Thawing()
    module.network[0].requires_grad_(False)
    trainer(strategy=WGTStrategy(timeout=timedelta(seconds=40)), devices=4, max_steps=4).fit(
        module, loader(points(300))
    )


def test_ranks_that_exchange_only_y_at_a_step_notice_that_they_differ():
    assert_all_refused(on_ranks(4, thaw_on_odd_ranks, may_fail=True), "out of step")


def decay_with_three_steps_a_batch(rank, limit):
    seen = []

    class Critic(Manual):
        def training_step(self, batch, batch_idx):
            for _ in range(3):
                super().training_step(batch, 0)

        def on_train_batch_end(self, *args):
            seen.append(float(self.trainer.callback_metrics["wgt/lambda"]))

    trainer(strategy="wgt", devices=2, log_every_n_steps=1, **limit).fit(Critic(), loader())
    return seen


@pytest.mark.parametrize("limit", [{"max_epochs": 5}, {"max_steps": 60}])
def test_the_default_decay_spans_the_run_however_many_steps_a_batch_takes(limit):
    for seen in on_ranks(2, decay_with_three_steps_a_batch, limit):
        assert (seen[:18], seen[19:]) == ([1] * 18, [pytest.approx(0.15)])


def fit_with_hooks_that_change_weights(rank):
    class Resetting(Net):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            self.network[2].weight.data.zero_()

        def on_train_epoch_end(self):
            self.after_validation = [layer.weight.tolist() for layer in self.network[::2]]

    options = {"strategy": "wgt", "devices": 3, "use_distributed_sampler": False, "num_sanity_val_steps": 0}
    reset, averaged = Resetting(), Net()
    reset.register_buffer("counts", torch.tensor([float(rank)]), persistent=False)
    # The ranks differ only after a step that gossips, as the seventh does.
    trainer(max_epochs=1, limit_train_batches=7, **options).fit(reset, loader(points(seed=rank)), loader())
    swa = StochasticWeightAveraging(0.1, 2)
    trainer(max_epochs=4, callbacks=[swa], **options).fit(averaged, loader(points(seed=rank)))
    return *reset.after_validation, float(reset.counts), flat(averaged).tolist()


def test_changes_in_validation_and_unsaved_buffers_stay_and_ranks_agree_on_swa():
    untouched, zeroed, counts, averaged = zip(*on_ranks(3, fit_with_hooks_that_change_weights), strict=True)
    assert untouched[0] != untouched[1]
    assert not np.any(zeroed)
    assert counts == (0, 1, 2)
    assert averaged[0] == averaged[1] == averaged[2]


class OpensOnFirstRead(torch.utils.data.Dataset):
    opened_by = None

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid(), "workers would share one file position"
        return self.records[index]


def fit_with_workers(rank, differ):
    data = loader(OpensOnFirstRead(points(seed=rank * differ)), num_workers=1, multiprocessing_context="fork")
    trainer(strategy="wgt", devices=2, max_epochs=1).fit(Net(), data)
    return data.dataset.opened_by


def test_only_workers_read_a_data_set_that_has_them_and_different_data_is_still_found():
    assert on_ranks(2, fit_with_workers, False) == [None, None]
    assert_all_refused(on_ranks(2, fit_with_workers, True, may_fail=True), "use_distributed_sampler=False")


def broadcast_things(rank):
    shared = []

    class Sharing(Net):
        def on_train_start(self):
            value = {"path": Path("a"), 3: (1.5, None, [torch.ones(2, 0), torch.eye(2).bfloat16()])}
            shared.append(repr(self.trainer.strategy.broadcast(None if rank else value)) == repr(value))
            with pytest.raises(ValueError, match="unpickled"):
                self.trainer.strategy.broadcast(object())

    trainer(strategy="wgt", devices=2, max_steps=1).fit(Sharing(), loader())
    return shared


def test_broadcast_carries_plain_data_and_refuses_objects():
    assert on_ranks(2, broadcast_things) == [[True], [True]]


SCRIPT = """
import sys
if sys.argv[1] == "notebook":
    sys.ps1 = ">>> "
import lightning as L, lightning_wgt as lw
from lightning_wgt.models import Classifier
from support import QUIET, accuracy, bars
model = Classifier()
L.Trainer(strategy="wgt", devices=2, max_epochs=8, **QUIET).fit(model, lw.ImageDataModule(bars(), 8))
sys.stdout.write(f"accuracy {accuracy(model, bars(seed=1))}")  # One write, which the ranks cannot interleave.
"""


@pytest.mark.parametrize(("launch", "lines"), first_always(("script", 2), ("notebook", 1)))
def test_lightning_launches_the_ranks_itself(tmp_path, launch, lines):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "train.py", launch], capture_output=True, text=True, timeout=200)
    assert done.stdout.count("accuracy 1.0") == lines, done.stderr


def fit_in_a_chain(rank, topology):
    DistributedGroup.has_link = lambda group, first, second: abs(first - second) == 1
    trainer(strategy=WGTStrategy(topology), devices=3, max_steps=2).fit(Net(), loader())


def test_a_topology_may_use_only_the_links_that_the_group_has():
    assert on_ranks(3, fit_in_a_chain, [(0, 1), (1, 0), (1, 2), (2, 1)]) == [None] * 3
    assert_all_refused(on_ranks(3, fit_in_a_chain, "ring", may_fail=True), "rank 2 send to rank 0", "have no link")

"""What users' modules do around the loss keeps working, although the step sees one record at a time."""

import copy
import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torchmetrics
from dpsgd.sums import clipped_sum, stepping, with_notices
from lightning import LightningDataModule
from lightning.pytorch.callbacks import Callback
from support import Net, flat, loader, on_ranks, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate, get_worker_info

from lightning_wgt import Notice
from lightning_wgt.callbacks import DPSGD

RECORDS = list(points(20))
Pair = namedtuple("Pair", "inputs label")


@dataclass
class Batch:
    inputs: torch.Tensor
    label: torch.Tensor


def fitted(module, private, records=RECORDS, epochs=2, callbacks=()):
    """With all records in each batch and weights that stay, a plain run sees the same as a private one."""
    module = copy.deepcopy(module)
    module.make_optimizer = lambda parameters: torch.optim.SGD(parameters, 0.0)
    fitting = trainer(max_epochs=epochs, callbacks=[DPSGD(8.0, public_size=len(records))] * private + list(callbacks))
    fitting.fit(module, loader(records, len(records)))
    return module, {name: float(value) for name, value in fitting.callback_metrics.items() if name != "epsilon"}


class Measuring(Net):
    def __init__(self, needs_loop):
        super().__init__()
        task = {"task": "multiclass", "num_classes": 3}
        self.needs_loop, self.accuracy, self.auroc = (
            needs_loop,
            torchmetrics.Accuracy(**task),
            torchmetrics.AUROC(**task),
        )
        self.several = torchmetrics.MetricCollection(
            [torchmetrics.F1Score(**task, average="macro"), torchmetrics.AUROC(**task)]
        )
        self.mean, self.count, self.fresh = torchmetrics.MeanMetric(), torchmetrics.SumMetric(), self.accuracy.clone()

    def training_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        loss = cross_entropy(logits, labels)
        self.log("loss", loss.item() if self.needs_loop else loss, on_epoch=True, batch_size=len(labels))
        self.log("right", (logits.argmax(dim=1) == labels).float().sum(), reduce_fx="sum", on_step=False, on_epoch=True)
        self.log("largest", logits.max(), reduce_fx=torch.max)
        self.log("epoch", float(self.current_epoch))
        self.log("accuracy", self.accuracy(logits, labels))
        self.log_dict(self.several(logits, labels))
        self.auroc.update(logits, labels)
        self.mean(loss)
        self.count.update((labels == 0).sum())
        self.log_dict({"auroc": self.auroc, "mean": self.mean, "count": self.count}, on_step=False, on_epoch=True)
        self.fresh.update(logits, labels)
        self.log("fresh", self.fresh.compute())
        self.fresh.reset()
        return {"loss": loss, "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("from outputs", cross_entropy(outputs["logits"], batch[1]) - outputs["loss"])
        self.log("batch size", float(len(batch[0])))


@pytest.mark.parametrize("needs_loop", [False, True])
def test_logs_metrics_and_outputs_are_those_of_the_whole_batch(needs_loop):
    module = Measuring(needs_loop)
    (_, private), notices = with_notices(fitted, module, True)
    assert private == pytest.approx(fitted(module, False)[1], abs=1e-5)
    assert len(private) == 15
    assert ("in a loop" in notices, "one record at a time" in notices) == (needs_loop, False), notices


class Keeping(Net):
    def on_train_epoch_start(self):
        self.losses, self.outputs, self.right, self.seen = [], [], torch.zeros(()), 0

    def training_step(self, batch, batch_idx):
        self.logits = self(batch[0])
        loss = cross_entropy(self.logits, batch[1])
        self.losses.append(loss)
        self.outputs.append({"logits": self.logits.detach(), "labels": batch[1]})
        self.right += (self.logits.argmax(dim=1) == batch[1]).sum()
        self.seen += len(batch[1])
        return loss

    def on_train_epoch_end(self):
        logits, labels = (torch.cat([output[name] for output in self.outputs]) for name in ("logits", "labels"))
        self.log_dict({"loss": torch.stack(self.losses).mean(), "again": cross_entropy(logits, labels)})
        self.log_dict({"accuracy": self.right / self.seen, "seen": float(self.seen)})


def test_kept_tensors_give_the_epoch_s_figures_and_print_and_save_as_plain_ones(tmp_path):
    module = Keeping()
    kept, private = fitted(module, True)
    assert private == pytest.approx(fitted(module, False)[1], abs=1e-5)
    torch.save(kept.outputs, tmp_path / "kept.pt")
    assert torch.load(tmp_path / "kept.pt", weights_only=True)[0]["logits"].shape == (1, 3)
    assert f"{kept.right:.1f}" == f"{private['accuracy'] * 20:.1f}"
    assert type(pickle.loads(pickle.dumps(kept.right))) is torch.Tensor


def test_a_tensor_that_is_kept_outside_the_module_and_only_late():
    def step(module, inputs, labels):
        loss = cross_entropy(module(inputs), labels)
        kept.extend([loss.detach()] * (module.current_epoch == 1))
        return loss

    kept, module = [], stepping(step)
    fitted(module, True)
    inputs, labels = default_collate(RECORDS)
    assert float(torch.stack(kept).mean()) == pytest.approx(cross_entropy(module(inputs), labels).item(), abs=1e-6)


def test_constants_that_the_step_caches_are_not_taken_for_records():
    def step(module, inputs, labels):
        if not hasattr(module, "ones"):
            module.ones, module.twos = inputs.new_ones(4), torch.full((4,), 2).type_as(inputs)
        return cross_entropy(module(inputs * module.ones * module.twos.to(inputs) / 2), labels)

    module = stepping(step)
    torch.testing.assert_close(
        clipped_sum(module, RECORDS, 0.1, step=2), clipped_sum(Net(module.network), RECORDS, 0.1)
    )


def test_a_metric_may_be_part_of_the_loss():
    module = stepping(lambda m, x, y: m.error(m(x), x[:, :3]))
    module.error = torchmetrics.MeanSquaredError()
    expected = clipped_sum(stepping(lambda m, x, y: (m(x) - x[:, :3]).square().mean(), module.network), RECORDS, 0.1)
    torch.testing.assert_close(clipped_sum(module, RECORDS, 0.1), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("record", "collate", "unpack", "loops"),
    [
        (lambda x, y: {"x": x, "y": int(y), "file": f"{y}.png"}, None, lambda b: (b["x"], b["y"]), False),
        (lambda x, y: (x, f"{y}.png"), None, lambda b: (b[0], torch.tensor([int(name[0]) for name in b[1]])), True),
        (Pair, None, lambda b: (b.inputs, b.label), False),
        (Pair, lambda some: Batch(*default_collate(some)), lambda b: (b.inputs, b.label), False),
        (Pair, list, lambda b: default_collate(b), False),
        (lambda x, y: (x.numpy(), y), list, lambda b: default_collate(b), True),
    ],
)
def test_forms_of_a_batch(record, collate, unpack, loops):
    module = Net()
    expected = clipped_sum(module, RECORDS, 0.1)
    own = stepping(None, module.network, training_step=lambda self, batch: Net.training_step(self, unpack(batch), 0))
    found, notices = with_notices(clipped_sum, own, [record(*pair) for pair in RECORDS], 0.1, collate=collate)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert ("in a loop" in notices) == loops, notices


def test_batch_hooks_run_on_each_record_and_callbacks_see_their_result_for_the_whole_batch():
    class Converting(LightningDataModule):
        def train_dataloader(self):
            return loader([{"x": x, "y": y, "file": f"{n}.png"} for n, (x, y) in enumerate(RECORDS)], 20)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            sizes.add(len(batch["x"]))
            return 2 * batch["x"], batch["y"], batch["file"]

    class Watching(Callback):
        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            seen.append(batch)

    sizes, seen = set(), []
    trainer(max_steps=1, callbacks=[DPSGD(8.0, public_size=20), Watching()]).fit(Net(), Converting())
    ((inputs, _, files),) = seen
    assert (sizes, list(files)) == ({1}, [f"{n}.png" for n in range(20)])
    assert torch.equal(inputs, 2 * default_collate(RECORDS)[0])


def test_a_batch_hook_may_hand_a_record_s_own_statistic_to_the_step():
    def centre(self, batch, dataloader_idx):
        self.mean = batch[0].mean()
        return batch

    module = stepping(lambda m, x, y: cross_entropy(m(x - m.mean), y), on_after_batch_transfer=centre)
    expected = clipped_sum(Net(module.network), [(x - x.mean(), y) for x, y in RECORDS], 0.1)
    torch.testing.assert_close(clipped_sum(module, RECORDS, 0.1), expected, atol=1e-6, rtol=0)


def contrastive(module, inputs, labels):
    logits = module(inputs)
    return cross_entropy(logits, labels) + (logits @ logits.T).mean()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda m, x, y: cross_entropy(m(x), y, weight=torch.tensor([1.0, 1, 5])), "class weights cancel"),
        (lambda m, x, y: cross_entropy(m(x + x[torch.randperm(len(x))]), y), "mixup"),
        (lambda m, x, y: cross_entropy(m(x + x[np.random.permutation(len(x)), :]), y), "mixup"),
        (lambda m, x, y: cross_entropy(m(x + x.roll(1, 0)), y), "mixup"),
        (lambda m, x, y: cross_entropy(m(x + x.flip(0)), y), "mixup"),
        (contrastive, "contrastive"),
        (lambda m, x, y: cross_entropy(m(x.flip(1)), y, weight=torch.ones(3), reduction="none").mean(), None),
        (lambda m, x, y: -m(x).log_softmax(1)[torch.arange(len(y)), y].mean(), None),
    ],
)
def test_a_notice_names_what_loses_its_meaning_on_one_record(step, words):
    notices = with_notices(clipped_sum, stepping(step), RECORDS, 0.1)[1]
    assert words in notices if words else "one record at a time" not in notices


def test_what_a_step_writes_to_a_buffer_is_thrown_away():
    def step(module, inputs, labels):
        module.seen += inputs.sum()
        module.last = inputs[0]
        return cross_entropy(module(inputs), labels)

    module = stepping(step)
    for name in ("seen", "last"):
        module.register_buffer(name, torch.zeros(()))
    with pytest.warns(Notice, match="throws that away"):
        module = fitted(module, True)[0]
    assert [(type(buffer), buffer.tolist()) for buffer in module.buffers()] == [(torch.Tensor, 0)] * 2


def test_a_gradient_hook_gets_a_notice_and_is_kept():
    module = Net()
    module.network[0].weight.register_hook(torch.zeros_like)
    with pytest.warns(Notice, match=r"gradient hook on network\.0\.weight"):
        trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(module, loader())
    module.zero_grad()
    module(torch.ones(1, 4)).sum().backward()
    assert not module.network[0].weight.grad.any()


def test_no_hook_finds_a_raw_gradient():
    class Looking(Callback):
        def on_before_backward(self, fitting, module, *_):
            found.append(any(p.grad is not None and bool(p.grad.any()) for p in module.parameters()))

        on_after_backward = on_before_optimizer_step = on_before_zero_grad = on_before_backward

    found, module = [], stepping(lambda m, x, y: cross_entropy(m(x * m.scale), y) * float(x.max()))
    module.scale = nn.Parameter(torch.ones(()))
    module.make_optimizer = lambda _: torch.optim.SGD(module.network.parameters(), 0.1)
    trainer(max_steps=2, callbacks=[Looking(), DPSGD(8.0)]).fit(module, loader())
    assert found == [False] * 8


def open_in_the_worker(worker):
    get_worker_info().dataset.opened = torch.ones(4)


class OpenedByWorkers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.opened, 0


@pytest.mark.slow
def test_a_worker_finds_the_user_s_own_data_set():
    private, options = DPSGD(8.0), {"num_workers": 1, "persistent_workers": True, "worker_init_fn": open_in_the_worker}
    trainer(max_epochs=2, callbacks=[private]).fit(Net(), loader(OpenedByWorkers(), 2, **options))
    assert private.spent > 7.9


def fit_with_collectives_in_the_step(rank, strategy):
    def step(module, inputs, labels):
        loss = cross_entropy(module(inputs), labels)
        module.mean.update(loss.detach())
        module.log("loss", loss, sync_dist=True)
        module.log("others", module.mean.compute() + module.all_gather(loss)[1] + module.trainer.strategy.reduce(loss))
        return loss

    module = stepping(step)
    module.mean = torchmetrics.MeanMetric()
    trainer(strategy=strategy, devices=2, max_steps=12, callbacks=[DPSGD(8.0)]).fit(module, loader(batch_size=1))
    return flat(module)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "wgt"])
def test_ranks_with_batches_of_different_sizes_do_not_wait_for_each_other(strategy):
    assert np.array_equal(*on_ranks(2, fit_with_collectives_in_the_step, strategy))

"""Set-ups under which the reported ε would be false."""

import argparse
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from dpsgd.sums import stepping
from lightning.pytorch.callbacks import Callback, GradientAccumulationScheduler, LearningRateFinder
from support import Net, bars, loader, points, trainer, write_folders
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from lightning_wgt import Notice, UsageError
from lightning_wgt.callbacks import DPSGD


def refused(module, message, train=None, callbacks=(), **options):
    with pytest.raises(UsageError, match=message):
        trainer(**{"max_epochs": 1, **options}, callbacks=[*callbacks, DPSGD(8.0)]).fit(module, train or loader())
    assert all(len(file.read_text().splitlines()) == 1 for file in Path().rglob("*.jsonl")), "budget was spent"


def memory_bank(module, inputs, labels):
    logits = module(inputs)
    module.bank.append(logits.detach())
    return cross_entropy(logits - torch.cat(module.bank).mean(dim=0), labels)


def preallocated_bank(module, inputs, labels):
    module.table[labels] = inputs
    return cross_entropy(module(inputs - module.table.mean(dim=0)), labels)


def running_mean(module, inputs, labels):
    module.table[0].lerp_(inputs.mean(dim=0), 0.1)
    return cross_entropy(module(inputs - module.table[0]), labels)


def running_number(module, inputs, labels):
    loss = cross_entropy(module(inputs), labels)
    module.number = 0.9 * module.number + 0.1 * loss.item()
    return loss / module.number


def own_count(module, inputs, labels):
    module.number += 1
    return cross_entropy(module(inputs), labels) * min(module.number / 100, 1)


def running_array(module, inputs, labels):
    module.array += inputs.numpy().mean(axis=0)
    return cross_entropy(module(inputs - torch.tensor(module.array).float()), labels)


@pytest.mark.parametrize(
    "step", [memory_bank, preallocated_bank, running_mean, running_number, own_count, running_array]
)
def test_a_value_that_one_call_carries_to_the_next(step):
    module = stepping(step)
    module.bank, module.table, module.number, module.array = [], torch.zeros(3, 4), 1.0, np.zeros(4)
    refused(module, "comes from other records")


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng, lambda own: own.random()),
        (torch.Generator, lambda own: float(torch.rand((), generator=own))),
        (random.Random, lambda own: own.random()),
    ],
)
def test_a_generator_of_its_own_does_not_hide_a_carried_value(generator, draw):
    def step(module, inputs, labels):
        loss = cross_entropy(module(inputs * (1 + draw(module.own))), labels)
        module.mean = 0.9 * module.mean + 0.1 * loss.item()
        return loss / module.mean

    module = stepping(step)
    module.own, module.mean = generator(), 1.0
    refused(module, "comes from other records")


def test_a_value_that_is_carried_on_a_parameter():
    def step(module, inputs, labels):
        loss, weight = cross_entropy(module(inputs), labels), next(module.parameters())
        module.last, weight.scale = loss.item(), 0.9 * weight.scale + 0.1 * loss.item()
        return loss / weight.scale

    module = stepping(step)
    next(module.parameters()).scale = 1.0
    refused(module, "comes from other records")


def test_class_weights_that_a_hook_takes_from_the_whole_batch():
    def weigh(self, batch, batch_idx):
        self.weights = 1 / batch[1].bincount(minlength=3)

    step = stepping(
        lambda m, x, y: (m.weights[y] * cross_entropy(m(x), y, reduction="none")).mean(), on_train_batch_start=weigh
    )
    refused(step, "statistic of the whole batch")


@pytest.mark.slow
def test_a_value_that_reaches_the_step_by_way_of_the_epoch_s_end_stops_the_run_before_it_is_used():
    def step(module, inputs, labels):
        module.bank.append(inputs)
        return cross_entropy(module(inputs - module.centre), labels)

    module = stepping(step, on_train_epoch_end=lambda self: setattr(self, "centre", torch.cat(self.bank).mean(dim=0)))
    module.bank, module.centre, fitting = [], 0, trainer(max_epochs=2, callbacks=[DPSGD(8.0, public_size=64)])
    with pytest.raises(UsageError, match="comes from other records"):
        fitting.fit(module, loader())
    assert fitting.global_step == 8


def test_a_step_that_needs_several_records_or_sends_its_own_messages():
    refused(stepping(lambda m, x, y: cross_entropy(m(x.view(8, 4)), y)), "batch of one record")
    refused(stepping(lambda m, x, y: torch.distributed.all_reduce(x)), "torch.distributed.all_reduce")


def test_a_callback_that_changes_the_batch_is_refused_at_the_start_and_has_no_effect_later():
    class Spoiling(Callback):
        def __init__(self, first_step):
            self.first_step = first_step

        def on_train_batch_start(self, fitting, module, batch, batch_idx):
            if batch_idx >= self.first_step:
                batch[0].fill_(torch.nan)

    refused(Net(), "changed the batch", callbacks=[Spoiling(0)])
    module = stepping(lambda m, x, y: seen.append(bool(x.isnan().any())) or cross_entropy(m(x), y))
    seen = []
    with pytest.warns(Notice, match="changed the batch"):
        trainer(max_steps=3, callbacks=[DPSGD(8.0), Spoiling(1)]).fit(module, loader())
    assert set(seen) == {False}


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_a_hook_writes_to(persistent):
    module = stepping(lambda m, x, y: cross_entropy(m(x), y), on_after_backward=lambda self: self.seen.add_(1))
    module.register_buffer("seen", torch.zeros(()), persistent)
    refused(module, "seen changed")


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(points())


POINTS = points()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (loader(sampler=data.WeightedRandomSampler([1.0] * 64, 64)), "WeightedRandomSampler"),
        (data.DataLoader(POINTS, batch_sampler=[[0, 1], [2, 3]]), "batch sampler"),
        (loader(data.Subset(POINTS, [0, 0, 1, 2])), "more than once"),
        (loader(data.ConcatDataset([POINTS, data.Subset(POINTS, [5])])), "more than once"),
        (loader(sampler=data.SubsetRandomSampler([1, 1, 2])), "more than once"),
        (loader(POINTS + data.TensorDataset(*(tensor[3:5] for tensor in POINTS.tensors))), "more than once"),
        ([loader(), loader()], "one DataLoader"),
    ],
)
def test_a_loader_that_poisson_sampling_cannot_replace(train, message):
    refused(Net(), message, train)


def test_an_iterable_dataset():
    with pytest.raises(UsageError, match="IterableDataset"):
        trainer(max_steps=2, callbacks=[DPSGD(1.0)]).fit(Net(), loader(Stream()))


def test_trainer_settings():
    manual = Net()
    manual.automatic_optimization = False
    refused(manual, "automatic optimisation")
    refused(Net(optimizer=torch.optim.LBFGS), "LBFGS")
    refused(Net(), "length of the run", max_epochs=-1)
    refused(Net(), "GradientAccumulationScheduler", callbacks=[GradientAccumulationScheduler({0: 2})])
    refused(Net(), "LearningRateFinder", callbacks=[type("Mine", (LearningRateFinder,), {})()])


def test_the_optimiser_never_sees_the_raw_loss():
    seen = []

    class Curious(torch.optim.SGD):
        def step(self, closure):
            seen.append(closure())
            super().step()

    trainer(max_steps=2, callbacks=[DPSGD(8.0)]).fit(
        Net(optimizer=lambda parameters: Curious(parameters, 0.1)), loader()
    )
    assert seen == [None, None]


def convolutional(classes):
    return nn.Sequential(nn.Conv2d(1, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_one_folder_under_two_transforms(tmp_path):
    root = write_folders(tmp_path / "scans", bars())
    refused(
        Net(convolutional(2)), "more than once", loader(ImageFolder(root, ToTensor()) + ImageFolder(root, ToTensor()))
    )


def test_compiled_and_lazy_modules():
    refused(torch.compile(Net(), backend="eager"), "torch.compile")
    refused(Net(nn.LazyLinear(3)), "lazy")


def test_a_count_of_calls_in_another_object_and_a_scheduler_that_the_step_advances():
    calls = argparse.Namespace(count=0)

    def counting(module, inputs, labels):
        module.calls.count += 1
        return cross_entropy(module(inputs), labels) * module.calls.count

    def scheduling(module, inputs, labels):
        module.scheduler.step()
        return cross_entropy(module(inputs), labels)

    def configure(self):
        self.scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(self.parameters(), 0.1), 1000)
        return self.scheduler.optimizer

    module = stepping(counting)
    module.calls = calls
    refused(module, "count of its own calls")
    refused(stepping(scheduling, configure_optimizers=configure), "scheduler")


def test_a_buffer_that_a_hook_fills_for_the_first_time():
    module = stepping(
        lambda m, x, y: cross_entropy(m(x), y), on_train_batch_start=lambda self, b, _: setattr(self, "example", b[0])
    )
    module.register_buffer("example", None)
    refused(module, "buffer example changed")


def test_a_collective_in_a_batch_hook_is_refused_before_it_runs():
    hooks = {
        "on_after_batch_transfer": lambda self, batch, _: torch.distributed.all_reduce(batch[0]) or batch,
        "on_train_batch_end": lambda *_: None,
    }
    refused(stepping(lambda m, x, y: cross_entropy(m(x), y), **hooks), "torch.distributed.all_reduce")

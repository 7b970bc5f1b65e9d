"""A user's transforms and module meet made-up images before a release is paid for."""

from pathlib import Path

import pytest
import torch
from support import Net, bars, flat, trainer
from torch import nn
from torchvision.transforms import ToTensor

from lightning_wgt import Cohort, PEDataModule, UsageError

QUICK = {"votes": "counts", "rounds": 1, "method": {"images": 20}}


def network(channels=1, classes=2):
    return nn.Sequential(nn.Conv2d(channels, 2, 12), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, classes))


class Validating(Net):
    def validation_step(self, batch, batch_idx):
        self(batch[0])


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (lambda: Net(network(channels=3)), {}, "to have 3 channels"),
        (lambda: Net(network(classes=1)), {}, "out of bounds"),
        (lambda: Net(network()), {"train_transform": ToTensor()}, "need no ToTensor"),
        (lambda: Net(network()), {"eval_transform": ToTensor()}, "need no ToTensor"),
        (lambda: Net(network()), {"as_item": lambda image, label: {"image": image}}, "KeyError"),
        (lambda: Validating(network()), {"eval_transform": lambda image: image[:, :5]}, "Kernel size"),
    ],
)
def test_a_mistake_costs_nothing(module, options, words):
    cohort = Cohort.create("cohort", 8)
    with pytest.raises(UsageError, match=words):
        trainer(max_epochs=1).fit(module(), PEDataModule(bars(), 8, cohort=cohort, **QUICK, **options))
    assert (cohort.spent, list(Path().rglob("*.jsonl"))) == (0, [])


def test_the_trial_leaves_no_trace_in_the_module_or_in_its_random_numbers():
    def fitted():
        torch.manual_seed(0)
        module = Validating(network())
        trainer(max_epochs=1).fit(module, PEDataModule(bars(), 8, cache_dir="cache", **QUICK))
        return flat(module).tolist(), module.network[1].running_mean.tolist()

    assert fitted() == fitted(), "only the first makes a release, and so has a trial"


def test_a_module_that_needs_its_real_trainer_is_not_refused():
    class Needy(Net):
        def training_step(self, batch, batch_idx):
            Path(self.logger.log_dir, f"{self.current_epoch / (self.trainer.max_epochs - 1)}.png")
            assert self.trainer.checkpoint_callback.dirpath
            return super().training_step(batch, batch_idx)

    fitting = trainer(max_steps=1, max_epochs=2, enable_checkpointing=True, logger=True)
    fitting.fit(Needy(network()), PEDataModule(bars(), 8, **QUICK))
    assert fitting.global_step == 1

"""The attacks are bounded by work, so the machine's speed has no say in their results."""

import time

import pytest
import torch
from support import bars, trainer
from torch import nn

from lightning_wgt import ImageDataModule
from lightning_wgt.audit.work import Work
from lightning_wgt.callbacks import Leakage
from lightning_wgt.models import Classifier


class Busy(Classifier):
    pause = 0.0

    def forward(self, images):
        time.sleep(self.pause)
        return super().forward(images)


def audited(seconds, pause=0.0):
    torch.manual_seed(0)
    module, leakage = Busy("lenet"), Leakage(1, seconds, max_images=1, reference_models=2)
    module.pause = pause
    trainer(max_steps=2, callbacks=[leakage]).fit(module, ImageDataModule(bars(), 4))
    return leakage.results


def test_a_slow_machine_gives_the_same_results_and_more_work_gives_others():
    idle = audited(0.2)
    assert idle["membership"]["likelihood_ratio"] is not None
    assert audited(0.2, pause=0.005) == idle
    assert audited(0.4)["inversion"]["scale_free"] != idle["inversion"]["scale_free"]


def test_work_grows_with_the_arithmetic_and_with_each_repeat():
    def cost(side, repeats):
        work, matrix = Work(1.0, nn.Identity()), torch.ones(side, side)
        for _ in range(repeats):
            with work.doing("product"):
                matrix @ matrix
        return work.used

    assert cost(512, 3) == pytest.approx(3 * cost(512, 1))
    assert 6 < cost(1024, 1) / cost(512, 1) < 8

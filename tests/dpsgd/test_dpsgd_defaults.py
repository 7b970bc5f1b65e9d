"""Ordinary uses of Lightning under `DPSGD`, each of which must train rightly or say what is wrong."""

import pytest
import torch
from support import Net, bars, loader, on_ranks, points, trainer
from torch.utils.data import RandomSampler
from torchmetrics import SumMetric

from lightning_wgt import ImageDataModule, Notice, PEDataModule, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.models import Classifier


class Validating(Net):
    def validation_step(self, batch, batch_idx):
        pass


def statement_after(module, data):
    private = DPSGD(1.0)
    trainer(max_steps=1, callbacks=[private]).fit(module, data)
    return private.statement


@pytest.mark.slow
def test_the_statement_names_earlier_training():
    assert "earlier training" not in statement_after(Net(), loader())
    trainer(max_epochs=1).fit(module := Validating(), loader(), loader())
    with pytest.warns(Notice, match="trained before"):
        assert "not cover the earlier training" in statement_after(module, loader())
    (first := trainer(max_steps=1)).fit(Classifier(), data := ImageDataModule(bars()))
    first.save_checkpoint("plain.ckpt")
    assert "not cover the earlier training" in statement_after(Classifier.load_from_checkpoint("plain.ckpt"), data)


def test_the_model_summary_passes_its_example_through_the_batch_hooks():
    class Widening(Net):
        def on_before_batch_transfer(self, batch, index):
            return batch.repeat(1, 2) if torch.is_tensor(batch) else (batch[0][:, :2].repeat(1, 2), batch[1])

    module, fitting = Widening(), trainer(max_steps=2, enable_model_summary=True, callbacks=[DPSGD(8.0)])
    module.example_input_array = torch.zeros(1, 2)
    fitting.fit(module, loader())
    assert fitting.global_step == 2


@pytest.mark.slow
@pytest.mark.parametrize("three_phase", [False, True])
def test_a_cycle_that_was_sized_by_the_loader_follows_the_plan(three_phase):
    def rates(total_steps):
        class Cycling(Net):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps, three_phase=three_phase)
                return [optimizer], [{"scheduler": cycle, "interval": "step"}]

            def on_before_optimizer_step(self, optimizer):
                seen.append(optimizer.param_groups[0]["lr"])

        seen = []
        trainer(max_epochs=1, callbacks=[DPSGD(8.0, public_size=96)]).fit(Cycling(), loader())
        return seen

    assert rates(len(loader())) == rates(12) == rates(17)


def test_a_sampler_that_shortens_the_epoch_is_refused():
    private = DPSGD(1.0)
    with pytest.raises(UsageError, match="limit_train_batches"):
        trainer(max_epochs=1, callbacks=[private]).fit(Net(), loader(sampler=RandomSampler(points(), num_samples=8)))
    assert private.spent == 0


class WithItsOwnSync(SumMetric):
    """As torchmetrics' MeanAveragePrecision has for masks."""

    def _sync_dist(self, *args, **kwargs):
        torch.distributed.all_reduce(self.sum_value)


class Measuring(Net):
    def __init__(self, rank, network=None):
        super().__init__(network)
        self.metric, self.own = WithItsOwnSync(), float(rank + 1)

    def validation_step(self, batch, batch_idx):
        self.metric.reset()
        self.metric.update(self.own)
        self.found = float(self.metric.compute())
        self.log("logged", self.own, sync_dist=True)

    test_step = validation_step


def measured(rank, synthetic):
    options = {"strategy": "wgt", "devices": 2, "max_epochs": 1}
    if synthetic:
        module, fitting = Measuring(rank), trainer(**options)
        quick = {"votes": "counts", "rounds": 1, "method": {"images": 8}, "cache_dir": "cache"}
        fitting.test(module, PEDataModule(bars(seed=rank), 1.0, sites=True, **quick))
    else:
        module, fitting = Measuring(rank), trainer(use_distributed_sampler=False, callbacks=[DPSGD(8.0)], **options)
        fitting.fit(module, loader(points(16, rank)), loader(points(8)))
    return module.found, float(fitting.callback_metrics["logged"])


@pytest.mark.slow
@pytest.mark.parametrize("synthetic", [False, True])
def test_no_metric_of_real_images_leaves_its_site(synthetic):
    assert on_ranks(2, measured, synthetic) == [(1, 1), (2, 2)]

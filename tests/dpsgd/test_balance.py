"""`DPSGD(balance=True)`."""

from pathlib import Path

import numpy as np
import own_modules as own
import pytest
import torch
from support import by_dp_accounting, flat, trainer
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_wgt import UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd import balance
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism


def overlapping(counts, seed, scale=1.0):
    """The best balanced accuracy is 84%, and the best plain accuracy all but ignores the rare class."""
    labels = torch.arange(2).repeat_interleave(torch.tensor(counts))
    images = torch.randn(len(labels), 1, 12, 12, generator=torch.Generator().manual_seed(seed))
    return TensorDataset((images + (labels.view(-1, 1, 1, 1) - 0.5) / 6) * scale, labels)


def ledger():
    return Ledger.copy_of(next(Path().rglob("*.jsonl")))


@pytest.mark.slow
def test_a_rare_class_is_recognised_within_the_same_budget():
    recalls = []
    for balances in (True, False):
        module, private = own.Linear(0.1), DPSGD(4.0, balance=balances)
        trainer(max_steps=40, callbacks=[private]).fit(module, DataLoader(overlapping((2850, 150), 0, 1 / 12), 500))
        images, labels = overlapping((500, 500), 1, 1 / 12).tensors
        recalls.append((module(images).argmax(dim=1) == labels).view(2, -1).float().mean(dim=1))
        if balances:
            names, events = zip(*ledger().entries, strict=True)
            assert names.count(balance.ENTRY) == 1
            assert 3.9 < by_dp_accounting({event: events.count(event) for event in events}) <= 4
    assert recalls[0].min() > 0.45 > 0.3 > recalls[1].min()
    assert recalls[0].mean() > recalls[1].mean() + 0.04


def test_a_step_is_the_weighted_sum_of_the_gradients_as_clipped_by_hand(monkeypatch):
    monkeypatch.setattr(Mechanism, "_noised", lambda _, value, *__: value.float())
    records, module = overlapping((30, 10), 0), own.Linear()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1.0)
    before, total = flat(module), 0
    for image, label in records:
        parts = torch.autograd.grad(module.training_step((image[None], label[None]), 0), list(module.parameters()))
        gradient = torch.cat([part.flatten() for part in parts])
        total += gradient / gradient.norm().clamp_min(1) * (1 if label else 1 / 3)
    loader = DataLoader(records, 40, sampler=WeightedRandomSampler([1] * 30 + [3] * 10, 40))
    trainer(max_steps=1, callbacks=[DPSGD(50, public_size=40, balance=True)]).fit(module, loader)
    np.testing.assert_allclose(before - flat(module), total / 20, atol=1e-6)


@pytest.mark.parametrize("labels", [[[0], [2], [7], [-100]], [[1, 1, 1], [0, 0, 0], [9, -9, 0], [np.nan, np.inf, 1]]])
def test_no_label_can_raise_a_weight_or_a_count_above_one(labels):
    rows = torch.tensor(labels).float()
    weights = balance.ClassWeights(torch.tensor([0.9, -0.2, 0.1]).double(), 0.01)
    for stack in (Stack((None, rows[:, None]), 4, 1), Stack((None, rows[None]), 1, 4)):
        assert 0 < weights.of(stack).min() <= weights.of(stack).max() <= 1
        assert all(balance.exact_sizes([stack.between(n, n + 1)], 3).norm() <= 1 for n in range(stack.units))


def test_a_resumed_run_counts_no_second_time_and_must_keep_balancing(monkeypatch):
    def fit(steps, **options):
        fitting = trainer(max_steps=4, callbacks=[DPSGD(8, balance=options.pop("balance", True))])
        fitting.fit_loop.epoch_loop.advance = _stopping(fitting, steps)
        fitting.fit(own.Linear(), DataLoader(overlapping((60, 20), 0), 8), **options)
        return fitting

    fit(2).save_checkpoint("last.ckpt")
    with pytest.raises(UsageError, match="balance= as they were"):
        fit(4, ckpt_path="last.ckpt", balance=False)
    monkeypatch.delattr(balance, "exact_sizes")  # The checkpoint has the result, which a pool's ledger may lack.
    fit(4, ckpt_path="last.ckpt")
    assert [name for name, _ in ledger().entries] == ["size", balance.ENTRY, *["step"] * 4]


def _stopping(fitting, steps):
    advance = fitting.fit_loop.epoch_loop.advance

    def and_stop(*args):
        advance(*args)
        fitting.should_stop = fitting.global_step >= steps

    return and_stop


def test_a_weighted_sampler_is_refused_with_the_way_out():
    loader = DataLoader(overlapping((6, 2), 0), 4, sampler=WeightedRandomSampler([1] * 8, 8))
    with pytest.raises(UsageError, match=r"DPSGD\(balance=True\)"):
        trainer(max_steps=1, callbacks=[DPSGD(1)]).fit(own.Linear(), loader)

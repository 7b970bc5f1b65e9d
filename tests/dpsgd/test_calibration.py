"""The temperature and the operating point that DP-SGD sets after its last step."""

import itertools
import math
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from sklearn.metrics import balanced_accuracy_score, roc_curve
from support import by_dp_accounting, flat, on_ranks, trainer
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_wgt import UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd import calibration
from lightning_wgt.dpsgd.calibration import Answers
from lightning_wgt.dpsgd.last_layer import LastLayer
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger


def made_up_logits(shares, count, lead, scale=1.0, offset=0.0):
    """With a `scale` of 1 and no `offset`, they are exactly calibrated for equally common classes."""
    labels = torch.multinomial(torch.tensor(shares), count, replacement=True)
    truth = functional.one_hot(labels, len(shares))
    logits = lead * (lead * truth + torch.randn(count, len(shares)))
    return scale * logits + offset * (torch.arange(len(shares)) == 0), labels, truth


def point_for(logits, truth, *, one_class_each=True, epsilon=1, sensitivities=None, planned=None):
    budget, count = Budget(epsilon, 1e-5), planned or len(logits)
    shares = calibration.shares_for(budget, count, logits.shape[1], sets_sensitivity=bool(sensitivities))
    events = calibration.events_for(budget, shares)

    def measure(name, exact):
        noise = events.pop(name).noise_multiplier
        return (exact + noise * torch.randn_like(exact)) / count, noise / count

    answers = Answers.of(logits, truth, torch.ones(len(logits)), one_class_each=one_class_each)
    found = calibration.operating_point(answers, measure, shares, sensitivities or {}, is_balanced=True)
    assert not events, "a part of the budget is kept and never used"
    return found


def test_with_300_uneven_patients_a_model_that_names_one_class_comes_near_its_best_threshold():
    logits, labels, _ = made_up_logits([0.5, 0.5], 5000, 1.3, scale=0.2, offset=1.5)
    false_alarms, hits, _ = roc_curve(labels, logits[:, 1] - logits[:, 0])
    best, found = (1 + max(hits - false_alarms)) / 2, []
    for _ in range(30):
        own, _, truth = made_up_logits([0.8, 0.2], 300, 1.3, scale=0.2, offset=1.5)
        scale, offsets = point_for(own, truth)
        found.append(balanced_accuracy_score(labels, (scale * logits + offsets).argmax(dim=1)))
    assert balanced_accuracy_score(labels, logits.argmax(dim=1)) < 0.52
    assert np.mean(found) > best - 0.03


@pytest.mark.parametrize("wrong_scale", [0.4, 1, 2.5])
def test_the_temperature_is_found_and_no_accuracy_is_lost(wrong_scale):
    logits, labels, truth = made_up_logits([0.25] * 4, 4000, 2.0, wrong_scale)
    scale, offsets = point_for(logits, truth)
    calibrated = (scale * logits + offsets).float()
    assert multiclass_calibration_error(calibrated.softmax(dim=1), labels, 4, 10) < 0.035
    assert (calibrated.argmax(dim=1) == labels).float().mean() > (logits.argmax(dim=1) == labels).float().mean() - 0.01


@pytest.mark.parametrize("planned", [2700, 3600])
def test_a_rounded_public_size_does_not_move_the_threshold(planned):
    logits, labels, truth = made_up_logits([0.95, 0.05], 3000, 1.4)
    scale, offsets = point_for(logits, truth, epsilon=8, planned=planned)
    assert balanced_accuracy_score(labels, (scale * logits + offsets).argmax(dim=1)) > 0.8  # The best is 0.84.
    assert abs(float(offsets.diff()) / scale) < 0.5


def test_each_finding_gets_a_threshold_of_its_own():
    truth = torch.rand(4000, 3) < torch.tensor([0.5, 0.2, 0.08])
    logits = 2 * (2 * truth - 1 + torch.randn(4000, 3)) + torch.tensor([2.0, -2.0, 0.0])
    scale, offsets = point_for(logits, truth, one_class_each=False, epsilon=3)
    for has, says in zip(truth.T, (scale * logits + offsets > 0).T, strict=True):
        assert balanced_accuracy_score(has, says) > 0.81  # The best threshold gives 0.841.


@pytest.mark.parametrize("wanted", [0.6, 0.95])
def test_a_sensitivity_is_met(wanted):
    logits, labels, truth = made_up_logits([0.4, 0.3, 0.3], 4000, 1.6)
    scale, offsets = point_for(logits, truth, epsilon=3, sensitivities={2: wanted})
    assert ((scale * logits + offsets).argmax(dim=1)[labels == 2] == 2).float().mean() == pytest.approx(
        wanted, abs=0.04
    )


def test_with_60_patients_in_a_class_noise_does_not_throw_a_sensitivity_far_off():
    logits, labels, _ = made_up_logits([0.5, 0.5], 5000, 1.3, scale=0.2, offset=1.5)
    found = []
    for _ in range(30):
        own, _, truth = made_up_logits([0.8, 0.2], 300, 1.3, scale=0.2, offset=1.5)
        scale, offsets = point_for(own, truth, sensitivities={1: 0.9})
        found.append(float((scale * logits + offsets).argmax(dim=1)[labels == 1].float().mean()))
    assert np.mean(np.abs(np.array(found) - 0.9)) < 0.07


@given(st.integers(0, 99), st.booleans(), st.sampled_from([1e-3, 1, 1e30, math.nan]), st.integers(1, 4))
def test_one_more_unit_moves_each_sum_by_at_most_1(seed, one_class_each, size, records):
    """Each noisy answer is the same on both sides, as a proof by composition assumes."""
    torch.manual_seed(seed)
    logits, _, truth = made_up_logits([0.5, 0.3, 0.2], 20 + records, 1.0)
    logits[20:] *= size
    truth = truth if one_class_each else torch.rand(truth.shape) < 0.8
    weights, sums = torch.tensor([1.0] * 20 + [1 / records] * records), [{}, {}]
    for own, count in zip(sums, (20, 20 + records), strict=True):

        def measure(name, exact, own=own):
            own[name] = exact
            return sums[0][name] / 20, 0.01

        answers = Answers.of(logits[:count], truth[:count], weights[:count], one_class_each=one_class_each)
        wanted = {1: 0.9} if one_class_each else {0: 0.9, 1: 0.8}
        calibration.operating_point(answers, measure, [0.01] * 5, wanted, is_balanced=False)
    assert len(sums[0]) == 14
    assert 0 < max(float((sums[1][name] - own).norm()) for name, own in sums[0].items()) <= 1 + 1e-6


class Small(L.LightningModule):
    def __init__(self, outputs=2, after=None):
        super().__init__()
        self.layer, self.after, self.batches = nn.Linear(2, outputs), after or nn.Identity(), []

    def forward(self, points):
        return self.after(self.layer(points))

    def training_step(self, batch, _):
        logits = self(batch[0])
        if logits.shape[1] == 1:
            return functional.binary_cross_entropy_with_logits(logits[:, 0], batch[1].float())
        return functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def uneven(count=1500, share=0.08):
    generator = torch.Generator().manual_seed(count)
    labels = (torch.rand(count, generator=generator) < share).long()
    return torch.randn(count, 2, generator=generator) + labels[:, None], labels


def fitted(module=None, callbacks=(), ckpt_path=None, private=None, **options):
    module, private = module or Small(), private or DPSGD(4, calibrate=True)
    fit = trainer(max_epochs=3, callbacks=[private, *callbacks], **options)
    fit.fit(module, DataLoader(TensorDataset(*uneven()), 150), ckpt_path=ckpt_path)
    return fit, module, private


def recalls(module):
    points, labels = uneven(4000, 0.5)
    logits = module(points)
    answers = logits.argmax(dim=1) if logits.shape[1] > 1 else logits[:, 0] > 0
    return [float((answers[labels == own] == own).float().mean()) for own in (0, 1)]


@pytest.mark.parametrize(("outputs", "averaging"), [(2, []), (1, []), (2, [EMAWeightAveraging(decay=0.5)])])
def test_the_module_itself_is_left_balanced_within_epsilon(outputs, averaging):
    _, module, private = fitted(Small(outputs), averaging)
    assert min(recalls(module)) > 0.6  # The best is 0.76 for both.
    assert "thresholds were set within this ε" in private.statement
    (ledger,) = map(Ledger.copy_of, Path().glob("privacy_ledgers/*.jsonl"))
    assert sum(name.startswith("calibration") for name, _ in ledger.entries) == 13
    assert 3.9 < by_dp_accounting(Counter(event for _, event in ledger.entries)) <= 4


def test_by_default_a_user_s_own_layer_is_left_alone():
    _, module, private = fitted(private=DPSGD(4))
    assert (recalls(module)[1] < 0.3, "thresholds" in private.statement) == (True, False)


def test_a_fit_meets_a_sensitivity():
    _, module, private = fitted(private=DPSGD(8, sensitivity={1: 0.9}))
    assert (recalls(module)[1], "aim at a sensitivity" in private.statement) == (pytest.approx(0.9, abs=0.08), True)


def test_a_checkpoint_from_after_the_fit_is_not_calibrated_twice():
    fit, module, _ = fitted()
    fit.save_checkpoint("end.ckpt")
    again = Small()
    trainer(max_epochs=9, callbacks=[DPSGD(4, calibrate=True)]).fit(
        again, DataLoader(TensorDataset(*uneven()), 150), ckpt_path="end.ckpt"
    )
    assert np.array_equal(flat(again), flat(module))


class StopsOnce(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = True


def test_a_fit_that_stops_early_is_calibrated_when_it_is_finished():
    fit, module, private = fitted(callbacks=[StopsOnce()])
    assert (recalls(module)[1] < 0.3, "thresholds" in private.statement) == (True, False)
    fit.save_checkpoint("early.ckpt")
    assert min(recalls(fitted(ckpt_path="early.ckpt")[1])) > 0.6


@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 1}])
def test_the_last_checkpoint_holds_the_calibration_or_gets_it_on_a_resume(when):
    saves = ModelCheckpoint("saves", **when)
    _, module, _ = fitted(callbacks=[saves], enable_checkpointing=True, max_steps=20)
    stored = torch.load(saves.best_model_path)["state_dict"]["layer.bias"]
    assert torch.equal(stored, module.layer.bias) == (not when)
    assert np.array_equal(flat(fitted(ckpt_path=saves.best_model_path, max_steps=20)[1]), flat(module))


def test_a_record_that_is_collated_into_several_rows_counts_once(monkeypatch):
    def five_crops(records):
        return [column.repeat_interleave(5, dim=0) for column in default_collate(records)]

    weights, real = [], calibration.operating_point
    monkeypatch.setattr(
        calibration, "operating_point", lambda own, *a, **k: weights.append(own.weights) or real(own, *a, **k)
    )
    loader = DataLoader(TensorDataset(*uneven(200)), 50, collate_fn=five_crops)
    trainer(max_steps=2, callbacks=[DPSGD(4, calibrate=True)]).fit(Small(), loader)
    assert (len(weights[0]), float(weights[0].sum())) == (1000, pytest.approx(200))


def test_the_user_s_code_never_sees_two_units_together():
    sizes = set()

    class Watching(Small):
        def forward(self, points):
            sizes.update([len(points)] * (not self.training and bool(points.min() < 0)))  # Made-up ones are positive.
            return super().forward(points)

    fitted(Watching())
    assert sizes == {1}


class Remembers(Small):
    """Outside the steps it scales each batch by the largest value so far, or by a number from its own generator."""

    def __init__(self, where):
        super().__init__()
        self.where, self.generator, self.tensor, self.number = (
            where,
            torch.Generator().manual_seed(3),
            torch.ones(()),
            1,
        )
        self.register_buffer("buffer", torch.ones(()))
        self.parameter = nn.Parameter(torch.ones(()), requires_grad=False)

    def on_after_batch_transfer(self, batch, _):
        points, labels = batch
        if self.training or points.min() >= 0:  # Made-up ones are positive.
            return batch
        if self.where == "generator":
            return points * torch.rand((), generator=self.generator), labels
        if self.where == "number":
            self.number = max(self.number, float(points.abs().max()))
        else:
            getattr(self, self.where).data.clamp_(min=points.abs().max())
        return points / getattr(self, self.where), labels


@pytest.mark.parametrize("where", ["parameter", "buffer", "tensor", "number", "generator"])
def test_no_unit_leaves_anything_for_the_next_or_in_the_weights(where, monkeypatch):
    real, found = LastLayer.answers, []

    def without_the_first_too(layer, units, noise):
        units = [[torch.tensor([[-100.0, 1]]), torch.tensor([0])], *units]
        for first_key, own in ((0, units), (1, units[1:]), (1000, units)):
            found.append(real(layer, own, SimpleNamespace(key=itertools.count(first_key).__next__)).logits)
        return real(layer, units, noise)

    monkeypatch.setattr(LastLayer, "answers", without_the_first_too)
    module, loader = Remembers(where), DataLoader(TensorDataset(*uneven(70)), 35)
    trainer(max_steps=2, callbacks=[DPSGD(4, calibrate=True)]).fit(module, loader)
    assert (len(found[1]), torch.equal(found[0][1:], found[1])) == (70, True)
    assert torch.equal(found[0], found[2]) == (where != "generator")
    assert module.parameter == module.buffer == module.tensor == module.number == 1


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (Small(after=nn.Tanh()), {"calibrate": True}, "do not come straight from"),
        (Small(), {"sensitivity": 0.9}, "for one class"),
        (Small(), {"sensitivity": {2: 0.9}}, "0 to 1"),
        (Small(), {"sensitivity": {1: 90}}, "between 0 and 1"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_spent(module, options, words):
    with pytest.raises(UsageError, match=words):
        fitted(module, private=DPSGD(4, **options))
    assert not any(Ledger.copy_of(file).entries for file in Path().glob("privacy_ledgers/*.jsonl"))


def on_a_rank(rank, strategy, shards):
    _, module, private = fitted(devices=2, strategy=strategy, use_distributed_sampler=shards)
    return flat(module).tolist(), min(recalls(module)), private.spent


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "shards"), [("ddp", True), ("wgt", False)])
def test_ranks_end_with_one_calibrated_model(strategy, shards):
    first, second = on_ranks(2, on_a_rank, strategy, shards)
    assert (first[0], first[1] > 0.4, first[2] <= 4) == (second[0], True, True)

"""The class sizes, mean and covariance that DP-SGD measures for a `LinearHead`."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from dpsgd.sums import stepping
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Callback
from sklearn.covariance import empirical_covariance
from support import Net, assert_noise_level, loader, trainer
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize
from torch.utils.data import TensorDataset

from lightning_wgt import UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd.head_statistics import SHARES, Units, set_exact_statistics, set_statistics
from lightning_wgt.models import LinearHead
from lightning_wgt.privacy.mechanisms import Mechanism


def entries():
    (file,) = Path().rglob("*.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()[1:]]


def exact_sums(module, records, groups):
    """Each noisy answer is the same on both sides, as a proof by composition assumes."""
    found = {}

    def release_once(self, name, query):
        found[name] = query().numpy()
        return torch.full(found[name].shape, 0.5)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mechanism, "release_once", release_once)
        patch.setattr(
            "lightning_wgt.peers.group.SingleProcess.all_gather", lambda _, v: [(9, 1.0) if type(v) is tuple else v]
        )
        trainer(max_steps=1, callbacks=[DPSGD(8.0, groups=groups, calibrate=False)]).fit(module, loader(records, 8))
    return found


@pytest.mark.slow
@settings(max_examples=8)
@given(seed=st.integers(0, 99), images=st.sampled_from([1, 5, 30]), value=st.sampled_from([1e-20, 1.0, 1e30, np.nan]))
def test_one_more_patient_moves_each_sum_by_at_most_one(seed, images, value):
    def module():  # Its step mixes all the records that it is given.
        return stepping(
            lambda m, x, y: cross_entropy(m(torch.cat([x, x + x.sum(dim=0)])), y.repeat(2)), LinearHead(4, 3)
        )

    torch.manual_seed(seed)
    records, groups = list(zip(torch.randn(20, 4), torch.randint(3, (20,)), strict=True)), list(range(10)) * 2
    without = exact_sums(module(), records, groups)
    extra = [(torch.full((4,), value), torch.tensor(1))] * images
    moved = exact_sums(module(), extra + records, ["new"] * images + groups)
    assert without.keys() == SHARES.keys()
    assert all(np.linalg.norm(moved[name] - without[name]) <= 1 + 1e-5 for name in SHARES)
    assert np.linalg.norm(moved["class sizes"] - without["class sizes"]) == pytest.approx(1)


@pytest.mark.parametrize("findings", [[1.0, 0.0, 0.0], [1.0, 1.0, 1.0], [9.0, np.inf, 1.0]])
@pytest.mark.parametrize("images", [1, 4])
def test_many_findings_move_the_class_sizes_no_further_than_one(findings, images):
    def module():
        return stepping(lambda m, x, y: binary_cross_entropy_with_logits(m(x), y), LinearHead(4, 3, multilabel=True))

    labels = (torch.rand(20, 3) < 0.3).float()
    records, groups = list(zip(torch.randn(20, 4), labels, strict=True)), list(range(10)) * 2
    without = exact_sums(module(), records, groups)
    extra = [(torch.ones(4), torch.tensor(findings))] * images
    moved = exact_sums(module(), extra + records, ["new"] * images + groups)
    assert np.linalg.norm(moved["class sizes"] - without["class sizes"]) == pytest.approx(1)


@pytest.mark.slow
def test_the_statistics_and_the_steps_together_spend_the_budget_with_the_stated_noise():
    features = torch.zeros(200, 60)
    features[:, 0] = 1
    private = DPSGD(1.0, public_size=200, calibrate=False)
    trainer(max_epochs=2, callbacks=[private]).fit(
        Net(LinearHead(60, 2)), loader(TensorDataset(features, torch.arange(200) % 2), 50)
    )
    reference, written = PLDAccountant(), entries()
    for event in (entry["event"] for entry in written):
        reference.compose(PoissonSampledDpEvent(event["sampling_rate"], GaussianDpEvent(event["noise_multiplier"])))
    assert [entry["name"] for entry in written] == [*SHARES, *["step"] * 8]
    assert 0.99 < reference.get_epsilon(1e-5) <= private.spent + 1e-3 <= 1.001
    noisy = np.frombuffer(base64.b64decode(written[2]["result"]["float32"]), "<f4")
    assert_noise_level(noisy, written[2]["event"]["noise_multiplier"])


@pytest.mark.parametrize(("noise", "whitens"), [(0.001, True), (0.1, False)])
def test_under_much_noise_the_mean_is_measured_twice_and_shrunk(noise, whitens):
    features, head = normalize(torch.randn(300, 400) + 2), LinearHead(400, 2)
    set_statistics(
        head, [Units(features[:, None], None)], lambda _, total: (total / 300 + noise * torch.randn_like(total), noise)
    )
    assert torch.equal(head.whitening, torch.eye(400)) != whitens
    # One measurement is off by 20 times the noise, and the mean of two by 14.
    assert (head.centre - features.mean(dim=0)).norm() < noise * (22 if whitens else 9)


def test_exact_statistics_whiten_the_features():
    features = normalize(torch.randn(4000, 5) * torch.tensor([3, 2, 1, 1, 1.5]) + 1)
    head, labels = LinearHead(5, 2), (torch.arange(4000) % 4 == 0).long()
    set_exact_statistics(head, lambda: [features], labels)
    whitened = normalize(features - features.mean(dim=0)) @ head.whitening
    np.testing.assert_allclose(empirical_covariance(whitened, assume_centered=True), np.eye(5), atol=0.02)
    assert float(head.log_shares[0] - head.log_shares[1]) == pytest.approx(np.log(3))


@pytest.mark.slow
def test_a_rare_class_is_recognised_nearly_as_often_as_a_common_one():
    def sample(count, share):
        labels = (torch.rand(count) < share).long()
        return torch.randn(count, 8) + 5 + 2.5 * labels[:, None] * torch.eye(8)[0], labels

    module = Net(LinearHead(8, 2), lambda parameters: torch.optim.SGD(parameters, 0.5))
    trainer(max_epochs=15, callbacks=[DPSGD(4.0)]).fit(module, loader(TensorDataset(*sample(2000, 0.08)), 500))
    features, labels = sample(4000, 0.5)
    right = module.eval()(features).argmax(dim=1) == labels
    assert min(right[labels == label].float().mean() for label in (0, 1)) > 0.72


def test_a_resumed_run_keeps_its_statistics_and_spends_nothing_on_them_again():
    class Saving(Callback):
        def on_train_batch_end(self, fitting, *_):
            if fitting.global_step == 3:
                fitting.save_checkpoint("saved.ckpt")
                fitting.should_stop = True

    first, second, private = Net(LinearHead(4, 3)), Net(LinearHead(4, 3)), DPSGD(2.0)
    trainer(max_steps=8, callbacks=[DPSGD(2.0), Saving()]).fit(first, loader())
    trainer(max_steps=8, callbacks=[private]).fit(second, loader(), ckpt_path="saved.ckpt")
    assert torch.equal(first.network.whitening, second.network.whitening)
    names = [entry["name"] for entry in entries() if not entry["name"].startswith("calibration")]
    assert (len(names), private.spent) == (1 + 3 + 8, pytest.approx(2, abs=0.01))


def test_without_dpsgd_the_head_reads_nothing_off_the_data():
    module = Net(LinearHead(4, 3))
    trainer(max_steps=3).fit(module, loader())
    assert not module.network.has_statistics


def test_a_head_that_is_never_called_is_refused_before_any_spending():
    module = Net()
    module.unused = nn.Sequential(LinearHead(4, 3))
    with pytest.raises(UsageError, match="never calls"):
        trainer(max_steps=1, callbacks=[DPSGD(2.0)]).fit(module, loader())
    assert not entries()


def test_a_step_that_needs_its_hooks_takes_dicts_and_skips_some_records():
    def step(self, batch, batch_idx):
        known = batch["labels"] >= 0
        self.losses.append(
            cross_entropy(self(batch["images"][known]), batch["labels"][known], reduction="sum").detach()
        )
        return cross_entropy(self(batch["images"][known]), batch["labels"][known], reduction="sum")

    hooks = {"training_step": step, "on_train_epoch_start": lambda self: setattr(self, "losses", [])}
    module = type("Own", (Net,), hooks)(LinearHead(4, 2))
    records = [{"images": torch.randn(4), "labels": label} for label in [0] * 150 + [1] * 30 + [-1] * 5]
    trainer(max_steps=1, callbacks=[DPSGD(8.0)]).fit(module, loader(records, 50))
    assert 1 < module.network.log_shares[0] - module.network.log_shares[1] < 2.5

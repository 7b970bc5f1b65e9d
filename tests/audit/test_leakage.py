from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_auc_score
from support import Net, bars, flat, loader, on_ranks, trainer
from torch import nn
from torch.utils.data import TensorDataset

from lightning_wgt import ImageDataModule, PEDataModule, PowerDecay, UsageError, WGTStrategy
from lightning_wgt.audit import membership, step_audit, step_recorder
from lightning_wgt.audit.inversion import ATTACKS
from lightning_wgt.callbacks import DPSGD, Leakage
from lightning_wgt.models import Classifier

pytestmark = pytest.mark.slow


def listen(rank, optimizer, options):
    """The listener's estimate, and the true gradient and parameters."""
    seen = {}

    class Spying(Net):
        def on_train_start(self):
            seen["recorder"] = step_recorder.StepRecorder(self.trainer, 7)

        def on_train_batch_start(self, batch, batch_idx):
            seen["recorder"].before_batch(batch, is_multilabel=False)

        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 7:
                seen["gradient"] = torch.cat([parameter.grad.flatten() for parameter in self.parameters()]).double()

        def on_train_batch_end(self, *args):
            seen["recorder"].after_batch()

    make = {
        "sgd": torch.optim.SGD,
        "momentum": partial(torch.optim.SGD, momentum=0.9),
        "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True),  # It overwrites the gradient.
        "adam": torch.optim.Adam,
    }[optimizer]
    module = Spying(nn.Sequential(nn.Flatten(), nn.Linear(144, 2)), lambda parameters: make(parameters, 0.003))
    trainer(strategy=WGTStrategy(decay=PowerDecay(0.8), **options), devices=3, max_steps=9).fit(
        module, loader(bars(), 2)
    )
    recorded = seen["recorder"].recorded
    listener, neighbour = recorded.transcripts

    def joined(named):
        return torch.cat([values.flatten() for values in named.values()]).double().numpy()

    spans = [
        np.stack([joined(term) for term in transcript.span or [transcript.gradient]], axis=1)
        for transcript in (listener, neighbour)
    ]
    return (
        joined(listener.gradient),
        spans,
        seen["gradient"].numpy(),
        joined(listener.parameters),
        joined(recorded.parameters),
    )


def outside(span, vector):
    return np.linalg.norm(span @ np.linalg.lstsq(span, vector)[0] - vector) / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("optimizer", "topology"),
    [("sgd", "one_peer_exponential"), ("momentum", "one_peer_exponential"), ("momentum", "complete"), ("adam", "ring")],
)
def test_a_listener_gets_lambda_times_the_gradient_from_the_messages_alone(optimizer, topology):
    options = {"topology": topology, "mixing": "equal" if topology == "complete" else "staggered"}
    for estimate, spans, gradient, estimated_x, x in on_ranks(3, listen, optimizer, options):
        np.testing.assert_allclose(estimate, 8**-0.8 * gradient, atol=1e-5)
        np.testing.assert_allclose(estimated_x, x, atol=1e-6)
        assert outside(spans[1], gradient) > 1e-3, "one neighbour sees less"


@pytest.mark.parametrize(("optimizer", "topology"), [("nesterov", "complete"), ("adam", "one_peer_exponential")])
def test_with_exact_steps_one_neighbour_gets_the_whole_gradient(optimizer, topology):
    for estimate, spans, gradient, estimated_x, x in on_ranks(3, listen, optimizer, {"topology": topology}):
        np.testing.assert_allclose([estimate, spans[1][:, 0]], [8**-0.8 * gradient] * 2, atol=1e-5)
        np.testing.assert_allclose(estimated_x, x, atol=1e-6)


def test_secret_weights_leave_the_gradient_in_a_small_span():
    for estimate, spans, gradient, *_ in on_ranks(3, listen, "sgd", {"mixing": "random", "seed": 1}):
        assert spans[0].shape[1] == 2
        assert outside(spans[0], gradient) < 1e-4 < outside(estimate[:, None], gradient)


def attack(rank, digits, arm, attacks, seconds):
    torch.manual_seed(0)
    step_audit.ATTACKS = {name: ATTACKS[name] for name in attacks}
    leakage = Leakage(30, seconds if rank == 0 else 0.01, membership_images=0)
    data = (
        PEDataModule(digits, 1.0, batch_size=1, method={"images": 100}, insecure_seed=0)
        if arm == "pe"
        else ImageDataModule(digits, 1, partition="shuffled")
    )
    strategy = WGTStrategy(decay=1.0 if arm == "plain" else PowerDecay(0.8))
    callbacks = [leakage, *([DPSGD(1.0, insecure_seed=0)] if arm == "dpsgd" else [])]
    module = Classifier("lenet", optimizer="sgd", lr=1e-3, schedule="constant")
    trainer(strategy=strategy, devices=2, max_steps=45, limit_val_batches=0, callbacks=callbacks).fit(module, data)
    return leakage.results["inversion"]


@pytest.mark.exhaustive
def test_plain_tracking_falls_to_both_attacks_and_decay_stops_only_dlg(digits):
    plain, decayed = (on_ranks(2, attack, digits, arm, ["dlg", "scale_free"], 12)[0] for arm in ("plain", "decayed"))
    assert min(plain["dlg"]["psnr"], plain["scale_free"]["psnr"], decayed["scale_free"]["psnr"]) > 30
    assert decayed["dlg"]["psnr"] < 15
    assert decayed["gradient_cosine"] > 0.999
    assert decayed["scale_free"]["label_accuracy"] == 1
    assert max(decayed["scale_free"]["held_out_psnr"], decayed["scale_free"]["guess_psnr"]) < 20


def test_a_release_gives_the_attack_nothing_private(digits):
    scores = on_ranks(2, attack, digits, "pe", ["scale_free"], 16)[0]["scale_free"]
    assert scores["batch_psnr"] > 25, "the attack itself works"
    assert scores["psnr"] < scores["held_out_psnr"] + 3


def test_dpsgd_under_wgt_gives_the_attack_nothing(digits):
    found = on_ranks(2, attack, digits.subset(range(200)), "dpsgd", list(ATTACKS), 6)[0]
    assert all(found[name]["psnr"] < found[name]["held_out_psnr"] + 3 for name in ATTACKS)


def fit_with_dropout(rank, audited, folder):
    torch.manual_seed(0)
    module = Net(nn.Sequential(nn.Flatten(), nn.Linear(144, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)))
    callbacks = [Leakage(3, 2)] if audited else []
    fitting = trainer(
        strategy="wgt",
        devices=2,
        max_epochs=2,
        limit_val_batches=0,
        callbacks=callbacks,
        logger=CSVLogger(folder),
        default_root_dir=folder,
    )
    fitting.fit(module, ImageDataModule(bars(), 4))
    return flat(module).tolist(), module.network[2].running_var.tolist(), torch.rand(1).item()


def test_training_is_bit_for_bit_unchanged_and_pictures_are_marked(tmp_path):
    assert on_ranks(2, fit_with_dropout, True, tmp_path) == on_ranks(2, fit_with_dropout, False, tmp_path)
    assert [picture.name.startswith("PRIVATE") for picture in tmp_path.rglob("*.png")] == [True] * 6
    assert any("leakage/inversion/scale_free/psnr" in file.read_text() for file in tmp_path.rglob("metrics.csv"))


def test_membership_catches_an_overfitted_model_and_not_one_that_never_learnt():
    members, outsiders = (TensorDataset(torch.rand(300, 1, 8, 8), torch.randint(4, (300,))) for _ in range(2))
    found = {}
    for rate in (0.01, 0.0):
        leakage = Leakage(seconds=8, max_images=1, held_out=outsiders)
        network = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 4))
        trainer(max_epochs=120, callbacks=[leakage]).fit(
            Net(network, lambda p, rate=rate: torch.optim.Adam(p, rate)), loader(members, 100)
        )
        found[rate] = leakage.results["membership"]
    for caught, innocent in (
        (found[0.01], found[0.0]),
        (found[0.01]["likelihood_ratio"], found[0.0]["likelihood_ratio"]),
    ):
        assert caught["auc_interval"][0] > 0.7
        assert abs(innocent["auc"] - 0.5) < 0.07


def test_the_summary_agrees_with_scikit_learn_and_theory():
    generator = np.random.default_rng(0)
    members, outsiders = 40 + generator.normal(1, 1, 20000).round(2), 40 + generator.normal(0, 1, 20000).round(2)
    summary = membership.summarize(members, outsiders)
    assert summary["auc"] == pytest.approx(
        roc_auc_score([1] * 20000 + [0] * 20000, np.append(members, outsiders)), abs=1e-5
    )
    assert summary["auc_interval"][0] < 0.7602 < summary["auc_interval"][1] < 0.77
    caught = summary["tpr_at_fpr"]["0.01"]
    assert caught["value"] == (members > np.sort(outsiders)[-201]).mean()
    assert 0.07 < caught["interval"][0] < caught["value"] < caught["interval"][1] < 0.11
    assert membership.summarize(members[:50], outsiders[:50])["tpr_at_fpr"] == {"0.01": None, "0.001": None}


def test_a_module_that_cannot_be_attacked_is_refused_at_the_first_batch():
    with pytest.raises(UsageError, match="batches of"):
        trainer(max_epochs=1, callbacks=[Leakage()]).fit(Net(), loader())

"""The `opacus` arm is a fair baseline, and its ε is true."""

import json
import logging
import sys
from dataclasses import replace

import lightning as L
import numpy as np
import pytest
import torch
from dp_accounting import dp_event, pld
from support import assert_noise_level, bars, flat, on_ranks, steps_in, trainer, write_folders
from torch import nn

from lightning_wgt import ImageDataModule, UsageError
from lightning_wgt.cli import arguments
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import opacus_arm
from lightning_wgt.comparison.opacus_arm import OpacusSGD, gradient_mode
from lightning_wgt.comparison.recipes import recipes_for
from lightning_wgt.dpsgd.account import Options
from lightning_wgt.dpsgd.plan import Size
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.statements import GIVEN


def test_it_runs_only_when_it_is_named_and_follows_the_recipe_of_dpsgd():
    default = arguments.parse(["compare", "--epsilon", "1", "--out", "out"]).arms
    assert default == ["nonprivate", "wgt", "pe_wgt", "dpsgd", "dpsgd_wgt"]
    recipes = recipes_for(["dpsgd", "opacus"], {"dpsgd": {"epochs": 7, "lr": 0.1}, "opacus": {"lr": 0.2}})
    assert recipes["opacus"] == replace(recipes["dpsgd"], lr=0.2)


@pytest.mark.slow
def test_beside_dpsgd_in_a_comparison(tmp_path, capsys):
    write_folders(tmp_path / "scans", bars((200, 200)))
    flags = '--epsilon 3 --arms dpsgd,opacus --attack-seconds 0.1 --recipes {"dpsgd":{"epochs":8}} --out ../out'
    assert main(["compare", "--data", "../scans", *flags.split()]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    ours, theirs = results["runs"]
    assert theirs["recipe"] == ours["recipe"]
    assert theirs["accuracy"] > 0.9
    assert theirs["leakage"]["inversion"]["batch_size"] >= 1
    assert theirs["leakage"]["inversion_as_trained"]["step"] == 30
    assert 0.2 < theirs["leakage"]["membership"]["auc"] < 0.8
    assert "not cryptographic" in theirs["statement"]
    assert "not cryptographic" in (tmp_path / "out/report.html").read_text()
    assert "\nopacus " in capsys.readouterr().out
    folders = sorted((tmp_path / "out/private").glob("*-repeat0"))
    assert len({frozenset(file.name for file in folder.iterdir()) for folder in folders}) == 1

    accountant, spent = pld.PLDAccountant(value_discretization_interval=1e-3), []
    for folder in reversed(folders):
        (ledger,) = map(Ledger.copy_of, folder.glob("ledgers/*/*.jsonl"))
        (event,) = set(steps := steps_in(ledger))
        assert len(steps) == ours["recipe"]["steps"]
        others = [own for name, own in ledger.entries if name != "step"]
        assert len(others) > 10, "both arms pay for a count and a calibration"
        accountant.compose(dp_event.GaussianDpEvent(sum(own.noise_multiplier**-2 for own in others) ** -0.5))
        step = dp_event.PoissonSampledDpEvent(event.sampling_rate, dp_event.GaussianDpEvent(event.noise_multiplier))
        spent.append(accountant.compose(step, len(steps)).get_epsilon(1e-5))
    assert 2.94 < spent[0] <= 3
    assert spent[1] < results["total_epsilon"] < 1.025 * spent[1]


class Steps(L.Callback):
    """Each step's sample, its noisy gradient, and the sum of its gradients as clipped by hand."""

    def __init__(self, clip):
        self.clip, self.samples, self.noisy, self.by_hand = clip, [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        total = np.zeros_like(flat(module))
        for image, label in zip(*batch, strict=True):
            loss = nn.functional.cross_entropy(module(image[None]), label[None])
            gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])
            total += (gradient * min(1, self.clip / gradient.norm())).numpy()
        self.samples.append(batch[0].sum(dim=(1, 2, 3)).tolist())
        self.by_hand.append(total)

    def on_train_batch_end(self, trainer, module, *args):
        self.noisy.append(torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).numpy())


def fit(folder, images, batch_size, steps, network=None):
    L.seed_everything(0, verbose=False)
    model = Classifier(num_classes=2, image_shape=images.image_shape)
    model.network = network or model.network
    seen = Steps(0.1)
    data = ImageDataModule(images, batch_size, val_fraction=0, test_fraction=0)
    private = OpacusSGD(Options(Budget(1, 1e-5), 0.1, folder, size=Size(len(images), GIVEN)))
    trainer(max_steps=steps, limit_val_batches=0, callbacks=[seen, private]).fit(model, data)
    return seen, Ledger.copy_of(next(folder.glob("*.jsonl"))).entries


class Residual(nn.Module):
    """It adds in place, as torchvision's ResNets do."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 1, 3, padding=1), nn.Linear(144, 2)

    def forward(self, images):
        features = self.convolution(images)
        features += images
        return self.head(features.flatten(1))


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, Residual])
def test_a_step_in_pieces_equals_clipping_by_hand(tmp_path, monkeypatch, network):
    monkeypatch.setattr(opacus_arm, "_MOST_IMAGES", 4)
    monkeypatch.setattr("opacus.optimizers.optimizer._generate_noise", lambda std, reference, **_: 0)
    seen, entries = fit(tmp_path, bars((20, 20)), 10, 3, network and network())
    assert (len(entries), max(map(len, seen.samples)) > 4) == (3, True)
    np.testing.assert_allclose(10 * np.array(seen.noisy), seen.by_hand, atol=1e-5)


@pytest.mark.slow
def test_every_step_has_the_noise_of_its_ledger_entry_even_if_its_sample_is_empty(tmp_path):
    """At this size Opacus by itself would divide by an expected batch of 0."""
    seen, entries = fit(tmp_path, bars((24, 25)), 1, 12)
    assert [] in seen.samples
    for noisy, by_hand, (_, event) in zip(seen.noisy, seen.by_hand, entries, strict=True):
        assert event.sampling_rate == 1 / 49
        assert_noise_level(noisy - by_hand, 0.1 * event.noise_multiplier)


@pytest.mark.slow
def test_a_known_seed_gives_away_neither_samples_nor_noise_nor_dropout(tmp_path):
    masks = []

    def run(folder):
        dropout = nn.Dropout()
        masks.append([])
        dropout.register_forward_hook(lambda layer, inputs, output: masks[-1].append((output[0] == 0).tolist()))
        seen = fit(folder, bars((20, 20)), 20, 1, nn.Sequential(nn.Flatten(), dropout, nn.Linear(144, 2)))[0]
        return seen.samples[0], 20 * seen.noisy[0] - seen.by_hand[0], torch.rand(1)

    first, second = run(tmp_path / "first"), run(tmp_path / "second")
    assert first[0] != second[0]
    assert abs(np.corrcoef(first[1], second[1])[0, 1]) < 0.3
    assert masks[0][-1] != masks[1][-1]
    assert first[2] == second[2]


class Centred(nn.Module):
    def forward(self, features):
        return features - features.mean(dim=0)


def test_a_model_whose_gradients_opacus_gets_wrong_without_an_error_is_refused():
    with pytest.raises(UsageError, match="Opacus cannot"):
        gradient_mode(nn.Sequential(nn.Flatten(), nn.Linear(144, 4), Centred(), nn.Linear(4, 2)), (1, 12, 12))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode"), [("resnet18", "ew"), ("timm/convnext_atto", "functorch")])
def test_a_model_on_which_the_hooks_fail_takes_another_mode(name, mode):
    model = Classifier(name, num_classes=2, image_shape=(1, 32, 32), group_norm=True)
    assert gradient_mode(model.network, (1, 32, 32)) == mode


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [("--epsilon 1 --model swin_t --size 64", "Opacus cannot"), ("--epsilon 1 --delta 1e-20", "finds no noise")],
)
def test_what_opacus_cannot_do_is_refused_before_any_arm_spends(tmp_path, capsys, flags, words):
    write_folders(tmp_path / "scans", bars())
    assert main(f"compare --data ../scans --arms pe_wgt,opacus --out ../out {flags}".split()) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def use_opacus(rank):
    before = "opacus" in sys.modules
    gradient_mode(torch.nn.Linear(4, 2), (4,))
    return before, "opacus" in sys.modules, logging.root.handlers


@pytest.mark.slow
def test_opacus_is_imported_for_its_arm_alone_and_leaves_the_root_logger_as_it_was():
    assert on_ranks(1, use_opacus) == [(False, True, [])]

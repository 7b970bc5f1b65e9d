"""DP-SGD on masks, volumes and numbers, with our modules and MONAI's."""

import json
import runpy
import warnings
from pathlib import Path

import pytest
import shapes
import torch
from support import trainer
from torch.utils.data import DataLoader, TensorDataset

import lightning_wgt as lw
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.dpsgd import target_range
from lightning_wgt.dpsgd.gradients.units import UnitSteps
from lightning_wgt.dpsgd.step import PrivateStep
from lightning_wgt.models import Classifier, Regressor, Segmenter

EXAMPLE = Path(__file__).parents[2] / "examples/monai_unet.py"


def noisily(units, deviation):
    return lambda _, counts: ((counts + deviation * torch.randn(counts.shape)) / units, deviation / units)


@pytest.mark.parametrize(("centre", "spread"), [(60, 15), (0, 1), (-3e5, 5e4), (0.02, 0.004), (3200, 500), (1057, 12)])
def test_the_range_of_any_target_is_found_under_noise(centre, spread):
    low, high = target_range.measured([centre + spread * torch.randn(600, 1).double()], noisily(600, 22))
    assert abs((low + high) / 2 - centre) < spread
    assert spread / 2 < (high - low) / 4 < 4 * spread


def test_one_more_patient_moves_a_histogram_by_at_most_one():
    edges, others = torch.linspace(0, 9, 10).double(), [torch.rand(20, 1).double()]
    for patient in ([1e30] * 16, [float("nan")], [1.5, 7.5, -float("inf")]):
        more = target_range._histogram([*others, torch.tensor([patient]).double()], edges)
        assert (more - target_range._histogram(others, edges)).norm() <= 1 + 1e-9


@pytest.mark.parametrize("public", [None, (1000, 1100)])
def test_a_regressor_pays_for_the_range_that_it_measures(public):
    images, _, radii = zip(*(shapes.ball((16, 16), n) for n in range(300)), strict=True)
    data = TensorDataset(torch.tensor(images).float()[:, None], 1000 + 10 * torch.tensor(radii))
    module, private = Regressor(target_range=public, lr=0.003), DPSGD(8, ledger_dir="ledgers")
    trainer(max_epochs=6, callbacks=[private]).fit(module, DataLoader(data, 50))
    ledger = next(Path("ledgers").glob("*.jsonl")).read_text()
    assert [name in ledger for name in target_range.SHARES] == [public is None] * 3
    assert 7.8 < private.spent <= 8
    assert (module(data.tensors[0])[:, 0] - data.tensors[1]).abs().mean() < 15


def clipped_sums(make, data, monkeypatch):
    """The sum of the first step's clipped gradients, on the fast path and in the loop."""
    found, add = [], PrivateStep.release
    for is_fast in (True, False):
        with monkeypatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings("error" if is_fast else "ignore", ".*in a loop.*")
            patch.setattr(PrivateStep, "release", lambda *args: found.append((own := add(*args)).clone()) or own)
            if not is_fast:
                patch.setattr(UnitSteps, "_mapped", None)
            torch.manual_seed(0)
            trainer(max_steps=1, callbacks=[DPSGD(50, insecure_seed=1, public_size=12)]).fit(make(), data())
    return found


@pytest.mark.parametrize("kind", [Segmenter, Classifier, "monai"])
def test_volumes_take_the_fast_path_and_get_the_loop_s_gradient(kind, monkeypatch):
    folder = shapes.decathlon("data", 12)
    if kind == "monai":
        example = runpy.run_path(str(EXAMPLE))
        make, data = lambda: example["Net"](2), lambda: example["Data"](folder, 16, 6)
    else:
        volumes = lw.read_images(folder, task="segmentation")
        labels = volumes.targets(range(12)) if kind is Segmenter else torch.arange(12) % 2
        make = lambda: kind(num_classes=2, image_shape=volumes.image_shape)  # noqa: E731
        data = lambda: DataLoader(TensorDataset(volumes.take(range(12)), labels), 6)  # noqa: E731
    torch.testing.assert_close(*clipped_sums(make, data, monkeypatch), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_the_monai_example_publishes_a_model(monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", shapes.decathlon("data", 12), "--epochs", "1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    about = json.loads(Path("published/model.json").read_text())
    assert (about["target"], about["image_shape"], about["epsilon"]) == ("segmentation", [1, 32, 32, 32], 8)
    assert Path("published/model.onnx").exists()


def test_an_exact_range_from_a_fit_that_took_no_step_is_measured_again_with_noise():
    data = DataLoader(TensorDataset(torch.rand(300, 1, 8, 8), 50 + 9 * torch.randn(300)), 50)
    trainer(max_steps=0).fit(module := Regressor(), data)
    exact = float(module.scale.centre)
    trainer(max_steps=1, callbacks=[DPSGD(8, ledger_dir="ledgers")]).fit(module, data)
    assert (abs(exact - 50) < 5, float(module.scale.centre) != exact) == (True, True)
    assert "magnitude" in next(Path("ledgers").glob("*.jsonl")).read_text()


def test_a_bin_that_is_filled_by_chance_seldom_stretches_the_range():
    ages = [60 + 12 * torch.randn(300, 1).double()]
    ranges = torch.tensor([target_range.measured(ages, noisily(300, 22)) for _ in range(1000)])
    assert ranges.diff().max() < 1000

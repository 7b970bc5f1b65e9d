"""From files to a report and to predictions, for segmentation and regression."""

import csv
import itertools
import json
import re
import runpy
from pathlib import Path

import lightning as L
import nibabel
import numpy as np
import pytest
import shapes
import torch
from browser import VIEWS, in_a_browser
from PIL import Image
from support import trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_wgt as lw
from lightning_wgt.callbacks import DPSGD, Leakage
from lightning_wgt.cli.main import main
from lightning_wgt.data import patches
from lightning_wgt.logits import Logits
from lightning_wgt.models import Classifier, Segmenter
from lightning_wgt.publishing import publish
from lightning_wgt.tasks import REGRESSION, SEGMENTATION

QUICK = {"epsilon": 8, "out": "out", "attack_seconds": 1}
MODEL = "out/models/dpsgd-eps8.0-repeat0"


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.slow
def test_pictures_with_patients_at_two_sites():
    recipes = {"dpsgd": {"epochs": 8}, "wgt": {"epochs": 10}}
    outcome = lw.compare(
        None, shapes.pictures("data", 160), task="segmentation", arms=list(recipes), recipes=recipes, **QUICK
    )
    assert [run["dice"] > 0.8 > outcome["constant"]["dice"] for run in outcome["runs"]] == [True, True]
    assert all(run["leakage"]["membership"]["null_control"] for run in outcome["runs"])
    assert {own["inversion"] for own in outcome["verdicts"]} == {"no attack applies"}
    report = Path("out/report.html").read_text()
    assert (report.count("True outlines above"), "a constant" in report, "PSNR" in report) == (2, True, False)
    for name, view in itertools.product(("report", "summary"), VIEWS):
        with in_a_browser(Path(f"out/{name}.html"), *view) as page:
            assert re.search(r"Its Dice\W+0\.\d+.*one constant answer gets", page.inner_text("#answer"), re.S)
    assert "each patient" in Path("out/summary.html").read_text()

    image, mask, _ = shapes.ball((48, 64), 999)
    Path("new/deep").mkdir(parents=True)
    for name in ("new/a.png", "new/a.bmp", "new/deep/b.png"):
        Image.fromarray((255 * image).astype(np.uint8)).save(name)
    assert main(["predict", "--model", MODEL, "--data", "new", "--out", "masks"]) == 0
    assert sorted(str(file) for file in Path("masks").rglob("*.png")) == [
        "masks/a.bmp.png",
        "masks/a.png.png",
        "masks/deep/b.png",
    ]
    assert dice(np.asarray(Image.open("masks/deep/b.png")), mask) > 0.75
    assert main(["predict", "--model", MODEL, "--data", "new", "--out", "data/masks"]) != 0


@pytest.mark.slow
def test_numbers():
    options = {"columns": {"label": "radius"}, "arms": ["dpsgd"], "recipes": {"dpsgd": {"epochs": 20}}}
    outcome = lw.compare(None, shapes.pictures("data", 400, patients=False), task="regression", **options, **QUICK)
    assert outcome["runs"][0]["mae"] < 0.7 * outcome["constant"]["mae"]
    assert "Its mean error" in Path("out/report.html").read_text()
    assert main(["predict", "--model", MODEL, "--data", "data/images", "--out", "found.csv"]) == 0
    header, *rows = csv.reader(Path("found.csv").read_text().splitlines())
    errors = [float(value) - 1000 - 10 * shapes.ball((24, 32), int(Path(name).stem))[2] for name, value in rows]
    assert (header, np.abs(errors).mean() < 0.7 * outcome["constant"]["mae"]) == (["path", "radius"], True)


@pytest.mark.slow
def test_volumes_in_patches_give_masks_that_lie_on_their_files(monkeypatch):
    monkeypatch.setattr(patches, "MOST_VOXELS", 1000)
    monkeypatch.setattr(patches, "_VOXELS_IN_A_PATCH", 1000)
    affine = np.array([[0, -2.0, 0, 9], [0, 0, 3, 1], [0.5, 0, 0, -4], [0, 0, 0, 1]])
    data = lw.ImageDataModule(shapes.decathlon("data", 60, affine=affine), 12, task="segmentation")
    assert next(iter(data.train_dataloader()))[0].shape == (12, 1, 10, 10, 10)
    (fitting := trainer(max_epochs=15, callbacks=[DPSGD(50, max_grad_norm=0.1)])).fit(Segmenter(), data)
    lw.publish(fitting, "model")
    assert json.loads(Path("model/model.json").read_text())["patch"] == [10, 10, 10]
    image, mask, _ = shapes.ball((18, 24, 18), 999)
    shapes.save_volume("new/scan.nii.gz", (50 * image).astype(np.float32), affine)
    assert main(["predict", "--model", "model", "--data", "new", "--out", "masks"]) == 0
    found = nibabel.load("masks/scan.nii.gz")
    np.testing.assert_allclose(found.affine, affine)
    assert dice(np.asarray(found.dataobj), mask) > 0.6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_monai_module_and_data_module_are_compared():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/monai_unet.py"))
    data = example["Data"](shapes.decathlon("data", 50), 16, 8)
    outcome = lw.compare(
        lambda: example["Net"](2), data, trainer={"max_epochs": 8}, arms=["nonprivate", "dpsgd"], devices=1, **QUICK
    )
    assert outcome["runs"][0]["dice"] > outcome["constant"]["dice"]
    assert all(run["leakage"]["membership"] for run in outcome["runs"])


class Ages(L.LightningModule):
    """It learns the age in decades from 50."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(144, 1)

    def forward(self, images):
        return self.layer(images.flatten(1)).squeeze(1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), (batch[1] - 50) / 10)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def ages(count):
    return TensorDataset(torch.rand(count, 1, 12, 12), torch.randint(20, 95, (count,)))


def test_a_module_s_own_scale_for_its_target_is_undone(monkeypatch):
    module, batch = Ages(), ages(5).tensors
    torch.testing.assert_close(Logits(module, batch, task=REGRESSION)(batch[0])[:, 0], 50 + 10 * module(batch[0]))
    monkeypatch.setattr(publish, "exported", lambda *_, **__: {})
    (fitting := trainer(max_steps=2, callbacks=[DPSGD(8)])).fit(module, DataLoader(ages(64), 16))
    lw.publish(fitting, "model")
    assert json.loads(Path("model/model.json").read_text())["target"] == "regression"


def test_membership_catches_a_module_that_has_learnt_ages_by_heart():
    leakage = Leakage(held_out=ages(60), reference_models=0)
    trainer(max_epochs=300, callbacks=[leakage]).fit(Ages(), DataLoader(ages(60), 60))
    assert (leakage.results["membership"]["auc"] > 0.8, leakage.results["inverts"]) == (True, False)


def test_dice_is_monai_s():
    from monai.metrics import compute_dice

    logits, masks = torch.randn(4, 3, 9, 7), torch.randint(3, (4, 9, 7))
    one_hot = (nn.functional.one_hot(own, 3).movedim(-1, 1) for own in (logits.argmax(dim=1), masks))
    found = torch.stack(list(map(SEGMENTATION.outcome, logits, masks)))
    torch.testing.assert_close(found, compute_dice(*one_hot, include_background=False))


def test_a_module_for_another_task_is_refused():
    with pytest.raises(lw.UsageError, match="read for segmentation"):
        trainer(max_steps=1).fit(Classifier(), lw.ImageDataModule(shapes.pictures("data", 12), task="segmentation"))

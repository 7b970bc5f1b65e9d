"""Modules that take other batches than pairs, or give other outputs than a logit for each class."""

import pytest
import torch
from support import Net, bars, trainer
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lightning_wgt import ImageDataModule, PEDataModule
from lightning_wgt.callbacks import Leakage
from lightning_wgt.models import Classifier


def test_predictions_are_for_the_test_split():
    model, data = Classifier(), ImageDataModule(bars())
    trainer(max_epochs=15).fit(model, data)
    predicted = torch.cat(trainer().predict(model, data)).argmax(dim=1)
    assert predicted.tolist() == data.private_images_for_audit("test").labels.tolist()


class TakingDicts(Net):
    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        self.log("lowest", batch["image"].min(), reduce_fx="min", batch_size=1)

    test_step = validation_step


@pytest.mark.slow
@pytest.mark.parametrize("make", [ImageDataModule, lambda images, **options: PEDataModule(images, 8.0, **options)])
def test_dict_batches_and_a_transform_for_evaluation(make):
    transforms = dict.fromkeys(("train_transform", "eval_transform"), lambda image: image + 5)
    data = make(bars((150, 150)), as_item=lambda image, label: {"image": image, "label": label}, **transforms)
    module, audit = TakingDicts(nn.Sequential(nn.Flatten(), nn.Linear(144, 2))), Leakage(1, 1, reference_models=0)
    fitting = trainer(max_epochs=1, callbacks=[audit])
    fitting.fit(module, data)
    assert fitting.callback_metrics["lowest"] >= 5
    assert trainer().test(module, data, verbose=False)[0]["lowest"] >= 5
    assert 0 < audit.results["membership"]["auc"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
def test_leakage_attacks_a_module_with_one_logit(last):
    class Binary(Net):
        def training_step(self, batch, batch_idx):
            return binary_cross_entropy_with_logits(self(batch[0]).flatten(), batch[1].float())

    module, audit = Binary(nn.Sequential(nn.Flatten(), nn.Linear(144, 1), last)), Leakage(0, 8)
    trainer(max_steps=2, callbacks=[audit]).fit(module, ImageDataModule(bars(), 1))
    assert audit.results["inversion"]["gradient_cosine"] == pytest.approx(1, abs=1e-4)
    assert audit.results["inversion"]["scale_free"]["psnr"] > 20
    assert audit.results["membership"]["likelihood_ratio"] is not None

import numpy as np
import pytest
from support import Net, bars, on_ranks, trainer
from torch import nn

from lightning_wgt import ImageDataModule, UsageError
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import PARTITIONS, hold_out, split_across_sites
from lightning_wgt.data.reading import Reader
from lightning_wgt.models import Classifier


def members(parts):
    return [set(part._rows.tolist()) for part in parts]


@pytest.mark.parametrize("partition", PARTITIONS[:3])
def test_a_record_goes_to_one_site_whatever_the_others_do(digits, partition):
    whole = members(split_across_sites(digits, 4, partition))
    assert sorted(row for site in whole for row in site) == list(range(5000))
    fewer = digits.subset(np.arange(4999, 0, -1))
    assert members(split_across_sites(fewer, 4, partition)) == [site - {digits._rows[0]} for site in whole]


def test_the_partitions_differ_in_their_label_mix(digits):
    def purity(*how):
        sites = split_across_sites(digits, 5, *how)
        return np.mean(np.max([np.bincount(site.labels, minlength=10) for site in sites], axis=0)) / 500

    assert purity("shuffled") < 0.25
    assert purity("dirichlet", 100) < 0.3 < 0.65 < purity("dirichlet", 0.1)
    assert [set(site.labels) for site in split_across_sites(digits, 5, "sorted")] == [
        {n, n + 1} for n in range(0, 10, 2)
    ]


def test_hold_outs_have_about_their_share_and_keep_patients_whole():
    images = Reader(bars((500, 500)), ReadOptions()).read("train", groups=np.arange(1000) % 250)
    kept, held = hold_out(images, 0.2, "test")
    assert 120 < len(held) < 280
    assert not set(kept._rows % 250) & set(held._rows % 250)


def test_the_data_module_splits_without_overlap(digits):
    data = ImageDataModule(digits)
    train, val, test = members(
        loader.dataset for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    )
    assert len(train | val | test) == len(train) + len(val) + len(test) == 5000
    assert len(test) == pytest.approx(1000, abs=100)
    assert len(val) == pytest.approx(400, abs=70)


def test_one_class_is_refused():
    with pytest.raises(UsageError, match="at least two"):
        ImageDataModule(bars((5,))).setup()


def labels_seen(rank, strategy):
    seen = []

    class Watching(Net):
        def on_train_batch_start(self, batch, batch_idx):
            seen.extend(batch[1].tolist())

    data = ImageDataModule(bars((30, 9)), 4, partition="sorted", val_fraction=0, test_fraction=0)
    trainer(strategy=strategy, devices=2, max_epochs=1).fit(
        Watching(nn.Sequential(nn.Flatten(), nn.Linear(144, 2))), data
    )
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "wgt"])
def test_each_rank_trains_on_its_whole_site_for_equally_long(strategy):
    assert on_ranks(2, labels_seen, strategy) == [[0] * 30, [1] * 30]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["cnn", "lenet", "resnet18", "timm/test_efficientnet"])
def test_the_classifier_takes_its_shape_from_the_data_and_loads_without_it(tmp_path, architecture):
    data, model = ImageDataModule(bars((20, 20, 20), side=32), 16), Classifier(architecture)
    fitting = trainer(max_steps=2)
    fitting.fit(model, data)
    fitting.save_checkpoint(tmp_path / "model.ckpt")
    images = data.private_images_for_audit("test").take([0, 1])
    logits = Classifier.load_from_checkpoint(tmp_path / "model.ckpt").eval()(images)
    assert logits.shape == (2, 3)
    assert logits.equal(model.eval()(images))


def test_an_unknown_model_gets_a_suggestion():
    with pytest.raises(UsageError, match="resnet18"):
        Classifier("resnet_18")

"""Probabilities and families: in a release, in the splits that are made of it, and in its export."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import bars, bars_for_findings, trainer, weights_of

from lightning_wgt import ImageDataModule, PEDataModule, Pool, Release, UsageError, read_images, synthesize
from lightning_wgt.cli.main import main
from lightning_wgt.data.families import held_out_families
from lightning_wgt.data.images import Annotations, ImageSet, families_of, probabilities_of
from lightning_wgt.models import Classifier
from lightning_wgt.synthesis.release.release import facts_of, ledger_of


def with_families(real, classes=None):
    """A release of `real`'s images, in families of four and with uncertain labels."""
    paid = synthesize(bars(), 8, votes="counts", rounds=1, population=2, images=2)
    certain = real.labels if real.multilabel else np.eye(len(real.classes))[real.labels]
    chances = 0.7 * certain + 0.3 * np.random.default_rng(0).dirichlet([1] * len(real.classes), len(real))
    annotations = Annotations(np.arange(len(real)) // 4, chances.astype("f4"))
    images = ImageSet(real._pixels, real.labels, classes or real.classes, annotations=annotations)
    return Release(images, [], facts_of(paid), ledger_of(paid))


def are_apart(*splits):
    families = [set(families_of(split)) for split in splits]
    return all(families) and sum(map(len, families)) == len(set.union(*families))


def as_the_card_says(folder, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "DATACARD.md").read_text(), re.DOTALL)
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names := {})
        return names | {split: list(names[split]) for split in ("train", "val") if split in names}


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2)), min_size=1), st.floats(0, 0.9), st.booleans())
def test_a_split_keeps_families_whole_and_every_class_in_training(rows, fraction, every_class):
    families, labels = np.array(rows).T
    images = ImageSet(np.zeros((len(rows), 1, 1, 1), "u1"), labels, "abc", annotations=Annotations(families))
    held = held_out_families(images, fraction, every_class=every_class)
    assert not set(families[held]) & set(families[~held])
    assert set(labels[~held]) == set(labels)
    assert fraction or not held.any()


def test_the_exported_kit_loads_with_plain_torchvision(monkeypatch):
    release = with_families(bars((40, 40, 8)), ["=sum", "label", "z"])
    release.save("saved")
    assert main(["export", "--release", "saved", "--out", "kit"]) == 0
    loaded = as_the_card_says("kit", monkeypatch)
    assert [sorted({label for _, label in loaded[split]}) for split in ("train", "val")] == [[0, 1, 2]] * 2
    assert (len(loaded["train"]), len(loaded["val"]), loaded["val"][0][0].shape) == (76, 12, (1, 12, 12))
    header, *rows = csv.reader(Path("kit/labels.csv").read_text().splitlines())
    assert header == ["path", "label", "family", "'=sum", "class label", "z"]
    np.testing.assert_allclose(np.array([row[3:] for row in rows], float), release.probabilities, atol=1e-6)
    assert [int(row[2]) for row in rows] == release.families.tolist()
    assert all(Path("kit", row[0]).is_file() for row in rows)
    assert "tells little about real ones" in Path("kit/DATACARD.md").read_text()
    assert Path("kit/ledger.jsonl").read_text() == ledger_of(release)
    splits = ImageDataModule("kit", test_fraction=0.3).real_splits()
    assert (are_apart(splits.train, splits.val, splits.test), splits.train.classes) == (True, release.classes)
    splits = ImageDataModule("kit/train", val_fraction=0.01).real_splits()
    assert are_apart(splits.train, splits.val, splits.test)
    assert main(["export", "--release", "saved", "--out", "kit"]) == 2
    assert main(["export", "--release", "kit", "--out", "other"]) == 2
    assert main(["export", "--release", "saved", "--out", "other", "--val-fraction", "1"]) == 2


def test_every_form_loads_as_its_card_says(monkeypatch):
    release = with_families(bars_for_findings(40))
    release.save("saved")
    release.export("npz", "npz")
    release.export("png", val_fraction=0.2)
    assert np.array_equal(as_the_card_says("saved", monkeypatch)["release"].probabilities, release.probabilities)
    assert np.array_equal(as_the_card_says("npz", monkeypatch)["families"], release.families)
    loaded = as_the_card_says("png", monkeypatch)
    assert sorted(label for _, label in loaded["train"] + loaded["val"]) == sorted(release.labels.tolist())
    assert are_apart(*(read_images("png", split, multilabel=True) for split in ("train", "val")))


@pytest.mark.parametrize("source", [lambda release: release, lambda release: "saved", lambda release: "npz"])
@pytest.mark.parametrize("options", [{}, {"size": 8}])
def test_a_data_module_keeps_the_families_and_serves_the_probabilities(source, options):
    release = with_families(bars())
    release.save("saved")
    release.export("npz", "npz")
    data = ImageDataModule(source(release), 100, val_fraction=0.3, test_fraction=0.3, soft_labels=True, **options)
    splits = data.real_splits()
    assert are_apart(splits.train, splits.val, splits.test)
    expected = release.probabilities[np.isin(release.families, families_of(splits.train))]
    assert sorted(next(iter(data.train_dataloader()))[1].tolist()) == sorted(expected.tolist())
    assert next(iter(data.val_dataloader()))[1].dtype == torch.int64


def test_soft_labels_are_refused_where_there_are_none_or_the_classes_are_others():
    for source, classes in ((bars(), None), (with_families(bars()), ["class1", "class0"])):
        with pytest.raises(UsageError, match="no probabilities"):
            ImageDataModule(source, classes=classes, soft_labels=True).train_dataloader()


def test_combining_matches_the_probabilities_by_name():
    first, second = with_families(bars()), with_families(bars(seed=1), ["class1", "other"])
    both = Release.combine([first, second])
    assert np.array_equal(both.probabilities.argmax(axis=1), both.labels)
    expected = np.pad(first.probabilities.sum(0), (0, 1)) + np.pad(second.probabilities.sum(0), (1, 0))
    assert both.probabilities.sum(axis=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("soft_labels", [False, True])
def test_moved_images_validate_on_other_families_and_train_a_classifier(soft_labels):
    network, method = f"test_resnet={weights_of('test_resnet', '.')}", {"population": 4, "steps": 2, "images": 64}
    data = PEDataModule(bars((100, 100)), 50, batch_size=16, pretrained=network, method=method, soft_labels=soft_labels)
    fitting = trainer(max_epochs=12)
    fitting.fit(Classifier(), data)
    assert fitting.test(datamodule=data, model=fitting.lightning_module, verbose=False)[0]["test_accuracy"] > 0.9
    train, val = (loader.dataset for loader in (data.train_dataloader(), data.val_dataloader()))
    assert (len(set(data.release.families)), len(val), are_apart(data.training_images(), val)) == (4, 16, True)
    assert np.array_equal(train[0][1], probabilities_of(data.training_images())[0]) == soft_labels


@pytest.mark.parametrize("votes", ["counts", "guided"])
def test_one_picture_of_a_pool_is_one_family_without_networks_too(votes):
    release = synthesize(bars(), 8, generator=Pool(bars((5, 5), seed=1)), votes=votes, rounds=2, images=60)
    assert 2 <= len(set(release.families)) <= 10


def test_the_variations_of_a_late_candidate_are_one_family():
    release = synthesize(bars(), 8, votes="counts", rounds=6, population=4, images=80)
    assert 2 <= len(set(release.families)) <= 8

"""The manual's recipe for each public data set, run on that data set's layout."""

import re
import shlex
from pathlib import Path

import layouts
import numpy as np
import pytest
from PIL import Image

from lightning_wgt import UsageError, read_images
from lightning_wgt.cli.arguments import parse
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import patients_of
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.reading import Reader

PAGE = (Path(__file__).parents[2] / "docs/data-sets.md").read_text()
RECIPES = {name: shlex.split(line) for line, name in re.findall(r"lightning-wgt (inspect --data (\w+).*)", PAGE)}
LAYOUTS = {
    "nih": layouts.nih,
    "ham10000": layouts.ham10000,
    "aptos": layouts.aptos,
    "isic": layouts.isic,
    "CheXpert": layouts.chexpert,
}
CHEXPERT = {"source": "CheXpert-v1.0-small/train.csv", "columns": {"label": layouts.CHEXPERT_FINDINGS}, "size": 8}


def label_sets(images):
    rows = images.labels if images.multilabel else np.eye(len(images.classes))[images.labels]
    return [{images.classes[label] for label in np.flatnonzero(row)} for row in rows]


def read_as(words):
    flags = parse(words)
    return Reader(flags.data, ReadOptions.among(vars(flags))).read("train")


def first_with_the_same(values):
    return [list(values).index(value) for value in values]


@pytest.mark.parametrize("title", LAYOUTS)
def test_the_recipe_reads_every_image_with_its_labels_and_patient(title, capsys):
    files, labels, patients = zip(*LAYOUTS[title]("."), strict=True)
    assert main(RECIPES[title]) == 0
    printed = capsys.readouterr().out
    assert f"train: {len(files)} images" in printed
    assert "Ready for training" in printed
    images = read_as(RECIPES[title])
    assert label_sets(images) == list(labels)
    for (image, _), file in zip(images, files, strict=True):
        expected = np.asarray(Image.open(file).convert("L").resize((224, 224), Image.Resampling.BILINEAR))
        assert np.abs(255 * image.mean(dim=0).numpy() - expected).max() < 2
    if patients[0] is None:
        assert patients_of(images) is None
    else:
        assert first_with_the_same(patients_of(images)) == first_with_the_same(patients)


@pytest.mark.parametrize("title", LAYOUTS)
def test_without_columns_the_message_has_the_headers_and_a_command_that_works(title, capsys):
    _, labels, _ = zip(*LAYOUTS[title]("."), strict=True)
    table = RECIPES[title][2]
    assert main(["inspect", "--data", table]) == 2
    message = capsys.readouterr().err
    assert all(repr(header) in message for header in Path(table).read_text().splitlines()[0].split(",") if header)
    (command,) = re.findall(r"lightning-wgt (inspect .*)", message)
    found = label_sets(read_as([*shlex.split(command), "--size", "8"]))
    # The guess reads an uncertain finding as absent.
    assert all(map(set.issubset, found, labels)) if title == "CheXpert" else found == list(labels)


def test_a_download_s_parts_are_not_taken_for_classes():
    layouts.ham10000(".")
    with pytest.raises(UsageError, match=r"do not look like classes.*HAM10000_metadata\.csv"):
        read_images("ham10000")


def test_what_an_uncertain_finding_means_is_the_user_s_choice():
    either = [findings for _, findings, _ in layouts.chexpert(".")]
    with pytest.raises(UsageError, match=r"Line \d+ .* -1 under .*uncertain="):
        read_images(**CHEXPERT, multilabel=True)
    found = {own: label_sets(read_images(**CHEXPERT, multilabel=True, uncertain=own)) for own in ("negative", "drop")}
    assert found["negative"] != either
    assert found["drop"] == [sure for sure, own in zip(found["negative"], either, strict=True) if sure == own] != []


def test_chexpert_is_read_after_its_folder_was_renamed():
    expected = layouts.chexpert(".")
    Path("CheXpert-v1.0-small").rename("chest")
    assert len(read_images(**CHEXPERT | {"source": "chest/train.csv"}, multilabel=True, uncertain="positive")) == len(
        expected
    )


def test_a_config_holds_the_columns():
    expected = layouts.nih(".")
    Path("nih.yaml").write_text(
        "data: nih/Data_Entry_2017.csv\nmultilabel: Yes\nchannels: 1\npixel-cache: off\n"
        "columns:\n  Path: image index\n  label: Finding Labels\n"
    )
    assert label_sets(read_as(["inspect", "--config", "nih.yaml"])) == [labels for _, labels, _ in expected]

"""One file is one record, however it is spelt or listed."""

import shutil
from pathlib import Path

import pytest
from layouts import save

from lightning_wgt import Notice, UsageError, read_images
from lightning_wgt.comparison.splits import with_val_in_training
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.splits import Splits


@pytest.fixture(autouse=True)
def _files(_own_folder_and_seed):
    save(Path("data/x/a.png"), 0), save(Path("data/y/b.png"), 1)
    Path("data/x/soft.png").symlink_to("a.png")
    Path("data/x/hard.png").hardlink_to("data/x/a.png")


def manifest(header, *rows):
    Path("data/list.csv").write_text("\n".join([header, *rows]))
    return "data/list.csv"


def test_every_spelling_and_link_is_one_record_and_a_copy_is_another():
    shutil.copy("data/x/a.png", "data/x/copy.png")
    names = ["x/a.png", "x/a.png", "./x/a.png", "X/A.PNG", "y/../x/a.png", "a", "x/soft.png", "x/hard.png"]
    source = manifest("path,label", *(f"{name},x" for name in names), "x/copy.png,x", "y/b.png,y")
    assert read_images(source).labels.tolist() == read_images("data").labels.tolist() == [0, 0, 1]


def test_a_row_or_a_link_for_each_finding_gives_one_record_with_all():
    source = manifest("path,label", "a.png,Mass", "b.png,Mass", "soft.png,Edema|Cyst", "a.png,mass")
    assert read_images(source, multilabel=True).labels.tolist() == [[1, 1, 1], [0, 0, 1]]
    Path("data/y/link.png").symlink_to("../x/a.png")
    assert read_images("data", multilabel=True).labels.tolist() == [[1, 1], [0, 1]]
    with pytest.raises(UsageError, match=r"link\.png .* and .*a\.png .* two labels"):
        read_images("data")


def test_one_uncertain_row_drops_the_whole_file():
    source = manifest("path,m,e", "a.png,1,0", "b.png,1,1", "a.png,0,-1")
    images = read_images(source, columns={"label": ["m", "e"]}, multilabel=True, uncertain="drop")
    assert images.labels.tolist() == [[1, 1]]


@pytest.mark.parametrize(("role", "cells"), [("label", "y,p,s"), ("patient", "x,q,s"), ("site", "x,p,t")])
def test_a_conflict_names_both_lines(role, cells):
    source = manifest("path,label,patient,site", "a.png,x,p,s", "b.png,y,q,s", f"hard.png,{cells}")
    with pytest.raises(UsageError, match=f"Line 4 .* and Line 2 .* two {role}s"):
        read_images(source)


def test_links_cannot_give_a_file_to_two_patients():
    with pytest.raises(UsageError, match="two patients"):
        read_images("data", patients=r"(\w+)\.png")


@pytest.mark.parametrize("others", [("val", "test"), ("test", "val")])
def test_a_file_in_several_splits_trains_once_and_is_not_tested(others):
    rows = [f"a.png,x,{split}" for split in (*others, "train")] + [f"b.png,y,{split}" for split in others]
    with pytest.warns(Notice, match="2 files in two splits"):
        splits = with_val_in_training(Splits.read(manifest("path,label,split", *rows), ReadOptions(), 0, 0))
    assert [images.labels.tolist() for images in (splits.train, splits.val, splits.test)] == [[0], [], [1]]

"""No single image or patient decides a setting that a guarantee treats as public."""

import random
from pathlib import Path

import numpy as np
import pytest
from layouts import save, slices
from torch.utils.data import Subset

from lightning_wgt import ImageDataModule, UsageError, read_images, synthesize
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import fingerprints_of, joined
from lightning_wgt.data.objections import require_fit_for_privacy
from lightning_wgt.data.partition import split_across_sites


def folders(*places):
    for number, place in enumerate(places):
        save(Path(f"data/{place}/{number}.png"), number)
    return "data"


@pytest.mark.slow
def test_a_colour_image_with_a_label_of_its_own_is_refused_before_anything_is_spent(capsys):
    save(Path(folders(*"aabb"), "rare/new.png"), 9, mode="RGB")
    quick = {"epsilon": 8, "size": 8, "rounds": 1, "images": 4, "cache_dir": "work"}
    with pytest.raises(UsageError, match=r"'rare' rests on a single image.*--classes.*colour.*--channels"):
        synthesize("data", **quick)
    assert not Path("work").exists()
    for words in ("synthesize --epsilon 1 --out out --dry-run", "inspect"):
        main([*words.split(), "--data", "data", "--size", "8"])
        assert "'rare' rests on a single image" in "".join(printed := capsys.readouterr())
        assert "Ready" not in printed.out
    assert synthesize("data", classes=["a", "b", "rare"], channels=1, **quick).image_shape == (1, 8, 8)


def test_parts_and_wrappers_remember_it():
    images = read_images(folders(*"aabbc"))
    part, transformed = images.subset(range(4)), ImageDataModule("data", train_transform=abs).train_dataloader().dataset
    for dataset in (part, joined(part, part), Subset(images, [0]), part + part, read_images(part, size=4), transformed):
        with pytest.raises(UsageError, match="'c' rests"):
            require_fit_for_privacy(dataset)
    require_fit_for_privacy(read_images(images, classes=["a", "b", "c"]))


def test_patients_that_are_named_later_count():
    images = read_images(folders(*"aabb"))
    require_fit_for_privacy(images, [1, 2, 1, 2])
    with pytest.raises(UsageError, match="'b' rests on a single patient"):
        require_fit_for_privacy(Subset(images, [3, 2, 1, 0]), [1, 1, 2, 3])
    for source in ("data", images):
        with pytest.raises(UsageError, match="'b' rests on a single patient"):
            synthesize(source, 8, groups=[1, 2, 3, 3])


@pytest.mark.parametrize(
    ("places", "lone"),
    [
        (["test/c"], "c"),
        (["train/C", "test/c", "test/c"], "C"),
        (["train/A", "test/A"], "A"),
        (["train/c", "test/c"], None),
    ],
)
def test_all_splits_and_spellings_count(places, lone):
    images = read_images(folders(*["train/a", "train/b"] * 2, *places))
    if lone is None:
        require_fit_for_privacy(images)
        assert images.classes == ["a", "b", "c"]
        return
    with pytest.raises(UsageError, match=f"'{lone}' rests"):
        require_fit_for_privacy(images)


def test_a_patient_in_two_splits_counts_once():
    slices("ABAC", "data/train"), slices("AD", "data/test")
    with pytest.raises(UsageError, match="'class0' rests on a single patient"):
        require_fit_for_privacy(read_images("data"))
    slices("ED", "data/test")
    require_fit_for_privacy(read_images("data"))


def test_arrays_are_judged_too():
    np.savez("scans.npz", train_images=np.eye(5, dtype="u1")[:, None], train_labels=[0, 0, 1, 1, 2])
    with pytest.raises(UsageError, match="'2' rests"):
        require_fit_for_privacy(read_images("scans.npz"))


def test_sites_that_share_a_patient_cannot_each_spend_a_budget():
    rows = [f"{save(Path(f'{n}.png'), n)},{n % 2},{'AB'[n // 3]},{who}" for n, who in enumerate("pqrstp")]
    Path("list.csv").write_text("\n".join(["path,label,site,patient", *rows]))
    require_fit_for_privacy(images := read_images("list.csv"))
    with pytest.raises(UsageError, match="at several sites"):
        require_fit_for_privacy(split_across_sites(images, 2, "site")[0])


def outcome(rows, header):
    """None if the source is refused. Otherwise its settings, and each image's label, split and site."""
    Path("list.csv").write_text("\n".join([header, *map(",".join, rows)]))
    try:
        splits = ImageDataModule("list.csv", size=4, pixel_cache=False).real_splits()
        sites = split_across_sites(splits.train, 2, "site")
        require_fit_for_privacy(sites[0])
    except UsageError:
        return None
    parts = enumerate([*sites, splits.val, splits.test])
    places = {(*own, place) for place, part in parts for own in zip(fingerprints_of(part), part.labels, strict=True)}
    return (splits.train.classes, splits.train.image_shape), places


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["patient", "note"])
def test_accepted_neighbours_have_the_same_settings_and_place_all_other_records_alike(unit):
    chance, compared = random.Random(0), 0
    files = [[str(save(Path(f"{mode}{n}.png"), n, mode=mode)) for n in range(24)] for mode in ("L", "RGB")]
    for _ in range(35):
        sites = chance.choices(["north", "south", "east"], [30, 30, 1], k=24)
        rows = [
            [
                files[chance.random() < 0.015][number],
                *chance.choices(["Cat", "dog", "cat", "eel"], [30, 30, 1, 1]),
                *chance.choices(["train", "test"], [5, 1]),
                sites[number // 2 if unit == "patient" else number],
                str(number // 2 if unit == "patient" else number),
            ]
            for number in range(24)
        ]
        whole = outcome(rows, header := f"path,label,split,site,{unit}")
        for removed in sorted({row[-1] for row in rows}) if whole else ():
            if fewer := outcome(kept := [row for row in rows if row[-1] != removed], header):
                compared += 1
                assert fewer[0] == whole[0]
                assert fewer[1] <= whole[1]
                assert len(whole[1] - fewer[1]) == len(rows) - len(kept)
    assert compared > 30

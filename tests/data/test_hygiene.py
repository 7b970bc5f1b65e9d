"""Duplicates and overlaps: counting them, and dropping them without weakening the guarantee."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import save

from lightning_wgt import ImageDataModule, Notice, UsageError, read_images
from lightning_wgt.cli.main import main
from lightning_wgt.comparison.splits import with_val_in_training
from lightning_wgt.data.hygiene import records_of
from lightning_wgt.data.images import ImageSet, fingerprints_of, patients_of
from lightning_wgt.data.splits import Splits

SPLITS = ("train", "val", "test")


@pytest.fixture
def untidy():
    """Train has 2 duplicates. Test has 3 images that are in train, and 1 image of a training patient."""
    rows = [(n, "ab"[n % 2], n, "train") for n in [*range(30), 0, 1]] + [(30, "rare", 30, "train")]
    rows += [(n, "ab"[n % 2], 100 + n, "test") for n in [2, 3, 4, *range(40, 52)]] + [(60, "a", 5, "test")]
    lines = [
        f"{save(Path(f'{n}.png'), image)},{label},{who},{split}" for n, (image, label, who, split) in enumerate(rows)
    ]
    Path("list.csv").write_text("\n".join(["path,label,patient,split", *lines]))
    return "list.csv"


def test_inspect_counts_each_kind_and_is_not_ready_until_they_are_dropped(untidy, capsys):
    assert main(["inspect", "--data", untidy]) == 0
    printed = capsys.readouterr().out
    for words in ("2 duplicates in train", "3 identical images are in both train and test", "rare (1)", "patient 5"):
        assert words in printed
    assert "Ready for training" not in printed
    assert "--drop-overlaps" in printed.splitlines()[-1]
    assert main(["inspect", "--data", untidy, "--drop-overlaps", "--classes", "a,b,rare"]) == 0
    assert "Ready for training" in capsys.readouterr().out


def test_every_way_in_drops_the_same(untidy):
    assert [len(read_images(untidy, split, drop_overlaps=True)) for split in ("train", "test")] == [31, 12]
    data = ImageDataModule(untidy, val_fraction=0, drop_overlaps=True)
    with pytest.warns(Notice, match="Dropped .* 2 train, 4 test"):
        data.setup()
    assert [len(loader.dataset) for loader in (data.train_dataloader(), data.test_dataloader())] == [31, 12]


RECORDS = st.lists(
    st.tuples(st.sampled_from(SPLITS), st.integers(0, 3), st.integers(0, 1), st.integers(0, 2)), min_size=4, max_size=25
)


def cleaned(records, *, with_patients, with_val):
    sets = []
    for split in SPLITS:
        shades, labels, patients = np.array([own[1:] for own in records if own[0] == split], int).reshape(-1, 3).T
        groups = patients.astype("u8") if with_patients else None
        sets.append(ImageSet(shades.astype("u1").reshape(-1, 1, 1, 1), labels, "ab", patients=groups))
    return (with_val_in_training(Splits(*sets)) if with_val else Splits(*sets)).without_overlaps()


@pytest.mark.slow
@settings(max_examples=150)
@given(RECORDS, st.booleans())
def test_one_image_or_patient_decides_nothing_for_the_others(records, with_val):
    def trained_on(some, *, with_patients):
        return Counter(records_of(cleaned(some, with_patients=with_patients, with_val=with_val).train))

    whole, without = (trained_on(some, with_patients=False) for some in (records, records[1:]))
    assert (whole - without).total() + (without - whole).total() <= 1
    others = trained_on([record for record in records if record[3]], with_patients=True)
    assert others == {record: n for record, n in trained_on(records, with_patients=True).items() if record[2]}


@given(RECORDS)
def test_no_repeat_and_no_overlap_is_left(records):
    splits = cleaned(records, with_patients=True, with_val=False)
    parts = [splits.train, splits.val, splits.test]
    assert all(len(set(records_of(part))) == len(part) for part in parts)
    for keys_of in (fingerprints_of, patients_of):
        keys = [key for part in parts for key in set(keys_of(part).tolist())]
        assert len(set(keys)) == len(keys)
    assert len(splits.train) == len({record for record in records if record[0] == "train"})


def test_equal_images_of_two_patients_stay_with_a_notice():
    Path("list.csv").write_text(f"path,label,patient\n{save(Path('a.png'), 0)},x,A\n{save(Path('b.png'), 0)},x,B\n")
    with pytest.warns(Notice, match="drop_overlaps keeps them"):
        assert len(read_images("list.csv", drop_overlaps=True)) == 2


def test_a_record_is_a_repeat_only_if_the_pixels_that_train_are_equal():
    pixels, alike = np.arange(2, dtype="u1").reshape(2, 1, 1, 1), np.zeros(2, "u8")
    assert len(read_images(ImageSet(pixels, [0, 0], "a", fingerprints=alike), drop_overlaps=True)) == 2
    with pytest.raises(UsageError, match="random transform"):
        read_images(ImageSet(pixels, [0, 0], "a", twins=0 * pixels), drop_overlaps=True)

"""No record of a source's own split decides where other records go."""

import pickle
import shutil
from itertools import pairwise

import numpy as np
import pytest
from support import bars, write_folders

from lightning_wgt import ImageDataModule, Notice, UsageError
from lightning_wgt.data.images import fingerprints_of, patients_of, pixel_hashes

TRAIN, MARKED = bars((60, 60)), bars((6, 6), seed=1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    return [sorted(write_folders(root / str(len(images)), images).glob("*/*.png")) for images in (TRAIN, MARKED)]


def manifest(folder, files, split, count):
    rows = [(file, "train") for file in files[0]] + [(file, split) for file in files[1][:count]]
    (folder / "list.csv").write_text("path,label,split\n" + "".join(f"{f},{f.parent.name},{s}\n" for f, s in rows))
    return folder / "list.csv"


def folders(folder, files, split, count):
    if not (folder / "scans").exists():
        shutil.copytree(files[0][0].parents[1], folder / "scans/train")
    write_folders(folder / "scans" / split, MARKED.subset(range(count)))
    return folder / "scans"


def arrays(folder, files, split, count):
    own = {f"{split}_images": MARKED._pixels[:count], f"{split}_labels": MARKED.labels[:count]}
    np.savez(folder / "scans.npz", train_images=TRAIN._pixels, train_labels=TRAIN.labels, **own)
    return folder / "scans.npz"


def members(source, **options):
    splits = ImageDataModule(source, **options).real_splits()
    return {name: set(pixel_hashes(getattr(splits, name)).tolist()) for name in ("train", "val", "test")}


@pytest.mark.parametrize("split", ["test", "val"])
@pytest.mark.parametrize("write", [manifest, folders, arrays])
def test_one_more_marked_record_moves_no_other(tmp_path, files, write, split):
    found = {0: members(write(tmp_path, files, split, 0))}
    for count, words in ((1, "1 image, so .* held out as well"), (2, "2 images, so .* held out as well")):
        with pytest.warns(Notice, match=f"The {split} split of .* has only {words}"):
            found[count] = members(write(tmp_path, files, split, count))
    with pytest.raises(UsageError, match=f"only 3 images.*{split}_fraction=0"):
        members(write(tmp_path, files, split, 3))
    for count in (4, 5):
        with pytest.warns(Notice, match="too few to measure"):
            found[count] = members(write(tmp_path, files, split, count))
    marked = fingerprints_of(MARKED).tolist()
    for fewer, more in [*pairwise(range(3)), (4, 5)]:
        assert found[more] == found[fewer] | {split: found[fewer][split] | {marked[fewer]}}
    assert len(found[0][split]) > 4
    assert found[5][split] == set(marked[:5])


@pytest.mark.parametrize("count", [1, 3])
def test_with_no_hold_out_a_small_split_is_used_as_it_is(tmp_path, files, count):
    found = members(manifest(tmp_path, files, "test", count), test_fraction=0, val_fraction=0)
    assert [len(found[name]) for name in ("train", "val", "test")] == [120, 0, count]


def test_one_patient_is_one_record_and_is_held_out_whole(tmp_path, files):
    def splits(extra):
        rows = [(file, "train", number // 2) for number, file in enumerate(files[0])] + extra
        text = "".join(f"{file},{file.parent.name},{split},{patient}\n" for file, split, patient in rows)
        (tmp_path / "list.csv").write_text("path,label,split,patient\n" + text)
        return ImageDataModule(tmp_path / "list.csv").real_splits()

    without = splits([])
    for name in "abc":  # By their lots alone, these patients would not all be held out.
        with pytest.warns(Notice, match="only 1 patient,"):
            found = splits([(file, "test" if number > 1 else "train", name) for number, file in enumerate(files[1])])
        assert np.array_equal(pixel_hashes(found.train), pixel_hashes(without.train))
        assert len(pickle.loads(pickle.dumps(found.test))) == len(without.test) + 12
        assert not set(patients_of(found.test)) & {*patients_of(found.train), *patients_of(found.val)}

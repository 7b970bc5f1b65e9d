"""A class keeps its name when data sets are joined, and when a release is read back."""

import pytest
import torch
from support import bars
from torch.utils.data import Subset, TensorDataset

from lightning_wgt import UsageError, read_images, synthesize


def called(*classes):
    images = bars((2, 2))
    images.classes = list(classes)
    return images


def names_of(images):
    return [images.classes[label] for label in images.labels]


def test_joined_data_sets_are_aligned_by_name():
    both = called("glioma", "none") + called("none", "cyst")
    assert names_of(read_images(both)) == ["glioma"] * 2 + ["none"] * 4 + ["cyst"] * 2
    assert names_of(read_images(Subset(both, [7, 0, 4]))) == ["cyst", "glioma", "none"]


def test_a_part_without_names_is_refused_beside_parts_that_disagree():
    unnamed = TensorDataset(torch.zeros(1, 1, 12, 12), torch.tensor([0]))
    with pytest.raises(UsageError, match="does not name its own"):
        read_images(called("a", "b") + called("b", "a") + unnamed)


@pytest.mark.slow
def test_a_release_and_its_exports_are_read_with_the_same_names():
    images = bars((30, 30, 30))
    images.classes = ["grade 1/2", "50%25", "=con."]
    release = synthesize(images, 8, rounds=1, population=2, images=12)
    release.save("saved")
    for form in ("png", "npz"):
        release.export(form, form)

    def records(found):
        return sorted(zip(names_of(found), found.take(range(12)).flatten(1).tolist(), strict=True))

    for source in ("saved", "png", "png/train", "npz", "npz/images.npz"):
        assert read_images(source).classes == images.classes
        assert records(read_images(source)) == records(release)

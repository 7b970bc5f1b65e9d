"""Small files that ask for much memory, read in a process that may take only 300 MB more than it has."""

import contextlib
import gzip
import io
import resource
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_all_refused, on_ranks

from lightning_wgt import UsageError, read_images
from lightning_wgt.cli.config_files import read_config


def under_a_cap(rank, read, source):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 300 * 2**20, resource.RLIM_INFINITY))
    return len(read(str(source)))


def png(folder, side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    (folder / "a").mkdir()
    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (folder / "a/wide.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(9000))))
    return folder


def deep(folder):
    (folder / "/".join("a" * 150)).mkdir(parents=True)
    return folder


def long_header(folder):
    np.savez(folder / "a.npz", train_labels=np.arange(4) % 2)
    with zipfile.ZipFile(folder / "a.npz", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train_images.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 1_500_000_000) + bytes(2**20))
    return folder / "a.npz"


def dicom(folder):
    file = pydicom.dcmread(Path(pydicom.__file__).parent / "data/test_files/MR_small_RLE.dcm")
    file.Rows = file.Columns = 60_000
    (folder / "a").mkdir()
    file.save_as(folder / "a/wide.dcm")
    return folder


def npz(folder, shape, megabytes):
    np.savez(folder / "a.npz", train_labels=np.arange(4) % 2)
    with (
        zipfile.ZipFile(folder / "a.npz", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("train_images.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for _ in range(megabytes):
            file.write(bytes(2**20))
    return folder / "a.npz"


def idx(folder):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2, 30_000, 30_000)))
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 0x801, 2, 0, 1))
    return folder


def a_class_for_each_image(folder):
    np.savez(folder / "a.npz", train_images=np.zeros((20_000, 2, 2), "u1"), train_labels=np.arange(20_000))
    return folder / "a.npz"


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda folder: png(folder, 9_200),
        lambda folder: png(folder, 100_000),
        dicom,
        lambda folder: npz(folder, (4, 10_240, 10_240), 400),
        lambda folder: npz(folder, (10**6, 1024, 1024), 1),
        idx,
        deep,
        long_header,
        a_class_for_each_image,
    ],
)
def test_a_source_past_a_limit_is_refused_by_name(tmp_path, make):
    assert_all_refused(on_ranks(1, under_a_cap, read_images, make(tmp_path), may_fail=True), "limit", str(tmp_path))


@pytest.mark.slow
def test_a_config_cannot_expand_without_end(tmp_path):
    lines = ["l0: &l0 [x, x]", *(f"l{n}: &l{n} [*l{n - 1}, *l{n - 1}]" for n in range(1, 40))]
    (tmp_path / "laughs.yaml").write_text("\n".join(lines))
    assert_all_refused(on_ranks(1, under_a_cap, read_config, tmp_path / "laughs.yaml", may_fail=True), "limit")


def test_a_config_with_very_many_keys_is_refused():
    Path("long.yaml").write_text("".join(f"k{number}: 1\n" for number in range(90_000)))
    with pytest.raises(UsageError, match="limit"):
        read_config("long.yaml")


@pytest.mark.slow
def test_an_ordinary_source_passes_under_the_same_cap(tmp_path):
    assert on_ranks(1, under_a_cap, read_images, npz(tmp_path, (4, 1024, 1024), 4)) == [4]


@given(st.integers(0, 700), st.binary(min_size=1, max_size=4))
def test_a_damaged_npz_is_read_whole_or_refused(tmp_path_factory, at, damage):
    content, path = io.BytesIO(), tmp_path_factory.mktemp("npz") / "a.npz"
    np.savez(content, train_images=np.full((2, 5, 5), 255, "u1"), train_labels=np.arange(2))
    content.seek(at)
    content.write(damage)
    path.write_bytes(content.getvalue())
    with contextlib.suppress(UsageError):
        assert read_images(path).take([0, 1]).min() == 1

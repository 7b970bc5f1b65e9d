"""The stream and the noise that is made from it, against independent references."""

import ctypes
import math
import shutil
import struct
import subprocess
from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats

from lightning_wgt.privacy import chacha, noise
from lightning_wgt.privacy.noise import NoiseSource

CPU = torch.device("cpu")
KEY = np.random.default_rng(0).bytes(32)
FIRST_BLOCKS = [0, 2**31 - 3, 2**32 - 8]
RFC_8439_A1 = bytes.fromhex("76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7")


def independent_block(number):
    """Section 2.3 of the RFC, in Python's integers."""
    start = struct.unpack("<16I", b"expand 32-byte k" + KEY + number.to_bytes(16, "little"))
    state, columns = list(start), [(n, n + 4, n + 8, n + 12) for n in range(4)]
    diagonals = [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]
    for a, b, c, d in (columns + diagonals) * 10:
        for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            state[total] = (state[total] + state[term]) % 2**32
            state[mixed] = sum(divmod((state[mixed] ^ state[total]) << turn, 2**32))
    return struct.pack("<16I", *((first + last) % 2**32 for first, last in zip(start, state, strict=True)))


def independent_stream(first, blocks):
    return np.frombuffer(b"".join(map(independent_block, range(first, first + blocks))), "<i8")


@pytest.mark.parametrize("method", [chacha.by_openssl, chacha.by_tensor_operations])
def test_the_stream_is_chacha20(method):
    assert method(bytes(32), 0, 1, CPU).numpy().tobytes().startswith(RFC_8439_A1)
    for first in FIRST_BLOCKS:
        np.testing.assert_array_equal(method(KEY, first, 7, CPU), independent_stream(first, 7))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_the_gpu_s_kernel_gives_that_stream_when_it_is_compiled_for_the_cpu():
    assert torch.cuda.jiterator._CodeParser(chacha.CUDA_SOURCE).function_name == "chacha_block"
    call = "chacha_block<long>(number, k[0], k[1], k[2], k[3], w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]);"
    Path("k.cpp").write_text(f'{chacha.CUDA_SOURCE} extern "C" void block(long number, long* k, long* w) {{ {call} }}')
    subprocess.run(["c++", "-shared", "-fPIC", "k.cpp", "-o", "k.so"], check=True)
    words = (ctypes.c_long * 8)()
    for number in (0, 2**31, 2**32 + 1):
        ctypes.CDLL("./k.so").block(ctypes.c_long(number), KEY, words)
        assert list(words) == independent_stream(number, 1).tolist()


def test_a_method_that_gives_another_stream_is_not_used(monkeypatch):
    def wrong(key, first, blocks, device):
        return chacha.by_openssl(key, first + 1, blocks, CPU)

    monkeypatch.setattr(chacha, "by_tensor_operations", wrong)
    with pytest.warns(UserWarning, match="its result is wrong"):
        assert chacha._method_for.__wrapped__(torch.device("meta")) is chacha.by_openssl


def drawn(size, seed=0):
    return torch.cat(list(NoiseSource(seed).normal(1.0, size, CPU)))


def test_normal_values_have_the_right_tails_and_are_independent():
    edges, beyond, size = np.array([1, 2, 3, 4, 4.5, 5, 7]), 0, 10**8
    for piece in NoiseSource(0).normal(1.0, size, CPU):
        far = piece.numpy()[np.abs(piece.numpy()) > 1]
        beyond = beyond + np.array([[np.count_nonzero(sign * far > edge) for edge in edges] for sign in (1, -1)])
    low, high = stats.binom.interval(1 - 1e-6, size, stats.norm.sf(edges))
    assert ((low <= beyond) & (beyond <= high)).all(), beyond
    values = drawn(2**20).numpy()
    assert stats.kstest(values, "norm").pvalue > 1e-4
    assert len(np.unique(values)) == len(values)
    for series in (values, values**2 - 1):  # Two values share a radius, which would show in their squares.
        correlations = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
        assert np.abs(correlations[1:]).max() / correlations[0] < 6.5 / math.sqrt(len(series))


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_words_too_rare_to_draw_give_the_exact_values_of_the_far_tails(library):
    lengths = [0, -1, 1, 2**20, -(2**40), 2**62, 2**63 - 2**13, -(2**63) + 2**13]
    directions = [0, 2047, -1, 2**62, -(2**62) + 5, 2**63 - 1, -(2**63), 12345678901234567]
    pairs = [(length, direction) for length in lengths for direction in directions]
    words = library.asarray(np.array(pairs)[:, :, None])
    normal, laplace = (np.asarray(law(words, 1.0)).squeeze(-1) for law in (noise.normal_from, noise.laplace_from))
    with mpmath.workdps(50):
        for (length, direction), both, single in zip(pairs, normal, laplace, strict=True):
            uniform = abs(length + Fraction(2 * (direction % 2048) + 1, 4096)) / 2**63
            logarithm = mpmath.log(mpmath.mpf(uniform.numerator) / uniform.denominator)
            expected = complex(mpmath.sqrt(-2 * logarithm) * mpmath.expjpi(mpmath.mpf(direction) / 2**63))
            assert complex(*both) == pytest.approx(expected, abs=1e-13 if abs(length) <= 2**62 else 1e-8)
            assert single == pytest.approx(math.copysign(float(logarithm), direction), abs=1e-13)
    assert np.abs(normal).max() == pytest.approx(10.2, abs=0.01)


def test_no_value_is_used_twice_and_the_size_of_the_pieces_changes_none(monkeypatch):
    source = NoiseSource(0)
    first, second = (torch.cat(list(source.normal(1.0, 200_001, CPU))) for _ in range(2))
    assert len(torch.cat([first, second]).unique()) == 400_002
    monkeypatch.setattr(noise, "_WORDS_AT_A_TIME", {"cpu": 2**18})
    assert drawn(200_001).equal(first)
